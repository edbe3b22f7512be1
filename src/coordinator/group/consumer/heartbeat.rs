//! ConsumerGroupHeartbeat, with which a member joins, stays and leaves.

use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ringlane_common::config::AssignorKind;
use ringlane_protocol::messages::{
    Assignment, ConsumerGroupHeartbeatRequest as Request,
    ConsumerGroupHeartbeatResponse as Response, TopicPartitions,
};
use ringlane_protocol::{ApiError, ErrorCode};

use crate::group::call::Call;
use crate::group::record::{GroupType, MemberMetadata, Name, Partitions, Record, WRONG_TYPE};
use crate::group::state::Timer;
use crate::group::subscription::Subscription;
use crate::group::update::GroupUpdate;
use crate::group::{embedded, limits};

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
/// The epoch of a static member that has left temporarily. It keeps its partitions until its session expires.
const LEAVING_STATIC: i32 = -2;
const UNCHANGED_TIMEOUT: i32 = -1;
/// A member learns that partitions were released only from a heartbeat, so one that waits gets a short
/// interval.
const WAITING_INTERVAL_MS: i32 = 500;

impl GroupUpdate<'_> {
    pub fn consumer_heartbeat(
        &mut self,
        call: &Call,
        request: &Request,
    ) -> Result<Response, ApiError> {
        validate_request(call.version, request)?;
        let assignor = request
            .server_assignor
            .as_deref()
            .map(|name| self.find_assignor(name))
            .transpose()?;
        let joining = request.member_epoch == JOINING;
        let is_consumer_group = match self.group.group_type() {
            GroupType::Consumer => true,
            GroupType::Classic => false,
            GroupType::Share => unreachable!("{WRONG_TYPE}"),
        };
        if !joining && !is_consumer_group {
            return Err(ApiError::new(
                ErrorCode::GROUP_ID_NOT_FOUND,
                format!("There is no consumer group {}.", self.id),
            ));
        }
        if request.member_epoch < JOINING {
            return self.consumer_leave(request);
        }
        let owned: Option<Partitions> = request.topic_partitions.as_ref().map(|topics| {
            topics
                .iter()
                .flat_map(|topic| {
                    topic
                        .partitions
                        .iter()
                        .map(|index| (topic.topic_id, *index))
                })
                .collect()
        });
        let (member, earlier) = match joining {
            true => self.admit(request)?,
            false => {
                let member = self
                    .group
                    .members
                    .identify(&request.member_id, request.instance_id.as_deref())?;
                self.check_epoch(&member, request.member_epoch, owned.as_ref())?;
                (member.clone(), Some(member))
            }
        };
        let mut member_metadata = self.updated_member_metadata(&member, call, request)?;
        member_metadata.assignor = assignor.or(member_metadata.assignor);
        self.check_room_for(&member_metadata, earlier.as_deref())?;
        if !is_consumer_group {
            self.upgrade()?;
        }

        let missed_a_reply = request.member_epoch != self.group.current_assignment(&member).epoch;
        let assignment_changed =
            self.update_consumer(&member, earlier, member_metadata, owned.as_ref());
        // Clients repeat every field after an error, when they may have missed an assignment.
        let is_full = request.rebalance_timeout_ms != UNCHANGED_TIMEOUT
            && names_a_subscription(request)
            && owned.is_some();
        Ok(self.heartbeat_response(&member, is_full || missed_a_reply || assignment_changed))
    }

    fn heartbeat_response(&self, member: &Name, with_assignment: bool) -> Response {
        let (metadata, current_assignment) =
            (self.group.metadata(), self.group.current_assignment(member));
        let mut interval_ms = self
            .context
            .metadata
            .group_settings(self.id)
            .consumer_heartbeat_interval_ms;
        if current_assignment.waiting || metadata.epoch != metadata.consumer().assignment_epoch {
            interval_ms = interval_ms.min(WAITING_INTERVAL_MS);
        }
        Response {
            member_id: Some(member.to_string()),
            member_epoch: current_assignment.epoch,
            heartbeat_interval_ms: interval_ms,
            assignment: with_assignment.then(|| Assignment {
                topic_partitions: embedded::by_topic(current_assignment.assigned.keys())
                    .into_iter()
                    .map(|(topic_id, partitions)| TopicPartitions {
                        topic_id,
                        partitions,
                    })
                    .collect(),
            }),
            ..Default::default()
        }
    }

    fn find_assignor(&self, name: &str) -> Result<AssignorKind, ApiError> {
        let allowed = &self.context.settings.group_consumer_assignors;
        AssignorKind::from_name(name)
            .filter(|assignor| allowed.contains(assignor))
            .ok_or_else(|| {
                let names: Vec<&str> = allowed.iter().map(|assignor| assignor.name()).collect();
                ApiError::new(
                    ErrorCode::UNSUPPORTED_ASSIGNOR,
                    format!("The assignor must be one of: {}.", names.join(", ")),
                )
            })
    }

    /// Returns the id of a joining member, and the id of the member that it replaces, which may be the same.
    fn admit(&mut self, request: &Request) -> Result<(Name, Option<Name>), ApiError> {
        let member: Name = match request.member_id.as_str() {
            "" => URL_SAFE_NO_PAD.encode(self.random_id()).into(),
            chosen => chosen.into(),
        };
        let earlier = self.find_replaced_member(&member, request.instance_id.as_deref())?;
        if let Some(static_member) = earlier
            .as_ref()
            .filter(|static_member| **static_member != member)
            && self
                .group
                .members
                .get(static_member)
                .is_some_and(|member_metadata| member_metadata.classic.is_none())
            && self.group.current_assignment(static_member).epoch != LEAVING_STATIC
        {
            return Err(ApiError::new(
                ErrorCode::UNRELEASED_INSTANCE_ID,
                format!("Member {static_member} still holds this instance id."),
            ));
        }
        Ok((member, earlier))
    }

    /// The previous epoch is accepted too, if the member only missed the response that bumped it.
    fn check_epoch(
        &self,
        member: &Name,
        epoch: i32,
        owned: Option<&Partitions>,
    ) -> Result<(), ApiError> {
        let current_assignment = self.group.current_assignment(member);
        let owns_no_more = || {
            owned.is_some_and(|owned| {
                owned
                    .iter()
                    .all(|partition| current_assignment.assigned.contains_key(partition))
            })
        };
        if epoch == current_assignment.epoch
            || (epoch == current_assignment.previous_epoch
                && current_assignment.epoch != LEAVING_STATIC
                && owns_no_more())
        {
            return Ok(());
        }
        let message = format!(
            "The member's epoch is {}, not {epoch}. It must give up its partitions and rejoin.",
            current_assignment.epoch
        );
        Err(ApiError::new(ErrorCode::FENCED_MEMBER_EPOCH, message))
    }

    /// A heartbeat leaves out what has not changed. A static member that has restarted has a new
    /// id, and so inherits no regular expression or assignor that it no longer asks for.
    fn updated_member_metadata(
        &self,
        member: &str,
        call: &Call,
        request: &Request,
    ) -> Result<MemberMetadata, ApiError> {
        let mut member_metadata = self.group.members.get(member).cloned().unwrap_or_default();
        member_metadata.instance_id = request.instance_id.clone().or(member_metadata.instance_id);
        member_metadata.rack_id = request.rack_id.clone().or(member_metadata.rack_id);
        (
            member_metadata.client_id,
            member_metadata.client_host,
            member_metadata.classic,
        ) = (call.client_id.clone(), call.host(), None);
        if request.rebalance_timeout_ms != UNCHANGED_TIMEOUT {
            member_metadata.rebalance_timeout_ms = request.rebalance_timeout_ms;
        }
        if names_a_subscription(request) {
            let before = member_metadata.subscription.unwrap_or_default();
            let regex = request.subscribed_topic_regex.as_deref().or(before.regex());
            let subscription = match &request.subscribed_topic_names {
                Some(names) => Subscription::new(names.iter().map(String::as_str), regex),
                None => Subscription::new(before.names(), regex),
            };
            if subscription != *before {
                self.check_regex(&subscription)?;
            }
            member_metadata.subscription = Some(Rc::new(subscription));
        }
        let regex = member_metadata
            .subscription
            .as_ref()
            .and_then(|it| it.regex());
        member_metadata.principal = regex.and_then(|_| call.principal.clone()).map(Rc::new);
        Ok(member_metadata)
    }

    fn check_regex(&self, subscription: &Subscription) -> Result<(), ApiError> {
        let cause = match subscription.regex().map(crate::pattern::check_regex) {
            Some(Err(cause)) => cause,
            Some(Ok(())) if !self.group.members.has_room_for_regex(subscription) => {
                format!(
                    "the group has {} different ones already",
                    limits::REGEXES_PER_GROUP
                )
            }
            _ => return Ok(()),
        };
        Err(ApiError::new(
            ErrorCode::INVALID_REGULAR_EXPRESSION,
            format!("The subscription's regular expression is refused: {cause}."),
        ))
    }

    fn consumer_leave(&mut self, request: &Request) -> Result<Response, ApiError> {
        let member = self
            .group
            .members
            .identify(&request.member_id, request.instance_id.as_deref())?;
        if request.member_epoch == LEAVING {
            self.remove_consumers(&[member]);
        } else {
            let mut current_assignment = self.group.current_assignment(&member).clone();
            current_assignment.epoch = LEAVING_STATIC;
            current_assignment.revoking.clear();
            self.group.timers.cancel(Timer::Rebalance(member.clone()));
            self.write(Record::CurrentAssignment(member, Some(current_assignment)));
        }
        Ok(Response {
            member_id: Some(request.member_id.clone()),
            member_epoch: request.member_epoch,
            ..Default::default()
        })
    }
}

