//! JoinGroup: validating a join, and deciding whether it starts a rebalance.

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;
use ringlane_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use ringlane_protocol::{ApiError, ErrorCode};

use crate::CallId;
use crate::group::call::{Call, refused_join};
use crate::group::record::{
    ClassicMemberMetadata, ClassicState, GroupMetadata, GroupType, MemberMetadata, Name, Record,
    WRONG_TYPE,
};
use crate::group::state::Timer;
use crate::group::subscription::Subscription;
use crate::group::update::GroupUpdate;
use crate::group::{embedded, limits};

/// From this version a new member must rejoin with an id that it is given (KIP-394), so that its retries do
/// not each add a member.
const ID_REQUIRED_VERSION: i16 = 4;
const SKIP_ASSIGNMENT_VERSION: i16 = 9;
/// How much of a client or instance id goes into a member id.
const ID_PREFIX_BYTES: usize = 255;

impl GroupUpdate<'_> {
    /// `None` means that the response is delayed, and is sent later under `call_id`.
    pub fn join(
        &mut self,
        call_id: CallId,
        call: &Call,
        request: &JoinGroupRequest,
    ) -> Result<Option<JoinGroupResponse>, ApiError> {
        let settings = self.context.settings;
        if !(settings.group_min_session_timeout_ms..=settings.group_max_session_timeout_ms)
            .contains(&request.session_timeout_ms)
        {
            return Err(ErrorCode::INVALID_SESSION_TIMEOUT.into());
        }
        let member_metadata = member_metadata_of(call, request)?;
        let starts_anew = match self.group.group_type() {
            GroupType::Classic => !self.group.exists(),
            GroupType::Consumer if self.group.members.is_empty() => true,
            GroupType::Consumer => {
                return self
                    .join_consumer_group(call, request, member_metadata)
                    .map(Some);
            }
            GroupType::Share => unreachable!("{WRONG_TYPE}"),
        };
        let instance_id = request.group_instance_id.as_deref();
        let is_new = request.member_id.is_empty();
        if !is_new && !self.group.exists() {
            return Err(ErrorCode::UNKNOWN_MEMBER_ID.into());
        }
        self.check_protocols(&request.protocol_type, &member_metadata)?;
        let is_pending = instance_id.is_none()
            && self
                .group
                .classic
                .pending_members
                .contains(&*request.member_id);
        let known = match is_new || is_pending {
            true => self.group.members.static_member(instance_id),
            false => Some(
                self.group
                    .members
                    .identify(&request.member_id, instance_id)?,
            ),
        };
        if !self.has_room_for_member(known.as_deref()) {
            if self.remove_classic(&known.unwrap_or_else(|| request.member_id.as_str().into())) {
                self.rebalance();
            }
            return Ok(Some(refused_join("", ErrorCode::GROUP_MAX_SIZE_REACHED)));
        }
        self.check_room_for(&member_metadata, known.as_deref())?;

        if starts_anew {
            self.edit_metadata(|metadata| {
                *metadata = GroupMetadata {
                    empty_since_ms: metadata.empty_since_ms,
                    ..GroupMetadata::SIMPLE
                }
            });
        }
        let member = self.member_id_for(call, request);
        Ok(match known {
            Some(earlier) if is_new => {
                self.replace_static(call_id, call.version, &earlier, member, member_metadata)
            }
            Some(_) => self.rejoin(call_id, member, member_metadata),
            None if Self::must_rejoin_with_id(call, request) => {
                self.group.classic.pending_members.insert(member.clone());
                self.set_timer(Timer::Session(member.clone()), request.session_timeout_ms);
                Some(refused_join(&member, ErrorCode::MEMBER_ID_REQUIRED))
            }
            None => {
                self.group.classic.pending_members.remove(&member);
                if let Some(delay) = &mut self.group.classic.initial_delay {
                    delay.saw_new_member = true;
                }
                self.edit_metadata(|metadata| {
                    metadata.protocol_type.clone_from(&request.protocol_type)
                });
                self.write_member_metadata(&member, member_metadata);
                self.await_generation(call_id, member)
            }
        })
    }

    pub fn must_rejoin_with_id(call: &Call, request: &JoinGroupRequest) -> bool {
        request.member_id.is_empty()
            && request.group_instance_id.is_none()
            && call.version >= ID_REQUIRED_VERSION
    }

    pub fn member_id_for(&mut self, call: &Call, request: &JoinGroupRequest) -> Name {
        if !request.member_id.is_empty() {
            return request.member_id.as_str().into();
        }
        let prefix = request
            .group_instance_id
            .as_ref()
            .unwrap_or(&call.client_id);
        format!(
            "{}-{}",
            &prefix[..prefix.floor_char_boundary(ID_PREFIX_BYTES)],
            self.random_id()
        )
        .into()
    }

    /// Ensures that the members of a group always have a protocol in common.
    pub fn check_protocols(
        &self,
        protocol_type: &str,
        member_metadata: &MemberMetadata,
    ) -> Result<(), ApiError> {
        let members = &self.group.members;
        let type_fits = match members.is_empty() {
            true => !protocol_type.is_empty(),
            false => protocol_type == self.group.metadata().protocol_type,
        };
        if !type_fits
            || !member_metadata
                .protocols()
                .iter()
                .any(|(name, _)| members.all_offer(name))
        {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.into());
        }
        Ok(())
    }

    /// During a rebalance only members that have rejoined count towards `group.max.size`, since the others
    /// may never return.
    fn has_room_for_member(&self, member: Option<&str>) -> bool {
        let max_size = self.context.settings.group_max_size as usize;
        let joins = &self.group.classic.joins;
        match self.group.metadata().classic_state() {
            Some(ClassicState::PreparingRebalance) => {
                member.is_some_and(|id| joins.contains_key(id)) || joins.len() < max_size
            }
            _ => member.is_some() || self.group.members.len() < max_size,
        }
    }

    fn rejoin(
        &mut self,
        call_id: CallId,
        member: Name,
        mut member_metadata: MemberMetadata,
    ) -> Option<JoinGroupResponse> {
        let earlier = self.group.members.get(&member)?;
        let unchanged = earlier.protocols() == member_metadata.protocols();
        member_metadata.instance_id.clone_from(&earlier.instance_id);
        let metadata = self.group.metadata();
        // An unchanged rejoin is a retry after a lost response, except from the leader of a stable group,
        // which rejoins to trigger a rebalance when the topics have changed.
        let lost_its_reply = match metadata.classic().state {
            ClassicState::CompletingRebalance => unchanged,
            ClassicState::Stable => unchanged && *metadata.classic().leader != *member,
            _ => false,
        };
        if lost_its_reply {
            self.renew_session(&member);
            return Some(self.join_response(&member));
        }
        self.write_member_metadata(&member, member_metadata);
        self.await_generation(call_id, member)
    }

    /// A restarted static member (KIP-345) replaces its earlier member id and keeps the assignment, without a
    /// rebalance if the group is stable.
    fn replace_static(
        &mut self,
        call_id: CallId,
        version: i16,
        earlier: &Name,
        member: Name,
        member_metadata: MemberMetadata,
    ) -> Option<JoinGroupResponse> {
        let assignment = self.group.classic_assignment(earlier).cloned();
        let was_leader = *self.group.metadata().classic().leader == **earlier;
        self.refuse_waiting(earlier, ErrorCode::FENCED_INSTANCE_ID);
        self.remove_classic(earlier);
        self.write_member_metadata(&member, member_metadata);
        if assignment.is_some() {
            self.write(Record::ClassicAssignment(member.clone(), assignment));
        }
        if was_leader {
            self.edit_metadata(|metadata| metadata.classic_mut().leader = member.to_string());
        }
        let metadata = self.group.metadata();
        if metadata.classic().state != ClassicState::Stable
            || self.group.members.elect_protocol() != metadata.classic().protocol_name
        {
            return self.await_generation(call_id, member);
        }
        self.renew_session(&member);
        let mut response = self.join_response(&member);
        if was_leader && version >= SKIP_ASSIGNMENT_VERSION {
            response.skip_assignment = true;
        } else if was_leader {
            // A client without `skip_assignment` (KIP-814) would compute an assignment that the stable group
            // ignores, so it is not told that it is the leader.
            response.leader = earlier.to_string();
            response.members.clear();
        }
        Some(response)
    }

    fn await_generation(&mut self, call_id: CallId, member: Name) -> Option<JoinGroupResponse> {
        self.refuse_waiting(&member, ErrorCode::REBALANCE_IN_PROGRESS);
        self.renew_session(&member);
        let joins = &mut self.group.classic.joins;
        joins.insert(member, (joins.len(), call_id));
        self.rebalance();
        None
    }
}

