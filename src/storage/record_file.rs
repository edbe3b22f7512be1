//! Files of checksummed records that are replaced whole: a crash leaves the old file or the new.
//!
//! A record is its length, a checksum chained to the record before, and its bytes. An empty record
//! ends the file.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::{Buf, Bytes};
use ringlane_runtime::{AlignedBuf, Disk, File, Flush, Open};

use crate::error::OpenError;

const BUFFER_BYTES: usize = 256 << 10;

pub struct RecordWriter<'a> {
    disk: &'a dyn Disk,
    path: &'a Path,
    draft: PathBuf,
    file: Rc<dyn File>,
    buffer: AlignedBuf,
    position: u64,
    checksum: u32,
}

fn chained(previous: u32, record: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(previous);
    hasher.update(&(record.len() as u32).to_le_bytes());
    hasher.update(record);
    hasher.finalize()
}

impl<'a> RecordWriter<'a> {
    pub async fn start(disk: &'a dyn Disk, path: &'a Path) -> io::Result<Self> {
        let draft = path.with_extension("draft");
        let file = disk.open(&draft, Open::Empty).await?;
        let buffer = AlignedBuf::with_capacity(BUFFER_BYTES);
        Ok(Self {
            disk,
            path,
            draft,
            file,
            buffer,
            position: 0,
            checksum: 0,
        })
    }

    pub async fn push(&mut self, record: &[u8]) -> io::Result<()> {
        self.checksum = chained(self.checksum, record);
        self.write(&(record.len() as u32).to_le_bytes()).await?;
        self.write(&self.checksum.to_le_bytes()).await?;
        self.write(record).await
    }

    /// Puts the file in place durably, and returns its size.
    pub async fn finish(mut self) -> io::Result<u64> {
        self.push(&[]).await?;
        self.buffer.pad_to_block();
        self.drain().await?;
        self.file.sync().await?;
        self.disk.rename(&self.draft, self.path).await?;
        self.disk
            .sync_dir(self.path.parent().expect("a file has a directory"))
            .await?;
        Ok(self.position)
    }

    async fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.buffer.room() == 0 {
                self.drain().await?;
            }
            let (part, rest) = bytes.split_at(bytes.len().min(self.buffer.room()));
            self.buffer.extend_from_slice(part);
            bytes = rest;
        }
        Ok(())
    }

    async fn drain(&mut self) -> io::Result<()> {
        let full = std::mem::replace(&mut self.buffer, AlignedBuf::with_capacity(BUFFER_BYTES));
        let position = self.position;
        self.position += full.len() as u64;
        self.file
            .write(position, vec![full.freeze()], Flush::Later)
            .await
    }
}

/// The whole of a file, or `None` if there is no such file. For start-up only.
pub(crate) async fn read_file(disk: &dyn Disk, path: &Path) -> io::Result<Option<Bytes>> {
    let entries = match disk.list(path.parent().expect("a file has a directory")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        entries => entries?,
    };
    let Some(entry) = entries.iter().find(|entry| path.ends_with(&entry.name)) else {
        return Ok(None);
    };
    let buffer = AlignedBuf::with_capacity(entry.bytes as usize);
    let file = disk.open(path, Open::Existing).await?;
    Ok(Some(
        file.read(0, buffer.capacity(), buffer).await?.freeze(),
    ))
}

/// Every record of a file that must exist and must have at least one. For start-up only.
pub async fn read_records(disk: &dyn Disk, path: &Path) -> Result<Vec<Bytes>, OpenError> {
    let Some(mut rest) = read_file(disk, path).await? else {
        return Err(OpenError::damaged(path, "the file is missing"));
    };
    let (mut records, mut previous) = (Vec::new(), 0);
    while let (Ok(length), Ok(checksum)) = (rest.try_get_u32_le(), rest.try_get_u32_le())
        && rest
            .get(..length as usize)
            .is_some_and(|record| chained(previous, record) == checksum)
    {
        if length == 0 && !records.is_empty() {
            return Ok(records);
        }
        records.push(rest.split_to(length as usize));
        previous = checksum;
    }
    Err(OpenError::damaged(
        path,
        format!(
            "record {} is cut short or fails its checksum",
            records.len()
        ),
    ))
}

/// The records of a damaged file that still match their checksums.
pub(crate) fn intact_records(file: Bytes) -> Vec<Bytes> {
    let record_at = |position: usize| {
        let mut rest = &file[position..];
        let (length, checksum) = (rest.try_get_u32_le().ok()?, rest.try_get_u32_le().ok()?);
        let record = rest.get(..length as usize).filter(|it| !it.is_empty())?;
        Some((record, checksum, file.len() - rest.len() + record.len()))
    };
    let (mut records, mut previous, mut position) = (Vec::new(), 0, 0);
    while position < file.len() {
        position += 1;
        if let Some((record, checksum, end)) = record_at(position - 1) {
            // A damaged record's length is trusted if the next record's checksum is chained to it.
            if chained(previous, record) == checksum {
                records.push(file.slice_ref(record));
            } else if record_at(end).is_none_or(|(next, sum, _)| chained(checksum, next) != sum) {
                continue;
            }
            (previous, position) = (checksum, end);
        }
    }
    records
}
