//! Metrics by topic, by client and by group, and their bounds.

use std::io::Write;

use ringlane_protocol::encode_request;
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::support::*;

fn series_count(metrics: &Metrics, name: &str) -> usize {
    let prefix = format!("ringlane_{name}{{");
    (metrics.0.keys().filter(|it| it.starts_with(&prefix))).count()
}

#[test]
fn bytes_records_and_size_are_counted_by_topic_until_it_is_deleted() {
    let broker = Broker::started(&["--shards", "2"]);
    let (mut client, three) = (broker.client(), batch(["a", "b", "c"]));
    client.create_topic("busy", 2, &[]);
    client.create_topic("calm", 1, &[]);
    for (topic, partition) in [("busy", 0), ("busy", 1), ("busy", 1), ("calm", 0)] {
        client.produce(topic, partition, three.clone()).unwrap();
    }
    client.fetch("busy", 1, 0);
    let (metrics, bytes) = (broker.metrics(), three.len() as f64);
    for (name, busy, calm) in [
        ("produced_bytes_total", 3.0 * bytes, bytes),
        ("produced_records_total", 9.0, 3.0),
        ("fetched_bytes_total", 2.0 * bytes, 0.0),
        ("stored_bytes", 3.0 * bytes, bytes),
    ] {
        let of = |label| metrics.sum_with(&format!("ringlane_topic_{name}"), label);
        let found = [r#"topic="busy""#, r#"topic="calm""#].map(of);
        assert_eq!(found, [busy, calm], "{name}");
    }
    let version = format!(r#"version="{}""#, env!("CARGO_PKG_VERSION"));
    assert_eq!(metrics.sum_with("ringlane_build_info", &version), 1.0);

    let session = Session::at(&broker.port);
    let json = |words| serde_json::from_str::<Value>(&session.run(words)).unwrap();
    assert_eq!(json("topic list --json")[0]["size_bytes"], 3 * three.len());
    let described = json("topic describe busy --json");
    assert_eq!(described["partitions"][1]["size_bytes"], 2 * three.len());

    client.call(&delete_topic_request("busy"));
    wait_until("the topic's series to go", || {
        !broker.get("/metrics").unwrap().body.contains("\"busy\"")
    });
}

#[test]
fn a_crowd_of_client_ids_gets_few_series_and_does_not_hide_the_busiest() {
    let broker = Broker::started(&["--shards", "1"]);
    let mut client = broker.client();
    client.create_topic("t", 30, &[]);
    let odd = format!("a\"}} 9\n\\{}", "é".repeat(5000));
    let mut send = |client_id: &str, partition, bytes| {
        let request = produce_request("t", 0, [(partition, batch([vec![0; bytes]]))]);
        let frame = encode_request(0, client_id, 12, &request);
        client.stream.write_all(&frame.to_vec()).unwrap();
    };
    for number in 0..2000 {
        send(&format!("small-{number}"), number % 30, 10);
        if number % 400 == 0 {
            send(&odd, 7, 200_000);
        }
    }
    // Its answer follows the produces.
    client.topic("t");

    let metrics = broker.metrics();
    assert_eq!(series_count(&metrics, "top_client_requests_per_second"), 20);
    assert_eq!(series_count(&metrics, "top_partition_bytes_per_second"), 40);
    assert!(metrics.0.keys().all(|series| series.len() < 400));
    for (name, label) in [
        ("client", r#"client_id="a\"} 9\n\\é"#),
        ("user", r#"user="ANONYMOUS",direction="produced""#),
        (
            "partition",
            r#"topic="t",partition="7",direction="produced""#,
        ),
    ] {
        let rate = metrics.sum_with(&format!("ringlane_top_{name}_bytes_per_second"), label);
        assert!((10_000.0..120_000.0).contains(&rate), "{name}: {rate}");
    }
    let top = Session::at(&broker.port).run("cluster top --limit 1");
    let first_words: Vec<_> = top
        .lines()
        .filter_map(|it| it.split_whitespace().next())
        .collect();
    assert_eq!(
        first_words.join(" "),
        r#"TOPIC t PARTITION t-7 USER ANONYMOUS CLIENT-ID a"}"#
    );
}

#[test]
fn lag_covers_the_groups_that_are_furthest_behind_whatever_their_names() {
    let broker = Broker::started(&["--shards", "2", "--set=offsets.topic.num.partitions=2"]);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    client.produce("t", 0, batch(["a"; 100])).unwrap();
    client.commit("zealous", "t", 0, 1);
    let commit = |number| commit_request(&format!("group-{number}"), "t", 0, 99);
    for number in 0..1100 {
        // The coordinator of the other partition may still be loading.
        wait_until("the commit", || {
            let response: OffsetCommitResponse = client.call(&commit(number));
            response.topics[0].partitions[0].error_code.is_ok()
        });
    }
    // A slow pass shows in a later scrape.
    let metrics = eventually("the lags", || {
        Some(broker.metrics()).filter(|it| series_count(it, "group_lag") > 0)
    });
    assert_eq!(series_count(&metrics, "group_lag"), 1000);
    assert_eq!(metrics.sum_with("ringlane_group_lag", "zealous"), 99.0);
}
