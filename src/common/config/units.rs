//! Durations and sizes as people type them, for settings that Kafka gives in milliseconds or bytes.

use bytesize::ByteSize;

/// `7d` or `1GiB` as the plain number of the setting's unit. Anything else is left for the setting to judge.
pub fn in_plain_units(name: &str, text: &str) -> String {
    let has_unit = text.ends_with(|last: char| last.is_ascii_alphabetic());
    let number = match name.rsplit('.').next() {
        Some("ms") if has_unit => humantime::parse_duration(text)
            .ok()
            .filter(|duration| duration.subsec_nanos() % 1_000_000 == 0)
            .map(|duration| duration.as_millis()),
        Some("bytes") if has_unit => text.parse().ok().map(|size: ByteSize| size.0.into()),
        _ => None,
    };
    number.map_or_else(|| text.to_owned(), |number| number.to_string())
}

#[test]
fn only_a_value_with_a_fitting_unit_is_converted() {
    for (name, typed, plain) in [
        ("retention.ms", "7d", "604800000"),
        ("retention.ms", "1h 30min", "5400000"),
        ("segment.bytes", "1GiB", "1073741824"),
        ("segment.bytes", "1.5 MB", "1500000"),
        ("retention.ms", "-1", "-1"),
        ("retention.ms", "500us", "500us"),
        ("retention.ms", "1GiB", "1GiB"),
        ("retention.bytes", "1.5", "1.5"),
        ("retention.bytes", "-1KiB", "-1KiB"),
        ("broker.rack", "1d", "1d"),
    ] {
        assert_eq!(in_plain_units(name, typed), plain);
    }
}
