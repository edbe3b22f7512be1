//! Recovery from a small store whose files the input has edited, three bytes to an edit.
//!
//! `journal` and `checkpoint` then make the checksums right again, or the fuzzer would never get past
//! them. `segment` and `framing` do not, and there no wrong record may be served.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;

use ringlane_protocol::batch::{Batch, BatchBuilder, Producer};
use ringlane_protocol::{NodeId, Offset, Timestamp, TopicIdPartition};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{BLOCK, Disk};
use ringlane_schema::storage::ShardCheckpoint;
use uuid::Uuid;

use super::journal::replay::intact_payloads;
use super::record_file::read_file;
use super::write::checkpoint;
use super::*;
use crate::ProducerState;

const LIMITS: Limits = Limits {
    cache_bytes: 128 << 10,
    journal: JournalSize {
        file_bytes: 8 * BLOCK as u64,
        max_files: 8,
    },
    open_files: 4,
    bulk_bytes: 8 << 10,
};

fn value(offset: i64) -> Vec<u8> {
    vec![offset as u8; [10, 100, 9000][offset as usize % 3]]
}

/// It has a checkpoint, and then journal entries of most kinds.
async fn build(disk: Rc<dyn Disk>) -> StoreLocation {
    let root = DataDir("/".into());
    let manifest = root
        .arrange_shards::<ProducerState>(&disk, Manifest::new("c".into(), NodeId(1)), 1, LIMITS)
        .await
        .unwrap();
    let location = root.store(&manifest, 0);
    let store = Store::<ProducerState>::open(disk, &location, LIMITS, SpaceClaims::default())
        .await
        .unwrap();
    let log = store.create(
        TopicIdPartition {
            topic_id: Uuid::max(),
            partition: 0,
        },
        0,
    );
    for offset in 0..12 {
        let mut builder = BatchBuilder::default();
        builder.push(offset, None, Some(&value(offset)), &[]);
        let producer = Producer {
            id: 1,
            epoch: 0,
            base_sequence: offset as i32,
            transactional: offset > 6,
        };
        let mut batch = Batch::parse(&builder.finish(producer)).unwrap();
        (batch.header.base_offset, batch.header.leader_epoch) = (offset, offset as i32 / 5);
        store.append(
            &log,
            &batch,
            RollConfig {
                segment_bytes: 12_000,
                segment_ms: i64::MAX,
            },
            (offset > 2).then_some(Timestamp(offset)),
        );
        if offset == 7 {
            store.until_durable().await;
            store.checkpoint().await.unwrap();
        }
    }
    store.until_durable().await;
    store.advance_log_start_offset(&log, Offset(1));
    store.truncate(&log, Offset(11)).await.unwrap();
    store.close().await;
    location
}

fn edit(bytes: &mut [u8], input: &[u8]) {
    // Most bytes are inside a record's value, where one is as good as another.
    let is_filling = |at: usize| at > 8 && bytes[at] != 0 && bytes[at - 9..at] == [bytes[at]; 9];
    let positions: Vec<_> = (0..bytes.len()).filter(|&at| !is_filling(at)).collect();
    for &[high, low, byte] in input.as_chunks().0 {
        if let Some(index) =
            usize::from(u16::from_be_bytes([high, low])).checked_rem(positions.len())
        {
            bytes[positions[index]] = byte;
        }
    }
}

/// Otherwise a target could pass by never getting as far as its parser.
fn assert_whole_if_untouched(input: &[u8], (served, is_reported): &(Vec<Batch>, bool)) {
    assert!(!input.is_empty() || (served.len() == 10 && !is_reported));
}

/// Returns the batches that the store serves after `tamper` has had its files, and whether it reported a fault.
fn recover(tamper: impl AsyncFnOnce(&SimDisk, PathBuf) + 'static) -> (Vec<Batch>, bool) {
    let served = Rc::new(RefCell::new((Vec::new(), false)));
    let kept = served.clone();
    sim::run(0, async move {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let location = sim::run_process(build(Rc::new(disk.clone()))).await;
        disk.process_killed();
        tamper(&disk, location.directory.clone()).await;
        let Ok(store) = Store::<ProducerState>::recover(
            Rc::new(disk),
            &location,
            LIMITS,
            SpaceClaims::default(),
        )
        .await
        else {
            return kept.borrow_mut().1 = true;
        };
        for log in store.logs() {
            let keep = |batch: &Batch, _| {
                kept.borrow_mut().0.push(batch.clone());
                None::<()>
            };
            let scanned = store
                .scan(&log, Offset::ZERO, log.log_end_offset(), keep)
                .await;
            kept.borrow_mut().1 |= scanned.is_err() || log.damage().is_some();
        }
    });
    served.take()
}

