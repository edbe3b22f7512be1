//! A connection's state for share sessions (KIP-932). The sessions themselves belong to the shard.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_coordinator::MAX_ID_BYTES;
use ringlane_protocol::ApiError;
use uuid::Uuid;

use super::invalid;
use crate::server::request_context::RequestContext;
use crate::share::{ShareConnection, ShareMember};

pub(super) const INITIAL_EPOCH: i32 = 0;
pub(super) const FINAL_EPOCH: i32 = -1;

#[derive(Default)]
pub(in crate::server) struct ConnectionShareSessions {
    /// Created by the connection's first share request.
    sessions: RefCell<Option<Rc<ShareConnection>>>,
    /// The topics that the session has named, and whether the client could read each at the time.
    pub(super) readable: RefCell<BTreeMap<Uuid, bool>>,
}

impl ConnectionShareSessions {
    pub fn is_used(&self) -> bool {
        self.sessions.borrow().is_some()
    }
}

pub(super) fn sessions_of(context: &RequestContext) -> Rc<ShareConnection> {
    let sessions = &mut *context.connection.share_sessions.sessions.borrow_mut();
    (sessions.get_or_insert_with(|| Rc::new(ShareConnection::new(context.shard())))).clone()
}

pub(super) fn validate_member(
    group: Option<String>,
    id: Option<String>,
) -> Result<ShareMember, ApiError> {
    let checked = |id: Option<String>| id.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    match (checked(group), checked(id)) {
        (Some(group), Some(id)) => Ok(ShareMember {
            group: group.into(),
            id: id.into(),
        }),
        _ => Err(invalid(&format!(
            "The group id and the member id must have 1 to {MAX_ID_BYTES} bytes."
        ))),
    }
}