fn names_a_subscription(request: &Request) -> bool {
    request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some()
}

fn validate_request(version: i16, request: &Request) -> Result<(), ApiError> {
    limits::check_member_ids(&request.member_id, request.instance_id.as_deref())?;
    let is_blank = |text: &str| text.trim().is_empty();
    let joining = request.member_epoch == JOINING;
    let name_bytes: usize = request
        .subscribed_topic_names
        .iter()
        .flatten()
        .map(|name| name.len() + 1)
        .sum();
    let checks = [
        // Only in version 0 does the coordinator choose the id.
        (
            is_blank(&request.member_id) && (version > 0 || !joining),
            "The member id is empty.",
        ),
        (
            request.instance_id.as_deref().is_some_and(is_blank),
            "The instance id is empty.",
        ),
        (
            request.rack_id.as_deref().is_some_and(is_blank),
            "The rack id is empty.",
        ),
        (
            joining && request.rebalance_timeout_ms == UNCHANGED_TIMEOUT,
            "A joining member must give a rebalance timeout.",
        ),
        (
            joining && !request.topic_partitions.as_ref().is_some_and(Vec::is_empty),
            "A joining member must give an empty list of partitions.",
        ),
        (
            joining && !names_a_subscription(request),
            "A joining member must give topic names or a regular expression.",
        ),
        (
            request.member_epoch == LEAVING_STATIC && request.instance_id.is_none(),
            "Only a member with an instance id can leave for a while.",
        ),
        (
            request.member_epoch < LEAVING_STATIC,
            "The member epoch is below -2.",
        ),
        (
            name_bytes > limits::MEMBER_BYTES,
            "The subscribed topic names take more than 1 MiB.",
        ),
    ];
    match checks.into_iter().find(|(found, _)| *found) {
        Some((_, message)) => Err(ApiError::new(ErrorCode::INVALID_REQUEST, message)),
        None => Ok(()),
    }
}
