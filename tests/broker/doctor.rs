//! `ringlane doctor`, completions, and what a newcomer gets wrong.

use std::net::TcpListener;

use serde_json::Value;

use crate::support::*;

#[test]
fn the_doctor_leaves_nothing_behind_and_proposes_flags_that_start_a_broker() {
    let mut broker = Broker::new(&[]);
    let output = clean_command(BINARY)
        .args(["doctor", "--json", "--data-dir"])
        .arg(&broker.data_dir)
        .output()
        .unwrap();
    assert!(output.status.success());
    assert_eq!(broker.home.path().read_dir().unwrap().count(), 0);
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    let manual = include_str!("../../tuning/README.md");
    for check in found["checks"].as_array().unwrap() {
        assert!(
            manual.contains(&format!("`{}`", check["name"].as_str().unwrap())),
            "{check}"
        );
        assert_eq!(
            check["status"] == "warn",
            check["command"].is_string(),
            "{check}"
        );
    }
    match found["cpus"].as_str() {
        Some(cpus) => broker.set_flag("--cpus", cpus),
        None => broker.set_flag("--shards", &found["shards"]),
    }
    broker.set_flag("--memory", found["memory"].as_str().unwrap());
    broker.start();
}

#[test]
fn the_doctor_fails_where_no_directory_can_be_made() {
    let output = clean_command(BINARY)
        .args(["doctor", "--data-dir", &format!("{BINARY}/it's")])
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        text.contains("FAIL o_direct") && text.contains(r"/it'\''s'"),
        "{text}"
    );
}

#[test]
fn a_silent_bootstrap_address_is_named_without_waiting_out_the_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let session = Session::at(format!("{address},{address}")).with(["--timeout=1h"]);
    session.assert_fails("topic list", &format!("{address} did not answer within 4s"));
}

#[test]
fn bash_completes_commands() {
    let script = format!(
        "source <({BINARY} completions bash); COMP_WORDS=(ringlane topic cr); COMP_CWORD=2; _ringlane ringlane cr topic; echo ${{COMPREPLY[@]}}"
    );
    assert_eq!(
        clean_command("bash")
            .args(["-c", &script])
            .output()
            .unwrap()
            .stdout,
        b"create\n"
    );
}
