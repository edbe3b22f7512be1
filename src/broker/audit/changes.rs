//! What each API that changes something puts in the audit log. Fields are picked one by one, so that none is a secret.

use std::collections::HashMap;

use ringlane_common::config::{Operation, Scope};
use ringlane_common::security::acl::{self, CLUSTER};
use ringlane_common::security::scram::Hash;
use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Request};
use serde_json::{Value, json};

use super::Change;
use crate::controller::ResourceType;

const HIDDEN: &str = "[hidden]";

/// A request that changes something.
pub trait Changes: Request {
    /// Whether the request is audited when a node sends it. It is not if the node passes it on, or sends it as part of
    /// a client's ordinary work.
    const IS_AUDITED_FROM_NODES: bool = true;

    /// What it is about to change. Nothing, if it only validates.
    fn planned(&self, image: &Image) -> Vec<Change>;

    /// What it has changed, or has failed to.
    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change>;
}

pub fn topic(name: &str) -> Change {
    Change::new("Topic", name)
}

fn group(name: &str) -> Change {
    Change::new("Group", name)
}

/// Gives each change the result for its resource, or else `otherwise` if that is an error.
pub fn by_resource(
    mut planned: Vec<Change>,
    results: impl Iterator<Item = Change>,
    otherwise: ErrorCode,
) -> Vec<Change> {
    let key = |it: &Change| (it.resource_type, it.resource_name.clone(), it.partition);
    let mut found = HashMap::new();
    for it in results {
        // Two resources can be shown by one name, and then it is not known which result is whose.
        found
            .entry(key(&it))
            .or_insert(it.result)
            .take_if(|other| Some(*other) != it.result);
    }
    for change in &mut planned {
        change.result = otherwise
            .is_error()
            .then_some(otherwise)
            .or(found.get(&key(change)).copied().flatten());
    }
    planned
}

fn by_name(planned: Vec<Change>, results: impl Iterator<Item = Change>) -> Vec<Change> {
    by_resource(planned, results, ErrorCode::NONE)
}

fn in_order(planned: Vec<Change>, mut codes: impl Iterator<Item = ErrorCode>) -> Vec<Change> {
    planned
        .into_iter()
        .map(|it| Change {
            result: codes.next(),
            ..it
        })
        .collect()
}

/// For a request that has one change, however many partitions it names: the first error, unless some part succeeded.
fn as_one(
    planned: Vec<Change>,
    whole: ErrorCode,
    parts: impl Iterator<Item = ErrorCode>,
) -> Vec<Change> {
    let best = parts
        .min_by_key(|it| it.is_error())
        .filter(|_| whole.is_ok())
        .unwrap_or(whole);
    in_order(planned, std::iter::repeat(best))
}

/// A value is shown only for a setting that could take it. Any other may be one of Kafka's that holds a password.
fn shown<'a>(scope: Option<Scope>, name: &str, value: Option<&'a str>) -> Option<&'a str> {
    value.map(|it| {
        if scope.is_some_and(|scope| scope.is_changeable(name.trim())) {
            it
        } else {
            HIDDEN
        }
    })
}

pub fn settings<'a>(
    scope: Option<Scope>,
    given: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> Value {
    given
        .map(|(name, value)| (name, shown(scope, name, value)))
        .collect()
}

fn config_resource(code: i8, name: &str) -> (Change, Option<Scope>) {
    match ResourceType::from_code(code) {
        Ok(ResourceType::Topic) => (topic(name), Some(Scope::Topic)),
        Ok(ResourceType::Group) => (group(name), Some(Scope::Group)),
        Ok(ResourceType::Broker) if name.is_empty() => {
            (Change::new("Cluster", CLUSTER), Some(Scope::Broker))
        }
        Ok(ResourceType::Broker) => (Change::new("Node", name), Some(Scope::Broker)),
        Err(_) => (Change::new("Unknown", name), None),
    }
}

fn config_results(planned: Vec<Change>, responses: &[AlterConfigsResourceResponse]) -> Vec<Change> {
    by_name(
        planned,
        responses.iter().map(|it| {
            config_resource(it.resource_type, &it.resource_name)
                .0
                .ended(it.error_code)
        }),
    )
}

fn unless(validate_only: bool, changes: impl Iterator<Item = Change>) -> Vec<Change> {
    changes.take_while(|_| !validate_only).collect()
}

