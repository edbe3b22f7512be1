//! The runs' latencies as an HdrHistogram log, which that project's tools read.

use std::time::Duration;

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::Report;

/// One interval for each run and kind of latency, tagged `KIND` or `KIND@RATE`.
pub fn histogram_log(reports: &[Report]) -> Vec<u8> {
    let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut writer = IntervalLogWriterBuilder::new()
        .add_comment("Values are microseconds.")
        .begin_log_with(&mut log, &mut serializer)
        .expect("memory takes any write");
    let mut start = Duration::ZERO;
    for report in reports {
        let length = Duration::from_secs_f64(report.seconds);
        for (kind, histogram) in &report.histograms {
            let tag = report
                .rate
                .map_or(kind.to_string(), |rate| format!("{kind}@{rate}"));
            writer
                .write_histogram(histogram, start, length, Tag::new(&tag))
                .expect("memory takes any write");
        }
        start += length;
    }
    log
}
