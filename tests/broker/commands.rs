//! The client commands: what they print, how they behave in pipes, and their exit codes.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

fn quick_broker() -> Broker {
    Broker::started(&[
        "--shards=2",
        "--set=group.initial.rebalance.delay.ms=0",
        "--set=group.consumer.min.heartbeat.interval.ms=100",
        "--set=group.consumer.heartbeat.interval.ms=100",
    ])
}

/// `words` are separated by spaces.
fn command(broker: &Broker, words: &str) -> Command {
    let mut command = clean_command(BINARY);
    command.args(words.split(' '));
    command.arg(format!("--bootstrap={}", broker.port));
    command
}

/// A command in the background. Dropping it kills it.
struct Running(Child);

impl Running {
    fn start(broker: &Broker, words: &str) -> Self {
        let mut command = command(broker, words);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    fn lines(&mut self) -> impl Iterator<Item = String> + use<> {
        let output = BufReader::new(self.0.stdout.take().unwrap());
        output.lines().map(Result::unwrap)
    }

    fn interrupt(&self) {
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
    }

    fn exit_code(&mut self) -> Option<i32> {
        eventually("the command to end", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn run(broker: &Broker, words: &str, input: impl AsRef<[u8]>) -> Output {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_ref()).unwrap();
    file.rewind().unwrap();
    command(broker, words).stdin(file).output().unwrap()
}

#[track_caller]
fn pipe(broker: &Broker, words: &str, input: impl AsRef<[u8]>) -> Vec<u8> {
    let output = run(broker, words, input);
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && complaint.is_empty(),
        "{words}: {complaint}"
    );
    output.stdout
}

#[track_caller]
fn text(broker: &Broker, words: &str) -> String {
    String::from_utf8(pipe(broker, words, "")).unwrap()
}

#[track_caller]
fn json(broker: &Broker, words: &str) -> Value {
    serde_json::from_str(&text(broker, &format!("{words} --json"))).unwrap()
}

/// Each line, with one space between its cells.
#[track_caller]
fn rows(broker: &Broker, words: &str) -> Vec<String> {
    let cells = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    text(broker, words).lines().map(cells).collect()
}

#[track_caller]
fn assert_failed(output: Output, code: i32, cause: &str) {
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(
        complaint.contains(cause),
        "{cause:?} is not in {complaint:?}"
    );
    assert_eq!((output.status.code(), output.stdout), (Some(code), vec![]));
}

fn numbers(range: std::ops::Range<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn sorted_numbers(text: &str) -> Vec<u32> {
    let mut numbers: Vec<_> = text.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort();
    numbers
}

#[test]
fn a_topic_is_created_described_altered_trimmed_and_deleted() {
    let broker = &quick_broker();
    text(broker, "topic create t -p 2 --dry-run");
    assert_eq!(json(broker, "topic list"), json!([]));
    let created = text(broker, "topic create t -p 2 --set retention.ms=600000");
    assert_eq!(created, "Created topic \"t\" with 2 partitions\n");
    assert_eq!(
        json(broker, "topic create t --if-not-exists")["created"],
        false
    );
    assert_eq!(
        rows(broker, "topic list"),
        ["TOPIC PARTITIONS REPLICAS SIZE", "t 2 1 0 B"]
    );

    pipe(broker, "produce t -p 1", numbers(0..10));
    text(
        broker,
        "topic alter t -p 3 --set segment.ms=90000 --unset retention.ms",
    );
    assert_eq!(
        rows(broker, "topic trim t --before -2 -p 1 --dry-run")[1],
        "1 0 8"
    );
    assert_eq!(rows(broker, "topic trim t --before 4 -p 1")[1], "1 0 4");
    let size = json(broker, "topic describe t")["size_bytes"].clone();
    let described = [
        "PARTITION LEADER REPLICAS IN-SYNC START END SIZE DAMAGED",
        "0 1 1 1 0 0 0 B -",
        &format!("1 1 1 1 4 10 {size} B -"),
        "2 1 1 1 0 0 0 B -",
        "",
        "SETTING VALUE SOURCE",
        "segment.ms 90000 topic",
    ];
    assert_eq!(rows(broker, "topic describe t")[4..], described);
    let partition = &json(broker, "topic describe t")["partitions"][1];
    assert!(partition["start_offset"] == 4 && partition["end_offset"] == 10);

    // One half of the change is refused, so neither is made.
    assert_failed(
        run(broker, "topic alter t -p 1 --set segment.ms=5", ""),
        1,
        "3",
    );
    assert_eq!(rows(broker, "topic describe t")[4..], described);

    assert_eq!(json(broker, "topic delete t")["deleted"], true);
    assert_eq!(json(broker, "topic delete t --if-exists")["deleted"], false);
}

#[test]
fn a_failure_exits_1_and_a_wrong_command_line_2_with_the_cause() {
    let broker = &mut quick_broker();
    text(broker, "topic create t");
    for (words, code, cause) in [
        ("topic create t", 1, "already exists"),
        ("topic create a/b", 1, "a/b"),
        ("topic create u -r 3", 1, "replica"),
        ("topic create u --set retension.ms=1", 1, "retention.ms"),
        ("topic describe absent --json", 1, "absent"),
        ("topic delete absent", 1, "absent"),
        ("topic trim t --before end -p 9", 1, "partition 9"),
        ("group describe absent", 1, "absent"),
        ("group delete absent", 1, "absent"),
        ("group reset absent --to start", 1, "absent"),
        ("consume absent", 1, "absent"),
        ("consume t --from 99", 1, "past the end"),
        ("produce t -p 9", 1, "partition 9"),
        ("produce t -p=-1", 1, "partition -1"),
        ("produce __consumer_offsets", 1, "internal"),
        ("bench --topic t --partitions 5", 1, "not 5"),
        ("topic create u -p 0", 2, "--partitions"),
        ("consume t --from yesterday", 2, "--from"),
        ("bench --record-size 1", 2, "--record-size"),
    ] {
        assert_failed(run(broker, words, "a\n"), code, cause);
    }
    let mut to_full_disk = command(broker, "topic list");
    to_full_disk.stdout(File::create("/dev/full").unwrap());
    assert_failed(to_full_disk.output().unwrap(), 1, "standard output");

    broker.freeze();
    assert_failed(run(broker, "topic list --timeout 200ms", ""), 1, "200ms");
    broker.kill();
    assert_failed(run(broker, "topic list", ""), 1, "--bootstrap");
}

#[test]
fn the_cluster_is_described() {
    let broker = &quick_broker();
    text(broker, "topic create t -p 3");
    let cluster = json(broker, "cluster describe");
    assert!(cluster["partitions"] == 3 && cluster["brokers"][0]["leaders"] == 3);
    let table = text(broker, "cluster describe");
    assert!(table.contains(cluster["cluster_id"].as_str().unwrap()));
    assert!(table.contains(&broker.port.to_string()));
}

#[test]
fn lines_come_back_as_they_went_in_with_every_codec_and_acks() {
    let broker = &quick_broker();
    let input = [numbers(0..20_000).as_bytes(), b"\n\xff\0\x1b[2J\n"].concat();
    let ways = ["none --acks 0", "gzip --acks 1", "snappy", "lz4", "zstd"];
    for (topic, way) in ways.into_iter().enumerate() {
        assert_eq!(
            pipe(broker, &format!("produce {topic} -z {way}"), &input),
            b""
        );
        assert!(pipe(broker, &format!("consume {topic} -n 20002"), "") == input);
    }
    pipe(broker, "produce windows", "\u{feff}one\r\ntwo\r\nunended");
    assert_eq!(text(broker, "consume windows -e"), "one\ntwo\nunended\n");
    let warning = run(broker, "produce mac", "one\rtwo\r").stderr;
    assert!(String::from_utf8_lossy(&warning).contains("line 1 holds a carriage return"));
    assert_eq!(text(broker, "consume mac -e"), "one\rtwo\n");
}

#[test]
fn json_copies_keys_headers_nulls_and_binary_exactly() {
    let broker = &quick_broker();
    pipe(
        broker,
        "produce from -K : -H a=1 -H a=2",
        b"k:v:w\n:\n\xff:\xfe\n",
    );
    let tombstone = r#"{"key": "k", "value": null, "timestamp": 5, "headers": [{"key": "h"}]}"#;
    let summary = pipe(broker, "produce from --input json --json", tombstone);
    assert_eq!(summary, b"{\"records\":1,\"topic\":\"from\"}\n");
    assert_eq!(
        text(broker, "consume from -n 1 -K = --headers"),
        "a=1,a=2\tk=v:w\n"
    );

    let original = text(broker, "consume from -e --json");
    let records: Vec<Value> = original.lines().map(|line| line.parse().unwrap()).collect();
    assert!(records[1]["value"] == "" && records[2]["value_base64"] == "/g==");
    assert!(records[3]["value"].is_null() && records[3]["timestamp"] == 5);
    pipe(broker, "produce to --input json", &original);
    let copy = text(broker, "consume to -e --json");
    assert_eq!(copy, original.replace("\"from\"", "\"to\""));
}

#[test]
fn produce_stops_at_a_bad_line_and_says_how_far_it_got() {
    let broker = &quick_broker();
    let failure = run(broker, "produce t -K :", "a:1\nb:2\nno key\nc:3\n");
    assert_failed(failure.clone(), 1, "line 3");
    assert_failed(failure, 1, "2 records acknowledged");
    assert_eq!(text(broker, "consume t -e"), "1\n2\n");
    for json in ["{", "[{}]", "{},", r#"{"timestamp": 1.5}"#] {
        assert_failed(
            run(broker, "produce t --input json", json),
            1,
            "one JSON object",
        );
    }
    assert_failed(run(broker, "produce t", b"\xff\xfea\0\n\0"), 1, "UTF-16");
    assert_failed(
        run(broker, "produce t", vec![b'a'; 2 << 20]),
        1,
        "max.message.bytes",
    );
    assert_eq!(text(broker, "consume t -e"), "1\n2\n");
}

#[test]
fn consume_starts_at_any_position() {
    let broker = &quick_broker();
    // One a second, from the start of 2020.
    let record =
        |n: u64| json!({ "value": n.to_string(), "timestamp": 1_577_836_800_000 + n * 1000 });
    let input: String = (0..10).map(|n| format!("{}\n", record(n))).collect();
    pipe(broker, "produce t --input json", input);
    for (position, first) in [
        ("start", 0),
        ("end", 10),
        ("7", 7),
        ("-2", 8),
        ("-99", 0),
        ("2020-01-01T00:00:04Z", 4),
        ("1h", 10),
        ("100years", 0),
    ] {
        let printed = text(broker, &format!("consume t -e --from {position}"));
        assert_eq!(printed, numbers(first..10), "{position}");
    }
}

#[test]
fn a_pipeline_flows_line_by_line_outlives_a_kill_and_ends_with_its_pipes() {
    let broker = &mut quick_broker();
    text(broker, "topic create t");
    let mut producer = Running::start(broker, "produce t");
    let mut consumer = Running::start(broker, "consume t");
    let (mut input, mut output) = (producer.0.stdin.take().unwrap(), consumer.lines());
    for line in ["first", "second", "third"] {
        writeln!(input, "{line}").unwrap();
        assert_eq!(output.next().unwrap(), line);
        broker.kill_and_start();
    }
    drop((input, output));
    assert_eq!(
        (producer.exit_code(), consumer.exit_code()),
        (Some(0), Some(0))
    );
    assert_eq!(text(broker, "consume t -e"), "first\nsecond\nthird\n");
}

#[test]
fn a_group_resumes_shows_its_lag_and_is_reset_and_deleted() {
    let broker = &quick_broker();
    pipe(broker, "produce t", numbers(0..10));
    assert_eq!(text(broker, "consume t -g g -n 4"), numbers(0..4));
    assert_eq!(
        rows(broker, "group list"),
        ["GROUP PROTOCOL STATE", "g consumer Empty"]
    );
    assert_eq!(
        rows(broker, "group describe g").last().unwrap(),
        "t 0 4 10 6 -"
    );
    assert_eq!(text(broker, "consume t -g g -e"), numbers(4..10));

    assert_eq!(
        rows(broker, "group reset g --to start --dry-run")[1],
        "t 0 10 0"
    );
    assert_eq!(json(broker, "group describe g")["lag"], 0);
    assert_eq!(json(broker, "group reset g --to -3")[0]["offset"], 7);
    assert_eq!(text(broker, "consume t -g g -e"), numbers(7..10));
    text(broker, "group reset new -t t --to 9");
    assert_eq!(text(broker, "consume t -g new -e"), "9\n");

    text(broker, "group delete g");
    assert_eq!(json(broker, "group delete g --if-exists")["deleted"], false);
    assert_eq!(json(broker, "group list")[0]["name"], "new");
}

#[test]
fn members_share_a_topic_and_commit_when_interrupted() {
    let broker = &quick_broker();
    text(broker, "topic create t -p 4");
    let mut members = [(); 2].map(|()| Running::start(broker, "consume t -g g"));
    wait_until("two partitions each", || {
        let described = run(broker, "group describe g --json", "").stdout;
        let group: Value = serde_json::from_slice(&described).unwrap_or_default();
        (0..2).all(|member| group["members"][member]["partitions"] == 2)
    });
    assert_failed(run(broker, "group reset g --to end", ""), 1, "2 members");
    assert_failed(run(broker, "group delete g", ""), 1, "member");
    for partition in 0..4 {
        let input = numbers(10 * partition..10 * (partition + 1));
        pipe(broker, &format!("produce t -p {partition}"), input);
    }
    let mut outputs = members.each_mut().map(Running::lines);
    let printed: Vec<_> = outputs
        .iter_mut()
        .flat_map(|lines| lines.take(20))
        .collect();
    assert_eq!(sorted_numbers(&printed.join("\n")), Vec::from_iter(0..40));
    for (member, rest) in members.iter_mut().zip(outputs) {
        member.interrupt();
        assert_eq!((member.exit_code(), rest.count()), (Some(0), 0));
    }
    let group = json(broker, "group describe g");
    assert!(
        group["lag"] == 0 && group["members"] == json!([]),
        "{group}"
    );
}

#[test]
fn bench_writes_what_it_counts_and_reads_it_back() {
    let broker = &quick_broker();
    for (topic, shape) in [
        "--producers 3 --consumers 2 --keys 50",
        "--batch-size 0 --record-size 200 --acks 1",
        "--acks 0 --rate 20000",
    ]
    .into_iter()
    .enumerate()
    {
        let words = format!("bench --topic {topic} --partitions 3 --records 2000 {shape}");
        let report = json(broker, &words);
        let counts = ["sent", "received", "lost", "duplicated"].map(|name| &report[name]);
        assert_eq!(counts, [2000, 2000, 0, 0], "{shape}");
        assert!(report["records_per_s"].as_f64() > Some(0.0));
        assert!(report["bytes_per_s"].as_f64() > report["records_per_s"].as_f64());
        for kind in ["produce_latency_us", "end_to_end_latency_us"] {
            let ranks = ["p50", "p90", "p99", "p999", "max"];
            assert!(ranks.map(|p| report[kind][p].as_u64().unwrap()).is_sorted());
        }
        let end = |p| {
            broker
                .client()
                .offset(&topic.to_string(), p, LATEST)
                .unwrap()
        };
        assert_eq!((0..3).map(end).sum::<i64>(), 2000);
    }
    let table = rows(broker, "bench --rate 1000 --duration 200ms --warmup 100ms");
    assert!(
        table[0].starts_with("Sent 200 records") && table[3] == "Lost 0",
        "{table:?}"
    );
    // It has deleted the topic that it made for itself.
    assert_eq!(json(broker, "topic list").as_array().unwrap().len(), 3);
}

#[test]
fn bench_at_a_fixed_rate_shows_a_stall_and_outlives_a_kill() {
    let broker = &mut quick_broker();
    let mut bench = Running::start(broker, "bench --rate 1000 --duration 10m --json");
    let until_written = |broker: &Broker| {
        wait_until("records", || {
            broker.metrics().sum("ringlane_produced_records_total") > 100.0
        })
    };
    until_written(broker);
    broker.freeze();
    std::thread::sleep(std::time::Duration::from_secs(1));
    broker.kill_and_start();
    until_written(broker);
    bench.interrupt();
    let report: Value = bench.lines().next().unwrap().parse().unwrap();
    assert_eq!(bench.exit_code(), Some(0));
    assert!(report["lost"] == 0 && report["duplicated"] == 0, "{report}");
    // Hundreds of records fell due during the stall, not just those in flight.
    assert!(
        report["produce_latency_us"]["p99"].as_u64() > Some(500_000),
        "{report}"
    );
}
