//! What the console's page is given. `tests/console/run` looks at the page itself.

use serde_json::{Value, json};

use crate::support::*;

fn data(broker: &Broker, path: &str) -> Value {
    let page = broker.get(&format!("/console/{path}")).unwrap();
    assert_eq!(page.status, 200, "{}", page.body);
    serde_json::from_str(&page.body).unwrap()
}

#[test]
fn without_a_login_only_this_nodes_names_are_answered() {
    let broker = Broker::started(&[
        "--shards=1",
        "--set=admin.allowed.hosts=a.example, b.example",
    ]);
    let status = |path: &str, host: &str| {
        let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n");
        broker.http(request.as_bytes()).unwrap().status
    };
    assert_eq!(status("http://other.example/", "localhost"), 404);
    for host in [
        "localhost:1",
        "LOCALHOST",
        "127.0.0.1:9644",
        "[::1]:80",
        "[::1]",
        "b.example:443",
    ] {
        assert_eq!(status("/", host), 200, "{host}");
    }
    for host in [
        "evil.example",
        "localhost.evil.example:1",
        "127.0.0.1.evil.example",
        "",
    ] {
        let statuses =
            ["/", "/console/topics", "/ready", "/metrics"].map(|path| status(path, host));
        assert_eq!(statuses, [403, 403, 200, 200], "{host}");
    }
}

#[test]
fn records_come_in_pages_that_join_up() {
    let broker = Broker::started(&["--shards=2"]);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    for first in (0..60).step_by(20) {
        client
            .produce("t", 0, batch((first..first + 20).map(|n| format!("v{n}"))))
            .unwrap();
    }
    let (mut offset, mut seen) = (json!("0"), Vec::new());
    while let Some(from) = offset.as_str() {
        let page = data(
            &broker,
            &format!("records?name=t&partition=0&offset={from}"),
        );
        seen.extend(
            page["rows"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| row["value"]["text"].clone()),
        );
        offset = page["later"].clone();
    }
    assert_eq!(
        seen,
        Vec::from_iter((0..60).map(|n| json!(format!("v{n}"))))
    );
    assert_eq!(
        data(&broker, "records?name=t&partition=0")["rows"][24]["offset"],
        "59"
    );
    for offset in ["x", "12:", "2026-13-01"] {
        let page = broker
            .get(&format!(
                "/console/records?name=t&partition=0&offset={offset}"
            ))
            .unwrap();
        assert!(
            page.status == 400 && page.body.contains(offset),
            "{}",
            page.body
        );
    }
    for offset in ["-9223372036854775807", "9223372036854775807", "1h", "start"] {
        assert_eq!(
            data(
                &broker,
                &format!("records?name=t&partition=0&offset={offset}")
            )["end"],
            "60"
        );
    }
    for path in [
        "records?name=t&partition=1",
        "records?name=u&partition=0",
        "topic",
        "group?name=%ff",
        "queue?name=",
    ] {
        assert_eq!(
            broker.get(&format!("/console/{path}")).unwrap().status,
            404,
            "{path}"
        );
    }
}

#[test]
fn five_thousand_partitions_come_a_page_at_a_time_and_looking_creates_nothing() {
    let broker = Broker::started(&["--shards=2"]);
    broker.client().create_topic("wide", 5000, &[]);
    let last = data(&broker, "topic?name=wide&page=18446744073709551615");
    assert_eq!(
        last["place"],
        json!({"page": 49, "pages": 50, "total": 5000})
    );
    assert_eq!(last["rows"][99]["partition"], 4999);
    assert_eq!(last["rows"][99]["end"], "0");
    assert_eq!(data(&broker, "groups")["rows"], json!([]));
    let overview = data(&broker, "overview");
    assert_eq!(
        (&overview["topics"], &overview["health"]["partitions"]),
        (&json!(1), &json!(5000))
    );
    assert_eq!(overview["nodes"][0]["shards"][1]["leaders"], 2500);
}
