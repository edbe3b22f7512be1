//! Limits the rate of new connections, of one address and of the whole node (KIP-612).

use std::net::IpAddr;
use std::time::Duration;

use ringlane_common::security::quotas::CONNECTIONS;
use ringlane_runtime::{now, sleep};

use super::Server;
use super::close_reason::CloseReason;
use super::throttle::BURST;

/// A connection that its address's quota would hold up for longer is closed after this long.
const MAX_DELAY: Duration = Duration::from_secs(1);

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
        let delay = meter.add(1, now());
        if delay > MAX_DELAY {
            meter.refund(1);
            // Closing at once would only have the client dial again sooner.
            pause(server, MAX_DELAY).await;
            return Err(CloseReason::TooManyConnections(format!(
                "{CONNECTIONS} is {rate} for its address"
            )));
        }
        pause(server, delay).await;
    }
    if node_rate < i32::MAX {
        pause(
            server,
            meters
                .find(CONNECTIONS, node_rate.into(), BURST, now())
                .add(1, now()),
        )
        .await;
    }
    Ok(())
}

async fn pause(server: &Server, delay: Duration) {
    if !delay.is_zero() {
        server.shard.metrics.borrow_mut().throttled_seconds += delay;
        sleep(delay).await;
    }
}
