//! Makes mirrored topics writable, in three steps that are each safe to repeat.
//!
//! 1. Unless it is forced, it checks that the source is at rest and all of it is here, and takes the groups' offsets.
//! 2. The controller marks the topics as sealing. Their leaders stop copying, and abort the open transactions.
//! 3. Once each leader has committed all that it has, the controller promotes the topics, unless a leader has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use ringlane_metadata::{Image, Topic};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, TopicIdPartition};
use ringlane_runtime::{now, sleep};
use ringlane_schema::cluster::{AdvanceMirrorT, MirrorState, MirrorT, SealedTopicT};

use super::coordinator::{Coordinator, refusal};
use super::offsets::{Groups, source_offsets};
use super::source::Source;
use super::steps::Step;
use crate::controller::ControllerRequest;

/// The source's ends must stand still for this long.
const QUIET_TIME: Duration = Duration::from_secs(2);
/// After this, a step that not all leaders have done is left to the next request.
const STEP_PATIENCE: Duration = Duration::from_secs(5);
const STEP_PAUSE: Duration = Duration::from_millis(50);
const READ_COMMITTED: i8 = 1;

type Answers = BTreeMap<TopicIdPartition, MirrorPartition>;

/// Why a promotion does not go on.
enum Obstacle {
    /// It passes by itself.
    Wait(String),
    Refuse(ApiError),
}

use Obstacle::{Refuse, Wait};

impl From<ApiError> for Obstacle {
    fn from(error: ApiError) -> Self {
        Refuse(error)
    }
}

fn refuse(problem: String) -> Obstacle {
    Refuse(refusal(problem))
}

/// The first few, and the number of the others.
fn some_of(names: impl IntoIterator<Item = String>) -> Option<String> {
    const SHOWN: usize = 5;
    let names = Vec::from_iter(names);
    let others = names
        .len()
        .checked_sub(SHOWN)
        .filter(|&it| it > 0)
        .map(|it| format!(" and {it} more"));
    (!names.is_empty())
        .then(|| names[..names.len().min(SHOWN)].join(", ") + &others.unwrap_or_default())
}

/// The mirror's topics in `state`, among those named.
fn topics_in<'a>(
    image: &'a Image,
    mirror: &str,
    names: &[String],
    state: MirrorState,
) -> Vec<&'a Arc<Topic>> {
    let own = image
        .topics_of_mirror(mirror)
        .into_iter()
        .filter(|(_, it)| it.state == state);
    own.map(|(it, _)| it)
        .filter(|it| names.is_empty() || names.iter().any(|name| **name == *it.name))
        .collect()
}

impl Coordinator {
    /// The whole mirror, if `names` is empty.
    pub(super) async fn promote(
        self: &Rc<Self>,
        mirror: &Arc<MirrorT>,
        names: &[String],
        force: bool,
    ) -> Result<AlterMirrorResponse, ApiError> {
        let image = self.context.image();
        let own = image.topics_of_mirror(&mirror.name);
        if let Some(name) = names
            .iter()
            .find(|&name| !own.iter().any(|(it, _)| *it.name == **name))
        {
            return Err(refusal(format!(
                "Mirror {} has no topic {name:?}.",
                mirror.name
            )));
        }
        let mut response = AlterMirrorResponse::default();
        match self
            .advance_to_promoted(mirror, names, force, &mut response.warnings)
            .await
        {
            Ok(()) => {}
            Err(Wait(reason)) => response.waiting_for = Some(reason),
            Err(Refuse(error)) => return Err(error),
        }
        let image = self.context.image();
        response.promoted = topics_in(&image, &mirror.name, names, MirrorState::Promoted)
            .iter()
            .map(|it| it.name.to_string())
            .collect();
        Ok(response)
    }

