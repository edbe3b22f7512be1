//! Fences the producers whose transactions a repair has aborted.
//!
//! A transaction that was aborted in one partition may still be open at its coordinator. It must not then
//! commit in its other partitions, so the coordinator's record is changed as a timeout would change it. Test:
//! `a_transaction_that_is_aborted_while_open_cannot_commit_in_its_other_partitions`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::rc::Rc;

use ringlane_coordinator::transaction::abort_if_open;
use ringlane_coordinator::{Unpacker, pack};
use ringlane_metadata::TRANSACTIONS_TOPIC;
use ringlane_protocol::{ProducerId, Timestamp};
use ringlane_runtime::{Disk, wall_ms};
use ringlane_storage::{Log, ProducerState, RollConfig, ScanItem, SpaceClaims};

use super::files::sync_directory;
use super::{Damage, Failure, StoppedNode, store_limits};
use crate::shard::Store;

impl StoppedNode {
    /// Reports the file of [`Self::store_producers_to_fence`], if an interrupted repair has left it behind.
    pub(super) fn unfinished_repair(&self) -> Option<Damage> {
        let (file, problem) = (
            self.directory.unfenced(),
            "a repair was cut short while it ended transactions",
        );
        file.exists().then(|| Damage::of_file(file, problem.into()))
    }

    /// Durably stores the producers to fence, and returns them with those of interrupted runs. A repaired log
    /// no longer shows which they are, so the node refuses to start while the file exists. Test:
    /// `a_repair_that_is_cut_short_still_fences_the_producers_of_what_it_aborted`.
    pub(super) fn store_producers_to_fence(
        &self,
        mut ids: BTreeSet<ProducerId>,
    ) -> Result<BTreeSet<ProducerId>, Failure> {
        let file = self.directory.unfenced();
        if file.try_exists()? {
            let earlier = serde_json::from_slice::<Vec<ProducerId>>(&fs::read(&file)?);
            ids.extend(earlier.map_err(|error| format!("{} is damaged: {error}", file.display()))?);
        }
        if !ids.is_empty() {
            let draft = file.with_extension("unfenced.draft");
            fs::write(&draft, serde_json::to_vec(&ids)?)?;
            File::open(&draft)?.sync_all()?;
            fs::rename(draft, file)?;
            sync_directory(&self.directory.0)?;
        }
        Ok(ids)
    }

    /// Writes only to the partitions of `__transaction_state` of which this node has the last copy. Their
    /// logs must have been repaired first.
    pub(super) async fn fence_producers(
        &self,
        disk: &Rc<dyn Disk>,
        producer_ids: &BTreeSet<ProducerId>,
    ) -> Result<(), Failure> {
        for shard in 0..self.manifest.shards {
            let own = self.replicas_of(shard).filter(|(topic, partition, _)| {
                *topic == TRANSACTIONS_TOPIC && !self.has_copy_elsewhere(partition)
            });
            let keys: BTreeSet<_> = own.map(|(_, partition, _)| partition.key()).collect();
            if keys.is_empty() {
                continue;
            }
            let (location, claims) = (self.location(shard), SpaceClaims::default());
            let store = Store::open(disk.clone(), &location, store_limits(), claims).await?;
            for log in store.logs().iter().filter(|it| keys.contains(&it.key())) {
                let roll_config = self.roll_config(TRANSACTIONS_TOPIC);
                abort_open_txns(&store, log, roll_config, producer_ids).await?;
            }
            store.close_and_write_segments().await?;
        }
        fs::remove_file(self.directory.unfenced())?;
        Ok(sync_directory(&self.directory.0)?)
    }
}

async fn abort_open_txns(
    store: &Store,
    log: &Rc<Log<ProducerState>>,
    roll_config: RollConfig,
    producer_ids: &BTreeSet<ProducerId>,
) -> Result<(), Failure> {
    let (mut unpacker, mut aborts) = (Unpacker::default(), BTreeMap::new());
    let mut replay = |key: &[u8], value: Option<&[u8]>| {
        match abort_if_open(key, value, producer_ids).map_err(|error| error.to_string())? {
            Some(record) => aborts.insert(key.to_vec(), record),
            None => aborts.remove(key),
        };
        Ok::<_, Failure>(())
    };
    let visit = |item| match item {
        ScanItem::Batch(batch) => unpacker.unpack(&batch, &mut replay),
        ScanItem::Hole(hole) => {
            Err(format!("{} is damaged: run the repair again", hole.file.display()).into())
        }
    };
    store.verify_log(log, visit).await?;
    // If the log ends in a partly written group of records, that is completed first. The coordinator would
    // otherwise complete it after the aborts, and so overwrite them.
    let mut batches = unpacker.remainder(Timestamp(wall_ms()))?;
    for batch in &batches {
        unpacker.unpack(batch, &mut replay)?;
    }
    batches.extend(pack(aborts.into_values().collect(), Timestamp(wall_ms())));
    for mut batch in batches {
        batch.header.base_offset = log.log_end_offset().0;
        batch.header.leader_epoch = log.latest_epoch().unwrap_or_default().0;
        store.append_as_follower(log, &batch, roll_config, None)?;
    }
    Ok(())
}
