//! The runs as one HTML page, with its plots inside it.

use plotters::prelude::*;

use super::{Percentiles, Report, Workload};

const PLOT_PIXELS: (u32, u32) = (880, 420);
/// The plot of percentiles ends at p99.99.
const NINES: f64 = 4.0;
const STEPS: u32 = 200;
const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:900px;margin:2em auto;padding:0 1em}\
    table{border-collapse:collapse}td,th{padding:.2em .8em;text-align:right;border-bottom:1px solid #ddd}\
    svg{max-width:100%;height:auto}";

/// A label, and points whose second part is milliseconds.
type Curve = (String, Vec<(f64, f64)>);

pub fn html_page(workload: &Workload, reports: &[Report]) -> String {
    let kind = if workload.consumers > 0 {
        "End-to-end"
    } else {
        "Produce"
    };
    let first = &reports[0];
    let by_rate = match reports.len() {
        1 => String::new(),
        _ => format!(
            "<h2>{kind} latency by throughput</h2>{}",
            plot_by_rate(reports)
        ),
    };
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><title>ringlane bench</title><style>{STYLE}</style>\
         <h1>ringlane bench</h1>\
         <p>Topic {}, with {} partitions. Producers: {}. Consumers: {}. \
         Records of {} bytes, in batches of up to {}, at acks={}.</p>\
         <h2>{kind} latency</h2><table><tr><th>Offered/s<th>Records/s<th>MB/s<th>p50 ms<th>p90 ms<th>p99 ms\
         <th>p99.9 ms<th>Max ms<th>Lost<th>Duplicated{}</table>\
         <h2>{kind} latency by percentile</h2>{}{by_rate}</html>\n",
        html_escape::encode_text(&first.topic),
        first.partitions,
        workload.producers,
        workload.consumers * workload.groups,
        workload.record_bytes,
        workload.batch_bytes,
        workload.acks as i8,
        reports.iter().map(row).collect::<String>(),
        plot_by_percentile(reports),
    )
}

fn latency(report: &Report) -> Percentiles {
    report
        .end_to_end_latency_us
        .unwrap_or(report.produce_latency_us)
}

fn millis(micros: u64) -> f64 {
    micros.max(1) as f64 / 1e3
}

fn row(report: &Report) -> String {
    let Percentiles {
        p50,
        p90,
        p99,
        p999,
        max,
    } = latency(report);
    let or_dash = |count: Option<u64>| count.map_or("-".to_owned(), |count| count.to_string());
    format!(
        "<tr><td>{}<td>{:.0}<td>{:.1}{}<td>{}<td>{}",
        or_dash(report.rate),
        report.records_per_s,
        report.bytes_per_s / 1e6,
        [p50, p90, p99, p999, max]
            .map(|us| format!("<td>{:.3}", millis(us)))
            .concat(),
        or_dash(report.lost),
        report.duplicated,
    )
}

fn plot_by_percentile(reports: &[Report]) -> String {
    let curve = |report: &Report| {
        let (_, histogram) = report.histograms.iter().take(2).next_back()?;
        let points = (0..=STEPS)
            .map(|step| NINES * f64::from(step) / f64::from(STEPS))
            .map(|nines| {
                (
                    nines,
                    millis(histogram.value_at_quantile(1.0 - 0.1f64.powf(nines))),
                )
            });
        let label = report
            .rate
            .map_or("unpaced".to_owned(), |rate| format!("{rate} records/s"));
        Some((label, points.collect()))
    };
    let percentile = |nines: &f64| {
        let decimals = (*nines as usize).saturating_sub(2);
        format!("p{:.decimals$}", 100.0 * (1.0 - 0.1f64.powf(*nines)))
    };
    let curves: Vec<Curve> = reports.iter().filter_map(curve).collect();
    plot(&curves, "percentile", NINES as usize + 1, &percentile)
}

fn plot_by_rate(reports: &[Report]) -> String {
    let curve = |label: &str, pick: fn(Percentiles) -> u64| {
        let point = |report: &Report| (report.records_per_s, millis(pick(latency(report))));
        (label.to_owned(), reports.iter().map(point).collect())
    };
    let curves = [
        curve("p50", |it| it.p50),
        curve("p99", |it| it.p99),
        curve("p99.9", |it| it.p999),
    ];
    plot(&curves, "records/s", 8, &|rate| format!("{rate:.0}"))
}

fn plot(
    curves: &[Curve],
    x_name: &str,
    x_labels: usize,
    x_label: &dyn Fn(&f64) -> String,
) -> String {
    let points = || curves.iter().flat_map(|(_, points)| points);
    let right = points().fold(1.0, |most, (x, _)| x.max(most));
    let low = points().fold(1.0, |least, (_, y)| y.min(least));
    let high = points().fold(low, |most, (_, y)| y.max(most));
    let draw = |svg: &mut String| -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let area = SVGBackend::with_string(svg, PLOT_PIXELS).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(24)
            .x_label_area_size(44)
            .y_label_area_size(60)
            .build_cartesian_2d(0.0..right, (low / 1.5..high * 1.5).log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 16))
            .x_desc(x_name)
            .x_labels(x_labels)
            .x_label_formatter(x_label)
            .y_desc("ms")
            .y_label_formatter(&|ms| format!("{}", *ms as f32))
            .draw()?;
        for (index, (label, points)) in curves.iter().enumerate() {
            let stroke = Palette99::pick(index).stroke_width(2);
            chart
                .draw_series(LineSeries::new(points.iter().copied(), stroke))?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 16))
            .background_style(WHITE)
            .draw()?;
        area.present()
    };
    let mut svg = String::new();
    draw(&mut svg).expect("memory takes any write");
    svg
}
