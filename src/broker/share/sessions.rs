//! Share sessions, each on the shard of the connection that last used it.
//!
//! As in Kafka, a session ends with its connection, and the member's records are then released.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use futures::future::join_all;
use ringlane_protocol::{ApiError, ErrorCode, TopicIdPartition};
use ringlane_runtime::Charge;

use super::{ShareMember, ShareMessage, SharePartitionManager};
use crate::shard::Message;

const SESSION_BYTES: usize = 512;
/// A partition's entry in the session, and in its share partition's list of delayed fetches.
const PARTITION_BYTES: usize = 192;

pub struct ShareSession {
    /// The share session epoch that the next request must have.
    epoch: i32,
    /// Each with whether its share partition has been confirmed since it was added.
    pub partitions: BTreeMap<TopicIdPartition, bool>,
    connection: u64,
    charge: Charge,
}

#[derive(Default)]
pub(super) struct Sessions {
    by_member: RefCell<HashMap<ShareMember, ShareSession>>,
    connections_seen: Cell<u64>,
}

impl Sessions {
    pub fn take(&self, member: &ShareMember) -> (Option<ShareSession>, usize) {
        let by_member = &mut *self.by_member.borrow_mut();
        (by_member.remove(member), by_member.len())
    }
}

/// One connection's sessions, which end when it is dropped.
pub struct ShareConnection {
    manager: Rc<SharePartitionManager>,
    number: u64,
    members: RefCell<HashSet<ShareMember>>,
}

impl SharePartitionManager {
    pub fn connect(self: &Rc<Self>) -> ShareConnection {
        let seen = &self.sessions.connections_seen;
        seen.update(|seen| seen + 1);
        ShareConnection {
            manager: self.clone(),
            number: seen.get(),
            members: RefCell::default(),
        }
    }
}

impl ShareConnection {
    fn sessions(&self) -> &RefCell<HashMap<ShareMember, ShareSession>> {
        &self.manager.sessions.by_member
    }

    /// Takes the member's session from whichever shard has it, and counts the node's others.
    async fn take_session(&self, member: &ShareMember) -> (Option<ShareSession>, usize) {
        let ask = |shard| {
            let message = |reply| Message::Share(ShareMessage::TakeSession(member.clone(), reply));
            self.manager.client.ask(shard, message)
        };
        let answers = join_all((0..self.manager.context.node.shards.len()).map(ask)).await;
        (answers.into_iter().flatten()).fold((None, 0), |(found, total), (session, others)| {
            (found.or(session), total + others)
        })
    }

    fn keep(&self, member: &ShareMember, mut session: ShareSession) {
        session.connection = self.number;
        self.sessions().borrow_mut().insert(member.clone(), session);
        let members = &mut *self.members.borrow_mut();
        // Sessions that have moved to other connections must not pile up.
        if members.len() == members.capacity() {
            members.retain(|member| self.sessions().borrow().contains_key(member));
        }
        members.insert(member.clone());
    }

    /// Replaces any session that the member has. The records that it has acquired stay locked.
    pub async fn open(&self, member: &ShareMember) -> Result<(), ApiError> {
        let (_, others) = self.take_session(member).await;
        let limit = self
            .manager
            .context
            .image()
            .settings
            .group_share_max_share_sessions;
        if others >= limit as usize {
            let message = format!("group.share.max.share.sessions is {limit}.");
            return Err(ApiError::new(
                ErrorCode::SHARE_SESSION_LIMIT_REACHED,
                message,
            ));
        }
        let session = ShareSession {
            epoch: 1,
            partitions: BTreeMap::new(),
            connection: self.number,
            charge: self.manager.context.pools.sessions.overdraw(0),
        };
        self.keep(member, session);
        Ok(())
    }

    /// Moves on to the session's next epoch. `None` is the last request, which any epoch may precede.
    pub async fn resume(&self, member: &ShareMember, epoch: Option<i32>) -> Result<(), ApiError> {
        let is_own = self.edit(member, |session| session.connection == self.number);
        if is_own != Some(true)
            && let (Some(session), _) = self.take_session(member).await
        {
            self.keep(member, session);
        }
        let advance = |session: &mut ShareSession| {
            if epoch.is_some_and(|epoch| epoch != session.epoch) {
                let message = format!("The share session expects epoch {}.", session.epoch);
                return Err(ApiError::new(
                    ErrorCode::INVALID_SHARE_SESSION_EPOCH,
                    message,
                ));
            }
            session.epoch = session.epoch.checked_add(1).unwrap_or(1);
            Ok(())
        };
        self.edit(member, advance)
            .unwrap_or_else(|| Err(not_found()))
    }

    /// `None` if the session has ended, or moved to another shard.
    pub fn edit<T>(
        &self,
        member: &ShareMember,
        edit: impl FnOnce(&mut ShareSession) -> T,
    ) -> Option<T> {
        self.sessions().borrow_mut().get_mut(member).map(edit)
    }

    /// Returns the session's partitions. If there is no memory for them, the session is closed.
    pub fn change_partitions(
        &self,
        member: &ShareMember,
        added: impl Iterator<Item = TopicIdPartition>,
        forgotten: impl Iterator<Item = TopicIdPartition>,
    ) -> Result<Vec<(TopicIdPartition, bool)>, ApiError> {
        let change = |session: &mut ShareSession| {
            for key in added {
                session.partitions.entry(key).or_default();
            }
            for key in forgotten {
                session.partitions.remove(&key);
            }
            let ids = member.group.len() + member.id.len();
            let bytes = SESSION_BYTES + ids + PARTITION_BYTES * session.partitions.len();
            session.charge.try_resize(bytes).then(|| {
                session
                    .partitions
                    .iter()
                    .map(|(key, it)| (*key, *it))
                    .collect()
            })
        };
        self.edit(member, change)
            .ok_or_else(not_found)?
            .ok_or_else(|| {
                self.close(member);
                let message = "The broker's memory for sessions is used up.";
                ApiError::new(ErrorCode::SHARE_SESSION_LIMIT_REACHED, message)
            })
    }

    /// Ends the session, and releases the member's records on this node.
    pub fn close(&self, member: &ShareMember) {
        self.members.borrow_mut().remove(member);
        self.sessions().borrow_mut().remove(member);
        for shard in 0..self.manager.context.node.shards.len() {
            let release = ShareMessage::Release(member.clone());
            self.manager.client.send(shard, Message::Share(release));
        }
    }
}

impl Drop for ShareConnection {
    fn drop(&mut self) {
        for member in self.members.take() {
            if self.edit(&member, |session| session.connection) == Some(self.number) {
                self.close(&member);
            }
        }
    }
}

fn not_found() -> ApiError {
    ApiError::new(
        ErrorCode::SHARE_SESSION_NOT_FOUND,
        "The member has no share session on this broker.",
    )
}
