//! Requests about the cluster itself, and about settings.

use super::*;
use crate::controller::ResourceType;
use crate::server::api::cluster::answer_log_dirs;
use crate::server::api::controller::Refusable;
use ringlane_common::security::acl::Operation;
use ringlane_protocol::dead_letter;

needs! {
    DescribeLoadRequest => DescribeLoadResponse: ClusterAction on Cluster;
    DescribeTrafficRequest => DescribeTrafficResponse: Describe on Cluster;
    DescribeLogDirsRequest => DescribeLogDirsResponse: Describe on Cluster;
    ListPartitionReassignmentsRequest => ListPartitionReassignmentsResponse: Describe on Cluster;
    ListConfigResourcesRequest => ListConfigResourcesResponse: DescribeConfigs on Cluster;
}

macro_rules! refused_without {
    ($($request:ty: $operation:ident,)*) => {$(
        impl Guarded for $request {
            fn authorize(&mut self, access: &Access, _: i16) -> Ruling<Self::Response> {
                access.require_on_cluster($operation).map_err(|code| std::mem::take(self).refuse(&error(code)))?;
                pass()
            }
        }
    )*};
}

refused_without! {
    DescribeAclsRequest: Describe,
    CreateAclsRequest: Alter,
    DeleteAclsRequest: Alter,
    AlterUserScramCredentialsRequest: Alter,
    DescribeClientQuotasRequest: DescribeConfigs,
    AlterClientQuotasRequest: AlterConfigs,
    DescribeQuorumRequest: Describe,
    ElectLeadersRequest: Alter,
    AlterPartitionReassignmentsRequest: Alter,
    UnregisterBrokerRequest: Alter,
}

impl Guarded for AlterReplicaLogDirsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<Self::Response> {
        (access.require_on_cluster(Alter)).map_err(|code| answer_log_dirs(self, |_, _, _| code))?;
        pass()
    }
}

impl Guarded for DescribeUserScramCredentialsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<Self::Response> {
        access.require_on_cluster(Describe).map_err(|error_code| {
            let refused = |user: &UserName| {
                with!(DescribeUserScramCredentialsResult {
                    user: user.name.clone(),
                    error_code
                })
            };
            let results = self.users.iter().flatten().map(refused).collect();
            with!(DescribeUserScramCredentialsResponse {
                error_code,
                error_message: message(error_code),
                results
            })
        })?;
        pass()
    }
}

impl Guarded for DescribeClusterRequest {
    fn authorize(&mut self, _: &Access, _: i16) -> Ruling<DescribeClusterResponse> {
        pass::<Self::Response>()?.and_censor(|response, access| {
            access.narrow_on_cluster(&mut response.cluster_authorized_operations)
        })
    }
}

fn require_on_settings(
    access: &Access,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<(), ErrorCode> {
    match ResourceType::from_code(kind) {
        Ok(ResourceType::Topic) => access.require(operation, Topic, name),
        Ok(ResourceType::Group) => access.require(operation, Group, name),
        _ => access.require_on_cluster(operation),
    }
}

fn require_to_alter<'a>(
    access: &Access,
    (kind, name): (i8, &str),
    settings: impl Iterator<Item = (&'a String, &'a Option<String>)>,
) -> Result<(), ErrorCode> {
    require_on_settings(access, AlterConfigs, kind, name)?;
    // A group's share consumers write to its dead-letter topic.
    settings
        .filter(|(setting, _)| setting.trim() == dead_letter::NAME)
        .filter_map(|(_, topic)| {
            topic
                .as_deref()
                .map(str::trim)
                .filter(|topic| !topic.is_empty())
        })
        .try_for_each(|topic| access.require(Write, Topic, topic))
}

impl Guarded for DescribeConfigsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DescribeConfigsResponse> {
        sift(
            &mut self.resources,
            |asked| {
                require_on_settings(
                    access,
                    DescribeConfigs,
                    asked.resource_type,
                    &asked.resource_name,
                )
            },
            |DescribeConfigsResource {
                 resource_type,
                 resource_name,
                 ..
             },
             error_code| {
                with!(DescribeConfigsResult {
                    error_code,
                    error_message: message(error_code),
                    resource_type,
                    resource_name
                })
            },
            |response| &mut response.results,
        )
    }
}

macro_rules! alters_settings {
    ($($request:ty),*) => {$(
        impl Guarded for $request {
            fn authorize(&mut self, access: &Access, _: i16) -> Ruling<Self::Response> {
                sift(
                    &mut self.resources,
                    |asked| {
                        let settings = asked.configs.iter().map(|setting| (&setting.name, &setting.value));
                        require_to_alter(access, (asked.resource_type, &asked.resource_name), settings)
                    },
                    |asked, error_code| AlterConfigsResourceResponse {
                        error_code,
                        error_message: message(error_code),
                        resource_type: asked.resource_type,
                        resource_name: asked.resource_name,
                    },
                    |response| &mut response.responses,
                )
            }
        }
    )*};
}

alters_settings!(AlterConfigsRequest, IncrementalAlterConfigsRequest);
