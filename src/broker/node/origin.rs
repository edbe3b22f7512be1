//! Tells a data directory from a copy of it, which may be a backup that is out of date.
//!
//! A file holds its own inode number and time of birth, which no program that copies files can keep. A
//! snapshot of the whole filesystem keeps both, and is found out only by the other voters.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use ringlane_storage::{DataDir, ORIGIN_FILE};

pub struct Origin {
    root: PathBuf,
    /// As of the start. A directory without the file is no copy.
    pub is_copy: bool,
    is_recorded: bool,
}

fn identity(file: &Metadata) -> String {
    // Some filesystems keep no time of birth.
    let born = file.created().ok();
    let born = born.and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    format!("{} {}\n", file.ino(), born.unwrap_or_default().as_nanos())
}

impl Origin {
    pub fn read(directory: &DataDir) -> io::Result<Self> {
        let path = directory.0.join(ORIGIN_FILE);
        let is_original = match fs::metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            file => {
                let own = identity(&file?);
                Some(fs::read(&path).is_ok_and(|stored| stored == own.as_bytes()))
            }
        };
        Ok(Self {
            root: directory.0.clone(),
            is_copy: is_original == Some(false),
            is_recorded: is_original == Some(true),
        })
    }

    /// Makes this directory the original. Call once the controller has recorded the node's doubts.
    pub fn record(&self) {
        let write = || {
            let path = self.root.join(ORIGIN_FILE);
            let draft = path.with_extension("draft");
            let mut file = File::create(&draft)?;
            file.write_all(identity(&file.metadata()?).as_bytes())?;
            file.sync_all()?;
            fs::rename(draft, path)?;
            File::open(&self.root)?.sync_all()
        };
        // A failure to record it must not stop the start, since a node must start on a full disk.
        if !self.is_recorded
            && let Err(error) = write()
        {
            tracing::warn!(%error, "cannot write {ORIGIN_FILE}; the next start tries again");
        }
    }
}
