//! Reads a journal back, and decides whether its end is intact, torn by a crash or damaged.

use std::collections::BTreeSet;
use std::path::Path;

use bytes::Bytes;
use ringlane_runtime::{AlignedBuf, BLOCK, Disk, Flush, Open, block_ceil, yield_if_due};
use ringlane_schema::storage::JournalPositionT;

use crate::error::OpenError;
use crate::journal::commit::{HEADER_BYTES, Header};
use crate::journal::{end_mark, file_path};
use crate::record_file::read_file;

/// Torn commits are kept under this many names, so that they cannot pile up.
const SET_ASIDE_FILES: u64 = 8;

/// Returns the position after the last complete commit, and whether the end mark is there.
pub(super) async fn replay(
    disk: &dyn Disk,
    directory: &Path,
    files: &BTreeSet<u64>,
    mut at: JournalPositionT,
    mut apply: impl FnMut(&[u8]) -> Result<(), String>,
) -> Result<(JournalPositionT, bool), OpenError> {
    let path = |number| file_path(directory, number);
    let Some(mut bytes) = load(disk, &path(at.file), &at).await? else {
        return Err(OpenError::damaged(&path(at.file), "the file is missing"));
    };
    if at.position > 0 && bytes.iter().all(|byte| *byte == 0) {
        let problem = "it held commits, and now holds only zeros";
        return Err(OpenError::damaged(&path(at.file), problem));
    }
    loop {
        while let Some((header, payload)) = commit_at(after(&bytes, at.position), &at) {
            apply(payload).map_err(|problem| OpenError::damaged(&path(at.file), problem))?;
            at.position += block_ceil((HEADER_BYTES + payload.len()) as u64);
            at.sequence += 1;
            at.previous_checksum = header.checksum;
            yield_if_due().await;
        }
        let next = load(disk, &path(at.file + 1), &at)
            .await?
            .unwrap_or_default();
        if commit_at(&next, &at).is_some() {
            (bytes, at.file, at.position) = (next, at.file + 1, 0);
            continue;
        }

        let ends = [after(&bytes, at.position), &next];
        // A file is prepared only once the one before it holds a commit.
        if files.last() > Some(&(at.file + 1))
            || ends.iter().any(|bytes| has_later_commit(bytes, &at))
        {
            let JournalPositionT {
                sequence, position, ..
            } = at;
            let problem = format!(
                "commit {sequence}, at or after byte {position}, is unreadable, yet later ones exist"
            );
            return Err(OpenError::damaged(&path(at.file), problem));
        }
        let is_marked = ends[0].starts_with(&end_mark(&at)[..HEADER_BYTES]);
        if !is_marked && let Some(torn) = ends.iter().find_map(|bytes| torn_commit(bytes, &at)) {
            set_aside(disk, directory, at.sequence, torn).await;
        }
        return Ok((at, is_marked));
    }
}

async fn load(
    disk: &dyn Disk,
    path: &Path,
    at: &JournalPositionT,
) -> Result<Option<Bytes>, OpenError> {
    let Some(bytes) = read_file(disk, path).await? else {
        return Ok(None);
    };
    if (bytes.len() as u64) < at.file_bytes {
        let problem = format!("it has {} of its {} bytes", bytes.len(), at.file_bytes);
        return Err(OpenError::damaged(path, problem));
    }
    // After kill -9 a commit can be readable without being durable.
    disk.open(path, Open::Existing).await?.sync().await?;
    Ok(Some(bytes))
}

fn after(bytes: &[u8], position: u64) -> &[u8] {
    bytes.get(position as usize..).unwrap_or_default()
}

fn commit_at<'a>(bytes: &'a [u8], at: &JournalPositionT) -> Option<(Header, &'a [u8])> {
    let header = Header::parse(bytes).filter(|header| header.belongs_at(at))?;
    let payload = header.payload(bytes)?;
    Some((header, payload))
}

fn has_later_commit(bytes: &[u8], at: &JournalPositionT) -> bool {
    let mut headers = bytes.chunks(BLOCK).filter_map(Header::parse);
    headers.any(|header| {
        header.is_valid && header.journal_id == at.journal_id && header.sequence > at.sequence
    })
}

/// What is left of the expected commit, if any of it reached the disk.
fn torn_commit<'a>(bytes: &'a [u8], at: &JournalPositionT) -> Option<&'a [u8]> {
    let header = Header::parse(bytes)?;
    let is_expected =
        header.sequence == at.sequence || header.previous_checksum == at.previous_checksum;
    let length = if header.is_valid {
        HEADER_BYTES + header.payload_bytes
    } else {
        bytes.len()
    };
    (at.sequence > 0 && is_expected).then(|| &bytes[..length.min(bytes.len())])
}

async fn set_aside(disk: &dyn Disk, directory: &Path, sequence: u64, torn: &[u8]) {
    let path = directory.join(format!("set-aside-{}", sequence % SET_ASIDE_FILES));
    let save = async {
        let file = disk.open(&path, Open::Empty).await?;
        file.write(0, vec![AlignedBuf::padded(torn).freeze()], Flush::Now)
            .await?;
        disk.sync_dir(directory).await
    };
    match save.await {
        Ok(()) => tracing::warn!(
            ?path,
            sequence,
            "the last write before a crash was torn, and is set aside"
        ),
        Err(error) => {
            tracing::warn!(%error, sequence, "the last write before a crash was torn, and could not be kept")
        }
    }
}

/// The payload of every complete commit in a journal's files, oldest first, including commits left in recycled
/// files.
pub(crate) fn intact_payloads(files: &[Bytes]) -> Vec<Bytes> {
    let mut found = Vec::new();
    for bytes in files {
        let mut position = 0;
        while position < bytes.len() {
            let header = Header::parse(&bytes[position..]).filter(|header| header.is_valid);
            // Records inside a commit must not be taken for commits.
            let length = header
                .as_ref()
                .map_or(BLOCK, |it| HEADER_BYTES + it.payload_bytes);
            if let Some(header) = header
                && let Some(payload) = header.payload(&bytes[position..])
            {
                found.push((header.sequence, bytes.slice_ref(payload)));
            }
            position += length.next_multiple_of(BLOCK);
        }
    }
    found.sort_by_key(|(sequence, _)| *sequence);
    found.into_iter().map(|(_, payload)| payload).collect()
}
