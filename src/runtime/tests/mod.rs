//! The runtime on real executor threads, and the kernel's traps on the simulated disk. A regression shows as a
//! hang, not as slowness.

mod scheduling;
mod sockets;

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use super::*;

const FEATURE_SETS: [RingFeatures; 2] = [RingFeatures::Baseline, RingFeatures::Current];

fn run_with<F: Future<Output = ()> + 'static>(
    features: RingFeatures,
    test: impl FnOnce() -> F + Send + 'static,
) {
    // Some tests hold hundreds of sockets.
    host::raise_descriptor_limit();
    let (finished, done) = mpsc::channel();
    let main = move || async move {
        test().await;
        finished.send(()).unwrap();
    };
    executor::start_thread_with(features, format!("{features:?}"), None, main).unwrap();
    done.recv_timeout(Duration::from_secs(120))
        .expect("the test hung or panicked");
}

fn run_on_executor<F: Future<Output = ()> + 'static>(test: impl FnOnce() -> F + Send + 'static) {
    run_with(RingFeatures::Current, test);
}

fn run_with_each_feature_set<F: Future<Output = ()> + 'static>(test: fn() -> F) {
    FEATURE_SETS
        .into_iter()
        .for_each(|features| run_with(features, test));
}

#[test]
fn the_real_disk_writes_more_buffers_than_one_call_takes_and_stops_reading_at_the_end() {
    run_with_each_feature_set(|| async {
        let directory = tempfile::tempdir().unwrap();
        let disk = DirectDisk::new(
            directory.path(),
            &std::fs::File::open(directory.path()).unwrap(),
        )
        .unwrap();
        let path = directory.path().join("file");
        let file = disk.open(&path, Open::OrCreate).await.unwrap();
        let blocks: Vec<_> = (0..1500)
            .map(|index| AlignedBuf::padded(&[index as u8; BLOCK]).freeze())
            .collect();
        file.write(0, blocks.clone(), Flush::Now).await.unwrap();
        let read = file
            .read(0, 2000 * BLOCK, AlignedBuf::with_capacity(2000 * BLOCK))
            .await
            .unwrap();
        assert!(*read == blocks.concat());
        disk.remove_file(&path).await.unwrap();
        let error = disk.open(&path, Open::Existing).await.err().unwrap();
        assert!(error.to_string().contains("file"), "{error}");
    });
}

#[test]
fn submissions_that_io_uring_refuses_wait_without_holding_the_thread() {
    run_on_executor(|| async {
        let directory = tempfile::tempdir().unwrap();
        let lock = std::fs::File::open(directory.path()).unwrap();
        let disk = DirectDisk::new(directory.path(), &lock).unwrap();
        ring::fail_next_submissions(&[libc::EAGAIN, libc::EINTR, libc::EBUSY].repeat(3));
        // More than the submission queue holds.
        let paths: Vec<_> = (0..300)
            .map(|number| directory.path().join(number.to_string()))
            .collect();
        let mut all = futures::future::try_join_all(paths.iter().map(|it| disk.create_dir(it)));
        assert!(futures::poll!(&mut all).is_pending());
        assert!(disk.list(directory.path()).unwrap().is_empty());
        all.await.unwrap();
        assert_eq!(disk.list(directory.path()).unwrap().len(), paths.len());
    });
}

fn random_blocks(count: usize) -> bytes::Bytes {
    let mut bytes = vec![0; count * BLOCK];
    fastrand::fill(&mut bytes);
    AlignedBuf::padded(&bytes).freeze()
}

async fn contents(disk: &dyn Disk, path: &Path) -> AlignedBuf {
    let file = disk.open(path, Open::Existing).await.unwrap();
    let buffer = AlignedBuf::with_capacity(64 * BLOCK);
    file.read(0, buffer.capacity(), buffer).await.unwrap()
}

#[test]
fn every_operation_gets_through_interruptions_and_short_transfers() {
    for seed in 0..200 {
        sim::run(seed, async {
            let disk = sim::SimDisk::new(sim::SimDisk::ENDLESS);
            disk.set_interruption_rate(0.6);
            let [directory, draft, path] = ["/d", "/d/draft", "/d/file"].map(Path::new);
            disk.create_dir(directory).await.unwrap();
            let file = disk.open(draft, Open::Empty).await.unwrap();
            let blocks = vec![random_blocks(3), random_blocks(1), random_blocks(9)];
            file.write(0, blocks.clone(), Flush::Now).await.unwrap();
            disk.rename(draft, path).await.unwrap();
            disk.sync_dir(directory).await.unwrap();
            assert!(*contents(&disk, path).await == blocks.concat());
            disk.damage(path, |bytes| bytes.truncate(5000));
            assert!(*contents(&disk, path).await == blocks[0][..5000]);
            disk.remove_file(path).await.unwrap();
            file.free(0..BLOCK as u64).await.unwrap();
            disk.remove_dir(directory).await.unwrap();
            assert!(disk.list(Path::new("/")).unwrap().is_empty());
        });
    }
}

#[test]
fn an_operation_that_is_refused_for_a_minute_pauses_between_attempts_and_then_succeeds() {
    sim::run(1, async {
        let disk = sim::SimDisk::new(sim::SimDisk::ENDLESS);
        disk.set_interruption_rate(1.0);
        let mut creation = disk.create_dir(Path::new("/d"));
        let minute = Duration::from_secs(60);
        assert!(timeout(minute, &mut creation).await.is_none());
        assert!((500..700).contains(&disk.interruptions()));
        disk.set_interruption_rate(0.0);
        creation.await.unwrap();
    });
}

#[test]
fn a_flushed_write_that_makes_its_file_longer_survives_a_power_cut() {
    for seed in 0..100 {
        sim::run(seed, async {
            let (disk, path) = (sim::SimDisk::new(sim::SimDisk::ENDLESS), Path::new("/f"));
            let mut file = disk.open(path, Open::Empty).await.unwrap();
            disk.sync_dir(Path::new("/")).await.unwrap();
            let blocks = [random_blocks(2), random_blocks(2)];
            for (position, block) in [0, 2 * BLOCK as u64].into_iter().zip(&blocks) {
                // A process that is killed before its flush leaves a size that is not durable.
                if fastrand::bool() {
                    let unflushed = file.write(position, vec![block.clone()], Flush::Later);
                    unflushed.await.unwrap();
                    file = disk.open(path, Open::Existing).await.unwrap();
                }
                let flushed = file.write(position, vec![block.clone()], Flush::Now);
                flushed.await.unwrap();
            }
            disk.power_cut();
            assert!(*contents(&disk, path).await == blocks.concat());
        });
    }
}