/// Edits and cuts one file under `top`, as it lies on disk. Whatever is then served must be right.
fn recover_raw(top: &'static str, input: &[u8]) -> (Vec<Batch>, bool) {
    let edits = input.to_vec();
    let recovered = recover(async move |disk, _| {
        let mut files = disk.files();
        files.retain(|path| path.to_string_lossy().starts_with(top));
        assert!(!files.is_empty());
        let [file, keep, edits @ ..] = &edits[..] else {
            return;
        };
        disk.damage(&files[usize::from(*file) % files.len()], |bytes| {
            edit(bytes, edits);
            bytes.truncate(usize::from(*keep) * 256);
        });
    });
    assert_whole_if_untouched(input, &recovered);
    for (offset, batch) in (first_offset(&recovered.0)..).zip(&recovered.0) {
        let mut records = batch.records().unwrap();
        let record = records.next_record().unwrap().unwrap();
        assert_eq!(
            (record.offset, record.value),
            (offset, Some(&value(offset)[..]))
        );
    }
    recovered
}

fn first_offset(served: &[Batch]) -> i64 {
    served.first().map_or(1, |batch| batch.header.base_offset)
}

pub fn segment(input: &[u8]) {
    let (served, is_reported) = recover_raw("/logs/", input);
    assert_eq!(first_offset(&served), 1);
    assert!(
        is_reported || served.len() == 10,
        "records were silently cut away"
    );
}

/// The headers and lengths of the journal and the checkpoint. Edits can make the journal's last commits look torn.
pub fn framing(input: &[u8]) {
    recover_raw("/shards-", input);
}

pub fn checkpoint(input: &[u8]) {
    let edits = input.to_vec();
    let recovered = recover(async move |disk, directory| {
        let path = checkpoint::path(&directory);
        let records = read_records(disk, &path).await.unwrap();
        let mut bytes = records.concat();
        edit(&mut bytes, &edits);
        let (mut writer, mut rest) = (RecordWriter::start(disk, &path).await.unwrap(), &bytes[..]);
        for record in records {
            writer
                .push(rest.split_off(..record.len()).unwrap())
                .await
                .unwrap();
        }
        writer.finish().await.unwrap();
    });
    assert_whole_if_untouched(input, &recovered);
}

pub fn journal(input: &[u8]) {
    let edits = input.to_vec();
    let recovered = recover(async move |disk, directory| {
        let records = read_records(disk, &checkpoint::path(&directory))
            .await
            .unwrap();
        let from = flatbuffers::root::<ShardCheckpoint>(&records[0])
            .unwrap()
            .unpack()
            .replay_from;
        let (mut paths, mut files) = (disk.files(), Vec::new());
        paths.retain(|path| path.to_string_lossy().contains(journal::FILE_PREFIX));
        for path in paths {
            files.extend(read_file(disk, &path).await.unwrap());
            disk.remove_file(&path).await.unwrap();
        }
        let mut payload = intact_payloads(&files).concat();
        edit(&mut payload, &edits);
        // All of it as the first commit of a new journal, under the same checkpoint.
        let size = JournalSize {
            file_bytes: from.file_bytes,
            ..LIMITS.journal
        };
        let position = Journal::format(disk, &directory, size).await.unwrap();
        let journal = Journal::open(
            Rc::new(disk.clone()),
            &directory,
            size,
            position.clone(),
            |_| Ok(()),
        )
        .await
        .unwrap();
        let mut commit = Commit::with_capacity(payload.len());
        commit.push(&payload);
        journal.commit(commit).await;
        let (path, head) = (
            checkpoint::path(&directory),
            flatbuffers::root::<ShardCheckpoint>(&records[0]).unwrap(),
        );
        let mut writer = checkpoint::start(disk, &path, position, head.next_change())
            .await
            .unwrap();
        writer.push(&records[1]).await.unwrap();
        writer.finish().await.unwrap();
    });
    assert_whole_if_untouched(input, &recovered);
}

#[test]
fn extreme_numbers_under_right_checksums_cause_no_panic() {
    for target in [checkpoint, journal] {
        for (start, byte) in (0..1200u16).step_by(8).flat_map(|at| [(at, 1), (at, 0xff)]) {
            let edits = (start..start + 8).map(|at| [(at >> 8) as u8, at as u8, byte]);
            target(edits.collect::<Vec<_>>().as_flattened());
        }
    }
}
