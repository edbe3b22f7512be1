//! Mirrors: their records, the topics and ACLs that they follow, and promotion. Every request may be repeated.

use std::collections::BTreeSet;

use ringlane_common::config::Overrides;
use ringlane_common::security::acl::Acl;
use ringlane_metadata::{is_internal, settings_record};
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch};
use ringlane_schema::cluster::{
    AdvanceMirrorT, ConfigResource, FollowTopicT, MetadataRecordT, MirrorAclsT, MirrorRegistryT,
    MirrorRemovalT, MirrorSourceT, MirrorState, MirrorT, MirroredTopicT, PutMirrorT, SealedTopicT,
    TopicT,
};
use uuid::Uuid;

use super::topics::{PARTITIONS_PER_REQUEST, new_topic_id};
use super::{Begun, ControllerResponse, Draft, Steps, done, malformed};

const MAX_MIRRORS: usize = 32;

type Decided = Result<ControllerResponse, ApiError>;

impl Draft {
    fn active_mirror(&self, name: &str) -> Result<&MirrorT, ApiError> {
        match self.image.mirrors.by_name.get(name) {
            None => Err(malformed(format!("There is no mirror {name}."))),
            Some(it) if it.is_promoted => {
                Err(malformed(format!("Mirror {name} has been promoted.")))
            }
            Some(it) => Ok(it),
        }
    }

    pub(super) fn put_mirror(&mut self, PutMirrorT { mirror, is_new }: PutMirrorT) -> Decided {
        self.require_version_2("A mirror")?;
        self.check_not_restoring()?;
        let mirrors = &self.image.mirrors.by_name;
        match mirrors.get(&mirror.name) {
            Some(same) if **same == *mirror => return Ok(done()),
            Some(_) if is_new => {
                return Err(malformed(format!("Mirror {} already exists.", mirror.name)));
            }
            None if is_new && mirrors.len() >= MAX_MIRRORS => {
                return Err(malformed(format!(
                    "A cluster has at most {MAX_MIRRORS} mirrors."
                )));
            }
            None if is_new => self.check_memory()?,
            _ => drop(self.active_mirror(&mirror.name)?),
        }
        self.write(MetadataRecordT::Mirror(mirror));
        Ok(done())
    }

    pub(super) fn remove_mirror(&mut self, removal: Box<MirrorRemovalT>) -> Decided {
        let (name, topics) = (&removal.name, self.image.topics_of_mirror(&removal.name));
        if let left @ 1.. = topics
            .iter()
            .filter(|(_, it)| it.state != MirrorState::Promoted)
            .count()
        {
            return Err(malformed(format!(
                "Mirror {name} still copies {left} topic(s). Promote it first, or give --force to keep them as they are now."
            )));
        } else if self.image.mirrors.by_name.contains_key(name) {
            self.write(MetadataRecordT::MirrorRemoval(removal));
        }
        Ok(done())
    }

    /// An ACL that was here already is not the mirror's to remove.
    pub(super) fn follow_acls(&mut self, MirrorAclsT { mirror, acls }: MirrorAclsT) -> Decided {
        self.active_mirror(&mirror)?;
        let parse = |acls: Vec<_>| {
            acls.into_iter()
                .map(Acl::from_record)
                .collect::<Result<BTreeSet<_>, _>>()
                .map_err(malformed)
        };
        let before = parse(
            self.image
                .mirrors
                .acls
                .get(&mirror)
                .map(|it| it.acls.clone())
                .unwrap_or_default(),
        )?;
        let wanted = parse(acls)?;
        let (mut added, mut outcome) = (&before & &wanted, Ok(()));
        // Denials come first, so that a failure leaves nothing open that they would close.
        let mut missing = Vec::from_iter(wanted.iter().filter(|it| !self.image.acls.contains(it)));
        missing.sort_by_key(|it| it.permission as i8);
        for acl in missing {
            outcome = self.create_acl(acl.codes());
            if outcome.is_err() {
                break;
            }
            added.insert(acl.clone());
        }
        for acl in before.difference(&wanted) {
            if outcome.is_err() {
                added.insert(acl.clone());
            } else if self.image.acls.contains(acl) {
                self.write(MetadataRecordT::Acl(Box::new(acl.record(true))));
            }
        }
        if added != before {
            let acls = added.iter().map(|it| it.record(false)).collect();
            self.write(MetadataRecordT::MirrorAcls(Box::new(MirrorAclsT {
                mirror,
                acls,
            })));
        }
        outcome.map(|()| done())
    }