/// A code that no ACL can have, such as a filter's for "any", gives null.
fn acl_change(
    [resource, pattern, operation, permission]: [i8; 4],
    [name, principal, host]: [Option<&str>; 3],
) -> Change {
    Change::new("Acl", name.unwrap_or_default()).with(json!({
        "resource_type": acl::Resource::from_code(resource).ok().map(acl::Resource::name),
        "pattern": acl::Pattern::from_code(pattern).ok().map(acl::Pattern::name),
        "operation": acl::Operation::from_code(operation).ok().map(acl::Operation::name),
        "permission": acl::Permission::from_code(permission).ok().map(acl::Permission::name),
        "principal": principal,
        "host": host,
    }))
}

pub fn acl(it: &AclCreation) -> Change {
    let codes = [
        it.resource_type,
        it.resource_pattern_type,
        it.operation,
        it.permission_type,
    ];
    acl_change(
        codes,
        [&it.resource_name, &it.principal, &it.host].map(|it| Some(&**it)),
    )
}

fn quota_entity(parts: &[EntityData]) -> Change {
    let name = |it: &EntityData| {
        format!(
            "{}={}",
            it.entity_type,
            it.entity_name.as_deref().unwrap_or("<default>")
        )
    };
    let mut names = Vec::from_iter(parts.iter().map(name));
    names.sort();
    Change::new("Quota", &names.join(","))
}

impl Changes for CreateTopicsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let change = |it: &CreatableTopic| {
            topic(&it.name).with(json!({
                "partitions": if it.assignments.is_empty() { it.num_partitions } else { it.assignments.len() as i32 },
                "replication_factor": it.assignments.first().map_or(it.replication_factor, |it| it.broker_ids.len() as i16),
                "settings": settings(Some(Scope::Topic), it.configs.iter().map(|it| (&*it.name, it.value.as_deref()))),
            }))
        };
        unless(self.validate_only, self.topics.iter().map(change))
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        by_name(
            planned,
            response
                .topics
                .iter()
                .map(|it| topic(&it.name).ended(it.error_code)),
        )
    }
}

impl Changes for CreatePartitionsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        unless(
            self.validate_only,
            self.topics
                .iter()
                .map(|it| topic(&it.name).with(json!({"partitions": it.count}))),
        )
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        by_name(
            planned,
            response
                .results
                .iter()
                .map(|it| topic(&it.name).ended(it.error_code)),
        )
    }
}

fn topic_or_id(name: Option<&str>, id: uuid::Uuid) -> Change {
    name.map_or_else(|| topic(&id.to_string()), topic)
}

impl Changes for DeleteTopicsRequest {
    fn planned(&self, image: &Image) -> Vec<Change> {
        let named = |it: &DeleteTopicState| {
            topic_or_id(
                it.name
                    .as_deref()
                    .or(image.topic_by_id(it.topic_id).map(|it| &*it.name)),
                it.topic_id,
            )
        };
        (self.topics.iter().map(named))
            .chain(self.topic_names.iter().map(|it| topic(it)))
            .collect()
    }

    fn made(_: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        (response.responses.iter())
            .map(|it| topic_or_id(it.name.as_deref(), it.topic_id).ended(it.error_code))
            .collect()
    }
}

impl Changes for DeleteRecordsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let changes = self.topics.iter().flat_map(|wanted| {
            let topic = topic(&wanted.name);
            (wanted.partitions.iter()).map(move |it| {
                topic
                    .in_partition(it.partition_index)
                    .with(json!({"offset": it.offset}))
            })
        });
        changes.collect()
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        in_order(
            planned,
            response
                .topics
                .iter()
                .flat_map(|it| &it.partitions)
                .map(|it| it.error_code),
        )
    }
}

impl Changes for AlterConfigsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let change = |it: &AlterConfigsResource| {
            let (change, scope) = config_resource(it.resource_type, &it.resource_name);
            change.with(json!({"settings": settings(scope, it.configs.iter().map(|it| (&*it.name, it.value.as_deref())))}))
        };
        unless(self.validate_only, self.resources.iter().map(change))
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        config_results(planned, &response.responses)
    }
}

impl Changes for IncrementalAlterConfigsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let change = |resource: &IncrementalAlterConfigsResource| {
            let ((change, scope), mut steps) = (
                config_resource(resource.resource_type, &resource.resource_name),
                json!({}),
            );
            for step in &resource.configs {
                let verb = Operation::from_code(step.config_operation)
                    .map_or("unknown".into(), |it| format!("{it:?}").to_lowercase());
                steps[verb][&step.name] = shown(scope, &step.name, step.value.as_deref()).into();
            }
            change.with(steps)
        };
        unless(self.validate_only, self.resources.iter().map(change))
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        config_results(planned, &response.responses)
    }
}

