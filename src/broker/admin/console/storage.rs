//! The backup, and the topics that have a tier.

use hyper::StatusCode;
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_metadata::Topic;
use ringlane_protocol::messages::DescribeBackupRequest;
use serde_json::{Value, json};

use super::{Answer, Console, page_of, search};
use crate::http::{Request, Response};

impl Console<'_> {
    pub(super) async fn storage(&self, request: &Request) -> Answer {
        self.visitor
            .require(Operation::DescribeConfigs, Resource::Cluster, CLUSTER)?;
        let (image, is_wanted) = (self.lookups.image, search(request));
        let backup = self
            .lookups
            .call(image.node_id, DescribeBackupRequest {})
            .await;
        let backup = backup.ok_or_else(|| {
            Response::error(
                StatusCode::SERVICE_UNAVAILABLE,
                "This node's shards do not answer.",
            )
        })?;
        let tiered = image.topics().filter(|it| {
            it.settings.is_tiered() && is_wanted(&it.name) && self.may_describe(&it.name)
        });
        let (topics, place) = page_of(request, tiered.map(|it| &**it).collect());
        let row = |topic: &Topic| {
            let logs = || self.tiers_of(topic);
            json!({
                "name": *topic.name,
                "bytes": logs().map(|it| it.bytes()).sum::<u64>(),
                "offsets": logs().map(|it| (it.end_offset.0 - it.start_offset.0).max(0)).sum::<i64>(),
                "is_uploading": !topic.settings.remote_log_copy_disable,
            })
        };
        Ok(json!({
            "url": backup.url,
            "is_backed_up": backup.is_enabled,
            "interval_ms": backup.interval_ms,
            "point": (backup.point > 0).then(|| json!({"number": backup.point, "time": backup.point_ms, "age_ms": backup.now_ms - backup.point_ms})),
            "problem": backup.problem,
            "restored_from": backup.restored_from,
            "place": place,
            "rows": topics.into_iter().map(row).collect::<Value>(),
        }))
    }
}