    pub(super) fn follow_topic(&mut self, wanted: FollowTopicT) -> Decided {
        self.active_mirror(&wanted.mirror)?;
        let (name, topic) = (&wanted.name, self.image.topic(&wanted.name).cloned());
        let known = topic
            .as_ref()
            .and_then(|it| self.image.mirrors.topics.get(&it.id))
            .filter(|it| it.mirror == wanted.mirror || it.state != MirrorState::Promoted);
        let is_new = known.is_none();
        match (&topic, known) {
            _ if is_internal(name) || wanted.partitions == 0 => {
                return Err(malformed("It cannot be mirrored."));
            }
            (None, _) => self.check_name_is_free(name)?,
            (_, Some(it))
                if (&it.mirror, &it.source_id, it.state)
                    == (&wanted.mirror, &wanted.source_id, MirrorState::Following) => {}
            (Some(topic), None) if wanted.empty_topic == Some(topic.id.into()) => {}
            _ => {
                return Err(ApiError::new(
                    ErrorCode::TOPIC_ALREADY_EXISTS,
                    "Another topic here has its name.",
                ));
            }
        }
        let overrides: Overrides = wanted
            .settings
            .iter()
            .map(|it| (&it.name, &it.value))
            .collect();
        let has_news = topic
            .as_ref()
            .map_or(!overrides.is_empty(), |it| *it.overrides != overrides);
        if has_news {
            self.check_topic_settings(name, &overrides)?;
            self.check_memory()?;
        }
        let present = topic.as_ref().map_or(0, |it| it.partitions.len());
        let added = (wanted.partitions as usize)
            .saturating_sub(present)
            .min(PARTITIONS_PER_REQUEST);
        let replicas = topic.as_ref().map_or(
            self.image.settings.default_replication_factor as usize,
            |it| it.partitions[0].replication_factor(),
        );
        let assignment = match added {
            0 => Vec::new(),
            _ => self.place(topic.as_deref(), added, replicas)?,
        };
        self.check_capacity(&assignment)?;

        let id = topic.as_ref().map_or_else(new_topic_id, |it| it.id);
        if topic.is_none() {
            self.write(MetadataRecordT::Topic(Box::new(TopicT {
                id: id.into(),
                name: name.clone(),
            })));
        }
        if has_news {
            self.write(settings_record(ConfigResource::Topic, name, &overrides));
        }
        if is_new {
            self.write(MetadataRecordT::MirroredTopic(Box::new(MirroredTopicT {
                id: id.into(),
                first_leader_epoch: LeaderEpoch(wanted.leader_epoch).first_mirrored_above().0,
                mirror: wanted.mirror,
                source_id: wanted.source_id,
                state: MirrorState::Following,
            })));
        }
        self.add_partitions(id, present as i32, assignment, LeaderEpoch::ZERO);
        Ok(done())
    }

    /// A promoted topic's partitions get epochs of their own as they are reconciled, which makes them writable.
    pub(super) fn advance_mirror(
        &mut self,
        AdvanceMirrorT {
            mirror,
            state,
            topics,
            is_whole,
        }: AdvanceMirrorT,
    ) -> Begun {
        if is_whole && let Ok(before) = self.active_mirror(&mirror) {
            let source = Box::new(MirrorSourceT {
                key: None,
                password: None,
                ..(*before.source).clone()
            });
            let promoted = MirrorT {
                source,
                is_promoted: true,
                registry: before.registry.as_ref().map(|it| {
                    Box::new(MirrorRegistryT {
                        user_info: None,
                        ..(**it).clone()
                    })
                }),
                ..before.clone()
            };
            self.write(MetadataRecordT::Mirror(Box::new(promoted)));
        }
        let advance = move |draft: &mut Self, (): &mut (), SealedTopicT { id, leader_epochs }| {
            let id = Uuid::from(&id);
            let (Some(topic), Some(before)) = (
                draft.image.topic_by_id(id),
                draft.image.mirrors.of_topic(id),
            ) else {
                return;
            };
            // A later leader may have had records that the one that was asked lacked.
            let is_sealed = || {
                topic
                    .partitions
                    .iter()
                    .map(|it| it.leader_epoch.0)
                    .eq(leader_epochs.iter().copied())
            };
            let is_due = match before.state {
                MirrorState::Following => state == MirrorState::Sealing,
                _ => state == MirrorState::Promoted && is_sealed(),
            };
            if is_due && before.mirror == mirror {
                draft.write(MetadataRecordT::MirroredTopic(Box::new(MirroredTopicT {
                    state,
                    ..MirroredTopicT::clone(before)
                })));
            }
        };
        Ok(Steps::fold(topics, (), advance).map(|()| done()))
    }
}
