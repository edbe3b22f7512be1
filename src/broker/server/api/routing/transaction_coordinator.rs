//! Passes a transactional id's requests to the shard that hosts its coordinator. If that is on
//! another node, the reply is NOT_COORDINATOR.

use std::rc::Rc;

use ringlane_coordinator::partition_for;
use ringlane_coordinator::transaction::{Action, Call, Reply};
use ringlane_metadata::TRANSACTIONS_TOPIC;
use ringlane_protocol::ErrorCode;

use crate::shard::{Message, Shard};

pub async fn ask(shard: &Rc<Shard>, id: &str, action: Action) -> Reply {
    send_to_partition(
        shard,
        |count| partition_for(id, count),
        Call::For(id.into(), action),
    )
    .await
}

/// `partition` chooses a partition of `__transaction_state`, given their number.
pub fn send_to_partition(
    shard: &Rc<Shard>,
    partition: impl FnOnce(i32) -> i32,
    call: Call,
) -> impl Future<Output = Reply> {
    let awaited = shard.image().topic(TRANSACTIONS_TOPIC).and_then(|topic| {
        let partition = partition(topic.partitions.len() as i32);
        let owner = shard.route(topic, partition).ok()?.shard;
        Some(shard.ask(owner, |reply| {
            Message::Transaction(partition, Box::new(call), reply)
        }))
    });
    async {
        let awaited = awaited.ok_or(ErrorCode::NOT_COORDINATOR)?;
        awaited.await.expect("a coordinator answers every call")
    }
}

/// Gives a client that does not know PRODUCER_FENCED (KIP-588) the older code for it.
pub fn downgrade_producer_fenced(knows_fenced: bool, code: ErrorCode) -> ErrorCode {
    match code {
        ErrorCode::PRODUCER_FENCED if !knows_fenced => ErrorCode::INVALID_PRODUCER_EPOCH,
        code => code,
    }
}