impl Changes for CreateAclsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        self.creations.iter().map(acl).collect()
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        in_order(planned, response.results.iter().map(|it| it.error_code))
    }
}

impl Changes for DeleteAclsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let filter = |it: &DeleteAclsFilter| {
            let codes = [
                it.resource_type_filter,
                it.pattern_type_filter,
                it.operation,
                it.permission_type,
            ];
            let texts = [
                &it.resource_name_filter,
                &it.principal_filter,
                &it.host_filter,
            ]
            .map(Option::as_deref);
            Change {
                resource_type: "AclFilter",
                ..acl_change(codes, texts)
            }
        };
        self.filters.iter().map(filter).collect()
    }

    /// Each filter, followed by the ACLs that it deleted.
    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        let deleted = |it: &DeleteAclsMatchingAcl| {
            let codes = [
                it.resource_type,
                it.pattern_type,
                it.operation,
                it.permission_type,
            ];
            acl_change(
                codes,
                [&it.resource_name, &it.principal, &it.host].map(|it| Some(&**it)),
            )
            .ended(it.error_code)
        };
        let filters = planned.into_iter().zip(&response.filter_results);
        let made = filters.flat_map(|(filter, it)| {
            [filter.ended(it.error_code)]
                .into_iter()
                .chain(it.matching_acls.iter().map(deleted))
        });
        made.collect()
    }
}

impl Changes for AlterUserScramCredentialsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let change = |name: &str, action: &str, code| {
            Change::new("User", name).with(json!({"action": action, "mechanism": Hash::from_code(code).map(|it| it.mechanism().name())}))
        };
        let deletions = self
            .deletions
            .iter()
            .map(|it| change(&it.name, "delete", it.mechanism));
        deletions
            .chain(
                self.upsertions
                    .iter()
                    .map(|it| change(&it.name, "set", it.mechanism)),
            )
            .collect()
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        by_name(
            planned,
            response
                .results
                .iter()
                .map(|it| Change::new("User", &it.user).ended(it.error_code)),
        )
    }
}

impl Changes for AlterClientQuotasRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let change = |it: &AlterQuotaEntry| {
            quota_entity(&it.entity).with(
                it.ops
                    .iter()
                    .map(|it| (&*it.key, (!it.remove).then_some(it.value)))
                    .collect(),
            )
        };
        unless(self.validate_only, self.entries.iter().map(change))
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        by_name(
            planned,
            response
                .entries
                .iter()
                .map(|it| quota_entity(&it.entity).ended(it.error_code)),
        )
    }
}

impl Changes for ElectLeadersRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let details =
            || json!({"election": if self.election_type == 0 { "preferred" } else { "unclean" }});
        let Some(topics) = &self.topic_partitions else {
            return vec![Change::new("Cluster", CLUSTER).with(details())];
        };
        let changes = topics.iter().flat_map(|wanted| {
            let topic = topic(&wanted.topic).with(details());
            wanted
                .partitions
                .iter()
                .map(move |&it| topic.in_partition(it))
        });
        changes.collect()
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        let results = response
            .replica_election_results
            .iter()
            .flat_map(|elected| {
                let topic = topic(&elected.topic);
                (elected.partition_result.iter())
                    .map(move |it| topic.in_partition(it.partition_id).ended(it.error_code))
            });
        match &planned[..] {
            [whole] if whole.partition.is_none() => {
                let each = results.map(|it| Change {
                    details: whole.details.clone(),
                    ..it
                });
                [whole.clone().ended(response.error_code)]
                    .into_iter()
                    .chain(each)
                    .collect()
            }
            _ => by_resource(planned, results, response.error_code),
        }
    }
}

impl Changes for AlterPartitionReassignmentsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let changes = self.topics.iter().flat_map(|wanted| {
            let topic = topic(&wanted.name);
            (wanted.partitions.iter()).map(move |it| {
                topic
                    .in_partition(it.partition_index)
                    .with(json!({"replicas": it.replicas}))
            })
        });
        changes.collect()
    }

    /// A request may name a partition twice, with different results.
    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        let codes = response
            .responses
            .iter()
            .flat_map(|it| &it.partitions)
            .map(|it| it.error_code);
        match response.error_code {
            ErrorCode::NONE => in_order(planned, codes),
            whole => in_order(planned, std::iter::repeat(whole)),
        }
    }
}

