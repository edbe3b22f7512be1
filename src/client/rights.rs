//! What the login may do. A command asks before a request that it can do without, so that no denial is logged for it.

use ringlane_common::security::acl::Operation;
use ringlane_protocol::messages::*;

use super::Client;

/// A broker that does not tell gives `i32::MIN`.
fn allows(operations: Option<i32>, operation: Operation) -> bool {
    operations.is_none_or(|it| it == i32::MIN || it & 1 << operation as i32 != 0)
}

impl Client {
    pub async fn may_on_topic(&self, operation: Operation, topic: &str) -> bool {
        let request = MetadataRequest {
            topics: Some(vec![MetadataRequestTopic {
                name: Some(topic.into()),
                ..Default::default()
            }]),
            allow_auto_topic_creation: false,
            include_topic_authorized_operations: true,
            ..Default::default()
        };
        let found = self
            .call_any(&request)
            .await
            .ok()
            .and_then(|mut it| it.topics.pop());
        allows(found.map(|it| it.topic_authorized_operations), operation)
    }

    pub async fn may_on_cluster(&self, operation: Operation) -> bool {
        let request = DescribeClusterRequest {
            include_cluster_authorized_operations: true,
            ..Default::default()
        };
        allows(
            self.call_any(&request)
                .await
                .ok()
                .map(|it| it.cluster_authorized_operations),
            operation,
        )
    }
}
