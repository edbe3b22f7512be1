//! A place in a partition's log, as people type it.

use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

pub const POSITION_HELP: &str = "start, end, local-start, an offset, -N for N before the end, \
    a time such as 2026-01-31T12:00:00Z, or an age such as 15m";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Start,
    /// The first offset on the leader's own disk (KIP-405).
    LocalStart,
    End,
    Offset(i64),
    /// This many offsets before the end, or the start if that is nearer.
    BeforeEnd(i64),
    /// The first record at or after these milliseconds since 1970, or the end if there is none.
    Time(i64),
}

impl FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let at = |time: Option<SystemTime>| {
            let since_1970 = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            Self::Time(since_1970.unwrap_or_default().as_millis() as i64)
        };
        let number = |digits: &str| digits.parse::<i64>().ok().filter(|number| *number >= 0);
        if matches!(text, "start" | "earliest" | "beginning") {
            Ok(Self::Start)
        } else if matches!(text, "local-start" | "earliest-local") {
            Ok(Self::LocalStart)
        } else if matches!(text, "end" | "latest") {
            Ok(Self::End)
        } else if let Some(count) = text.strip_prefix('-').and_then(number) {
            Ok(Self::BeforeEnd(count))
        } else if let Some(offset) = number(text) {
            Ok(Self::Offset(offset))
        } else if let Ok(time) = humantime::parse_rfc3339(text) {
            Ok(at(Some(time)))
        } else if let Ok(age) = humantime::parse_duration(text) {
            Ok(at(SystemTime::now().checked_sub(age)))
        } else {
            Err(format!("expected {POSITION_HELP}"))
        }
    }
}
