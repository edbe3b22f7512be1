//! The log's entries and Raft's messages as FlatBuffers. The `raft` crate's protobuf types are only
//! ever filled in field by field, so that its parser never sees bytes from a disk or a network.

use bytes::Bytes;
use raft::prelude::{ConfState, Entry, EntryType, Message, MessageType, Snapshot};
use ringlane_schema::cluster::{RaftEntryT, RaftSnapshotT};
use ringlane_schema::peer::{HeadT, RaftMessageT};

/// The types of message that nodes send each other. Proposals are not among them: only the leader makes any.
const SENT_TYPES: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgSnapshot,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgTimeoutNow,
];

/// A change of role is kept in its entry's context, since `raft` fills the data with protobuf.
pub fn pack_entry(entry: &Entry) -> RaftEntryT {
    let changes_role = entry.entry_type != EntryType::EntryNormal;
    let data = if changes_role {
        &entry.context
    } else {
        &entry.data
    };
    RaftEntryT {
        term: entry.term,
        index: entry.index,
        changes_role,
        data: data.to_vec(),
    }
}

pub fn unpack_entry(
    RaftEntryT {
        term,
        index,
        changes_role,
        data,
    }: RaftEntryT,
) -> Entry {
    let entry = Entry {
        term,
        index,
        ..Entry::default()
    };
    match changes_role {
        true => Entry {
            entry_type: EntryType::EntryConfChange,
            context: data.into(),
            ..entry
        },
        false => Entry {
            data: data.into(),
            ..entry
        },
    }
}

pub fn pack_snapshot(snapshot: &Snapshot) -> RaftSnapshotT {
    let metadata = snapshot.get_metadata();
    let ConfState {
        voters, learners, ..
    } = metadata.get_conf_state().clone();
    RaftSnapshotT {
        term: metadata.term,
        index: metadata.index,
        voters,
        learners,
        data: snapshot.data.to_vec(),
    }
}

pub fn unpack_snapshot(
    RaftSnapshotT {
        term,
        index,
        voters,
        learners,
        data,
    }: RaftSnapshotT,
) -> Snapshot {
    let mut snapshot = Snapshot {
        data: data.into(),
        ..Snapshot::default()
    };
    let metadata = snapshot.mut_metadata();
    (metadata.term, metadata.index) = (term, index);
    metadata.set_conf_state(ConfState::from((voters, learners)));
    snapshot
}

/// The data of the snapshot in a packet, if it has one.
fn snapshot_data(head: &mut HeadT) -> Option<&mut Vec<u8>> {
    Some(&mut head.as_raft_message_mut()?.snapshot.as_mut()?.data)
}

/// For a snapshot whose data travels as the packet's payload, so that all members share one buffer. Its
/// checksum stands in its place. The first release then stops, where it would take no data for an empty image.
pub fn refer_to_payload(head: &mut HeadT, payload: &Bytes) {
    if let Some(data) = snapshot_data(head).filter(|_| !payload.is_empty()) {
        *data = crc32fast::hash(payload).to_le_bytes().into();
    }
}

/// Undoes [`refer_to_payload`].
pub fn take_in_payload(head: &mut HeadT, payload: Bytes) -> Result<(), &'static str> {
    if let Some(data) = snapshot_data(head).filter(|_| !payload.is_empty()) {
        if *data != crc32fast::hash(&payload).to_le_bytes() {
            return Err("a snapshot fails its checksum");
        }
        *data = payload.into();
    }
    Ok(())
}

pub fn pack(message: &Message) -> RaftMessageT {
    let &Message {
        msg_type,
        from,
        to,
        term,
        log_term,
        index,
        commit,
        commit_term,
        reject,
        reject_hint,
        ..
    } = message;
    RaftMessageT {
        kind: msg_type as i32,
        from,
        to,
        term,
        log_term,
        index,
        commit,
        commit_term,
        reject,
        reject_hint,
        context: message.context.to_vec(),
        entries: message.entries.iter().map(pack_entry).collect(),
        snapshot: message
            .snapshot
            .as_ref()
            .map(|snapshot| Box::new(pack_snapshot(snapshot))),
        acknowledgements: None,
    }
}

/// `None` for a message that no node would send.
pub fn unpack(message: RaftMessageT) -> Option<Message> {
    let RaftMessageT {
        kind,
        from,
        to,
        term,
        log_term,
        index,
        commit,
        commit_term,
        reject,
        reject_hint,
        context,
        entries,
        snapshot,
        acknowledgements: _,
    } = message;
    let msg_type = SENT_TYPES.into_iter().find(|&known| known as i32 == kind)?;
    let is_sound = term > 0
        && from > 0
        && (1..)
            .zip(&entries)
            .all(|(after, entry)| index.checked_add(after) == Some(entry.index));
    is_sound.then(|| Message {
        msg_type,
        from,
        to,
        term,
        log_term,
        index,
        commit,
        commit_term,
        reject,
        reject_hint,
        context: context.into(),
        entries: entries.into_iter().map(unpack_entry).collect(),
        snapshot: snapshot.map(|snapshot| unpack_snapshot(*snapshot)).into(),
        ..Message::default()
    })
}
