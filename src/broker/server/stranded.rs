//! Closes the connections that an isolated node cannot serve. A client keeps asking the node that it
//! is connected to, and every client asks another for metadata once that connection has closed.

use std::cell::Cell;
use std::time::Duration;

use super::Hangup;
use crate::shard::{Connectivity, Shard};
use ringlane_runtime::sleep;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Long enough to log in, ask for metadata and start reading, where no other node is left to ask.
const GRACE: Duration = Duration::from_millis(1500);
/// A consumer may get records from some partitions while others have moved. So many times
/// the grace is longer than librdkafka's longest backoff, which lets it connect again at once.
const MAX_ROUNDS: u32 = 10;

/// Counts that only grow.
#[derive(Default)]
pub(super) struct Activity {
    pub requests: Cell<u64>,
    pub responses: Cell<u64>,
    /// The responses that carried records, or acknowledged all of a produce.
    useful_responses: Cell<u64>,
}

impl Activity {
    pub fn note_useful(&self) {
        self.useful_responses.update(|count| count + 1);
    }
}

/// Returns when the connection is to be closed. One that is not in use is left alone.
pub(super) async fn until_stranded(shard: &Shard, activity: &Activity) -> Hangup {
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
                return Hangup::because("fenced", "this node is fenced, and its request is stuck");
            }
            Connectivity::CutOff { .. } => {
                rounds_cut_off += 1;
                if activity.useful_responses.get() == useful || rounds_cut_off == MAX_ROUNDS {
                    return Hangup::because("cut_off", "this node is cut off from the others");
                }
            }
            _ => rounds_cut_off = 0,
        }
    }
}
