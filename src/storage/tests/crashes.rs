//! Random work, ended again and again by a power cut or by kill -9. `SEEDS=100..9000` runs more.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures::channel::oneshot;
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::sleep;

use super::fixture::*;
use super::model::LOST;
use super::workload::{History, Shape};
use crate::Limits;

const SMALL_LOGS: Shape = Shape {
    logs: 6,
    largest_value: 24_000,
    segment_bytes: 120_000,
    removes: true,
    compacts: false,
    truncations: false,
};

const COMPACTED_LOGS: Shape = Shape {
    logs: 2,
    largest_value: 12_000,
    segment_bytes: 40_000,
    removes: true,
    compacts: true,
    truncations: false,
};

/// Segments long enough to fill pages of their index.
const LONG_LOG: Shape = Shape {
    logs: 1,
    largest_value: 120_000,
    segment_bytes: 12 << 20,
    removes: false,
    compacts: false,
    truncations: false,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Recovering,
    Resharding,
    Working,
}

#[derive(Debug, Default)]
struct Tally {
    /// By phase.
    power_cuts: [Cell<u32>; 3],
    kills: Cell<u32>,
    truncations: Cell<usize>,
    checkpoints: Cell<u64>,
    compactions: Cell<u64>,
    read_bytes: Cell<u64>,
}

struct Run {
    disk: SimDisk,
    history: History,
    shape: Shape,
    phase: Cell<Phase>,
    tally: Rc<Tally>,
}

impl Run {
    async fn start(&self, shards: u32) -> Vec<TestStore> {
        self.phase.set(Phase::Recovering);
        let manifest = root().read_manifest(&self.disk).await.unwrap();
        if manifest.is_some_and(|manifest| manifest.shards != shards) {
            self.phase.set(Phase::Resharding);
        }
        // An operator may change the memory, and so the limits, between any two starts.
        let mut limits = Limits {
            cache_bytes: TINY.cache_bytes << fastrand::u8(..3),
            ..TINY
        };
        limits.journal.file_bytes >>= fastrand::u8(..2);
        limits.journal.max_files = fastrand::u64(2..8);
        let disk = Rc::new(self.disk.clone());
        let stores = open_shards(disk, &root(), shards, limits).await.unwrap();
        self.phase.set(Phase::Working);
        self.history.recovered(&stores);
        stores
    }

    async fn work(&self, stores: &[TestStore], steps: u32) {
        if fastrand::u8(..3) == 0 {
            self.history.check_everything().await;
        }
        for _ in 0..steps {
            self.history.step(stores, self.shape).await;
        }
        for stats in stores.iter().map(|store| store.stats()) {
            self.tally.checkpoints.update(|sum| sum + stats.checkpoints);
            self.tally.compactions.update(|sum| sum + stats.compactions);
            self.tally.read_bytes.update(|sum| sum + stats.read_bytes);
        }
    }

    async fn live_and_crash(self: &Rc<Self>, shards: u32, steps: u32) {
        let (run, (finished, done)) = (self.clone(), oneshot::channel());
        let process = sim::start_process(async move {
            run.work(&run.start(shards).await, steps).await;
            let _ = finished.send(());
        });
        let latest_us = if fastrand::u8(..3) == 0 {
            [15_000, 60_000, 120_000][fastrand::usize(..3)]
        } else {
            // Waiting for the end shows that the work never gets stuck.
            done.await.unwrap();
            [1, 1_000, 20_000][fastrand::usize(..3)]
        };
        sleep(Duration::from_micros(fastrand::u64(..latest_us))).await;
        sim::kill(process);
        self.history.crashed();
        let is_killed = fastrand::u8(..3) == 0;
        if is_killed {
            self.disk.process_killed();
            self.tally.kills.update(|count| count + 1);
        }
        if !is_killed || fastrand::u8(..4) == 0 {
            self.disk.power_cut();
            self.tally.power_cuts[self.phase.get() as usize].update(|count| count + 1);
        }
    }
}

