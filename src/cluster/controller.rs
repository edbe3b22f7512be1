//! The controller's loop: petitions in, Raft entries to disk, images and verdicts out.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use raft::RawNode;
use raft::prelude::Entry;
use uuid::Uuid;

use super::decide::Draft;
use super::encoding::{decode_changes, encode_changes};
use super::raft_log::RaftLog;
use super::{Broker, Image, Petition, Verdict};
use crate::runtime::{Disk, Inbox, Postbox, ReplyTo, inbox};
use crate::storage::{OpenError, halt};

/// A round takes no further petition once it has this many changes, which bounds an entry's size.
const ROUND_CHANGES: usize = 10_000;

/// A new image, for the shards.
#[derive(Clone)]
pub struct Update {
    pub image: Arc<Image>,
    /// The topics that differ from the image before, deleted ones included.
    pub topics: Arc<[Uuid]>,
}

pub struct Ruling {
    pub verdict: Verdict,
    /// Images from this index on show its effect.
    pub index: u64,
}

pub struct Plea(Petition, ReplyTo<Ruling>);

/// How the threads of a node reach its controller.
#[derive(Clone)]
pub struct ControllerLink(Postbox<Plea>);

impl ControllerLink {
    pub fn new() -> (Self, Inbox<Plea>) {
        let (postbox, pleas) = inbox();
        (Self(postbox), pleas)
    }

    /// `None` if the controller has stopped. The petition may then have had its effect, or not.
    pub async fn ask(&self, petition: Petition) -> Option<Ruling> {
        self.0.ask(|reply| Plea(petition, reply)).await
    }
}

pub struct Controller {
    raft: RawNode<RaftLog>,
    log: RaftLog,
    touched: Vec<Uuid>,
}

/// A Raft id belongs to a data directory, not to a node id: a wiped node must not vote as its old self.
fn raft_id(directory: Uuid) -> u64 {
    let (high, low) = directory.as_u64_pair();
    (high ^ low).max(1)
}

impl Controller {
    /// Founds a cluster whose one voter is the data directory with the given id.
    pub async fn format(disk: &dyn Disk, path: &Path, directory: Uuid) -> io::Result<()> {
        RaftLog::format(disk, path, vec![raft_id(directory)]).await
    }

    /// Recovers the log and registers `own`. `empty` gives the node's id and start-up settings.
    pub async fn open(
        disk: Rc<dyn Disk>,
        path: &Path,
        empty: Image,
        own: Broker,
    ) -> Result<Self, OpenError> {
        let log = RaftLog::open(disk, path, empty).await?;
        let id = raft_id(Uuid::from(&own.directory));
        if !log.voters().contains(&id) {
            return Err(OpenError::Refused(format!(
                "{} belongs to another data directory",
                path.display()
            )));
        }
        let config = raft::Config {
            id,
            applied: log.image().index,
            pre_vote: true,
            check_quorum: true,
            ..raft::Config::default()
        };
        let damaged = |error| OpenError::damaged(path, error);
        let mut raft = RawNode::new(
            &config,
            log.clone(),
            &slog::Logger::root(slog::Discard, slog::o!()),
        )
        .map_err(damaged)?;
        raft.campaign().map_err(damaged)?;
        let mut controller = Self {
            raft,
            log,
            touched: Vec::new(),
        };
        controller.settle().await;
        let mut draft = Draft::new(&controller.image());
        draft.decide(Petition::Broker(Box::new(own)));
        controller.commit(draft).await;
        controller.touched.clear();
        Ok(controller)
    }

    pub fn image(&self) -> Arc<Image> {
        self.log.image()
    }

    /// Each update is published before the verdicts that it results from are sent.
    pub async fn run(mut self, pleas: Inbox<Plea>, publish: impl Fn(Update)) {
        while let Some(first) = pleas.next().await {
            let (mut draft, mut verdicts) = (Draft::new(&self.image()), Vec::new());
            let mut next = Some(first);
            while let Some(Plea(petition, reply)) = next {
                verdicts.push((reply, draft.decide(petition)));
                next = if draft.changes.len() < ROUND_CHANGES {
                    pleas.try_next()
                } else {
                    None
                };
            }
            if !draft.changes.is_empty() {
                self.commit(draft).await;
                self.touched.sort_unstable();
                self.touched.dedup();
                publish(Update {
                    image: self.image(),
                    topics: std::mem::take(&mut self.touched).into(),
                });
            }
            let index = self.image().index;
            verdicts
                .into_iter()
                .for_each(|(reply, verdict)| reply.send(Ruling { verdict, index }));
        }
    }

    async fn commit(&mut self, draft: Draft) {
        self.raft
            .propose(Vec::new(), encode_changes(draft.changes))
            .expect("the only voter stays leader");
        self.settle().await;
    }

    async fn settle(&mut self) {
        while self.raft.has_ready() {
            let mut ready = self.raft.ready();
            self.apply(ready.take_committed_entries());
            if ready.must_sync() {
                let entries = ready.take_entries();
                self.log.save(ready.hs(), entries).await;
            }
            let mut progress = self.raft.advance(ready);
            self.apply(progress.take_committed_entries());
            self.raft.advance_apply();
        }
    }

    fn apply(&mut self, entries: Vec<Entry>) {
        let mut image = (*self.image()).clone();
        for entry in entries {
            let applied = decode_changes(&entry.data).and_then(|changes| {
                changes
                    .into_iter()
                    .try_for_each(|change| image.apply(change, &mut self.touched))
            });
            applied.unwrap_or_else(|problem| {
                halt(&format!(
                    "entry {} of the metadata log: {problem}",
                    entry.index
                ))
            });
            image.index = entry.index;
        }
        self.log.set_image(Arc::new(image));
    }
}
