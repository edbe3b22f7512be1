//! The log's entries and Raft's messages as FlatBuffers. The `raft` crate's protobuf types are only
//! ever filled in field by field, so that its parser never sees bytes from a disk or a network.

use raft::prelude::{ConfState, Entry, EntryType, Message, MessageType, Snapshot};

use crate::cluster::Image;
use crate::schema::cluster::{ChangeT, RaftEntryT, RaftSnapshotT, RecordT, Records, RecordsT};
use crate::schema::peer::RaftMessageT;
use crate::schema::{to_bytes, verified};

/// Proposals are not among them: only the leader makes any.
const TRAVELLING: [MessageType; 10] = [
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

pub fn encode_changes(changes: Vec<ChangeT>) -> Vec<u8> {
    let records = changes
        .into_iter()
        .map(|change| RecordT { change })
        .collect();
    to_bytes(|builder| RecordsT { records }.pack(builder))
}

/// A new leader's first entry is empty.
pub fn decode_changes(bytes: &[u8]) -> Result<Vec<ChangeT>, String> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    Ok(verified::<Records>(bytes)?
        .records()
        .iter()
        .map(|record| record.unpack().change)
        .collect())
}

impl Image {
    pub fn encoded(&self) -> Vec<u8> {
        encode_changes(self.changes())
    }

    /// This node's view of an encoded image.
    pub fn restored(&self, encoded: &[u8], index: u64) -> Result<Self, String> {
        let mut image = Self::empty(self.node_id, self.layers.startup.clone());
        decode_changes(encoded)?
            .into_iter()
            .try_for_each(|change| image.apply(change, &mut Vec::new()))?;
        image.index = index;
        Ok(image)
    }
}

/// A change of role is kept in its entry's context, since `raft` fills the data with protobuf.
impl From<&Entry> for RaftEntryT {
    fn from(entry: &Entry) -> Self {
        let changes_role = entry.entry_type != EntryType::EntryNormal;
        let data = if changes_role {
            &entry.context
        } else {
            &entry.data
        };
        Self {
            term: entry.term,
            index: entry.index,
            changes_role,
            data: data.to_vec(),
        }
    }
}

impl From<RaftEntryT> for Entry {
    fn from(
        RaftEntryT {
            term,
            index,
            changes_role,
            data,
        }: RaftEntryT,
    ) -> Self {
        let entry = Self {
            term,
            index,
            ..Self::default()
        };
        match changes_role {
            true => Self {
                entry_type: EntryType::EntryConfChange,
                context: data.into(),
                ..entry
            },
            false => Self {
                data: data.into(),
                ..entry
            },
        }
    }
}

impl From<&Snapshot> for RaftSnapshotT {
    fn from(snapshot: &Snapshot) -> Self {
        let metadata = snapshot.get_metadata();
        let ConfState {
            voters, learners, ..
        } = metadata.get_conf_state().clone();
        Self {
            term: metadata.term,
            index: metadata.index,
            voters,
            learners,
            data: snapshot.data.to_vec(),
        }
    }
}

impl From<RaftSnapshotT> for Snapshot {
    fn from(
        RaftSnapshotT {
            term,
            index,
            voters,
            learners,
            data,
        }: RaftSnapshotT,
    ) -> Self {
        let mut snapshot = Self {
            data: data.into(),
            ..Self::default()
        };
        let metadata = snapshot.mut_metadata();
        (metadata.term, metadata.index) = (term, index);
        metadata.set_conf_state(ConfState::from((voters, learners)));
        snapshot
    }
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
        entries: message.entries.iter().map(RaftEntryT::from).collect(),
        snapshot: message
            .snapshot
            .as_ref()
            .map(|snapshot| Box::new(snapshot.into())),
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
    let msg_type = TRAVELLING.into_iter().find(|&known| known as i32 == kind)?;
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
        entries: entries.into_iter().map(Entry::from).collect(),
        snapshot: snapshot.map(|snapshot| (*snapshot).into()).into(),
        ..Message::default()
    })
}
