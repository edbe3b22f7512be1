//! Voters whose directories are put back from backups and snapshots.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use ringlane_protocol::messages::*;

use crate::harness::*;
use crate::support::*;

const OLDER: &str = "older than the cluster remembers it";
/// Voters store what the others have acknowledged within two ticks of 100 ms, and nothing shows when.
const UNTIL_STORED: Duration = Duration::from_secs(2);

/// A copy of the directory as a power cut would leave it.
fn back_up_running(cluster: &mut Cluster, node: i32) -> PathBuf {
    cluster.freeze(node);
    let backup = cluster.back_up(node);
    cluster.thaw(node);
    backup
}

/// As a filesystem's snapshot does, it keeps the inode of the file that shows a copy to be one.
fn roll_back(cluster: &mut Cluster, node: i32, backup: PathBuf) {
    let origin = cluster.node(node).data_dir.join("origin");
    fs::rename(origin, backup.join("origin")).unwrap();
    cluster.put_disk(node, backup);
}

/// How much of the metadata log every voter has.
fn common_index(cluster: &Cluster) -> i64 {
    let request = DescribeQuorumRequest {
        topics: vec![DescribeQuorumRequestTopic {
            topic_name: METADATA_TOPIC.into(),
            partitions: vec![DescribeQuorumRequestPartition::default()],
        }],
    };
    eventually("the controller's answer", || {
        let response = cluster.any_client().call(&request);
        let voters = &response.topics.first()?.partitions[0].current_voters;
        voters.iter().map(|voter| voter.log_end_offset).min()
    })
}

#[test]
fn a_rolled_back_voter_is_refused_by_one_that_was_not_the_controller_and_elects_nobody() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 1, 3);
    let [restored, witness] = others(cluster.controller());
    let backup = back_up_running(&mut cluster, restored);
    cluster.produce("t", 0, ["after the backup"]);
    // No request changes the metadata. The log moves on by itself.
    let index = common_index(&cluster);
    wait_until("an entry after the backup", || {
        common_index(&cluster) > index
    });
    sleep(UNTIL_STORED);
    cluster.kill(&ALL);

    roll_back(&mut cluster, restored, backup);
    cluster.node(witness).spawn();
    for _ in 0..2 {
        cluster.assert_refuses(restored, OLDER);
    }
    assert!(!cluster.node(witness).is_ready());

    cluster.node(witness).kill();
    cluster.start(&others(restored));
    cluster.assert_refuses(restored, OLDER);
    cluster.wipe(restored);
    cluster.start(&[restored]);
    assert_eq!(cluster.agreed_values("t", 0), ["after the backup"]);
}

#[test]
fn a_restored_voter_forms_no_majority_with_one_that_missed_as_much() {
    let mut cluster = Cluster::started(&[]);
    cluster.stop(3);
    cluster.wait_for_voters(&ALL);
    let backup = back_up_running(&mut cluster, 2);
    cluster.create("later", 1, 2);
    cluster.produce("later", 0, ["acknowledged"]);
    sleep(UNTIL_STORED);
    cluster.kill(&[1, 2]);

    cluster.put_disk(2, backup);
    for node in [2, 3] {
        cluster.node(node).spawn();
    }
    wait_until("node 2 to say whom it waits for", || {
        let log = cluster.node(2).log();
        log.contains("this data directory is a copy") && log.contains("nodes=[1]")
    });
    assert!(!cluster.node(3).is_ready());
    cluster.start(&[1]);
    cluster.assert_exits(2, OLDER);
    cluster.node(3).wait_ready();
    cluster.up.insert(3);
    cluster.wipe(2);
    cluster.start(&[2]);
    assert_eq!(cluster.agreed_values("later", 0), ["acknowledged"]);
}

#[test]
fn a_restored_replica_that_still_counts_as_in_sync_does_not_lead() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&[1, 2, 3]], &[]);
    cluster.produce("t", 0, ["before"]);
    cluster.agreed_log("t", 0);
    let backup = back_up_running(&mut cluster, 1);
    cluster.produce("t", 0, ["after"]);
    cluster.kill(&ALL);

    // Only its records are old, as when no metadata has changed since the backup.
    for log in ["controller", "metadata-copy"] {
        fs::remove_dir_all(backup.join(log)).unwrap();
        fs::rename(cluster.node(1).data_dir.join(log), backup.join(log)).unwrap();
    }
    cluster.put_disk(1, backup);
    cluster.start(&ALL);
    assert_eq!(cluster.agreed_values("t", 0), ["before", "after"]);
}

#[test]
fn a_cluster_is_restored_from_backups_that_were_made_while_all_were_stopped() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 1, 3);
    cluster.produce("t", 0, ["kept"]);
    ALL.into_iter().for_each(|node| cluster.stop(node));
    for node in ALL {
        let backup = cluster.back_up(node);
        cluster.put_disk(node, backup);
    }
    cluster.start(&ALL);
    assert_eq!(cluster.agreed_values("t", 0), ["kept"]);

    // They are copies no longer, so two are enough.
    cluster.kill(&ALL);
    cluster.start(&[1, 2]);
}
