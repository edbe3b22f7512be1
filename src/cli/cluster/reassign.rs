//! The commands that reassign replicas (KIP-455). Each plans from the targets of the reassignments under way,
//! so running a command again resumes one that was interrupted.

use std::time::{Duration, Instant};

use ringlane_client::{Assignment, Client, Election, TopicPartition};
use ringlane_metadata::planner::PlacementMode;
use serde::Serialize;

use super::layout::{self, Racks};
use super::{ReassignOptions, Selection, fault_tolerance, progress, throttle};
use crate::output::{Output, count, list, table};
use crate::{Outcome, warn};

/// How long the broker that is asked may take to learn of a metadata change made through another broker.
const METADATA_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// The cluster as a command finds it.
struct ClusterSnapshot {
    /// The replicas of each partition, without those that are being added.
    sources: Assignment,
    /// The replicas of each partition once the moves under way have ended.
    planned: Assignment,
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
    state: PlanState,
}

#[derive(Clone, Copy, Serialize)]
#[serde(into = "&str")]
enum PlanState {
    Planned,
    Started,
    Finished,
}

impl From<PlanState> for &str {
    fn from(state: PlanState) -> Self {
        match state {
            PlanState::Planned => "planned",
            PlanState::Started => "started",
            PlanState::Finished => "finished",
        }
    }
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

impl ClusterSnapshot {
    async fn fetch(client: &Client) -> Outcome<Self> {
        let (moves, mut sources) = (client.reassignments().await?, replicas(client).await?);
        let mut planned = sources.clone();
        for (partition, ongoing) in moves {
            if let Some(source) = sources.get_mut(&partition) {
                source.retain(|node| !ongoing.adding.contains(node));
                planned.insert(partition, ongoing.target);
            }
        }
        let nodes = client.nodes().await?.into_iter();
        let (fenced, live): (Vec<_>, Vec<_>) = nodes.partition(|node| node.is_fenced);
        Ok(Self {
            sources,
            planned,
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

    /// Drops the targets that are already met, and starts the other reassignments. `options` decides whether
    /// they are throttled and awaited.
    async fn execute(
        &self,
        targets: &mut Assignment,
        options: &ReassignOptions,
        client: &Client,
    ) -> Outcome {
        targets.retain(|partition, target| {
            [&self.sources, &self.planned]
                .iter()
                .any(|now| now.get(partition) != Some(target))
        });
        if options.dry_run || targets.is_empty() {
            return Ok(());
        }
        if let Some(rate) = options.throttle {
            throttle::set(client, rate, &self.sources, targets).await?;
        }
        let started = client.start_reassignments(targets).await;
        let mut completed = Ok(());
        if started.is_ok() && options.no_wait {
            if options.throttle.is_some() {
                warn("the throttle stays until `cluster reassignments --wait` removes it");
            }
            return Ok(());
        } else if started.is_ok() {
            completed = await_completion(client, targets).await;
        }
        if options.throttle.is_some() {
            throttle::clear(client, topics_of(targets.keys())).await?;
        }
        started?;
        completed
    }

    fn report(&self, targets: &Assignment, options: &ReassignOptions, output: Output) -> Outcome {
        let moves = targets.iter().map(|(partition, to)| Row {
            topic: &partition.topic,
            partition: partition.partition,
            from: self.sources.get(partition).map_or(&[], Vec::as_slice),
            to,
        });
        let state = match options {
            ReassignOptions { dry_run: true, .. } => PlanState::Planned,
            ReassignOptions { no_wait: true, .. } => PlanState::Started,
            _ => PlanState::Finished,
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
            let state: &str = state.into();
            format!("{plan}\n{} {state}.\n", count(targets.len(), "move"))
        })
    }
}

impl ReassignOptions {
    fn waits(&self) -> bool {
        !self.dry_run && !self.no_wait
    }
}

/// Waits for the reassignments, and fails if one ends with other replicas than its target. A topic may be
/// deleted meanwhile.
async fn await_completion(client: &Client, targets: &Assignment) -> Outcome {
    let mut deadline = None;
    loop {
        progress::wait(client, |partition| targets.contains_key(partition)).await?;
        let found = replicas(client).await?;
        let mismatch = targets
            .iter()
            .find(|&(partition, target)| found.get(partition).is_some_and(|nodes| nodes != target));
        let Some((partition, _)) = mismatch else {
            return Ok(());
        };
        if Instant::now() > *deadline.get_or_insert(Instant::now() + METADATA_PROPAGATION_TIMEOUT) {
            return Err(format!("the move of {partition} was cancelled or replaced").into());
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// Elects the preferred leaders. One that cannot lead yet causes only a warning, since the reassignment
/// itself succeeded.
async fn elect_preferred_leaders(client: &Client, partitions: &[TopicPartition]) -> Outcome {
    let outcomes = client.elect(Election::Preferred, partitions).await?;
    if let Some(error) = outcomes.into_iter().find_map(|(_, outcome)| outcome.err()) {
        warn(format!("{error}; `cluster elect` tries again"));
    }
    Ok(())
}

pub async fn reassign(
    selection: &Selection,
    nodes: &[i32],
    options: &ReassignOptions,
    client: &Client,
    output: Output,
) -> Outcome {
    let (partitions, snapshot) = (
        selection.partitions(client).await?,
        ClusterSnapshot::fetch(client).await?,
    );
    for (index, &node) in nodes.iter().enumerate() {
        snapshot.check_known(node)?;
        if nodes[..index].contains(&node) {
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
    snapshot.execute(&mut targets, options, client).await?;
    if options.waits() {
        elect_preferred_leaders(client, &partitions).await?;
    }
    snapshot.report(&targets, options, output)
}

pub async fn cancel(selection: &Selection, client: &Client, output: Output) -> Outcome {
    let (mut partitions, moves) = (
        selection.partitions(client).await?,
        client.reassignments().await?,
    );
    partitions.retain(|partition| moves.contains_key(partition));
    if !partitions.is_empty() {
        client.cancel_reassignments(&partitions).await?;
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
    options: &ReassignOptions,
    client: &Client,
    output: Output,
) -> Outcome {
    let snapshot = ClusterSnapshot::fetch(client).await?;
    if least_replicas > snapshot.live.len() {
        let live = count(snapshot.live.len(), "live node");
        return Err(format!(
            "--replication-factor is {least_replicas}, but the cluster has {live}"
        )
        .into());
    }
    let mut layout = layout::measure(
        client,
        &snapshot.planned,
        (&snapshot.live, &snapshot.fenced),
        None,
    )
    .await;
    let short = layout.grow_to(least_replicas, PlacementMode::Requested);
    if let Some(partition) = short.and_then(|index| snapshot.planned.keys().nth(index)) {
        return Err(no_room_for(partition).into());
    }
    layout.rebalance();
    let mut targets = layout::assignment(&snapshot.planned, layout);
    snapshot.execute(&mut targets, options, client).await?;
    if options.waits() {
        elect_preferred_leaders(client, &Vec::from_iter(snapshot.planned.keys().cloned())).await?;
    }
    snapshot.report(&targets, options, output)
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
    options: &ReassignOptions,
    client: &Client,
    output: Output,
) -> Outcome {
    let snapshot = ClusterSnapshot::fetch(client).await?;
    snapshot.check_known(node)?;
    let mut others = snapshot.live.clone();
    others.remove(&node);
    if others.is_empty() {
        return Err(format!("no live node is there to take the place of node {node}").into());
    }
    let running = others.keys().copied().collect();
    let mut layout = layout::measure(
        client,
        &snapshot.planned,
        (&snapshot.live, &snapshot.fenced),
        Some(node),
    )
    .await;
    layout.vacate(PlacementMode::Requested);
    let mut targets = layout::assignment(&snapshot.planned, layout);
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
        snapshot.sources[partition].contains(&node) || snapshot.planned[partition].contains(&node)
    });
    if !is_forced {
        let mut shrunk = targets.clone();
        shrunk.retain(|partition, target| target.len() < snapshot.planned[partition].len());
        fault_tolerance::check(node, &running, &shrunk, client).await?;
    }
    // A partition that waits to compare its log with this node's has no leader, and cannot be reassigned
    // until the node is unregistered.
    let unregisters_first = is_forced
        && options.waits()
        && snapshot.fenced.contains_key(&node)
        && any_is_leaderless(&targets, client).await?;
    if unregisters_first {
        client.unregister(node, is_forced).await?;
    }
    snapshot.execute(&mut targets, options, client).await?;
    if options.waits() && !unregisters_first {
        client.unregister(node, is_forced).await?;
    }
    snapshot.report(&targets, options, output)?;
    match (output.json || options.dry_run, options.no_wait) {
        (true, _) => Ok(()),
        (false, true) => output.show(&(), || {
            format!("Run this again without --no-wait to remove node {node}.\n")
        }),
        (false, false) => output.show(&(), || format!("Node {node} is retired.\n")),
    }
}
