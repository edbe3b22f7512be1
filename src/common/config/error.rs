//! Why a setting is refused. Names and values come from users, so messages quote and shorten them.

use ringlane_protocol::{ApiError, ErrorCode};

use super::schema::Scope;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("unknown {scope} setting {}{}", quote(name), suggest(nearest))]
    Unknown {
        scope: Scope,
        name: String,
        nearest: Option<String>,
    },
    #[error("invalid value {} for {name}: must be {expected}", quote(value))]
    Invalid {
        name: String,
        value: String,
        expected: String,
    },
    #[error("{name} cannot change while the broker runs: set it at start-up")]
    StartupOnly { name: String },
    #[error("{name} is not a list, so nothing can be appended to it or subtracted from it")]
    NotAList { name: String },
    #[error("{} is given more than once", quote(name))]
    Repeated { name: String },
    #[error("{} needs a value", quote(name))]
    NoValue { name: String },
}

impl ConfigError {
    /// Whether Kafka answers this with INVALID_REQUEST. It answers the rest with INVALID_CONFIG.
    pub(super) fn is_invalid_request(&self) -> bool {
        matches!(
            self,
            Self::StartupOnly { .. } | Self::Repeated { .. } | Self::NoValue { .. }
        )
    }
}

/// Longer than any setting's name.
const SHOWN_CHARS: usize = 100;

pub(super) fn quote(text: &str) -> String {
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn suggest(nearest: &Option<String>) -> String {
    nearest
        .as_ref()
        .map_or_else(String::new, |name| format!("; did you mean {name}?"))
}

/// The candidate most like `name`, unless none is much like it.
pub(super) fn nearest<'a>(
    name: &str,
    candidates: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    if name.len() > SHOWN_CHARS {
        return None;
    }
    let name = name.to_ascii_lowercase();
    candidates
        .map(|candidate| {
            (
                strsim::normalized_damerau_levenshtein(&name, candidate),
                candidate,
            )
        })
        .filter(|(likeness, _)| *likeness >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

impl From<ConfigError> for ApiError {
    fn from(error: ConfigError) -> Self {
        Self::new(
            if error.is_invalid_request() {
                ErrorCode::INVALID_REQUEST
            } else {
                ErrorCode::INVALID_CONFIG
            },
            error,
        )
    }
}
