//! Limits the rate of new connections, of one address and of the whole node (KIP-612).

use std::net::IpAddr;
use std::time::Duration;

use ringlane_common::security::Meter;
use ringlane_common::security::quotas::CONNECTIONS;
use ringlane_runtime::{now, sleep};

use super::Server;
use super::close_reason::CloseReason;
use super::throttle::BURST;

/// A connection that its address's quota would hold up for longer is closed after this long.
const MAX_OWN_DELAY: Duration = Duration::from_secs(1);
/// The same for the node's limit. Without it, clients that give up and dial again would make the wait grow for ever.
const MAX_NODE_DELAY: Duration = Duration::from_secs(10);

/// Waits until the connection may begin its handshakes.
pub(super) async fn admit(server: &Server, address: IpAddr) -> Result<(), CloseReason> {
    let (image, meters) = (server.shard.image(), &server.shared.quota_meters);
    let (own_rate, node_rate) = (
        image.quotas.connection_rate(address),
        image.settings.max_connection_creation_rate,
    );
    drop(image);
    if let Some(rate) = own_rate {
        let meter = meters.find((CONNECTIONS, address.to_canonical()), rate, BURST, now());
        if !pass(server, &meter, MAX_OWN_DELAY).await {
            return Err(CloseReason::TooManyConnections(format!(
                "{CONNECTIONS} is {rate} for its address"
            )));
        }
    }
    if node_rate < i32::MAX
        && !pass(
            server,
            &meters.find(CONNECTIONS, node_rate.into(), BURST, now()),
            MAX_NODE_DELAY,
        )
        .await
    {
        return Err(CloseReason::TooManyConnections(format!(
            "max.connection.creation.rate is {node_rate}"
        )));
    }
    Ok(())
}

async fn pass(server: &Server, meter: &Meter, max_delay: Duration) -> bool {
    let delay = meter.add(1, now());
    if delay > max_delay {
        meter.refund(1);
    }
    // Closing at once would only have the client dial again sooner.
    pause(
        server,
        if delay > max_delay {
            MAX_OWN_DELAY
        } else {
            delay
        },
    )
    .await;
    delay <= max_delay
}

async fn pause(server: &Server, delay: Duration) {
    if !delay.is_zero() {
        server.shard.metrics.borrow_mut().throttled_seconds += delay;
        sleep(delay).await;
    }
}
