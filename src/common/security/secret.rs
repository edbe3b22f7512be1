//! Secrets: making them, and reading them from files as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ring::rand::{SystemRandom, generate};

/// Several times the largest bundle of public roots.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Digits and small letters, which is what the salts and nonces of Kafka's own tools look like.
pub(super) fn as_text(bytes: &[u8]) -> String {
    let digit = |byte: &u8| char::from_digit(u32::from(byte % 36), 36);
    bytes.iter().filter_map(digit).collect()
}

/// Random text with over 128 bits of entropy.
pub fn random_text() -> String {
    let bytes = generate::<[u8; 26]>(&SystemRandom::new());
    as_text(&bytes.expect("the kernel has random bytes").expose())
}

fn open(path: &Path) -> Result<File, String> {
    File::open(path).map_err(|error| format!("cannot read {path:?}: {error}"))
}

fn read_all(source: impl Read, name: &str) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    (source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {name}: {error}"))?;
    match bytes.len() as u64 > MAX_FILE_BYTES {
        true => Err(format!("{name} is larger than {MAX_FILE_BYTES} bytes")),
        false => Ok(bytes),
    }
}

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    read_all(open(path)?, &format!("{path:?}"))
}

/// Reads text, without its byte order mark. Errors call the source `name`.
pub fn decode(source: impl Read, name: &str) -> Result<String, String> {
    let bytes = read_all(source, name)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into()),
        _ => Err(format!("{name} is not text in UTF-8")),
    }
}

pub fn read_text(path: &Path) -> Result<String, String> {
    decode(open(path)?, &format!("{path:?}"))
}

pub fn read_secret(path: &Path) -> Result<String, String> {
    read_secret_from(open(path)?, &format!("{path:?}"))
}

/// Reads a secret of one line, without the line ending.
pub fn read_secret_from(source: impl Read, name: &str) -> Result<String, String> {
    match decode(source, name)?.trim_end_matches(['\r', '\n']) {
        "" => Err(format!("{name} is empty")),
        text if text.trim_end().contains('\n') => Err(format!("{name} has more than one line")),
        text => Ok(text.lines().next().unwrap_or_default().into()),
    }
}
