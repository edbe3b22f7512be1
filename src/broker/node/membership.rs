//! A node's session with the controller (KIP-631): registration and controlled shutdown.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use ringlane_metadata::{Broker, BrokerSession, Image};
use ringlane_protocol::{BrokerEpoch, ErrorCode};
use ringlane_runtime::{now, sleep, timeout};
use ringlane_schema::cluster::{
    AlterPartitionT, ControlledShutdownT, PortSecurityT, RecoveredLogT, RegistrationT,
};

use super::Failure;
use crate::controller::{
    ControllerLink, ControllerReply, ControllerRequest, ControllerResponse, ROUND_RECORDS,
};
use crate::shard::{Message, NodeShared};

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(100);
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(4500);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// A pause before stopping, so that clients learn the new leaders from this node.
const LINGER: Duration = Duration::from_millis(200);

/// Tries until the cluster accepts the node, or plainly never will. Returns an image that shows the
/// registration.
pub async fn register(
    controller: &ControllerLink,
    broker: Broker,
    logs: Vec<RecoveredLogT>,
    is_in_doubt: bool,
    port_security: Option<PortSecurityT>,
    known: &Image,
) -> Result<(BrokerSession, Arc<Image>), Failure> {
    let node = broker.id;
    let previous_epoch = known
        .brokers
        .get(&node)
        .map_or(0, |previous| previous.epoch.0);
    let mut registration = Box::new(RegistrationT {
        broker: Box::new(broker.into()),
        previous_epoch,
        founders: None,
        doubted_logs: is_in_doubt.then(|| logs.clone()),
        port_security,
    });
    // If the id is in use, the node keeps trying this long. A dead node's session runs out well within it.
    let duplicate_timeout = known.session_timeout() * 5 / 2;
    let (mut reported, mut duplicate_since) = (String::new(), None);
    loop {
        let answer = controller
            .ask(
                ControllerRequest::Registration(registration.clone()),
                REGISTRATION_TIMEOUT,
            )
            .await;
        let obstacle = match answer {
            Some(ControllerReply {
                response: ControllerResponse::Registered(registered),
                index,
                ..
            }) => {
                let image = controller.until(move |image| image.index >= index).await;
                return Ok((
                    BrokerSession {
                        node,
                        epoch: BrokerEpoch(registered.epoch),
                    },
                    image,
                ));
            }
            Some(ControllerReply {
                response: ControllerResponse::StaleBrokerEpoch(stale),
                ..
            }) => {
                registration.previous_epoch = stale.epoch;
                if stale.wants_logs {
                    registration.doubted_logs = Some(logs.clone());
                }
                continue;
            }
            Some(ControllerReply {
                response: ControllerResponse::ErrorResponse(error),
                ..
            }) => match ErrorCode(error.code) {
                ErrorCode::INCONSISTENT_VOTER_SET => error.message,
                ErrorCode::DUPLICATE_BROKER_REGISTRATION
                    if now() - *duplicate_since.get_or_insert(now()) < duplicate_timeout =>
                {
                    error.message
                }
                ErrorCode::CLUSTER_AUTHORIZATION_FAILED => return Err(error.message.into()),
                _ => {
                    return Err(format!("the cluster refused this node: {}", error.message).into());
                }
            },
            _ => {
                duplicate_since = None;
                "no controller answers. Founding a cluster takes every listed voter, and running one takes a majority. If most voters have lost their disks, see `ringlane repair --refound`".into()
            }
        };
        if obstacle != reported {
            tracing::warn!("waiting to join the cluster: {obstacle}");
            reported = obstacle;
        }
        sleep(RETRY_AFTER).await;
    }
}

/// Returns an image in which the node is live, and leads the partitions that were waiting for it.
pub async fn until_live(controller: &ControllerLink, session: BrokerSession) -> Arc<Image> {
    let image = controller.until(|image| image.is_live(image.node_id)).await;
    let partitions: u32 = image.usage.values().map(|it| it.preferred_leaders).sum();
    if (partitions as usize) < ROUND_RECORDS / 2 {
        return image;
    }
    // The elections take several rounds, and the controller answers no request before their end.
    let request = ControllerRequest::AlterPartition(Box::new(AlterPartitionT {
        leader: session.into(),
        proposals: Vec::new(),
    }));
    match controller.ask(request, REGISTRATION_TIMEOUT).await {
        Some(ControllerReply { index, .. }) => controller.until(move |it| it.index >= index).await,
        None => image,
    }
}

/// Gives the node's leaderships to others, as far as that can be done in time.
pub async fn controlled_shutdown(node: &NodeShared) {
    let steps = async {
        let image = node.controller.until(|_| true).await;
        if !image.settings.controlled_shutdown_enable
            || image
                .live_brokers()
                .all(|broker| broker.id == node.session.node)
        {
            return;
        }
        timeout(
            DRAIN_TIMEOUT,
            join_all(node.shards.iter().map(|shard| shard.ask(Message::Drain))),
        )
        .await;
        let request = ControllerRequest::ControlledShutdown(Box::new(ControlledShutdownT {
            session: node.session.into(),
        }));
        if let Some(ControllerReply { index, .. }) =
            node.controller.ask(request, HANDOVER_TIMEOUT).await
        {
            node.controller
                .until(move |image| image.index >= index)
                .await;
            node.controller.resign().await;
            sleep(LINGER).await;
        }
    };
    if timeout(HANDOVER_TIMEOUT, steps).await.is_none() {
        tracing::warn!("stopping without having handed over, since the other voters do not answer");
    }
}
