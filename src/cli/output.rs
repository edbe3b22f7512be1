//! Standard output: tables for people and JSON for scripts, both made from the same rows.
//!
//! No text from a broker or a record reaches a terminal as a control sequence.

use std::error::Error;
use std::fmt::Write as _;
use std::io::{self, Write};

use serde::Serialize;
use tabwriter::TabWriter;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Outcome;

#[derive(Debug, thiserror::Error)]
#[error("cannot write to standard output: {0}")]
pub struct WriteError(pub io::Error);

/// Whether the reader closed standard output, as `| head` does. That is not a failure.
pub fn is_closed_pipe(error: &(dyn Error + 'static)) -> bool {
    error
        .downcast_ref()
        .is_some_and(|WriteError(cause)| cause.kind() == io::ErrorKind::BrokenPipe)
}

pub fn write(bytes: &[u8]) -> Outcome {
    let mut stdout = io::stdout().lock();
    Ok(stdout
        .write_all(bytes)
        .and_then(|()| stdout.flush())
        .map_err(WriteError)?)
}

/// Returns when standard output is a pipe that nothing reads any more.
#[expect(
    deprecated,
    reason = "it is unsound only for a type that can swap its descriptor"
)]
pub async fn closed_pipe() -> WriteError {
    // A file cannot be watched, and never closes.
    if let Ok(stdout) = AsyncFd::with_interest(io::stdout(), Interest::ERROR)
        && stdout.ready(Interest::ERROR).await.is_ok()
    {
        return WriteError(io::ErrorKind::BrokenPipe.into());
    }
    std::future::pending().await
}

/// `bytes` on one line, with escapes for control characters and for what is not UTF-8.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as one line of JSON, or else what `to_text` makes.
    pub fn show(self, value: &impl Serialize, to_text: impl FnOnce() -> String) -> Outcome {
        let text = if self.json {
            serde_json::to_string(value)? + "\n"
        } else {
            to_text()
        };
        write(text.as_bytes())
    }
}

/// Aligns rows under a heading. An empty cell shows as `-`, so that columns can be cut apart.
pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    columns(std::iter::once(heading.map(str::to_owned)).chain(rows))
}

/// Aligns values beside their labels.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    columns(
        fields
            .into_iter()
            .map(|(label, value)| [label.to_owned(), value]),
    )
}

fn columns<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> String {
    let cell = |text: String| {
        if text.is_empty() {
            "-".to_owned()
        } else {
            printable(text.as_bytes())
        }
    };
    let mut writer = TabWriter::new(Vec::new());
    for row in rows {
        writeln!(writer, "{}", row.map(cell).join("\t")).expect("writing to memory cannot fail");
    }
    let bytes = writer.into_inner().expect("writing to memory cannot fail");
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn list(numbers: &[i32]) -> String {
    numbers
        .iter()
        .map(i32::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

/// `1 record`, `2 records`.
pub fn count(number: impl ToString, noun: &str) -> String {
    let number = number.to_string();
    let plural = if number == "1" { "" } else { "s" };
    format!("{number} {noun}{plural}")
}