    async fn advance_to_promoted(
        self: &Rc<Self>,
        mirror: &Arc<MirrorT>,
        names: &[String],
        force: bool,
        warnings: &mut Vec<String>,
    ) -> Result<(), Obstacle> {
        let advance = async |state, topics| {
            let request = AdvanceMirrorT {
                mirror: mirror.name.clone(),
                state,
                topics,
                is_whole: names.is_empty(),
            };
            self.ask_controller(ControllerRequest::AdvanceMirror(Box::new(request)))
                .await
        };
        let seal = async || {
            let image = self.context.image();
            let topics = topics_in(&image, &mirror.name, names, MirrorState::Following).into_iter();
            advance(
                MirrorState::Sealing,
                topics
                    .map(|it| SealedTopicT {
                        id: it.id.into(),
                        leader_epochs: Vec::new(),
                    })
                    .collect(),
            )
            .await
        };
        if force || mirror.is_promoted {
            if mirror.registry.is_some() && !mirror.is_promoted {
                warnings.push("The source's latest schemas may not have been copied. Records that name them cannot be decoded until you import them.".into());
            }
            seal().await?;
        } else {
            let (tended, source) = self.tend(mirror);
            let _no_refresh = tended.gate.enter().await;
            self.refresh(&tended, &source).await;
            let (found, image) = (tended.findings.borrow().clone(), self.context.image());
            let is_copied = |name: &str| {
                image
                    .topic(name)
                    .and_then(|it| image.mirrors.topics.get(&it.id))
                    .is_some_and(|it| it.mirror == mirror.name)
            };
            if let Some((name, problem)) = found
                .topic_problems
                .iter()
                .find(|(name, _)| found.has_all_topics && names.is_empty() && !is_copied(name))
            {
                return Err(refuse(format!(
                    "Topic {name} has not been copied: {problem}. To go on without it, leave it out with `mirror alter --topics`."
                )));
            }
            self.check_ready(&source, names).await?;
            if !found.has_all_topics && names.is_empty() {
                return Err(Wait(format!(
                    "the source's list of topics: {}",
                    found.problems.join("; ")
                )));
            }
            self.copy_registry(&source).await.map_err(|it| {
                refuse(format!(
                    "{it}. To go on without them, use `mirror alter --registry none`."
                ))
            })?;
            warnings.extend(found.problems);
            seal().await?;
        }

        let image = self.context.image();
        let topics = topics_in(&image, &mirror.name, names, MirrorState::Sealing);
        let stopped = self
            .ask_all(Step::OpenTransactions, &topics, |_| true)
            .await;
        // One topic's lack of a leader does not keep the others from being promoted.
        let is_in = |answers: &Answers, topic: &&Arc<Topic>| {
            topic
                .partitions
                .iter()
                .all(|it| answers.contains_key(&it.key()))
        };
        let ready = Vec::from_iter(topics.iter().copied().filter(|it| is_in(&stopped, it)));
        warnings.extend(self.report_losses(mirror, &stopped, force).await);
        let sealed = self.ask_all(Step::Seal, &ready, |it| it.is_sealed).await;
        let with_epochs = |topic: &Arc<Topic>| SealedTopicT {
            id: topic.id.into(),
            leader_epochs: topic
                .partitions
                .iter()
                .map(|it| sealed[&it.key()].leader_epoch)
                .collect(),
        };
        let promoted = ready
            .into_iter()
            .filter(|it| is_in(&sealed, it))
            .map(with_epochs)
            .collect();
        // A refusal would drop the warnings, and no later request can tell what has been aborted.
        advance(MirrorState::Promoted, promoted)
            .await
            .map_err(|it| Wait(format!("the controller: {it}")))?;

        let image = self.context.image();
        let left = [MirrorState::Following, MirrorState::Sealing]
            .into_iter()
            .flat_map(|state| topics_in(&image, &mirror.name, names, state));
        match some_of(left.map(|it| it.name.to_string())) {
            Some(left) => Err(Wait(format!(
                "each partition of {left} to have a leader and enough replicas in sync"
            ))),
            None => {
                tracing::info!(
                    mirror = mirror.name,
                    topics = topics.len(),
                    force,
                    "promoted a mirror's topics"
                );
                Ok(())
            }
        }
    }

    /// Repeats the step until each partition's answer `is_done`, or for a while. Returns the answers that are.
    async fn ask_all(
        &self,
        step: Step,
        topics: &[&Arc<Topic>],
        is_done: impl Fn(&MirrorPartition) -> bool,
    ) -> Answers {
        let (deadline, count) = (
            now() + STEP_PATIENCE,
            topics.iter().map(|it| it.partitions.len()).sum::<usize>(),
        );
        loop {
            let image = self.context.image();
            let mut answers = self
                .ask_leaders(
                    step,
                    &Vec::from_iter(topics.iter().filter_map(|it| image.topic_by_id(it.id))),
                    Vec::new(),
                )
                .await;
            answers.retain(|_, it| is_done(it));
            if answers.len() >= count || now() >= deadline {
                return answers;
            }
            sleep(STEP_PAUSE).await;
        }
    }

