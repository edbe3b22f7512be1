//! Telling the transaction coordinators what a repair has aborted.
//!
//! A transaction that was aborted in one partition may still be open. Its producer must not be told
//! that it has committed, so the coordinator's record is changed as a timeout would change it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::rc::Rc;

use super::repair::sync;
use super::{Damage, Failure, Stopped, limits};
use crate::shard::Store;
use ringlane_coordinator::transaction::abort_if_open;
use ringlane_coordinator::{Unpacker, pack};
use ringlane_metadata::TRANSACTIONS_TOPIC;
use ringlane_runtime::{Disk, wall_ms};
use ringlane_storage::ProducerState;
use ringlane_storage::{Finding, Log, RollRule, SpaceClaims};

impl Stopped {
    /// The note of [`Self::note_unfenced`], if a repair that was cut short has left one.
    pub(super) fn unfinished_repair(&self) -> Option<Damage> {
        let (file, problem) = (
            self.directory.unfenced(),
            "a repair was cut short while it ended transactions",
        );
        file.exists().then(|| Damage::of_file(file, problem.into()))
    }

    /// Stores the producers to fence, since a repaired log no longer tells of them. Returns them with
    /// those of earlier runs. The node does not start until they are fenced.
    pub(super) fn note_unfenced(&self, mut ids: BTreeSet<i64>) -> Result<BTreeSet<i64>, Failure> {
        let file = self.directory.unfenced();
        if file.try_exists()? {
            let earlier = serde_json::from_slice::<Vec<i64>>(&fs::read(&file)?);
            ids.extend(earlier.map_err(|error| format!("{} is damaged: {error}", file.display()))?);
        }
        if !ids.is_empty() {
            let draft = file.with_extension("unfenced.draft");
            fs::write(&draft, serde_json::to_vec(&ids)?)?;
            File::open(&draft)?.sync_all()?;
            fs::rename(draft, file)?;
            sync(&self.directory.0)?;
        }
        Ok(ids)
    }

    /// Only for the coordinators of which this node has the last copy. Their logs must be repaired.
    pub(super) async fn fence_producers(
        &self,
        disk: &Rc<dyn Disk>,
        producer_ids: &BTreeSet<i64>,
    ) -> Result<(), Failure> {
        for shard in 0..self.manifest.shards {
            let own = self.replicas_of(shard).filter(|(topic, partition, _)| {
                *topic == TRANSACTIONS_TOPIC && !self.has_copy_elsewhere(partition)
            });
            let keys: BTreeSet<_> = own.map(|(_, partition, _)| partition.key()).collect();
            if keys.is_empty() {
                continue;
            }
            let (place, claims) = (self.place(shard), SpaceClaims::default());
            let store = Store::open(disk.clone(), &place, limits(), claims).await?;
            for log in store.logs().iter().filter(|it| keys.contains(&it.key())) {
                let rule = self.roll_rule(TRANSACTIONS_TOPIC);
                fence_in(&store, log, rule, producer_ids).await?;
            }
            store.rest().await?;
        }
        fs::remove_file(self.directory.unfenced())?;
        Ok(sync(&self.directory.0)?)
    }
}

async fn fence_in(
    store: &Store,
    log: &Rc<Log<ProducerState>>,
    rule: RollRule,
    producer_ids: &BTreeSet<i64>,
) -> Result<(), Failure> {
    let (mut unpacker, mut aborts) = (Unpacker::default(), BTreeMap::new());
    let mut note = |key: &[u8], value: Option<&[u8]>| {
        match abort_if_open(key, value, producer_ids).map_err(|error| error.to_string())? {
            Some(record) => aborts.insert(key.to_vec(), record),
            None => aborts.remove(key),
        };
        Ok::<_, Failure>(())
    };
    let visit = |finding| match finding {
        Finding::Batch(batch) => unpacker.unpack(&batch, &mut note),
        Finding::Hole(hole) => {
            Err(format!("{} is damaged: run the repair again", hole.file.display()).into())
        }
    };
    store.examine(log, visit).await?;
    // A step that was cut short would otherwise be finished after these records, and undo them.
    let mut batches = unpacker.remainder(wall_ms())?;
    for batch in &batches {
        unpacker.unpack(batch, &mut note)?;
    }
    batches.extend(pack(aborts.into_values().collect(), wall_ms()));
    for mut batch in batches {
        batch.header.base_offset = log.end_offset();
        batch.header.leader_epoch = log.last_epoch().unwrap_or(0);
        store.append_copy(log, &batch, rule, None)?;
    }
    Ok(())
}