fn crash_repeatedly(seed: u64, shape: Shape, steps: u32, tally: &Rc<Tally>, disk_lies: bool) {
    let run = Rc::new(Run {
        disk: SimDisk::new(SimDisk::ENDLESS),
        history: History::default(),
        shape,
        phase: Cell::new(Phase::Recovering),
        tally: tally.clone(),
    });
    sim::run(seed, async move {
        let mut shards = 1;
        for life in 0..25 {
            if disk_lies && life == 5 {
                run.disk.ignore_flushes();
            }
            if fastrand::u8(..4) == 0 {
                shards = fastrand::u32(1..4);
            }
            run.live_and_crash(shards, fastrand::u32(..steps)).await;
        }
        let stores = run.start(shards).await;
        run.history.check_everything().await;
        run.tally
            .truncations
            .update(|sum| sum + run.history.truncations());
        if shape.compacts {
            run.history.check_compaction_finishes().await;
        }
        sleep(Duration::from_secs(1)).await;
        let logs = stores.iter().flat_map(|store| store.logs());
        let segments = logs.flat_map(|log| log.segments());
        let ids: Vec<_> = segments
            .map(|segment| format!("-{}.", segment.id))
            .collect();
        for path in run
            .disk
            .files()
            .iter()
            .filter(|path| path.starts_with("/logs"))
        {
            let is_in_use = ids.iter().any(|id| path.to_string_lossy().contains(id));
            assert!(is_in_use, "{path:?} is left over");
        }
    });
}

#[test]
fn a_thousand_power_cuts_lose_and_double_nothing() {
    let tally = Rc::<Tally>::default();
    let is_enough = || {
        let cuts = tally.power_cuts.clone().map(Cell::into_inner);
        cuts.iter().sum::<u32>() >= 1000
            && cuts.iter().all(|&in_phase| in_phase >= 50)
            && tally.kills.get() >= 300
            && tally.checkpoints.get() >= 1000
            && tally.read_bytes.get() >= 50 << 20
    };
    for seed in seeds_until(0..80, is_enough) {
        crash_repeatedly(seed, SMALL_LOGS, 120, &tally, false);
    }
    assert!(is_enough(), "{tally:?}");
}

#[test]
fn power_cuts_during_compaction_lose_no_latest_value_and_bring_no_key_back() {
    let tally = Rc::<Tally>::default();
    let is_enough = || tally.compactions.get() >= 400;
    for seed in seeds_until(0..40, is_enough) {
        crash_repeatedly(seed, COMPACTED_LOGS, 120, &tally, false);
    }
    assert!(is_enough(), "{tally:?}");
}

#[test]
fn power_cuts_around_truncations_leave_each_done_or_undone() {
    for shape in [SMALL_LOGS, COMPACTED_LOGS] {
        let tally = Rc::<Tally>::default();
        let is_enough = || tally.truncations.get() >= 500;
        for seed in seeds_until(0..30, is_enough) {
            let shape = Shape {
                truncations: true,
                logs: 2,
                ..shape
            };
            crash_repeatedly(seed, shape, 120, &tally, false);
        }
        assert!(is_enough(), "{tally:?}");
    }
}

#[test]
fn power_cuts_leave_the_indexes_of_long_segments_right() {
    for seed in seeds(0..2) {
        crash_repeatedly(seed, LONG_LOG, 160, &Rc::default(), false);
    }
}

#[test]
fn the_same_test_fails_on_a_disk_that_ignores_flushes() {
    let failure = |seed, steps| {
        let test = || crash_repeatedly(seed, SMALL_LOGS, steps, &Rc::default(), true);
        let panic = std::panic::catch_unwind(test).expect_err("the lie went unnoticed");
        panic.downcast_ref::<String>().cloned().unwrap_or_default()
    };
    for seed in 0..10 {
        failure(seed, 120);
    }
    // Those leave damage that recovery reports. After a short life, sometimes only the model can tell.
    let finds_loss = (0..300).any(|seed| failure(seed, 6).contains(LOST));
    assert!(finds_loss);
}

#[test]
fn a_checkpoint_that_overtakes_a_deletion_never_leaves_two_logs_for_a_partition() {
    for seed in 0..300 {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            one_life(&disk, TINY, async |store| {
                let first = store.create(key(0), 0);
                sleep(Duration::from_micros(1)).await;
                store.delete(&first);
                store.create(key(0), 0);
                store.checkpoint().await.unwrap();
            })
            .await;
            assert_eq!(open_one(&disk, TINY).await.unwrap().logs().len(), 1);
        });
    }
}
