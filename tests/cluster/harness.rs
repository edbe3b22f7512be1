//! Nodes that form a cluster, and questions to it that are repeated until they have an answer.
//!
//! Node N has its own rack, so that its replicas can be read, and neighbours differ in their shards.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::support::*;

pub const ALL: [i32; 3] = [1, 2, 3];
pub type Log = Vec<(i64, Bytes)>;

pub struct Cluster {
    pub nodes: BTreeMap<i32, Broker>,
    peer_host: IpAddr,
    peer_ports: BTreeMap<i32, Port>,
    /// The nodes that run and are not frozen.
    pub up: BTreeSet<i32>,
    voters: Vec<i32>,
    settings: Vec<String>,
}

pub fn rack(node: i32) -> String {
    format!("rack-{node}")
}

pub fn sorted(nodes: &[i32]) -> Vec<i32> {
    BTreeSet::from_iter(nodes.iter().copied())
        .into_iter()
        .collect()
}

pub fn others(node: i32) -> [i32; 2] {
    [node % 3 + 1, (node + 1) % 3 + 1]
}

pub fn replica_fetch(node: i32, topic: &str, partition: i32, offset: i64) -> FetchRequest {
    FetchRequest {
        rack_id: rack(node),
        ..fetch_request(topic, [(partition, offset)])
    }
}

impl Cluster {
    /// Nodes 1 to 3 as voters, not yet started.
    pub fn new(settings: &[&str]) -> Self {
        Self::with_peer_host(Ipv4Addr::LOCALHOST.into(), settings)
    }

    pub fn with_peer_host(peer_host: IpAddr, settings: &[&str]) -> Self {
        let mut cluster = Self {
            peer_host,
            nodes: BTreeMap::new(),
            peer_ports: (1..=5).map(|node| (node, Port::reserve())).collect(),
            up: BTreeSet::new(),
            voters: ALL.into(),
            settings: settings
                .iter()
                .map(|setting| format!("--set={setting}"))
                .collect(),
        };
        ALL.into_iter().for_each(|node| cluster.add(node));
        cluster
    }

    #[track_caller]
    pub fn started(settings: &[&str]) -> Self {
        let mut cluster = Self::new(settings);
        cluster.start(&ALL);
        cluster.wait_for_voters(&ALL);
        cluster
    }

    /// That is node 4.
    #[track_caller]
    pub fn started_with_a_plain_broker() -> Self {
        let mut cluster = Self::started(&[]);
        cluster.add(4);
        cluster.start(&[4]);
        cluster.wait_for_voters(&ALL);
        cluster
    }

    pub fn add(&mut self, node: i32) {
        self.nodes.insert(node, self.configured(node));
    }

    /// A node with an empty directory, not yet started.
    pub fn configured(&self, node: i32) -> Broker {
        let mut broker = Broker::new(&["--memory", "96MiB"]);
        broker.set_flag("--set", format!("broker.rack={}", rack(node)));
        broker.set_flag("--shards", (node + 1) % 3 + 1);
        broker.set_flag("--node-id", node);
        broker.set_flag("--cluster-listen", self.peer_address(node));
        broker.set_flag("--voters", self.voter_list(&self.voters));
        broker
            .flags
            .push("--set=offsets.topic.num.partitions=3".into());
        broker.flags.extend(self.settings.clone());
        broker
    }

    pub fn peer_address(&self, node: i32) -> SocketAddr {
        SocketAddr::new(self.peer_host, self.peer_ports[&node].address.port())
    }

    pub fn voter_list(&self, voters: &[i32]) -> String {
        let entry = |&node: &i32| format!("{node}@{}", self.peer_address(node));
        voters.iter().map(entry).collect::<Vec<_>>().join(",")
    }

    pub fn node(&mut self, node: i32) -> &mut Broker {
        self.nodes.get_mut(&node).unwrap()
    }

