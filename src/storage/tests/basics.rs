//! The same short story on the simulated disk and on the real one.

use std::rc::Rc;

use ringlane_protocol::batch::Batch;
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{DirectDisk, Disk, start_thread};

use super::fixture::*;
use crate::DataDir;

async fn write(disk: Rc<dyn Disk>, directory: DataDir) -> Vec<Batch> {
    let store = &open_shards(disk, &directory, 1, TINY).await.unwrap()[0];
    let log = store.create(key(0), 1);
    let mut batches = Vec::new();
    for bytes in [10, 5_000, 70_000, 300].repeat(20) {
        store.until_room().await;
        batches.push(append_bytes(store, &log, bytes, roll_at(400_000)));
        store.until_durable().await;
        assert_eq!(log.flushed_offset().0, log.log_end_offset().0);
    }
    assert!(read_all(store, &log).await.unwrap() == batches);
    store.close().await;
    batches
}

async fn read_on_two_shards(disk: Rc<dyn Disk>, directory: DataDir) -> Vec<Batch> {
    let store = &open_shards(disk, &directory, 2, TINY).await.unwrap()[1];
    read_all(store, &store.logs()[0]).await.unwrap()
}

#[test]
fn appended_batches_are_read_back_after_reopening_the_simulated_disk() {
    sim::run(1, async {
        let (disk, directory) = (SimDisk::new(1 << 30), root());
        let written = sim::run_process(write(Rc::new(disk.clone()), directory.clone())).await;
        disk.power_cut();
        assert!(read_on_two_shards(Rc::new(disk), directory).await == written);
    });
}

/// Holds the directory's lock as the broker does, so that no write of an earlier thread lands late.
fn on_real_disk<F: Future<Output = Vec<Batch>> + 'static>(
    directory: &DataDir,
    main: fn(Rc<dyn Disk>, DataDir) -> F,
) -> Vec<Batch> {
    let (sender, result) = std::sync::mpsc::channel();
    let directory = directory.clone();
    let lock = std::fs::File::create(directory.lock()).unwrap();
    lock.lock().unwrap();
    let main = move || async move {
        let disk = Rc::new(DirectDisk::new(&directory.0, &lock).unwrap());
        sender.send(main(disk, directory).await).unwrap();
    };
    let thread = start_thread("store".into(), None, main).unwrap();
    thread.join().unwrap();
    result.recv().unwrap()
}

#[test]
fn appended_batches_are_read_back_after_reopening_the_real_disk() {
    let temporary = tempfile::tempdir().unwrap();
    let directory = DataDir(temporary.path().to_owned());
    let written = on_real_disk(&directory, write);
    assert!(on_real_disk(&directory, read_on_two_shards) == written);
}
