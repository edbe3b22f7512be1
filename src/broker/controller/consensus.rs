//! Drives the `raft` crate: its clock, its disk writes, and who votes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use raft::prelude::{ConfChange, ConfChangeType, Entry, EntryType, Message};
use raft::{RawNode, SnapshotStatus, StateRole};
use ringlane_metadata::{ClusterVersion, Image, decode_records, encode_records};
use ringlane_protocol::Timestamp;
use ringlane_runtime::yield_if_due;
use ringlane_schema::cluster::{
    AcknowledgementT, MetadataRecordT, RaftSnapshotT, Role, RoleChange, RoleChangeT,
};
use ringlane_schema::peer::RaftMessageT;
use ringlane_schema::{to_bytes, verified};
use ringlane_storage::{ORIGIN_FILE, halt};
use uuid::Uuid;

use super::encoding::{unpack, unpack_snapshot};
use super::raft_log::RaftLog;
use super::restores::{RestoreCheck, with_acknowledgements};
use crate::controller::decide::{Member, Quorum, founding_of};

pub const TICK: Duration = Duration::from_millis(100);
/// A voter stands for election after one to two times this many ticks. Two elections fit in a broker session.
const ELECTION_TICKS: usize = 8;
/// A learner may vote once it lacks no more entries than this.
const NEARLY_CAUGHT_UP: u64 = 8;
/// The leader appends an empty entry this often. The log then grows even in an idle cluster, which lets
/// `restores` recognise a disk that was rolled back to a snapshot.
const MARK_TICKS: u64 = 100;
/// A node on a copied directory logs which voters it is waiting for after this long, which is several
/// elections.
const COPY_WARNING_TICKS: u64 = 50;

/// A leader, and its term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaderAndTerm {
    pub member: u64,
    pub term: u64,
}

pub struct Consensus {
    node: RawNode<RaftLog>,
    log: RaftLog,
    restore_check: RestoreCheck,
    ticks: u64,
    /// New acknowledgements are to be saved. Set at most once a tick, so that they add few writes.
    is_save_due: bool,
    /// The topics that have changed since they were last taken.
    pub touched: Vec<Uuid>,
}

fn conf_change(RoleChangeT { member, role }: &RoleChangeT) -> ConfChange {
    let change_type = match *role {
        Role::Voter => ConfChangeType::AddNode,
        Role::Learner => ConfChangeType::AddLearnerNode,
        _ => ConfChangeType::RemoveNode,
    };
    ConfChange {
        change_type,
        node_id: *member,
        ..ConfChange::default()
    }
}

impl Consensus {
    pub fn new(log: RaftLog) -> raft::Result<Self> {
        let config = raft::Config {
            id: log.member(),
            applied: log.image().index,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: 1,
            max_size_per_msg: 1 << 20,
            max_inflight_msgs: 16,
            pre_vote: true,
            check_quorum: true,
            ..raft::Config::default()
        };
        let mut node = RawNode::new(
            &config,
            log.clone(),
            &slog::Logger::root(slog::Discard, slog::o!()),
        )?;
        if log.roles().voters == [log.member()] {
            node.campaign()?;
        }
        Ok(Self {
            node,
            restore_check: RestoreCheck::new(log.clone()),
            log,
            ticks: 0,
            is_save_due: false,
            touched: Vec::new(),
        })
    }

    /// Starts a blank log off with these changes. The other voters get them as a snapshot.
    pub async fn found(&mut self, voters: Vec<u64>, changes: Vec<MetadataRecordT>) {
        let snapshot = RaftSnapshotT {
            term: 1,
            index: 1,
            voters,
            learners: Vec::new(),
            data: encode_records(changes),
        };
        self.log
            .install(unpack_snapshot(snapshot), None, Vec::new())
            .await
            .expect("the founding changes apply");
        *self = Self::new(self.log.clone()).expect("the founders are valid voters");
        self.node.campaign().expect("a voter may stand");
    }

    pub fn image(&self) -> Arc<Image> {
        self.log.image()
    }

    pub fn log(&self) -> RaftLog {
        self.log.clone()
    }

    pub fn member(&self) -> u64 {
        self.node.raft.id
    }

    pub fn leader_and_term(&self) -> Option<LeaderAndTerm> {
        let (member, term) = (self.node.raft.leader_id, self.node.raft.term);
        (member != raft::INVALID_ID).then_some(LeaderAndTerm { member, term })
    }