    /// The source's high watermarks, or its last stable offsets. The topics' partitions must all be there.
    async fn source_ends(
        &self,
        source: &Source,
        topics: &[&Arc<Topic>],
        isolation_level: i8,
    ) -> Result<BTreeMap<(String, i32), i64>, Obstacle> {
        let unusable = |problem| {
            refuse(format!(
                "The source cannot be asked: {problem}. If it is gone, give --force."
            ))
        };
        let metadata = source
            .metadata(Some(topics.iter().map(|it| it.name.to_string()).collect()))
            .await
            .map_err(unusable)?;
        let mut by_broker = BTreeMap::<i32, Vec<_>>::new();
        for topic in &metadata.topics {
            let name = topic.name.as_deref().unwrap_or_default();
            if !topic.error_code.is_ok() {
                return Err(refuse(format!(
                    "The source answers {} for topic {name}. Delete it here, or promote it with --force.",
                    topic.error_code
                )));
            }
            topic.partitions.iter().for_each(|it| {
                by_broker.entry(it.leader_id).or_default().push((
                    name,
                    it.partition_index,
                    it.leader_epoch,
                ))
            });
        }
        if let Some(leaderless) = some_of(
            by_broker
                .get(&-1)
                .into_iter()
                .flatten()
                .map(|(name, index, _)| format!("{name}-{index}")),
        ) {
            return Err(refuse(format!(
                "The source has no leader for {leaderless}."
            )));
        }
        let ends = try_join_all(
            by_broker
                .iter()
                .map(|(&broker, it)| source.list_offsets(broker, it, LATEST, isolation_level)),
        )
        .await
        .map_err(unusable)?;
        let known = |((name, index), end): (_, Result<_, _>)| match end {
            Ok(end) => Ok(((name, index), end)),
            Err(code) => Err(Wait(format!(
                "the source, which answers {code} for {name}-{index}"
            ))),
        };
        ends.into_iter().flatten().map(known).collect()
    }

    /// The source's groups, unless one that may read the topics has members.
    async fn idle_groups(
        &self,
        source: &Source,
        topics: &BTreeSet<&str>,
        is_whole: bool,
    ) -> Result<Groups, Obstacle> {
        let groups = self.source_groups(source).await.map_err(Wait)?;
        let mut active = Vec::new();
        for (&broker, listed) in &groups {
            let with_members = Vec::from_iter(
                listed
                    .iter()
                    .filter(|it| !matches!(&*it.group_state, "Empty" | "Dead"))
                    .cloned(),
            );
            if is_whole {
                active.extend(with_members.into_iter().map(|it| it.group_id));
            } else {
                let committed = source_offsets(source, broker, &with_members)
                    .await
                    .map_err(Wait)?
                    .into_iter();
                active.extend(
                    committed
                        .filter(|(_, it)| it.keys().any(|(name, _)| topics.contains(&**name)))
                        .map(|(group, _)| group),
                );
            }
        }
        match some_of(active) {
            Some(active) => Err(refuse(format!(
                "These groups still have members at the source: {active}. Stop their consumers first."
            ))),
            None => Ok(groups),
        }
    }

