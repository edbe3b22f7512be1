//! Parsers for the values of flags.

use std::time::Duration;

use ringlane_client::{Acks, Position};
use ringlane_common::config::in_plain_units;
pub use ringlane_common::position::POSITION_HELP;
use ringlane_protocol::batch::Compression;

/// Longer than any run or wait, and short enough for every clock to add.
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
/// The protocol's limit on any string.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

pub fn address(text: &str) -> Result<String, String> {
    let text = text.trim();
    match text.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT, such as 127.0.0.1:9092".to_owned()),
    }
}

/// A topic's or a group's name. Which characters it may hold is for the broker to say.
pub fn name(text: &str) -> Result<String, String> {
    if (1..=MAX_NAME_BYTES).contains(&text.len()) {
        Ok(text.to_owned())
    } else {
        Err(format!("a name has 1 to {MAX_NAME_BYTES} bytes"))
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration > LONGEST_DURATION => Err("the limit is 365 days".to_owned()),
        outcome => outcome.map_err(|error| error.to_string()),
    }
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or("it must be more than zero".to_owned())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("expected NAME=VALUE".to_owned()),
    }
}

pub fn setting(text: &str) -> Result<(String, String), String> {
    let (name, value) = pair(text)?;
    let value = in_plain_units(&name, &value);
    Ok((name, value))
}

/// Takes `\t` for a tab, which is hard to type in a shell.
pub fn separator(text: &str) -> Result<String, String> {
    match text {
        "" => Err("a separator cannot be empty".to_owned()),
        r"\t" => Ok("\t".to_owned()),
        _ => Ok(text.to_owned()),
    }
}

pub fn acks(text: &str) -> Result<Acks, String> {
    match text {
        "0" => Ok(Acks::None),
        "1" => Ok(Acks::Leader),
        "all" | "-1" => Ok(Acks::All),
        _ => Err("expected 0, 1 or all".to_owned()),
    }
}

pub fn compression(text: &str) -> Result<Compression, String> {
    let found = Compression::ALL
        .into_iter()
        .find(|codec| codec.name() == text);
    found.ok_or_else(|| {
        format!(
            "expected one of {}",
            Compression::ALL.map(Compression::name).join(", ")
        )
    })
}

pub fn position(text: &str) -> Result<Position, String> {
    text.parse()
}
