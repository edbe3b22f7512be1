//! The file operations that repairs share. What `link_aside` sets aside is durable before the original is replaced.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ringlane_runtime::{DirectDisk, Disk, wall_ms};

use super::{Failure, StoppedNode};

const SET_ASIDE: &str = "set-aside";
/// The directory in which a replacement is built before it is renamed into place.
pub(super) const STAGING: &str = "repair.draft";

pub(super) fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Hard-links `file` under `aside`, in a directory with the name of its parent.
pub(super) fn link_aside(file: &Path, aside: &Path) -> io::Result<()> {
    let mut names = file.iter().rev();
    let (name, parent) = (
        names.next().unwrap_or_default(),
        names.next().unwrap_or_default(),
    );
    let directory = aside.join(parent);
    fs::create_dir_all(&directory)?;
    fs::hard_link(file, directory.join(name))?;
    directory.ancestors().take(4).try_for_each(sync_directory)
}

impl StoppedNode {
    /// Returns the disk to write to, and a new directory for the files that will be replaced.
    pub(super) fn start_writing(&self) -> Result<(Rc<dyn Disk>, PathBuf), Failure> {
        let root = std::path::absolute(&self.directory.0)?;
        let owner = self.lock.metadata()?.uid();
        if owner != rustix::process::geteuid().as_raw() {
            return Err(format!("the broker could not open what this user writes: repair as the directory's owner, with sudo -u '#{owner}'").into());
        }
        let disk: Rc<dyn Disk> = Rc::new(DirectDisk::new(&root, &self.lock)?);
        let aside = root.join(SET_ASIDE).join(wall_ms().to_string());
        fs::create_dir_all(&aside)?;
        Ok((disk, aside))
    }
}
