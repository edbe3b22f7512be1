//! The commands that move replicas. Each works from where partitions are headed, so running it again
//! takes up one that was interrupted.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::layout::{self, Racks};
use super::{Pace, Selection, progress, throttle, tolerance};
use crate::output::{Output, count, list, table};
use crate::{Outcome, warn};
use ringlane_client::{Assignment, Client, Election, TopicPartition};
use ringlane_metadata::planner::Need;

/// For the broker that is asked to hear of a change that another has made.
const NEWS_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// The cluster as a command finds it.
struct Survey {
    /// The replicas of each partition, without those that are being added.
    sources: Assignment,
    /// The replicas of each partition once the moves under way have ended.
    headed: Assignment,
    live: Racks,
    fenced: Racks,
}

#[derive(Serialize)]
struct Row<'a> {
    topic: &'a str,
    partition: i32,
    from: &'a [i32],
    to: &'a [i32],
}

#[derive(Serialize)]
struct Report<'a> {
    moves: Vec<Row<'a>>,
    state: &'static str,
}

async fn replicas(client: &Client) -> Outcome<Assignment> {
    let mut all = Assignment::new();
    for topic in client.topics().await? {
        all.extend(topic.partitions.into_iter().map(|partition| {
            let name = TopicPartition::new(&topic.name, partition.partition_index);
            (name, partition.replica_nodes)
        }));
    }
    Ok(all)
}

fn topics_of<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> impl Iterator<Item = &'a str> {
    partitions.into_iter().map(|partition| &*partition.topic)
}

impl Survey {
    async fn take(client: &Client) -> Outcome<Self> {
        let (moves, mut sources) = (client.moves().await?, replicas(client).await?);
        let mut headed = sources.clone();
        for (partition, ongoing) in moves {
            if let Some(source) = sources.get_mut(&partition) {
                source.retain(|node| !ongoing.adding.contains(node));
                headed.insert(partition, ongoing.target);
            }
        }
        let nodes = client.nodes().await?.into_iter();
        let (fenced, live): (Vec<_>, Vec<_>) = nodes.partition(|node| node.is_fenced);
        Ok(Self {
            sources,
            headed,
            live: live
                .into_iter()
                .map(|node| (node.broker_id, node.rack))
                .collect(),
            fenced: fenced
                .into_iter()
                .map(|node| (node.broker_id, node.rack))
                .collect(),
        })
    }

    fn check_known(&self, node: i32) -> Outcome {
        if self.live.contains_key(&node) || self.fenced.contains_key(&node) {
            Ok(())
        } else {
            Err(format!("node {node} is not in the cluster").into())
        }
    }

    /// Drops the targets that are met, and brings about the others as far as `pace` says.
    async fn carry_out(&self, targets: &mut Assignment, pace: &Pace, client: &Client) -> Outcome {
        targets.retain(|partition, target| {
            [&self.sources, &self.headed]
                .iter()
                .any(|now| now.get(partition) != Some(target))
        });
        if pace.dry_run || targets.is_empty() {
            return Ok(());
        }
        if let Some(rate) = pace.throttle {
            throttle::set(client, rate, &self.sources, targets).await?;
        }
        let started = client.start_moves(targets).await;
        let mut arrived = Ok(());
        if started.is_ok() && pace.no_wait {
            if pace.throttle.is_some() {
                warn("the throttle stays until `cluster reassignments --wait` removes it");
            }
            return Ok(());
        } else if started.is_ok() {
            arrived = arrival(client, targets).await;
        }
        if pace.throttle.is_some() {
            throttle::clear(client, topics_of(targets.keys())).await?;
        }
        started?;
        arrived
    }

    fn report(&self, targets: &Assignment, pace: &Pace, output: Output) -> Outcome {
        let moves = targets.iter().map(|(partition, to)| Row {
            topic: &partition.topic,
            partition: partition.partition,
            from: self.sources.get(partition).map_or(&[], Vec::as_slice),
            to,
        });
        let state = match pace {
            Pace { dry_run: true, .. } => "planned",
            Pace { no_wait: true, .. } => "started",
            _ => "finished",
        };
        let report = Report {
            moves: moves.collect(),
            state,
        };
        output.show(&report, || {
            if targets.is_empty() {
                return "Nothing needs to move.\n".to_owned();
            }
            let cells = report.moves.iter().map(|row| {
                [
                    row.topic.to_owned(),
                    row.partition.to_string(),
                    list(row.from),
                    list(row.to),
                ]
            });
            let plan = table(["TOPIC", "PARTITION", "FROM", "TO"], cells);
            format!("{plan}\n{} {state}.\n", count(targets.len(), "move"))
        })
    }
}

impl Pace {
    fn waits(&self) -> bool {
        !self.dry_run && !self.no_wait
    }
}