    pub fn leads(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    /// Whether this node leads and has applied its whole log, so that a new entry would follow from the
    /// image.
    pub fn may_decide(&self) -> bool {
        let raft = &self.node.raft;
        self.leads()
            && raft.lead_transferee.is_none()
            && self.image().index == raft.raft_log.last_index()
    }

    pub fn includes(&self, member: u64) -> bool {
        self.node.raft.prs().get(member).is_some()
    }

    pub fn quorum(&self, heard_at: impl Fn(u64) -> Option<Timestamp>) -> Quorum {
        let voters = self.log.roles().voters;
        let members = self.node.raft.prs().iter().map(|(&id, progress)| Member {
            id,
            votes: voters.contains(&id),
            last_index: progress.matched,
            heard_at: heard_at(id),
        });
        Quorum {
            term: self.node.raft.term,
            members: members.collect(),
        }
    }

    pub fn tick(&mut self) {
        // The `raft` crate draws the election timeout from a generator that a simulation cannot seed.
        if self.node.raft.election_elapsed == 0 {
            self.node
                .raft
                .set_randomized_election_timeout(fastrand::usize(
                    ELECTION_TICKS..2 * ELECTION_TICKS,
                ));
        }
        // A log from before a refounding must not stand for election with a term from after it.
        let raft = &self.node.raft;
        if founding_of(raft.term) == founding_of(raft.raft_log.last_term()) {
            self.node.tick();
        }
        self.ticks += 1;
        self.log.forget_unused_snapshot();
        if self.leads() && self.image().brokers.len() > 1 {
            self.record_progress();
        }
        self.is_save_due |= self.restore_check.take_unsaved();
        if self.ticks == COPY_WARNING_TICKS {
            self.warn_of_awaited_voters();
        }
    }

    fn record_progress(&mut self) {
        let raft = &self.node.raft;
        for (&member, progress) in raft.prs().iter() {
            // Only committed entries count as acknowledged, since a later leader may truncate the others.
            let index = progress.matched.min(raft.raft_log.committed);
            self.restore_check.note(AcknowledgementT { member, index });
        }
        // No empty entries while a disk is full: the room left in the log is needed to delete topics.
        if self.ticks.is_multiple_of(MARK_TICKS)
            && self.may_decide()
            && !self
                .image()
                .brokers
                .values()
                .any(|it| it.impairment.is_disk_full)
        {
            self.propose(Vec::new());
        }
    }

    fn warn_of_awaited_voters(&self) {
        let (image, awaited) = (self.image(), self.restore_check.awaited());
        let brokers = image.brokers.values();
        let nodes = Vec::from_iter(
            brokers
                .filter(|it| awaited.contains(&it.member))
                .map(|it| it.id),
        );
        if !awaited.is_empty() {
            tracing::warn!(
                ?nodes,
                "this data directory is a copy, so it does not vote until these voters confirm that it is not out of date. \
                If it was moved while the node was stopped, and they cannot be started, delete {ORIGIN_FILE} in it and restart"
            );
        }
    }

    /// For a log that may have been restored from a backup.
    pub fn suspect_copy(&mut self) {
        self.restore_check.suspect_copy();
    }

    /// Whether the sender has yet to learn that the cluster was refounded. Raft must not see such a message,
    /// because its answer would give the old voters a term with which to depose the new leader. Test:
    /// `a_survivor_that_was_behind_repeats_no_id_or_epoch_and_shuts_the_old_majority_out`.
    pub fn is_superseded(&self, message: &RaftMessageT) -> bool {
        founding_of(message.term) < founding_of(self.node.raft.term)
    }

    /// Fails if the sender knows that this node once stored entries that its log now lacks.
    pub fn step(&mut self, mut message: RaftMessageT) -> Result<(), String> {
        let acknowledgements = message.acknowledgements.take().unwrap_or_default();
        let Some(message) = unpack(message).filter(|message| message.to == self.member()) else {
            return Ok(());
        };
        let own = (self.node.raft.term, self.node.raft.raft_log.last_index());
        if self.restore_check.admit(&message, acknowledgements, own)? {
            // The only errors are for messages from former members.
            let _ = self.node.step(message);
        }
        Ok(())
    }

    /// Returns the index that the image will have once the records are committed. Call only if
    /// [`Self::may_decide`].
    pub fn propose(&mut self, changes: Vec<MetadataRecordT>) -> u64 {
        self.node
            .propose(Vec::new(), encode_records(changes))
            .expect("a leader takes proposals");
        self.node.raft.raft_log.last_index()
    }

    /// Makes one change of Raft's membership toward the roles that the image gives the nodes. Call only if
    /// [`Self::may_decide`].
    pub fn adjust_roles(&mut self) -> bool {
        let (image, roles) = (self.image(), self.log.roles());
        let brokers = || image.brokers.values();
        let is_ready = |member| {
            self.node
                .raft
                .prs()
                .get(member)
                .is_some_and(|progress| progress.matched + NEARLY_CAUGHT_UP >= image.index)
        };
        let missing = brokers()
            .find(|broker| !self.includes(broker.member))
            .map(|broker| (broker.member, Role::Learner));
        let former = roles
            .voters
            .iter()
            .chain(&roles.learners)
            .find(|&&member| brokers().all(|broker| broker.member != member));
        let due = image.live_brokers().find(|broker| {
            broker.is_voter && roles.learners.contains(&broker.member) && is_ready(broker.member)
        });
        let due = due.map(|broker| (broker.member, Role::Voter));
        let former = former.map(|&member| (member, Role::Absent));
        // The last voter cannot be removed before another has been added.
        let removal = former.filter(|(member, _)| roles.voters != [*member]);
        match missing.or(removal).or(due) {
            None => false,
            Some((member, Role::Absent)) if member == self.member() => self.resign(),
            Some((member, role)) => {
                let change = RoleChangeT { member, role };
                self.node
                    .propose_conf_change(
                        to_bytes(|builder| change.pack(builder)),
                        conf_change(&change),
                    )
                    .is_ok()
            }
        }
    }

    /// Starts to hand leadership to the voter that has most of the log. False if there is none.
    pub fn resign(&mut self) -> bool {
        let (image, voters) = (self.image(), self.log.roles().voters);
        let heirs = image
            .live_brokers()
            .map(|broker| broker.member)
            .filter(|member| *member != self.member() && voters.contains(member));
        let heir = heirs.max_by_key(|&member| {
            self.node
                .raft
                .prs()
                .get(member)
                .map(|progress| progress.matched)
        });
        heir.filter(|_| self.leads())
            .map(|heir| self.node.transfer_leader(heir))
            .is_some()
    }

    /// Writes, applies and sends whatever is due. `send` also gets a snapshot's data, if the message lacks it.
    pub async fn settle(&mut self, mut send: impl FnMut(RaftMessageT, Bytes)) {
        let mut snapshots_sent = Vec::new();
        let log = self.log();
        let mut send_all = |messages: Vec<Message>| {
            for mut message in messages {
                snapshots_sent.extend(message.has_snapshot().then_some(message.to));
                let data = (message.snapshot.as_mut())
                    .filter(|_| log.image().version() >= ClusterVersion::V2)
                    .map(|snapshot| std::mem::take(&mut snapshot.data));
                send(
                    with_acknowledgements(&message, &log),
                    data.unwrap_or_default(),
                );
            }
        };
        while self.node.has_ready() {
            let mut ready = self.node.ready();
            send_all(ready.take_messages());
            self.apply(ready.take_committed_entries()).await;
            let entries = ready.take_entries();
            if !ready.snapshot().is_empty() {
                let before = self.image();
                let installed = self
                    .log
                    .install(ready.snapshot().clone(), ready.hs(), entries)
                    .await;
                installed.unwrap_or_else(|problem| {
                    halt(&format!("a snapshot of the metadata log: {problem}"))
                });
                self.touched.extend(
                    before
                        .topics()
                        .chain(self.log.image().topics())
                        .map(|topic| topic.id),
                );
            } else if ready.must_sync() {
                self.log.save(ready.hs(), entries).await;
            }
            send_all(ready.take_persisted_messages());
            let mut progress = self.node.advance(ready);
            send_all(progress.take_messages());
            self.apply(progress.take_committed_entries()).await;
            self.node.advance_apply();
        }
        if std::mem::take(&mut self.is_save_due) {
            self.log.save(None, Vec::new()).await;
        }
        // A snapshot counts as delivered. If it was lost, its receiver rejects the next entries and is sent
        // another.
        snapshots_sent
            .into_iter()
            .for_each(|member| self.node.report_snapshot(member, SnapshotStatus::Finish));
    }

    async fn apply(&mut self, entries: Vec<Entry>) {
        for (place, entry) in entries.into_iter().enumerate() {
            // A node that is catching up must go on passing its heartbeats on.
            if place > 0 {
                yield_if_due().await;
            }
            let mut image = (*self.image()).clone();
            let applied = self.apply_entry(&entry, &mut image);
            applied.unwrap_or_else(|problem| {
                halt(&format!(
                    "entry {} of the metadata log: {problem}",
                    entry.index
                ))
            });
            image.index = entry.index;
            self.log.set_image(Arc::new(image));
        }
    }

    fn apply_entry(&mut self, entry: &Entry, image: &mut Image) -> Result<(), String> {
        if entry.entry_type == EntryType::EntryNormal {
            return decode_records(&entry.data)?
                .try_for_each(|change| image.apply(change, &mut self.touched));
        }
        let change = conf_change(&verified::<RoleChange>(&entry.context)?.unpack());
        self.log.set_roles(
            self.node
                .apply_conf_change(&change)
                .map_err(|error| error.to_string())?,
        );
        Ok(())
    }
}