    async fn check_ready(&self, source: &Source, names: &[String]) -> Result<(), Obstacle> {
        let image = self.context.image();
        let topics = topics_in(&image, &source.mirror.name, names, MirrorState::Following);
        if topics.is_empty() {
            return Ok(());
        }
        let chosen = BTreeSet::from_iter(topics.iter().map(|it| &*it.name));
        let ends = self.source_ends(source, &topics, 0).await?;
        let differing = |others: BTreeMap<(String, i32), i64>| {
            some_of(
                others
                    .iter()
                    .filter(|(key, it)| ends.get(key) != Some(it))
                    .map(|((name, index), _)| format!("{name}-{index}")),
            )
        };
        let check_still = async || match differing(self.source_ends(source, &topics, 0).await?) {
            Some(moving) => Err(refuse(format!(
                "The source is still being written to, in {moving}. Stop its producers first."
            ))),
            None => Ok(()),
        };
        sleep(QUIET_TIME).await;
        let stable = self.source_ends(source, &topics, READ_COMMITTED).await?;
        check_still().await?;
        if let Some(open) = differing(stable) {
            return Err(refuse(format!(
                "The source has open transactions, in {open}. Stop their producers, and wait until they are aborted."
            )));
        }
        let groups = self.idle_groups(source, &chosen, names.is_empty()).await?;

        let (here, mut left, mut waiting) = (
            self.ask_leaders(Step::Status, &topics, Vec::new()).await,
            0,
            None,
        );
        for ((name, partition), &end) in &ends {
            let status = image.topic(name).and_then(|it| {
                here.get(&TopicIdPartition {
                    topic_id: it.id,
                    partition: *partition,
                })
            });
            match status.map(|it| (it, it.problem.as_ref())) {
                Some((it, Some(problem))) if it.is_stopped => {
                    return Err(refuse(format!(
                        "{name}-{partition} has stopped: {problem}. Delete the topic here to copy it anew, or promote it with --force."
                    )));
                }
                Some((it, _)) if it.end_offset > end => {
                    return Err(refuse(format!(
                        "{name}-{partition} has more records than at the source, which has been truncated."
                    )));
                }
                Some((it, None)) => left += end - it.end_offset,
                Some((_, Some(problem))) => {
                    waiting = Some(format!("{name}-{partition}: {problem}"))
                }
                None => waiting = Some(format!("{name}-{partition}, which does not answer here")),
            }
        }
        waiting
            .or((left > 0).then(|| format!("{left} offset(s) to be copied")))
            .map_or(Ok(()), |it| Err(Wait(it)))?;
        self.copy_offsets(source, &groups, Some(&chosen))
            .await
            .map_err(Wait)?;
        self.idle_groups(source, &chosen, names.is_empty()).await?;
        check_still().await
    }

    /// What may be missing from the partitions, and the transactions that are about to be aborted in them.
    async fn report_losses(&self, mirror: &MirrorT, stopped: &Answers, force: bool) -> Vec<String> {
        let (image, mut lines) = (self.context.image(), Vec::new());
        for (&key, it) in stopped.iter().filter(|_| force) {
            let (name, end, seconds) = (
                image.partition_name(key),
                it.end_offset,
                it.silent_ms / 1000,
            );
            lines.push(match it.lag() {
                None => format!("{name} ends at offset {end}, and its leader has not heard where the source ends: any later records are missing"),
                Some(0) => format!("{name} ends at offset {end}, as the source did {seconds} s ago: any later records are missing"),
                Some(lag) => format!("{name} ends at offset {end}, and lacks at least {lag} offset(s) that the source had {seconds} s ago"),
            });
        }
        let open = Vec::from_iter(
            stopped
                .iter()
                .flat_map(|(&key, it)| it.transactions.iter().map(move |txn| (key, txn))),
        );
        if open.is_empty() {
            return lines;
        }
        let producers = BTreeSet::from_iter(open.iter().map(|(_, it)| it.producer_id))
            .into_iter()
            .collect();
        let all = Vec::from_iter(
            image
                .topics_of_mirror(&mirror.name)
                .into_iter()
                .map(|(it, _)| it),
        );
        let markers = self.ask_leaders(Step::Markers, &all, producers).await;
        for (key, txn) in open {
            // A producer's transactions follow each other, so a marker after this one's first batch is its own or a later one's.
            let is_later = |it: &&MirrorTransaction| {
                it.producer_id == txn.producer_id
                    && (it.producer_epoch, it.timestamp) > (txn.producer_epoch, txn.timestamp)
            };
            let ended = markers
                .iter()
                .filter(|(other, _)| **other != key)
                .filter_map(|(&other, it)| Some((other, it.transactions.iter().find(is_later)?)));
            let ended = some_of(ended.map(|(other, it)| {
                format!(
                    "{} in {}",
                    if it.commits { "a commit" } else { "an abort" },
                    image.partition_name(other)
                )
            }));
            let elsewhere = ended
                .map(|it| {
                    format!(
                        ". Its markers reached only some partitions: the producer has {it} since"
                    )
                })
                .unwrap_or_default();
            lines.push(format!(
                "aborted the open transaction of producer {} in {}, from offset {}{elsewhere}",
                txn.producer_id,
                image.partition_name(key),
                txn.offset
            ));
        }
        lines
    }
}
