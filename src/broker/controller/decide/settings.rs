//! AlterConfigs and IncrementalAlterConfigs (KIP-339), for topics, groups and brokers.

use ringlane_common::config::{BackoffMode, GroupSettings, Layers, Operation, Overrides, Scope};
use ringlane_metadata::{Image, is_internal, settings_record};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, NodeId};
use ringlane_schema::cluster::ConfigResource;

use super::reserved_topics::refuse_reserved;
use super::{ApiError, Draft, Steps, check_topic_name, into_distinct, malformed, refuse_repeated};

/// A group can have settings before it exists, so the number of such groups has a limit of its own.
const MAX_GROUPS_WITH_SETTINGS: usize = 10_000;
const MAX_GROUP_ID_BYTES: usize = 1024;
/// For all the names and values of one topic, group or broker.
const MAX_SETTINGS_BYTES: usize = 64 << 10;

/// What Kafka's requests can ask the settings of. `as i8` gives the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ResourceType {
    Topic = 2,
    Broker = 4,
    Group = 32,
}

impl ResourceType {
    pub const ALL: [Self; 3] = [Self::Topic, Self::Broker, Self::Group];

    pub fn from_code(code: i8) -> Result<Self, ApiError> {
        let known = Self::ALL.into_iter().find(|&kind| kind as i8 == code);
        known.ok_or_else(|| malformed(format!("Resource type {code} is not supported: only topics, brokers and groups have settings.")))
    }
}

fn given_bytes(overrides: &Overrides) -> usize {
    (overrides
        .iter()
        .map(|(name, value)| name.len() + value.len()))
    .sum()
}

fn node_id(name: &str) -> Result<NodeId, ApiError> {
    name.parse().map(NodeId).map_err(|_| {
        malformed("A broker is named by its id, or by the empty string for all brokers.")
    })
}

/// Only a broker itself knows the settings that it was started with.
pub fn names_this_node(image: &Image, name: &str) -> Result<(), ApiError> {
    match node_id(name)? {
        node if node == image.node_id => Ok(()),
        node => Err(malformed(format!(
            "This is broker {}, not broker {node}.",
            image.node_id
        ))),
    }
}

fn check_share_settings(image: &Image, settings: &GroupSettings) -> Result<(), ApiError> {
    let (topic, prefix) = (
        &settings.errors_deadletterqueue_topic_name,
        &image.settings.errors_deadletterqueue_topic_name_prefix,
    );
    let (first_ms, longest_ms) = (
        settings.share_release_backoff_ms,
        settings.share_release_backoff_max_ms,
    );
    let problem = if settings.share_release_backoff_mode == BackoffMode::Exponential
        && first_ms > longest_ms
    {
        format!(
            "share.release.backoff.max.ms is {longest_ms}; it must be at least share.release.backoff.ms, which is {first_ms}."
        )
    } else if topic.is_empty() {
        return Ok(());
    } else if let Err(error) = check_topic_name(topic) {
        format!("errors.deadletterqueue.topic.name: {error}")
    } else if topic.starts_with("__") {
        "errors.deadletterqueue.topic.name must not start with '__', as internal topics do.".into()
    } else if !topic.starts_with(prefix) {
        format!(
            "errors.deadletterqueue.topic.name must start with '{prefix}', the broker's errors.deadletterqueue.topic.name.prefix."
        )
    } else {
        return Ok(());
    };
    Err(ApiError::new(ErrorCode::INVALID_CONFIG, problem))
}

impl Draft {
    pub(super) fn replace_settings(
        &mut self,
        request: AlterConfigsRequest,
    ) -> Steps<AlterConfigsResponse> {
        let change = |resource: &AlterConfigsResource, _: &Layers, _, _: &Overrides| {
            Ok(Overrides::from_request(resource.configs.iter().map(
                |config| (config.name.as_str(), config.value.as_deref()),
            ))?)
        };
        let name = |resource: &AlterConfigsResource| {
            (resource.resource_type, resource.resource_name.clone())
        };
        let changes = self.change_each(request.resources, request.validate_only, name, change);
        changes.map(|responses| AlterConfigsResponse {
            responses,
            ..Default::default()
        })
    }

