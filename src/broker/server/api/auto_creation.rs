//! Creates the topics that a client's Metadata request names, within its quota and in the audit log.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::{ApiError, ApiKey, ErrorCode};
use ringlane_runtime::timeout;
use serde_json::json;

use super::mutation_quota::MutationQuota;
use super::routing::controller::auto_create_topics;
use crate::audit::{Actor, Intent, changes};
use crate::server::audit::uncancelled;
use crate::server::request_context::RequestContext;
use crate::shard::Shard;

/// A client that seeks a new leader must get its metadata soon, also while there is no controller.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the errors of the topics that the client is not to be told of yet.
pub(super) async fn create(
    context: &RequestContext,
    names: Vec<String>,
) -> HashMap<String, ErrorCode> {
    let (shard, image) = (context.shard(), context.shard().image());
    let quota = MutationQuota::find(context, &image, false);
    for (quota, name) in quota
        .iter()
        .flat_map(|it| names.iter().map(move |name| (it, name)))
    {
        (quota.admit(context, name, image.settings.num_partitions as usize))
            .expect("only a strict quota refuses");
    }
    let mut errors = match image.settings.audit_log_enable {
        true => {
            let created = uncancelled(create_audited(
                shard.clone(),
                context.actor(),
                names.clone(),
            ));
            let errors = timeout(TIMEOUT, created).await.and_then(Result::ok);
            errors.unwrap_or_else(|| {
                names
                    .into_iter()
                    .map(|it| (it, ErrorCode::REQUEST_TIMED_OUT))
                    .collect()
            })
        }
        false => auto_create_topics(shard, names).await,
    };
    quota.inspect(|it| it.settle(context, errors.iter().map(|(name, code)| (&**name, *code))));
    errors.retain(|_, code| *code != ErrorCode::TOPIC_ALREADY_EXISTS);
    // Clients retry after LEADER_NOT_AVAILABLE.
    for code in errors
        .values_mut()
        .filter(|it| **it == ErrorCode::REQUEST_TIMED_OUT)
    {
        *code = ErrorCode::LEADER_NOT_AVAILABLE;
    }
    errors
}

async fn create_audited(
    shard: Rc<Shard>,
    actor: Actor,
    names: Vec<String>,
) -> Result<HashMap<String, ErrorCode>, ApiError> {
    let mut changes = Vec::from_iter(
        names
            .iter()
            .map(|it| changes::topic(it).with(json!({"automatic": true}))),
    );
    let intent = Intent::record(&shard.node, actor, ApiKey::CreateTopics.name(), &changes).await?;
    let errors = auto_create_topics(&shard, names.clone()).await;
    for (change, name) in changes.iter_mut().zip(&names) {
        change.result = Some(errors.get(name).copied().unwrap_or_default());
    }
    intent.complete(&changes).await.map(|()| errors)
}
