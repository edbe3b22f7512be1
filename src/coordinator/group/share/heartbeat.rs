//! ShareGroupHeartbeat, with which a member joins, stays and leaves.

use std::rc::Rc;

use ringlane_protocol::messages::{
    Assignment, ShareGroupHeartbeatRequest as Request, ShareGroupHeartbeatResponse as Response,
    TopicPartitions,
};
use ringlane_protocol::{ApiError, ErrorCode};

use crate::group::call::Call;
use crate::group::limits;
use crate::group::record::{CurrentAssignment, MemberMetadata, Name, Record};
use crate::group::subscription::Subscription;
use crate::group::update::GroupUpdate;

const JOINING: i32 = 0;
const LEAVING: i32 = -1;

impl GroupUpdate<'_> {
    pub fn share_heartbeat(
        &mut self,
        call: &Call,
        request: &Request,
    ) -> Result<Response, ApiError> {
        validate_request(request)?;
        self.check_share(request.member_epoch == JOINING)?;
        let mut response = Response {
            member_id: Some(request.member_id.clone()),
            member_epoch: request.member_epoch,
            ..Default::default()
        };
        let member = self.share_member(request)?;
        if request.member_epoch == LEAVING {
            self.remove_share_member(&member);
            return Ok(response);
        }
        let settings = self.context.metadata.group_settings(self.id);
        let before = self.group.members.get(&member).cloned();
        let member_metadata =
            updated_member_metadata(before.clone().unwrap_or_default(), call, request);
        let resubscribed = before.is_none_or(|it| it.subscription != member_metadata.subscription);
        if resubscribed {
            check_not_dead_letter_topic(
                &member_metadata,
                &settings.errors_deadletterqueue_topic_name,
            )?;
        }
        self.check_room_for(&member_metadata, Some(&member))?;

        self.create_share_group();
        self.write_member_metadata(&member, member_metadata);
        self.renew_session(&member);
        let version = self.common.topics_version;
        if resubscribed || self.group.share.topics_version != Some(version) {
            let topics_hash = self.topics_hash();
            if resubscribed || topics_hash != self.group.metadata().share().topics_hash {
                self.edit_metadata(|metadata| {
                    metadata.bump_epoch();
                    metadata.share_mut().topics_hash = topics_hash;
                });
            }
            self.group.share.topics_version = self.create_share_partitions().then_some(version);
        }
        let (epoch, previous_epoch) = (
            self.group.metadata().epoch,
            self.group.current_assignment(&member).epoch,
        );
        if epoch != previous_epoch {
            let current_assignment = CurrentAssignment {
                epoch,
                previous_epoch,
                ..CurrentAssignment::default()
            };
            self.write(Record::CurrentAssignment(
                member.clone(),
                Some(current_assignment),
            ));
        }
        if epoch != request.member_epoch || request.subscribed_topic_names.is_some() {
            let whole = |&(topic_id, count): &(_, i32)| TopicPartitions {
                topic_id,
                partitions: (0..count).collect(),
            };
            response.assignment = Some(Assignment {
                topic_partitions: self.topics_of(&member).iter().map(whole).collect(),
            });
        }
        response.member_epoch = epoch;
        response.heartbeat_interval_ms = settings.share_heartbeat_interval_ms;
        Ok(response)
    }

    fn share_member(&self, request: &Request) -> Result<Name, ApiError> {
        let (members, max_size) = (
            &self.group.members,
            self.context.settings.group_share_max_size,
        );
        let current_assignment = self.group.current_assignment(&request.member_id);
        match (
            request.member_epoch,
            members.identify(&request.member_id, None),
        ) {
            (JOINING, Err(_)) if members.len() >= max_size as usize => Err(ApiError::new(
                ErrorCode::GROUP_MAX_SIZE_REACHED,
                format!("The group is full: group.share.max.size is {max_size}."),
            )),
            (JOINING, Err(_)) => Ok(request.member_id.as_str().into()),
            // A member that missed a response sends its previous epoch.
            (epoch @ 1.., Ok(_))
                if epoch != current_assignment.epoch
                    && epoch != current_assignment.previous_epoch =>
            {
                Err(ApiError::new(
                    ErrorCode::FENCED_MEMBER_EPOCH,
                    format!(
                        "The member's epoch is {}, not {epoch}. It must rejoin.",
                        current_assignment.epoch
                    ),
                ))
            }
            (_, found) => found,
        }
    }

    /// The member's acquired records are released when its share sessions close or their locks expire.
    pub fn remove_share_member(&mut self, member: &Name) {
        self.delete_member(member);
        let (topics_hash, now_ms) = (self.topics_hash(), self.context.retention_start_ms());
        let is_empty = self.group.members.is_empty();
        self.edit_metadata(|metadata| {
            metadata.bump_epoch();
            metadata.share_mut().topics_hash = topics_hash;
            if is_empty {
                metadata.empty_since_ms = now_ms;
            }
        });
    }
}

/// A heartbeat leaves out what has not changed.
fn updated_member_metadata(
    mut member_metadata: MemberMetadata,
    call: &Call,
    request: &Request,
) -> MemberMetadata {
    member_metadata.rack_id = request.rack_id.clone().or(member_metadata.rack_id);
    (member_metadata.client_id, member_metadata.client_host) =
        (call.client_id.clone(), call.host());
    if let Some(names) = &request.subscribed_topic_names {
        let names = names.iter().map(String::as_str);
        member_metadata.subscription = Some(Rc::new(Subscription::new(names, None)));
    }
    member_metadata
}

fn check_not_dead_letter_topic(
    member_metadata: &MemberMetadata,
    dead_letters: &str,
) -> Result<(), ApiError> {
    let mut names = member_metadata
        .subscription
        .iter()
        .flat_map(|it| it.names());
    if !dead_letters.is_empty() && names.any(|name| name == dead_letters) {
        return Err(ApiError::new(
            ErrorCode::INVALID_REQUEST,
            format!(
                "{dead_letters} is this group's dead-letter topic, so its failures would come back for ever. Read it with another group."
            ),
        ));
    }
    Ok(())
}

fn validate_request(request: &Request) -> Result<(), ApiError> {
    limits::check_member_ids(&request.member_id, None)?;
    let is_blank = |text: &str| text.trim().is_empty();
    let names = request
        .subscribed_topic_names
        .as_deref()
        .unwrap_or_default();
    let message = if is_blank(&request.member_id) {
        "The member id is empty."
    } else if request.rack_id.as_deref().is_some_and(is_blank) {
        "The rack id is empty."
    } else if request.member_epoch < LEAVING {
        "The member epoch is below -1."
    } else if request.member_epoch == JOINING && names.is_empty() {
        "A joining member must give topic names."
    } else if names.iter().map(|name| name.len() + 1).sum::<usize>() > limits::MEMBER_BYTES {
        "The subscribed topic names take more than 1 MiB."
    } else {
        return Ok(());
    };
    Err(ApiError::new(ErrorCode::INVALID_REQUEST, message))
}
