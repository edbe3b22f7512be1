//! AlterClientQuotas (KIP-546).

use ringlane_common::security::quotas::{
    CONNECTIONS, Entity, FETCHED, MUTATIONS, PRODUCED, REQUEST_TIME,
};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use ringlane_schema::cluster::MetadataRecordT;

use super::{ApiError, Draft, distinct, malformed, refuse_repeated};

const MAX_ENTITIES: usize = 20_000;

fn check(entity: &Entity, OpData { key, value, remove }: &OpData) -> Result<(), ApiError> {
    let known: &[&str] = match entity.ip {
        Some(_) => &[CONNECTIONS],
        None => &[PRODUCED, FETCHED, REQUEST_TIME, MUTATIONS],
    };
    let is_whole = [PRODUCED, FETCHED, CONNECTIONS].contains(&key.as_str());
    if !known.contains(&key.as_str()) {
        let key = &key[..key.floor_char_boundary(100)];
        Err(malformed(format!(
            "The quota {key:?} is unknown for this entity: use {}.",
            known.join(" or ")
        )))
    } else if *remove {
        Ok(())
    } else if !value.is_finite() || *value <= 0.0 {
        Err(malformed(format!("The quota {key} must be more than 0.")))
    } else if is_whole && (value.fract() != 0.0 || *value > i64::MAX as f64) {
        Err(malformed(format!(
            "The quota {key} must be a whole number of at most 64 bits."
        )))
    } else {
        Ok(())
    }
}

impl Draft {
    pub(super) fn alter_quotas(
        &mut self,
        request: AlterClientQuotasRequest,
    ) -> AlterClientQuotasResponse {
        let entries = self.unless_only_validating(request.validate_only, |draft| {
            let answer = |(entry, is_repeated): (&AlterQuotaEntry, bool)| {
                let altered =
                    refuse_repeated(is_repeated, "entity").and_then(|()| draft.alter_quota(entry));
                let (error_code, error_message) = ApiError::fields(altered);
                AlterQuotaEntryResult {
                    error_code,
                    error_message,
                    entity: entry.entity.clone(),
                }
            };
            let spelled = |entry: &AlterQuotaEntry| {
                let parts = entry
                    .entity
                    .iter()
                    .map(|part| (part.entity_type.clone(), part.entity_name.clone()));
                parts.collect::<std::collections::BTreeSet<_>>()
            };
            distinct(&request.entries, spelled)
                .into_iter()
                .map(answer)
                .collect()
        });
        AlterClientQuotasResponse {
            entries,
            ..Default::default()
        }
    }

    fn alter_quota(&mut self, entry: &AlterQuotaEntry) -> Result<(), ApiError> {
        let entity = Entity::from_parts(&entry.entity).map_err(malformed)?;
        if entity.ip.is_some() {
            self.require_version_2("A quota for an address")?;
        }
        let all = &self.image.quotas.by_entity;
        let mut rates = all.get(&entity).cloned().unwrap_or_default();
        for (step, is_repeated) in distinct(&entry.ops, |step| step.key.clone()) {
            refuse_repeated(is_repeated, "quota").and_then(|()| check(&entity, step))?;
            match step.remove {
                true => rates.remove(&step.key),
                false => rates.insert(step.key.clone(), step.value),
            };
        }
        if all.len() >= MAX_ENTITIES && !all.contains_key(&entity) {
            let problem = format!("At most {MAX_ENTITIES} entities have quotas.");
            return Err(ApiError::new(ErrorCode::POLICY_VIOLATION, problem));
        }
        if !all.contains_key(&entity) {
            self.check_memory()?;
        }
        self.write(MetadataRecordT::Quota(Box::new(entity.record(&rates))));
        Ok(())
    }
}