    #[track_caller]
    pub fn start(&mut self, nodes: &[i32]) {
        nodes.iter().for_each(|&node| self.node(node).spawn());
        for &node in nodes {
            self.node(node).wait_ready();
            self.up.insert(node);
        }
    }

    /// All at once.
    #[track_caller]
    pub fn kill(&mut self, nodes: &[i32]) {
        nodes
            .iter()
            .for_each(|&node| self.node(node).signal(rustix::process::Signal::STOP));
        for &node in nodes {
            self.node(node).kill();
            self.up.remove(&node);
        }
    }

    #[track_caller]
    pub fn stop(&mut self, node: i32) {
        self.node(node).stop();
        self.up.remove(&node);
    }

    pub fn freeze(&mut self, node: i32) {
        self.node(node).freeze();
        self.up.remove(&node);
    }

    pub fn thaw(&mut self, node: i32) {
        self.node(node).thaw();
        self.up.insert(node);
    }

    pub fn wipe(&mut self, node: i32) {
        std::fs::remove_dir_all(&self.node(node).data_dir).unwrap();
    }

    /// Starts a node that must exit with 1, and give this cause last.
    #[track_caller]
    pub fn assert_refuses(&mut self, node: i32, cause: &str) {
        self.node(node).spawn();
        self.assert_exits(node, cause);
    }

    #[track_caller]
    pub fn assert_exits(&mut self, node: i32, cause: &str) {
        assert_eq!(self.node(node).wait_exit().code(), Some(1));
        self.up.remove(&node);
        let log = self.node(node).log();
        let last = log.lines().last().unwrap();
        assert!(last.contains(cause), "{last}");
    }

    /// Moves the node's directory out of the way, and returns where to.
    pub fn take_disk(&mut self, node: i32) -> PathBuf {
        let (directory, taken) = (&self.nodes[&node].data_dir, self.spare_path(node));
        std::fs::rename(directory, &taken).unwrap();
        taken
    }

    /// Copies the node's directory, as a backup program would.
    pub fn back_up(&mut self, node: i32) -> PathBuf {
        let (directory, copy) = (&self.nodes[&node].data_dir, self.spare_path(node));
        let mut command = Command::new("cp");
        succeeded(command.arg("-a").args([directory, &copy]).output().unwrap());
        copy
    }

    /// In place of the node's directory, if it has one.
    pub fn put_disk(&mut self, node: i32, disk: PathBuf) {
        if self.node(node).data_dir.exists() {
            self.wipe(node);
        }
        std::fs::rename(disk, &self.node(node).data_dir).unwrap();
    }

    fn spare_path(&self, node: i32) -> PathBuf {
        let name = format!("spare-{}", fastrand::u64(..));
        self.nodes[&node].home.path().join(name)
    }

    #[track_caller]
    pub fn client(&self, node: i32) -> Client {
        self.nodes[&node].client()
    }

    #[track_caller]
    pub fn any_client(&self) -> Client {
        self.client(*self.up.first().unwrap())
    }

    pub fn metric(&self, name: &str) -> f64 {
        self.up
            .iter()
            .map(|node| self.nodes[node].metrics().sum(name))
            .sum()
    }

    /// `ringlane` with these words, and every running node to start from.
    pub fn command(&self, words: &str) -> Command {
        let addresses = self.up.iter().map(|node| self.nodes[node].port.to_string());
        let mut command = clean_command(BINARY);
        command.args(words.split(' ')).stdin(Stdio::null());
        command.args(["--bootstrap", &addresses.collect::<Vec<_>>().join(",")]);
        command
    }

    #[track_caller]
    pub fn text(&self, words: &str) -> String {
        succeeded(self.command(words).output().unwrap())
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{words} --json"))).unwrap()
    }

    /// Of `cluster describe`, which prints one but fails while there is no controller.
    #[track_caller]
    pub fn description(&self) -> Value {
        let output = self.command("cluster describe --json").output().unwrap();
        serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
    }

