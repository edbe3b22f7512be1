//! The log's entries and Raft's messages as FlatBuffers. The `raft` crate's protobuf types are only
//! ever filled in field by field, so that its parser never sees bytes from a disk or a network.

use raft::prelude::{ConfState, Entry, EntryType, Message, MessageType, Snapshot};
use ringlane_schema::cluster::{RaftEntryT, RaftSnapshotT};
use ringlane_schema::peer::RaftMessageT;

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
