//! A node's session with the controller: registering, and leaving in good order.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::Failure;
use crate::controller::{ControllerLink, Petition, Ruling, Verdict};
use crate::shard::{Message, Node};
use ringlane_metadata::{Broker, Image, Session};
use ringlane_protocol::ErrorCode;
use ringlane_runtime::{now, sleep, timeout};
use ringlane_schema::cluster::{DepartureT, ExposureT, RecoveredLogT, RegistrationT};

const REGISTRATION_PATIENCE: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(100);
const HANDOVER_PATIENCE: Duration = Duration::from_millis(4500);
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
/// For clients to hear that leadership has moved, and to be told where to.
const LINGER: Duration = Duration::from_millis(200);

/// Tries until the cluster takes the node, or plainly never will. Returns an image that shows it.
pub async fn register(
    controller: &ControllerLink,
    broker: Broker,
    logs: Vec<RecoveredLogT>,
    is_in_doubt: bool,
    exposure: Option<ExposureT>,
    known: &Image,
) -> Result<(Session, Arc<Image>), Failure> {
    let node = broker.id;
    let previous_epoch = known
        .brokers
        .get(&node)
        .map_or(0, |previous| previous.epoch);
    let mut registration = Box::new(RegistrationT {
        broker: Box::new(broker),
        previous_epoch,
        founders: None,
        doubted_logs: is_in_doubt.then(|| logs.clone()),
        exposure,
    });
    // A dead node's session runs out well within this.
    let rival_patience =
        Duration::from_millis(known.settings.broker_session_timeout_ms as u64 * 5 / 2);
    let (mut reported, mut rival_since) = (String::new(), None);
    loop {
        let ruling = controller
            .ask(
                Petition::Registration(registration.clone()),
                REGISTRATION_PATIENCE,
            )
            .await;
        let obstacle = match ruling {
            Some(Ruling {
                verdict: Verdict::Registered(registered),
                index,
            }) => {
                let image = controller.until(move |image| image.index >= index).await;
                return Ok((
                    Session {
                        node,
                        epoch: registered.epoch,
                    },
                    image,
                ));
            }
            Some(Ruling {
                verdict: Verdict::Outdated(outdated),
                ..
            }) => {
                registration.previous_epoch = outdated.epoch;
                if outdated.wants_logs {
                    registration.doubted_logs = Some(logs.clone());
                }
                continue;
            }
            Some(Ruling {
                verdict: Verdict::Refusal(refusal),
                ..
            }) => match ErrorCode(refusal.code) {
                ErrorCode::INCONSISTENT_VOTER_SET => refusal.message,
                ErrorCode::DUPLICATE_BROKER_REGISTRATION
                    if now() - *rival_since.get_or_insert(now()) < rival_patience =>
                {
                    refusal.message
                }
                ErrorCode::CLUSTER_AUTHORIZATION_FAILED => return Err(refusal.message.into()),
                _ => {
                    return Err(
                        format!("the cluster refused this node: {}", refusal.message).into(),
                    );
                }
            },
            _ => {
                rival_since = None;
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

/// Gives the node's leaderships to others, as far as that can be done in time.
pub async fn hand_over(node: &Node) {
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
            DRAIN_PATIENCE,
            join_all(node.shards.iter().map(|shard| shard.ask(Message::Drain))),
        )
        .await;
        let departure = Petition::Departure(Box::new(DepartureT {
            session: node.session.clone(),
        }));
        if let Some(Ruling { index, .. }) = node.controller.ask(departure, HANDOVER_PATIENCE).await
        {
            node.controller
                .until(move |image| image.index >= index)
                .await;
            node.controller.resign().await;
            sleep(LINGER).await;
        }
    };
    if timeout(HANDOVER_PATIENCE, steps).await.is_none() {
        tracing::warn!("stopping without having handed over, since the other voters do not answer");
    }
}