    #[track_caller]
    pub fn assert_fails(&self, words: &str, cause: &str) {
        let output = self.command(words).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && error.contains(cause),
            "{words}: {error}"
        );
    }

    #[track_caller]
    pub fn controller(&self) -> i32 {
        eventually("a controller", || {
            let id = self.description()["controller_id"].as_i64()? as i32;
            self.up.contains(&id).then_some(id)
        })
    }

    /// And until every running node knows the running ones, and only those, to be live.
    #[track_caller]
    pub fn wait_for_voters(&self, voters: &[i32]) {
        wait_until("the voters", || {
            self.description()["voters"] == Value::from(voters)
        });
        wait_until("the nodes to know each other", || {
            self.up.iter().all(|&node| {
                let brokers = self.client(node).call(&metadata_request("none")).brokers;
                BTreeSet::from_iter(brokers.iter().map(|broker| broker.node_id)) == self.up
            })
        });
    }

    /// With each partition on the given nodes. Returns once it has settled.
    #[track_caller]
    pub fn create_on(&self, topic: &str, replicas: &[&[i32]], settings: &[(&str, &str)]) {
        let mut request = create_topic_request(topic, -1, -1, settings);
        request.topics[0].assignments = (0..)
            .zip(replicas)
            .map(|(partition_index, nodes)| CreatableReplicaAssignment {
                partition_index,
                broker_ids: nodes.to_vec(),
            })
            .collect();
        self.create_with(&request);
    }

    #[track_caller]
    pub fn create(&self, topic: &str, partitions: i32, replicas: i16) {
        self.create_with(&create_topic_request(topic, partitions, replicas, &[]));
    }

    #[track_caller]
    fn create_with(&self, request: &CreateTopicsRequest) {
        wait_until("the topic to be created", || {
            let result = self.any_client().call(request).topics.remove(0);
            match result.error_code {
                ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS => true,
                ErrorCode::REQUEST_TIMED_OUT
                | ErrorCode::INVALID_REPLICATION_FACTOR
                | ErrorCode::INVALID_REPLICA_ASSIGNMENT => false,
                _ => panic!("{result:?}"),
            }
        });
        self.settle(&request.topics[0].name);
    }

    #[track_caller]
    pub fn partitions(&self, topic: &str) -> Vec<MetadataResponsePartition> {
        self.any_client().topic(topic).partitions
    }

    /// Waits until all running nodes agree that the running replicas, and only those, are in sync.
    #[track_caller]
    pub fn settle(&self, topic: &str) -> Vec<MetadataResponsePartition> {
        eventually(&format!("{topic} to settle"), || {
            let partitions = self.partitions(topic);
            let is_settled = |partition: &MetadataResponsePartition| {
                let mut running = sorted(&partition.replica_nodes);
                running.retain(|node| self.up.contains(node));
                running.contains(&partition.leader_id) && sorted(&partition.isr_nodes) == running
            };
            let agrees = |&node: &i32| self.client(node).topic(topic).partitions == partitions;
            (!partitions.is_empty()
                && partitions.iter().all(is_settled)
                && self.up.iter().all(agrees))
            .then_some(partitions)
        })
    }

    /// Repeats a request at the partition's leader while the error says to.
    #[track_caller]
    pub fn at_leader<T>(
        &self,
        topic: &str,
        partition: i32,
        mut ask: impl FnMut(Client) -> Result<T, ErrorCode>,
    ) -> T {
        eventually("a leader's answer", || {
            let leader = self.partitions(topic).get(partition as usize)?.leader_id;
            let outcome = ask(self.client(*self.up.get(&leader)?));
            outcome
                .inspect_err(|code| assert!(code.is_retriable(), "{code}"))
                .ok()
        })
    }

    /// With `acks=all`, and once only.
    #[track_caller]
    pub fn produce<V: AsRef<[u8]>>(
        &self,
        topic: &str,
        partition: i32,
        values: impl IntoIterator<Item = V>,
    ) -> i64 {
        let producer = idempotent(self.any_client().producer_id(), 0);
        let batch = batch_with(
            ringlane_protocol::batch::Compression::None,
            producer,
            values,
        );
        self.at_leader(topic, partition, |mut leader| {
            leader.produce(topic, partition, batch.clone())
        })
    }

    /// Writes about this many MiB, each value different.
    #[track_caller]
    pub fn fill(&self, topic: &str, partition: i32, mebibytes: usize) {
        for index in 0..2 * mebibytes {
            let value = format!("<{topic}/{partition}/{index:05}>");
            self.produce(topic, partition, [value.repeat((1 << 19) / value.len())]);
        }
    }

    /// What a node serves from its own replica, from its start up to `end`.
    #[track_caller]
    pub fn replica(&self, node: i32, topic: &str, partition: i32, start: i64, end: i64) -> Log {
        let (mut client, mut log) = (self.client(node), Log::new());
        let mut offset = start;
        while offset < end {
            let request = replica_fetch(node, topic, partition, offset);
            log.extend(eventually(
                &format!("node {node} to serve {topic}-{partition} at {offset}"),
                || {
                    let mut found = records(&client.call(&request).responses[0].partitions[0]);
                    found.retain(|(at, _)| *at >= offset);
                    (!found.is_empty()).then_some(found)
                },
            ));
            offset = log.last().unwrap().0 + 1;
        }
        log
    }

    /// The partition's records, which every running replica must serve alike.
    #[track_caller]
    pub fn agreed_log(&self, topic: &str, partition: i32) -> Log {
        let nodes = self.settle(topic).remove(partition as usize).isr_nodes;
        let [start, end] = [EARLIEST, LATEST].map(|which| {
            self.at_leader(topic, partition, |mut leader| {
                leader.offset(topic, partition, which)
            })
        });
        let first = self.replica(nodes[0], topic, partition, start, end);
        for &node in &nodes[1..] {
            let is_same = self.replica(node, topic, partition, start, end) == first;
            assert!(
                is_same,
                "nodes {} and {node} differ in {topic}-{partition}",
                nodes[0]
            );
        }
        first
    }

    #[track_caller]
    pub fn agreed_values(&self, topic: &str, partition: i32) -> Vec<Bytes> {
        self.agreed_log(topic, partition)
            .into_iter()
            .map(|(_, value)| value)
            .collect()
    }

    /// Repeats a request at the group's coordinator while the error says to.
    #[track_caller]
    pub fn at_coordinator<T>(
        &self,
        group: &str,
        mut ask: impl FnMut(Client) -> Result<T, ErrorCode>,
    ) -> (i32, T) {
        eventually("a coordinator's answer", || {
            let node = self.any_client().find_coordinator(group).node_id;
            let outcome = ask(self.client(*self.up.get(&node)?));
            let answer = outcome.inspect_err(|code| assert!(code.is_retriable(), "{code}"));
            Some((node, answer.ok()?))
        })
    }

    /// For partition 0. Returns the coordinator.
    #[track_caller]
    pub fn commit(&self, group: &str, topic: &str, offset: i64) -> i32 {
        let request = commit_request(group, topic, 0, offset);
        let commit = |mut client: Client| {
            unless_error(client.call(&request).topics[0].partitions[0].error_code, ())
        };
        self.at_coordinator(group, commit).0
    }

    #[track_caller]
    pub fn committed(&self, group: &str, topic: &str) -> i64 {
        let fetch = |mut client: Client| {
            let group = client
                .call(&committed_request(group, topic, 0))
                .groups
                .remove(0);
            unless_error(group.error_code, group.topics)
        };
        self.at_coordinator(group, fetch).1[0].partitions[0].committed_offset
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}
