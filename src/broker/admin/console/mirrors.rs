//! Mirrors, with each topic's lag.

use hyper::StatusCode;
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_protocol::messages::*;
use serde_json::{Value, json};

use super::{Answer, Console, page_of, search};
use crate::http::{Request, Response};

impl Console<'_> {
    pub(super) async fn mirrors(&self, request: &Request) -> Answer {
        self.visitor
            .require(Operation::DescribeConfigs, Resource::Cluster, CLUSTER)?;
        let image = self.lookups.image;
        let mirrors = match image.mirrors.by_name.is_empty() {
            true => Some(Vec::new()),
            false => {
                async {
                    Some(
                        self.lookups
                            .call(
                                image.mirror_coordinator()?,
                                DescribeMirrorsRequest { name: None },
                            )
                            .await?
                            .mirrors,
                    )
                }
                .await
            }
        };
        let mirrors = mirrors.ok_or_else(|| {
            Response::error(
                StatusCode::SERVICE_UNAVAILABLE,
                "The node that coordinates mirrors does not answer.",
            )
        })?;
        let is_wanted = search(request);
        let topics = mirrors
            .iter()
            .flat_map(|mirror| mirror.topics.iter().map(move |it| (mirror, it)));
        let (topics, place) = page_of(
            request,
            topics
                .filter(|(_, it)| is_wanted(&it.name) && self.may_describe(&it.name))
                .collect(),
        );
        let mirror = |it: &DescribedMirror| json!({"name": it.name, "source": it.bootstrap.join(", "), "state": it.state(), "lag": it.lag(), "problems": it.problems});
        let row = |(mirror, it): (&DescribedMirror, &DescribedMirrorTopic)| {
            let of_partition = || {
                it.partitions.iter().find_map(|it| {
                    Some(format!(
                        "partition {}: {}",
                        it.partition,
                        it.problem.as_ref()?
                    ))
                })
            };
            json!({"mirror": mirror.name, "name": it.name, "state": it.state, "lag": it.lag().filter(|_| !it.partitions.is_empty()), "problem": it.problem.clone().or_else(of_partition)})
        };
        Ok(
            json!({"place": place, "mirrors": mirrors.iter().map(mirror).collect::<Value>(), "rows": topics.into_iter().map(row).collect::<Value>()}),
        )
    }
}