fn member_metadata_of(call: &Call, request: &JoinGroupRequest) -> Result<MemberMetadata, ApiError> {
    limits::check_member_ids(&request.member_id, request.group_instance_id.as_deref())?;
    let bytes: usize = request
        .protocols
        .iter()
        .map(|protocol| protocol.name.len() + protocol.metadata.len())
        .sum();
    if request.protocols.len() > limits::PROTOCOLS || bytes > limits::MEMBER_BYTES {
        return Err(ErrorCode::MESSAGE_TOO_LARGE.into());
    }
    let mut seen = BTreeSet::new();
    let distinct = request
        .protocols
        .iter()
        .filter(|protocol| seen.insert(&protocol.name));
    let mut member_metadata = MemberMetadata {
        instance_id: request.group_instance_id.clone(),
        client_id: call.client_id.clone(),
        client_host: call.host(),
        rebalance_timeout_ms: if call.version == 0 {
            request.session_timeout_ms
        } else {
            request.rebalance_timeout_ms
        },
        classic: Some(ClassicMemberMetadata {
            session_timeout_ms: request.session_timeout_ms,
            // Copied, so as not to keep the buffer that the request arrived in.
            protocols: distinct
                .map(|protocol| {
                    (
                        protocol.name.clone(),
                        Bytes::copy_from_slice(&protocol.metadata),
                    )
                })
                .collect(),
        }),
        ..MemberMetadata::default()
    };
    if request.protocol_type == embedded::CONSUMER
        && let Some((_, subscription)) = embedded::subscription(&member_metadata)
    {
        member_metadata.rack_id = subscription.rack_id.filter(|rack| !rack.is_empty());
        let names = subscription.topics.iter().map(String::as_str);
        member_metadata.subscription = Some(Rc::new(Subscription::new(names, None)));
    }
    Ok(member_metadata)
}
