//! Looking into a data directory from outside.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Every file under `directory`, with its contents.
pub fn snapshot(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(snapshot(&path));
        } else {
            files.insert(path.clone(), fs::read(path).unwrap());
        }
    }
    files
}

/// Flips a bit of `marker` in the one file that holds it and has `kind` in its name.
pub fn damage(directory: &Path, kind: &str, marker: &str) -> PathBuf {
    let mut found = snapshot(directory).into_iter().filter_map(|(path, bytes)| {
        path.file_name()?.to_str()?.contains(kind).then_some(())?;
        let pattern = regex::bytes::Regex::new(&regex::escape(marker)).unwrap();
        Some((pattern.find(&bytes)?.start(), path, bytes))
    });
    let (place, path, mut bytes) = found.next().expect("a file holds the marker");
    assert!(found.next().is_none(), "several files hold {marker}");
    bytes[place] ^= 1;
    fs::write(&path, bytes).unwrap();
    path
}

/// Overwrites a file with zeros, from `position` on.
pub fn wipe(path: &Path, position: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[position..].fill(0);
    fs::write(path, bytes).unwrap();
}
