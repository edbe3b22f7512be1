//! The admin listener.

use std::collections::BTreeMap;
use std::net::TcpStream;

use crate::support::*;

#[test]
fn ready_means_that_requests_are_served() {
    let mut broker = Broker::started(&["--shards", "2"]);
    broker.client().create_topic("t", 50, &[]);
    for offset in 0..3 {
        broker.kill();
        broker.spawn();
        let deadline = std::time::Instant::now() + TIMEOUT;
        while !broker.is_ready() {
            assert!(std::time::Instant::now() < deadline);
        }
        let request = produce_request("t", -1, (0..50).map(|p| (p, batch(["a"]))));
        assert_eq!(appended(&broker.client().call(&request)), [Ok(offset); 50]);
    }
}

#[test]
fn other_requests_get_their_http_status() {
    let broker = Broker::started(&["--shards", "1"]);
    let answer = |request: &str| broker.http(request.as_bytes()).unwrap();
    assert_eq!(answer("GET /ready?verbose HTTP/1.0\r\n\r\n").status, 200);
    assert_eq!(answer("GET /absent HTTP/1.1\r\n\r\n").status, 404);
    assert_eq!(answer("POST /ready HTTP/1.1\r\n\r\n").status, 405);
    assert_eq!(answer("\0\0\0\x10 a Kafka client").status, 400);
    let endless = format!("GET /{}", "a".repeat((80 << 10) - 5));
    assert_eq!(answer(&endless).status, 431);
    let head = answer("HEAD /metrics HTTP/1.1\r\n\r\n");
    assert_eq!((head.status, &*head.body), (200, ""));
}

#[test]
fn silent_connections_do_not_keep_a_probe_out() {
    let broker = Broker::started(&["--shards", "1"]);
    let connect = |_| TcpStream::connect(broker.admin_port.address).unwrap();
    // Waiting for each to time out would take longer than the test's patience.
    ringlane_runtime::host::raise_descriptor_limit();
    let _silent: Vec<_> = (0..900).map(connect).collect();
    assert!(broker.is_ready());
}

#[test]
fn metrics_count_what_was_produced_fetched_and_refused() {
    let broker = Broker::started(&["--shards", "2"]);
    let mut client = broker.client();
    client.create_topic("t", 2, &[]);
    let three = batch(["a", "b", "c"]);
    for partition in [0, 1, 1] {
        client.produce("t", partition, three.clone()).unwrap();
    }
    client.produce("t", 2, three.clone()).unwrap_err();
    client.fetch("t", 1, 0);

    let (metrics, bytes) = (broker.metrics(), three.len() as f64);
    for (name, label, value) in [
        ("produced_bytes_total", "", 3.0 * bytes),
        ("produced_records_total", "", 9.0),
        ("fetched_bytes_total", "", 2.0 * bytes),
        ("stored_bytes", "", 3.0 * bytes),
        ("refused_batches_total", "UNKNOWN_TOPIC_OR_PARTITION", 1.0),
        ("requests_total", r#"api="Produce""#, 4.0),
        ("produce_seconds_count", "", 4.0),
        ("produce_seconds_bucket", r#"le="+Inf""#, 4.0),
        ("request_seconds_count", r#"api="Fetch""#, 1.0),
        (
            "request_errors_total",
            r#"api="Produce",error="UNKNOWN_TOPIC_OR_PARTITION""#,
            1.0,
        ),
        ("cache_hits_total", "", 1.0),
        ("cache_misses_total", "", 0.0),
        ("partitions", "", 2.0),
        ("connections", "", 1.0),
    ] {
        let found = metrics.sum_with(&format!("ringlane_{name}"), label);
        assert_eq!(found, value, "{name}");
    }
}

#[test]
fn a_groups_lag_is_a_metric_whatever_its_name() {
    let broker = Broker::started(&["--shards", "2"]);
    let mut client = broker.client();
    client.create_topic("t", 2, &[]);
    for partition in 0..2 {
        client
            .produce("t", partition, batch(["a", "b", "c"]))
            .unwrap();
        client.commit("a\"} 9\n\\", "t", partition, partition.into());
    }
    let label = r#"group="a\"} 9\n\\",topic="t""#;
    assert_eq!(broker.metrics().sum_with("ringlane_group_lag", label), 5.0);
}

#[test]
fn lag_leaves_out_deleted_records() {
    let broker = Broker::started(&["--shards", "2"]);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    client.produce("t", 0, batch(["a"; 10])).unwrap();
    client.commit("g", "t", 0, 1);
    client.call(&trim_request("t", 0, 7));
    assert_eq!(broker.metrics().sum("ringlane_group_lag"), 3.0);
    let pages =
        ["groups", "group?name=g"].map(|it| broker.get(&format!("/console/{it}")).unwrap().body);
    let described = Session::at(&broker.port).run("group describe g --json");
    for text in pages.iter().chain([&described]) {
        assert!(
            text.contains(r#""lag":3"#) && !text.contains(r#""lag":9"#),
            "{text}"
        );
    }
}

#[test]
fn metrics_are_prometheus_text_and_all_documented() {
    let broker = Broker::started(&["--shards", "2"]);
    let page = broker.get("/metrics").unwrap();
    assert!(
        page.head
            .contains("Content-Type: text/plain; version=0.0.4")
    );
    let lines = || page.body.lines();
    assert!(page.body.ends_with('\n') && !page.body.contains("# EOF"));
    let types = lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let types: BTreeMap<_, _> = types.collect();
    let samples = Metrics::parse(&page.body).0;
    assert_eq!(
        samples.len(),
        lines().filter(|l| !l.starts_with('#')).count()
    );
    for series in samples.keys() {
        let name = series.split('{').next().unwrap();
        let histogram = ["_bucket", "_sum", "_count"].map(|part| name.strip_suffix(part));
        match histogram.into_iter().flatten().next() {
            Some(family) => assert_eq!(types.get(family), Some(&"histogram")),
            None if name.ends_with("_total") => assert_eq!(types.get(name), Some(&"counter")),
            None => assert_eq!(types.get(name), Some(&"gauge"), "{name}"),
        }
    }
    let manual = include_str!("../../docs/operations.md");
    for name in types.keys() {
        let name = name.strip_prefix("ringlane_").unwrap();
        assert!(
            manual.contains(&format!("`{name}`")),
            "{name} is not in docs/operations.md"
        );
    }
    // An alert on a metric that does not exist never fires.
    let queries = [
        include_str!("../../tuning/alerts.yaml"),
        include_str!("../../tuning/dashboard.json"),
    ]
    .concat();
    let names = regex::Regex::new("ringlane_[a-z_]+").unwrap();
    for name in names.find_iter(&queries).map(|it| it.as_str()) {
        let name = name.trim_end_matches("_bucket");
        assert!(types.contains_key(name), "tuning/ asks for {name}");
    }
}
