//! Closes the client connections that a fenced or cut-off node cannot serve.
//!
//! A client keeps asking the node that it is connected to. Only when that connection closes does it
//! ask another node for metadata, and so find the new leaders.

use std::cell::Cell;
use std::time::Duration;

use ringlane_runtime::sleep;

use super::close_reason::CloseReason;
use crate::shard::{Connectivity, Shard};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Long enough for a client that has no other node to ask to authenticate, get metadata and start
/// fetching.
const GRACE: Duration = Duration::from_millis(1500);
/// A connection that still gets records is closed after this many grace periods, because its other
/// partitions may have moved. That is longer than librdkafka's longest backoff, so it reconnects at
/// once.
const MAX_ROUNDS: u32 = 10;

/// A connection's running totals.
#[derive(Default)]
pub(super) struct Activity {
    pub requests: Cell<u64>,
    pub responses: Cell<u64>,
    /// The responses that carried records, or acknowledged all of a produce.
    useful_responses: Cell<u64>,
}

impl Activity {
    pub fn record_useful_response(&self) {
        self.useful_responses.update(|count| count + 1);
    }
}

/// Returns when the connection must be closed. An idle connection is left open.
pub(super) async fn until_unserviceable(shard: &Shard, activity: &Activity) -> CloseReason {
    let mut rounds_cut_off = 0;
    loop {
        shard.until_isolated().await;
        let (answered, useful) = (activity.responses.get(), activity.useful_responses.get());
        sleep(CHECK_INTERVAL).await;
        if activity.requests.get() == answered {
            continue;
        }
        sleep(GRACE).await;
        match shard.connectivity() {
            Connectivity::Fenced if activity.responses.get() == answered => {
                return CloseReason::NodeFenced;
            }
            Connectivity::CutOff { .. } => {
                rounds_cut_off += 1;
                if activity.useful_responses.get() == useful || rounds_cut_off == MAX_ROUNDS {
                    return CloseReason::NodeCutOff;
                }
            }
            _ => rounds_cut_off = 0,
        }
    }
}
