//! Standard input as records, one to a line, read on a thread of its own.
//!
//! A line is bytes in any encoding that keeps ASCII. Its LF or CRLF is not part of it, nor is a
//! byte order mark at the start of the input.

use std::io::{self, BufRead, BufReader, Read};

use tokio::sync::mpsc;

use super::record_format::InputRecord;
use super::{Outcome, warn};

/// Sixty-four times the default `max.message.bytes`.
const MAX_LINE_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 256 << 10;
const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";
const UTF16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

/// Sends the records of each read together. An error follows the records before it, and is last.
pub fn read_records(
    parse: impl Fn(&[u8]) -> Outcome<Option<InputRecord>> + Send + 'static,
) -> mpsc::Receiver<Outcome<Vec<InputRecord>>> {
    let (sender, receiver) = mpsc::channel(2);
    std::thread::spawn(move || {
        let mut input = BufReader::with_capacity(READ_BYTES, io::stdin().lock());
        let (mut buffer, mut records) = (Vec::new(), Vec::new());
        let mut has_warned = false;
        for number in 1_u64.. {
            let parsed = match read_line(&mut input, &mut buffer, number == 1) {
                Ok(Some(line)) => {
                    if !has_warned && line.contains(&b'\r') {
                        has_warned = true;
                        warn(format!(
                            "line {number} holds a carriage return, which ends no line; if it should, pass the input through `tr '\\r' '\\n'`"
                        ));
                    }
                    parse(line)
                }
                Ok(None) => return,
                Err(cause) => Err(cause),
            };
            let failure = parsed.map(|record| records.extend(record)).err();
            let would_wait = !input.buffer().contains(&b'\n');
            if (would_wait || failure.is_some())
                && sender
                    .blocking_send(Ok(std::mem::take(&mut records)))
                    .is_err()
            {
                return;
            }
            if let Some(cause) = failure {
                let _ = sender
                    .blocking_send(Err(format!("line {number} of the input: {cause}").into()));
                return;
            }
        }
    });
    receiver
}

fn read_line<'a>(
    input: &mut impl BufRead,
    buffer: &'a mut Vec<u8>,
    is_first: bool,
) -> Outcome<Option<&'a [u8]>> {
    buffer.clear();
    input
        .take(MAX_LINE_BYTES as u64 + 1)
        .read_until(b'\n', buffer)?;
    if buffer.len() > MAX_LINE_BYTES {
        return Err(format!("it is longer than {} MiB", MAX_LINE_BYTES >> 20).into());
    }
    let mut line = &buffer[..];
    if is_first {
        if UTF16_MARKS.iter().any(|mark| line.starts_with(mark)) {
            return Err("the text is UTF-16; pass it through `iconv -f UTF-16 -t UTF-8`".into());
        }
        line = line.strip_prefix(UTF8_MARK).unwrap_or(line);
    }
    if line.is_empty() {
        return Ok(None);
    }
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    Ok(Some(line.strip_suffix(b"\r").unwrap_or(line)))
}