impl Changes for UnregisterBrokerRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        vec![
            Change::new("Node", &self.broker_id.to_string()).with(json!({"force": self.is_forced})),
        ]
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        in_order(planned, std::iter::once(response.error_code))
    }
}

impl Changes for AlterMirrorRequest {
    const IS_AUDITED_FROM_NODES: bool = false;

    fn planned(&self, _: &Image) -> Vec<Change> {
        let security = self
            .security
            .last()
            .map(|it| json!({"tls": it.has_tls, "mechanism": it.mechanism, "user": it.user}));
        vec![Change::new("Mirror", &self.name).with(json!({
            "action": (["create", "alter", "promote", "delete"].get(self.action as usize)),
            "source": self.bootstrap,
            "security": security,
        "registry": self.registry.last().map(|it| it.url.split('@').next_back()),
            "topic_pattern": self.topic_pattern,
            "group_pattern": self.group_pattern,
            "throttle": (self.throttle >= 0).then_some(self.throttle),
            "topics": self.topics,
            "force": self.force,
        }))]
    }

    /// A promotion that is still waiting may have done some of its steps.
    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        in_order(
            planned,
            response
                .waiting_for
                .is_none()
                .then_some(response.error_code)
                .into_iter(),
        )
    }
}

impl Changes for WriteTxnMarkersRequest {
    const IS_AUDITED_FROM_NODES: bool = false;

    fn planned(&self, _: &Image) -> Vec<Change> {
        let topics = self
            .markers
            .iter()
            .flat_map(|marker| marker.topics.iter().map(move |it| (marker, it)));
        let changes = topics.flat_map(|(marker, wanted)| {
            let topic = topic(&wanted.name).with(
                json!({"producer_id": marker.producer_id, "commit": marker.transaction_result}),
            );
            wanted
                .partition_indexes
                .iter()
                .map(move |&it| topic.in_partition(it))
        });
        changes.collect()
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        let partitions = response
            .markers
            .iter()
            .flat_map(|it| &it.topics)
            .flat_map(|it| &it.partitions);
        in_order(planned, partitions.map(|it| it.error_code))
    }
}

impl Changes for DeleteGroupsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        self.groups_names.iter().map(|it| group(it)).collect()
    }

    fn made(_: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        response
            .results
            .iter()
            .map(|it| group(&it.group_id).ended(it.error_code))
            .collect()
    }
}

impl Changes for OffsetDeleteRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let partitions = |topic: &OffsetDeleteRequestTopic| {
            Value::from_iter(topic.partitions.iter().map(|it| it.partition_index))
        };
        vec![group(&self.group_id).with(json!({"topics": Value::from_iter(self.topics.iter().map(|it| (&*it.name, partitions(it))))}))]
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        as_one(
            planned,
            response.error_code,
            response
                .topics
                .iter()
                .flat_map(|it| &it.partitions)
                .map(|it| it.error_code),
        )
    }
}

impl Changes for AlterShareGroupOffsetsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        let offsets = |topic: &AlterShareGroupOffsetsRequestTopic| {
            Value::from_iter(
                topic
                    .partitions
                    .iter()
                    .map(|it| (it.partition_index.to_string(), it.start_offset)),
            )
        };
        vec![group(&self.group_id).with(json!({"topics": Value::from_iter(self.topics.iter().map(|it| (&*it.topic_name, offsets(it))))}))]
    }

    /// The group is created even if every partition is refused. Those that are follow it.
    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        let refused = response.responses.iter().flat_map(|altered| {
            let (topic, refused) = (
                topic(&altered.topic_name),
                altered
                    .partitions
                    .iter()
                    .filter(|it| it.error_code.is_error()),
            );
            refused.map(move |it| topic.in_partition(it.partition_index).ended(it.error_code))
        });
        planned
            .into_iter()
            .map(|it| it.ended(response.error_code))
            .chain(refused)
            .collect()
    }
}

impl Changes for DeleteShareGroupOffsetsRequest {
    fn planned(&self, _: &Image) -> Vec<Change> {
        vec![group(&self.group_id).with(
            json!({"topics": Value::from_iter(self.topics.iter().map(|it| &*it.topic_name))}),
        )]
    }

    fn made(planned: Vec<Change>, response: &Self::Response) -> Vec<Change> {
        as_one(
            planned,
            response.error_code,
            response.responses.iter().map(|it| it.error_code),
        )
    }
}
