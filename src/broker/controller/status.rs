//! What a node knows of its own state. Any thread may read it, and none waits for a disk to do so.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ringlane_metadata::Image;
use ringlane_runtime::now;

use super::Update;

/// Longer than an election, so that a change of controller does not count as having none.
const SHORTEST_SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// It has heard from the controller within a session, or is the controller and hears a majority.
    pub has_controller: bool,
    /// Its own copy of the metadata log has all that the controller is known to have committed.
    pub is_metadata_current: bool,
    /// Its copy of the log has it among Raft's voters. A new or wiped voter is not until it has caught up.
    pub is_voting: bool,
    /// Its disk, or one of its threads, has made no progress for a session.
    pub is_disk_stalled: bool,
    pub is_disk_full: bool,
}

type Deliver = Box<dyn Fn(&Update) + Send>;

#[derive(Default)]
struct State {
    /// The last that the shards were given.
    image: Option<Arc<Image>>,
    /// It came from another node, since this node's log is behind.
    is_image_fetched: bool,
    deliver: Option<Deliver>,
    controller_heard_at: Option<Instant>,
    committed_index: u64,
    is_voting: bool,
    log_busy_since: Option<Instant>,
    repeats: u64,
    is_disk_stalled: bool,
    is_disk_full: bool,
}

#[derive(Default)]
pub struct Status(Mutex<State>);

impl Status {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no panic happens under this lock")
    }

    pub fn image(&self) -> Option<Arc<Image>> {
        self.state().image.clone()
    }

    /// How many of this node's requests were answered only after they had been sent again.
    pub fn repeats(&self) -> u64 {
        self.state().repeats
    }

    pub(super) fn count_repeat(&self) {
        self.state().repeats += 1;
    }

    pub fn health(&self) -> Health {
        let state = self.state();
        let Some(image) = &state.image else {
            return Health::default();
        };
        let silence = image.session_timeout().max(SHORTEST_SILENCE);
        let has_controller = (state.controller_heard_at)
            .is_some_and(|at| image.brokers.len() == 1 || now() - at < silence);
        Health {
            has_controller,
            is_metadata_current: has_controller
                && !state.is_image_fetched
                && image.index >= state.committed_index,
            is_voting: state.is_voting,
            is_disk_stalled: state.is_disk_stalled,
            is_disk_full: state.is_disk_full,
        }
    }

    /// `image` is the one that the log gave at the start. Later ones go to `deliver`, in order.
    pub fn start_publishing(&self, image: Arc<Image>, deliver: impl Fn(&Update) + Send + 'static) {
        let mut state = self.state();
        state.image = Some(image);
        state.deliver = Some(Box::new(deliver));
    }

    /// For each image of this node's own log.
    pub fn publish(&self, update: Update) {
        self.state().publish(update, false);
    }

    /// Publishes an image fetched from another node, while this node's log is held up. That image is
    /// committed too, so the shards may act on it. A restart cannot take them back to an older one, since
    /// they start only with the image that shows the new registration.
    pub fn publish_fetched(&self, image: Arc<Image>) {
        let topics = Arc::default();
        self.state().publish(Update { image, topics }, true);
    }

    pub(super) fn note_controller(&self, heard_at: Instant, committed_index: u64) {
        let mut state = self.state();
        state.controller_heard_at = state.controller_heard_at.max(Some(heard_at));
        state.committed_index = state.committed_index.max(committed_index);
    }

    pub(super) fn set_voting(&self, is_voting: bool) {
        self.state().is_voting = is_voting;
    }

    /// Since when the controller's thread has been waiting for one write of the metadata log.
    pub fn log_busy_since(&self) -> Option<Instant> {
        self.state().log_busy_since
    }

    pub(super) fn set_log_busy_since(&self, since: Option<Instant>) {
        self.state().log_busy_since = since;
    }

    pub fn set_disk(&self, is_stalled: bool, is_full: bool) {
        let mut state = self.state();
        (state.is_disk_stalled, state.is_disk_full) = (is_stalled, is_full);
    }
}

impl State {
    fn publish(&mut self, mut update: Update, is_fetched: bool) {
        let last = self.image.as_ref().expect("publishing has started");
        if update.image.index <= last.index {
            self.is_image_fetched &= is_fetched || update.image.index < last.index;
            return;
        }
        // The log names only the topics that differ from its own last image.
        if is_fetched || self.is_image_fetched {
            let all = last.topics().chain(update.image.topics());
            let mut topics: Vec<_> = all.map(|topic| topic.id).collect();
            topics.sort_unstable();
            topics.dedup();
            update.topics = topics.into();
        }
        self.deliver.iter().for_each(|deliver| deliver(&update));
        (self.image, self.is_image_fetched) = (Some(update.image), is_fetched);
    }
}
