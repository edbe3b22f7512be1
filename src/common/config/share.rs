//! The values of share groups' settings (KIP-932).

use std::sync::LazyLock;

use regex::Regex;

use super::value::{Kind, Value, choice};

choice!(BackoffMode compared by str::eq { Off = "off", Fixed = "fixed", Exponential = "exponential" });
choice!(Ordering compared by str::eq { None = "none", Key = "key" });
choice!(IsolationLevel compared by str::eq { ReadUncommitted = "read_uncommitted", ReadCommitted = "read_committed" });

/// Where a new share partition starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetReset {
    Latest,
    Earliest,
    /// At the first record that is no older than this.
    ByDuration {
        ms: i64,
    },
}

impl Value for OffsetReset {
    const KIND: Kind = Kind::String;

    fn parse(text: &str) -> Option<Self> {
        match text {
            "latest" => Some(Self::Latest),
            "earliest" => Some(Self::Earliest),
            _ => duration_ms(text.strip_prefix("by_duration:")?).map(|ms| Self::ByDuration { ms }),
        }
    }

    fn expected() -> String {
        "latest, earliest or by_duration:PnDTnHnMn.nS".into()
    }
}

/// The part of ISO 8601 that Java's `Duration` reads, without signs.
fn duration_ms(text: &str) -> Option<i64> {
    const UNITS_MS: [f64; 4] = [86_400_000.0, 3_600_000.0, 60_000.0, 1000.0];
    static FORM: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i-u)^P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d*)?)S)?)?$")
            .expect("it is valid")
    });
    let parts = FORM
        .captures(text)
        .filter(|_| !text.ends_with(['P', 'p', 'T', 't']))?;
    let count = |part: Option<regex::Match>| part.map_or(Ok(0.0), |it| it.as_str().parse::<f64>());
    let ms = parts
        .iter()
        .skip(1)
        .zip(UNITS_MS)
        .map(|(part, unit)| count(part).map(|it| it * unit));
    Some(ms.sum::<Result<f64, _>>().ok()? as i64)
}

#[cfg(test)]
mod tests {
    use super::duration_ms;

    #[test]
    fn durations_read_as_in_java() {
        assert_eq!(duration_ms("P1DT2H3M4.5S"), Some(93_784_500));
        assert_eq!(duration_ms("pt90m"), Some(5_400_000));
        for bad in ["", "P", "PT", "P1DT", "P1H", "PT-1S", "P1W", "1h"] {
            assert_eq!(duration_ms(bad), None, "{bad}");
        }
    }
}
