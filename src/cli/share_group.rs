//! `ringlane group describe` for a share group (KIP-932).

use std::collections::BTreeMap;

use ringlane_client::{Client, Group};
use ringlane_protocol::messages::DescribeShareGroupOffsetsResponsePartition as SharePartition;
use serde::Serialize;

use super::Outcome;
use super::group::{Member, members_table};
use super::output::{Output, fields, optional, table};

#[derive(Serialize)]
struct Described {
    name: String,
    protocol: &'static str,
    state: String,
    #[serde(flatten)]
    totals: Counts,
    settings: BTreeMap<String, String>,
    members: Vec<Member>,
    partitions: Vec<Partition>,
}

#[derive(Serialize)]
struct Partition {
    topic: String,
    partition: i32,
    start_offset: i64,
    #[serde(flatten)]
    counts: Counts,
}

/// Every count is unknown for a partition without a leader. Kafka reports only the depth.
#[derive(Serialize)]
struct Counts {
    depth: Option<i64>,
    in_flight: Option<i64>,
    retrying: Option<i64>,
    dead_letters_waiting: Option<i64>,
    dead: Option<i64>,
}

impl Counts {
    fn of<'a>(share_partitions: impl Iterator<Item = &'a SharePartition> + Clone) -> Self {
        let sum = |count: fn(&SharePartition) -> i64| {
            share_partitions
                .clone()
                .map(|it| Some(count(it)).filter(|n| *n >= 0))
                .sum()
        };
        Self {
            depth: sum(|it| it.lag),
            in_flight: sum(|it| it.counts.in_flight),
            retrying: sum(|it| it.counts.retrying),
            dead_letters_waiting: sum(|it| it.counts.dead_letters_waiting),
            dead: sum(|it| it.counts.dead),
        }
    }

    fn texts(&self) -> [String; 5] {
        [
            self.depth,
            self.in_flight,
            self.retrying,
            self.dead_letters_waiting,
            self.dead,
        ]
        .map(optional)
    }
}

pub async fn describe(name: &str, group: Group, client: &Client, output: Output) -> Outcome {
    let share_partitions = client.share_partitions(name).await?;
    let partitions = share_partitions.iter().map(|(partition, state)| Partition {
        topic: partition.topic.clone(),
        partition: partition.partition,
        start_offset: state.start_offset,
        counts: Counts::of([state].into_iter()),
    });
    let described = Described {
        name: name.to_owned(),
        protocol: group.protocol.name(),
        state: group.state,
        totals: Counts::of(share_partitions.values()),
        settings: client.group_settings(name).await.unwrap_or_default(),
        members: group.members.into_iter().map(Member::from).collect(),
        partitions: partitions.collect(),
    };
    output.show(&described, || described.to_text())
}

impl Described {
    fn to_text(&self) -> String {
        let [depth, in_flight, retrying, waiting, dead] = self.totals.texts();
        let mut sections = vec![fields([
            ("Group", self.name.clone()),
            ("Protocol", self.protocol.to_owned()),
            ("State", self.state.clone()),
            ("Members", self.members.len().to_string()),
            ("Depth", depth),
            ("In flight", in_flight),
            ("Retrying", retrying),
            ("Dead letters waiting", waiting),
            ("Dead", dead),
        ])];
        if !self.settings.is_empty() {
            let rows = self
                .settings
                .iter()
                .map(|(name, value)| [name.clone(), value.clone()]);
            sections.push(table(["SETTING", "VALUE"], rows));
        }
        sections.extend(members_table(&self.members));
        if !self.partitions.is_empty() {
            let rows = self.partitions.iter().map(|it| {
                let [depth, in_flight, retrying, waiting, dead] = it.counts.texts();
                let (partition, start) = (it.partition.to_string(), it.start_offset.to_string());
                [
                    it.topic.clone(),
                    partition,
                    start,
                    depth,
                    in_flight,
                    retrying,
                    waiting,
                    dead,
                ]
            });
            let heads = [
                "TOPIC",
                "PARTITION",
                "START",
                "DEPTH",
                "IN-FLIGHT",
                "RETRYING",
                "WAITING",
                "DEAD",
            ];
            sections.push(table(heads, rows));
        }
        sections.join("\n")
    }
}