    pub(super) fn alter_settings(
        &mut self,
        request: IncrementalAlterConfigsRequest,
    ) -> Steps<IncrementalAlterConfigsResponse> {
        let change = |resource: &IncrementalAlterConfigsResource,
                      layers: &Layers,
                      scope,
                      present: &Overrides| {
            let mut steps = Vec::new();
            for IncrementalAlterableConfig {
                name,
                config_operation,
                value,
            } in &resource.configs
            {
                let unknown = || malformed(format!("Operation {config_operation} is unknown."));
                steps.push((
                    name.as_str(),
                    Operation::from_code(*config_operation).ok_or_else(unknown)?,
                    value.as_deref(),
                ));
            }
            Ok(layers.alter(scope, present, steps)?)
        };
        let name = |resource: &IncrementalAlterConfigsResource| {
            (resource.resource_type, resource.resource_name.clone())
        };
        let changes = self.change_each(request.resources, request.validate_only, name, change);
        changes.map(|responses| IncrementalAlterConfigsResponse {
            responses,
            ..Default::default()
        })
    }

    fn change_each<T: Clone + 'static>(
        &mut self,
        resources: Vec<T>,
        validate_only: bool,
        name: impl Fn(&T) -> (i8, String) + 'static,
        change: impl Fn(&T, &Layers, Scope, &Overrides) -> Result<Overrides, ApiError> + 'static,
    ) -> Steps<Vec<AlterConfigsResourceResponse>> {
        let resources = into_distinct(resources, &name);
        self.decide_each(
            resources,
            validate_only,
            move |draft, (resource, is_repeated)| {
                let (resource_type, resource_name) = name(&resource);
                let changed = refuse_repeated(is_repeated, "resource").and_then(|()| {
                    let kind = ResourceType::from_code(resource_type)?;
                    draft.change(kind, &resource_name, |layers, scope, present| {
                        change(&resource, layers, scope, present)
                    })
                });
                let (error_code, error_message) = ApiError::fields(changed);
                AlterConfigsResourceResponse {
                    error_code,
                    error_message,
                    resource_type,
                    resource_name,
                }
            },
        )
    }

    fn change(
        &mut self,
        kind: ResourceType,
        name: &str,
        change: impl FnOnce(&Layers, Scope, &Overrides) -> Result<Overrides, ApiError>,
    ) -> Result<(), ApiError> {
        let image = &self.image;
        let (subject, scope, present) = match kind {
            ResourceType::Topic => (
                ConfigResource::Topic,
                Scope::Topic,
                Some(
                    &*image
                        .topic(name)
                        .ok_or_else(ApiError::unknown_topic)?
                        .overrides,
                ),
            ),
            ResourceType::Broker if name.is_empty() => (
                ConfigResource::Cluster,
                Scope::Broker,
                Some(&image.layers.cluster),
            ),
            ResourceType::Broker => {
                let node = node_id(name)?;
                if !image.brokers.contains_key(&node) {
                    return Err(ApiError::new(
                        ErrorCode::BROKER_ID_NOT_REGISTERED,
                        format!("Broker {node} is not in the cluster."),
                    ));
                }
                (
                    ConfigResource::Node,
                    Scope::Broker,
                    image.node_overrides.get(&node),
                )
            }
            ResourceType::Group => {
                self.check_group(name)?;
                (
                    ConfigResource::Group,
                    Scope::Group,
                    image.group_overrides.get(name),
                )
            }
        };
        let none = Overrides::new();
        let changed = change(&image.layers, scope, present.unwrap_or(&none))?;
        match kind {
            ResourceType::Topic => self.check_topic_settings(name, &changed)?,
            ResourceType::Group => {
                self.check_settings(scope, &changed)?;
                check_share_settings(image, &image.layers.group(&changed))?;
            }
            ResourceType::Broker => {
                self.check_settings(scope, &changed)?;
                // A value that is being removed must not count.
                let mut without = Layers::clone(&image.layers);
                *(if name.is_empty() {
                    &mut without.cluster
                } else {
                    &mut without.node
                }) = Overrides::new();
                without.validate(scope, &changed)?;
                self.check_broker_defaults(present.unwrap_or(&none), &changed)?;
            }
        }
        if changed != *present.unwrap_or(&none) {
            let is_counted = matches!(subject, ConfigResource::Topic | ConfigResource::Group);
            if is_counted && given_bytes(&changed) > given_bytes(present.unwrap_or(&none)) {
                self.check_memory()?;
            }
            self.write(settings_record(subject, name, &changed));
        }
        Ok(())
    }

    fn check_group(&self, name: &str) -> Result<(), ApiError> {
        let groups = &self.image.group_overrides;
        if name.is_empty() || name.len() > MAX_GROUP_ID_BYTES {
            Err(malformed(format!(
                "A group's id must have 1 to {MAX_GROUP_ID_BYTES} bytes."
            )))
        } else if groups.len() >= MAX_GROUPS_WITH_SETTINGS && !groups.contains_key(name) {
            Err(ApiError::new(
                ErrorCode::POLICY_VIOLATION,
                format!(
                    "At most {MAX_GROUPS_WITH_SETTINGS} groups may have settings of their own."
                ),
            ))
        } else {
            Ok(())
        }
    }

    fn check_settings(&self, scope: Scope, overrides: &Overrides) -> Result<(), ApiError> {
        if given_bytes(overrides) > MAX_SETTINGS_BYTES {
            return Err(ApiError::new(
                ErrorCode::INVALID_CONFIG,
                format!("The settings are longer than {MAX_SETTINGS_BYTES} bytes in all."),
            ));
        }
        // The first release refuses every later change to settings among which it finds one of these.
        let is_new = |name: &&str| {
            let prefixes = [
                "auto.rebalance.",
                "max.connection.creation.",
                "mirror.",
                "object.store.",
                "remote.",
            ];
            scope == Scope::Broker && prefixes.iter().any(|it| name.starts_with(it))
        };
        if let Some(name) = overrides.iter().map(|(name, _)| name).find(is_new) {
            self.require_version_2(name)?;
        }
        Ok(self.image.layers.validate(scope, overrides)?)
    }

    pub(super) fn check_topic_settings(
        &self,
        name: &str,
        overrides: &Overrides,
    ) -> Result<(), ApiError> {
        refuse_reserved(name)?;
        self.check_settings(Scope::Topic, overrides)?;
        if overrides
            .iter()
            .any(|(name, _)| name.starts_with("confluent.") || name.starts_with("schema."))
        {
            self.require_version_2("Schema validation")?;
        }
        let is = |name, value| {
            overrides
                .get(name)
                .is_some_and(|it| it.eq_ignore_ascii_case(value))
        };
        // It would check nothing, and look as if it checked the most.
        if is("schema.validation.level", "payload")
            && !is("confluent.key.schema.validation", "true")
            && !is("confluent.value.schema.validation", "true")
        {
            return Err(ApiError::new(
                ErrorCode::INVALID_CONFIG,
                "schema.validation.level=payload needs confluent.value.schema.validation or confluent.key.schema.validation to be true. To validate nothing, also set schema.validation.level=id.",
            ));
        }
        (self.check_tiering(name, overrides))
            .map_err(|it| ApiError::new(ErrorCode::INVALID_CONFIG, it))?;
        // The brokers' default could change later.
        let is_inherited = overrides.get("cleanup.policy").is_none();
        if is_internal(name)
            && (is_inherited || self.image.layers.topic(overrides).cleanup_policy.delete)
        {
            return Err(ApiError::new(
                ErrorCode::INVALID_CONFIG,
                format!(
                    "cleanup.policy of {name} must be set and cannot include delete, which would lose its state."
                ),
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ringlane_schema::cluster::{MetadataRecordT, TopicT};

    use super::*;

    #[test]
    fn a_topic_on_which_the_first_release_stored_remote_storage_enable_stays_alterable() {
        let mut draft = Draft::new(
            &Image::empty(NodeId(1), Default::default()),
            Default::default(),
        );
        draft.write(MetadataRecordT::Topic(Box::new(TopicT {
            id: uuid::Uuid::max().into(),
            name: "t".into(),
        })));
        let stored = [("remote.storage.enable", "true")].into_iter().collect();
        draft.write(settings_record(ConfigResource::Topic, "t", &stored));
        let mut set = |name, value| {
            let altered = draft.change(ResourceType::Topic, "t", |layers, scope, present| {
                Ok(layers.alter(scope, present, [(name, Operation::Set, Some(value))])?)
            });
            altered.map_err(|error| error.code)
        };
        assert_eq!(set("retention.ms", "1"), Ok(()));
        assert_eq!(set("remote.storage.enable", "false"), Ok(()));
        assert_eq!(
            set("remote.storage.enable", "true"),
            Err(ErrorCode::INVALID_CONFIG)
        );
    }
}