/// Waits for the moves, and fails if one ends elsewhere. A topic may be deleted meanwhile.
async fn arrival(client: &Client, targets: &Assignment) -> Outcome {
    let mut deadline = None;
    loop {
        progress::wait(client, |partition| targets.contains_key(partition)).await?;
        let found = replicas(client).await?;
        let astray = targets
            .iter()
            .find(|&(partition, target)| found.get(partition).is_some_and(|nodes| nodes != target));
        let Some((partition, _)) = astray else {
            return Ok(());
        };
        if Instant::now() > *deadline.get_or_insert(Instant::now() + NEWS_TIMEOUT) {
            return Err(format!("the move of {partition} was cancelled or replaced").into());
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// A preferred replica that cannot lead now is no failure of the move.
async fn prefer(client: &Client, partitions: &[TopicPartition]) -> Outcome {
    let outcomes = client.elect(Election::Preferred, partitions).await?;
    if let Some(error) = outcomes.into_iter().find_map(|(_, outcome)| outcome.err()) {
        warn(format!("{error}; `cluster elect` tries again"));
    }
    Ok(())
}

pub async fn reassign(
    selection: &Selection,
    nodes: &[i32],
    pace: &Pace,
    client: &Client,
    output: Output,
) -> Outcome {
    let (partitions, survey) = (
        selection.partitions(client).await?,
        Survey::take(client).await?,
    );
    for (place, &node) in nodes.iter().enumerate() {
        survey.check_known(node)?;
        if nodes[..place].contains(&node) {
            return Err(format!("--to names node {node} twice").into());
        }
    }
    let target = |(turn, partition): (usize, &TopicPartition)| {
        let mut nodes = nodes.to_vec();
        let first = turn % nodes.len();
        nodes.rotate_left(first);
        (partition.clone(), nodes)
    };
    let mut targets = partitions.iter().enumerate().map(target).collect();
    survey.carry_out(&mut targets, pace, client).await?;
    if pace.waits() {
        prefer(client, &partitions).await?;
    }
    survey.report(&targets, pace, output)
}

pub async fn cancel(selection: &Selection, client: &Client, output: Output) -> Outcome {
    let (mut partitions, moves) = (selection.partitions(client).await?, client.moves().await?);
    partitions.retain(|partition| moves.contains_key(partition));
    if !partitions.is_empty() {
        client.cancel_moves(&partitions).await?;
        throttle::clear(client, topics_of(&partitions)).await?;
    }
    let cancelled = partitions.len();
    output.show(&serde_json::json!({ "cancelled": cancelled }), || {
        format!("{} cancelled.\n", count(cancelled, "move"))
    })
}

fn no_room_for(partition: &TopicPartition) -> String {
    format!("no other node has room on its disk for {partition}: free some, or add a node")
}

pub async fn rebalance(
    least_replicas: usize,
    pace: &Pace,
    client: &Client,
    output: Output,
) -> Outcome {
    let survey = Survey::take(client).await?;
    if least_replicas > survey.live.len() {
        let live = count(survey.live.len(), "live node");
        return Err(format!(
            "--replication-factor is {least_replicas}, but the cluster has {live}"
        )
        .into());
    }
    let mut layout =
        layout::measure(client, &survey.headed, (&survey.live, &survey.fenced), None).await;
    let short = layout.grow_to(least_replicas, Need::Requested);
    if let Some(partition) = short.and_then(|place| survey.headed.keys().nth(place)) {
        return Err(no_room_for(partition).into());
    }
    layout.rebalance();
    let mut targets = layout::assignment(&survey.headed, layout);
    survey.carry_out(&mut targets, pace, client).await?;
    if pace.waits() {
        prefer(client, &Vec::from_iter(survey.headed.keys().cloned())).await?;
    }
    survey.report(&targets, pace, output)
}

async fn any_is_leaderless(partitions: &Assignment, client: &Client) -> Outcome<bool> {
    Ok(client.topics().await?.iter().any(|topic| {
        let mut leaderless = topic.partitions.iter().filter(|it| it.leader_id < 0);
        leaderless.any(|it| {
            partitions.contains_key(&TopicPartition::new(&topic.name, it.partition_index))
        })
    }))
}

pub async fn retire(
    node: i32,
    may_shrink: bool,
    is_forced: bool,
    pace: &Pace,
    client: &Client,
    output: Output,
) -> Outcome {
    let survey = Survey::take(client).await?;
    survey.check_known(node)?;
    let mut others = survey.live.clone();
    others.remove(&node);
    if others.is_empty() {
        return Err(format!("no live node is there to take the place of node {node}").into());
    }
    let running = others.keys().copied().collect();
    let mut layout = layout::measure(
        client,
        &survey.headed,
        (&survey.live, &survey.fenced),
        Some(node),
    )
    .await;
    layout.vacate(Need::Requested);
    let mut targets = layout::assignment(&survey.headed, layout);
    for (partition, nodes) in targets
        .iter_mut()
        .filter(|(_, nodes)| nodes.contains(&node))
    {
        if others.keys().any(|other| !nodes.contains(other)) {
            return Err(no_room_for(partition).into());
        } else if !may_shrink {
            return Err(format!(
                "every other live node holds {partition} already: add a node first, or accept fewer replicas with --shrink"
            )
            .into());
        }
        nodes.retain(|&other| other != node);
    }
    targets.retain(|partition, _| {
        survey.sources[partition].contains(&node) || survey.headed[partition].contains(&node)
    });
    if !is_forced {
        let mut shrunk = targets.clone();
        shrunk.retain(|partition, target| target.len() < survey.headed[partition].len());
        tolerance::check(node, &running, &shrunk, client).await?;
    }
    // A partition that waits to compare its log with this node's has no leader to move it.
    let goes_first = is_forced
        && pace.waits()
        && survey.fenced.contains_key(&node)
        && any_is_leaderless(&targets, client).await?;
    if goes_first {
        client.unregister(node, is_forced).await?;
    }
    survey.carry_out(&mut targets, pace, client).await?;
    if pace.waits() && !goes_first {
        client.unregister(node, is_forced).await?;
    }
    survey.report(&targets, pace, output)?;
    match (output.json || pace.dry_run, pace.no_wait) {
        (true, _) => Ok(()),
        (false, true) => output.show(&(), || {
            format!("Run this again without --no-wait to remove node {node}.\n")
        }),
        (false, false) => output.show(&(), || format!("Node {node} is retired.\n")),
    }
}
