//! One partition's log in memory. Live changes and replay go through the same methods here.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::collections::VecDeque;
use std::ops::Range;

use ringlane_protocol::TopicIdPartition;

use super::aborts::Aborts;
use super::append_times::AppendTimes;
use super::compaction::Progress;
use super::damage::Damage;
use super::index::IndexEntry;
use super::segment::{Segment, SharedSegment};
use ringlane_protocol::batch::{BatchHeader, Marker};
use ringlane_runtime::Gate;
use ringlane_schema::ClusterVersion;
use ringlane_schema::storage::{EpochStartT, SegmentInfoT};

/// State that follows from a log's batches alone. It is checkpointed and recovered with the log.
pub trait Derived: Default + 'static {
    fn apply(&mut self, header: &BatchHeader, now_ms: i64);
    /// Takes the place of [`Self::apply`] for the marker of a transaction.
    fn apply_marker(&mut self, _marker: Marker, _offset: i64, _now_ms: i64) {}
    /// The log now starts here.
    fn trim(&mut self, _start_offset: i64) {}
    /// Forgets the batches that have an offset at or past `end_offset`.
    fn truncate(&mut self, end_offset: i64);
    /// The batches before `end_offset` are another replica's, which may hold aborted ones that this had dropped.
    fn forget_aborts_before(&mut self, _end_offset: i64) {}
    /// Takes on what the leader derived from batches that it had deleted before this log was copied.
    /// Says whether any of that was new.
    fn inherit(&mut self, _bytes: &[u8]) -> Result<bool, String> {
        Ok(false)
    }
    fn encode(&self, format: ClusterVersion) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self, String>;

    /// Whether compaction must keep this batch's header even if none of its records stays, as for
    /// the last batches of a live producer.
    fn needs_batch(&self, _header: &BatchHeader) -> bool {
        false
    }

    /// `None` if they are no longer in memory, and have to be found in the log.
    fn aborts_from(&self, _offset: i64) -> Option<Aborts> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LogName {
    pub key: TopicIdPartition,
    /// Decides which shard holds the log, whatever their number.
    pub slot: u32,
    /// Random. It names the log in the journal, and tells it from an earlier one of the same partition.
    pub incarnation: u64,
}

/// The time of an append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BatchTime {
    pub ms: i64,
    /// Otherwise it is by this node's unchecked clock, and nothing is deleted by it.
    pub is_leaders: bool,
}

/// What retention and compaction need to know of a segment.
pub type SegmentSummary = SegmentInfoT;

pub struct Log<S> {
    pub(super) name: LogName,
    pub(super) contents: RefCell<Contents<S>>,
    /// Held while its files are written or removed.
    pub(super) gate: Gate,
    pub(super) has_directory: Cell<bool>,
    /// Whether its partition has other replicas, from which damage can be repaired.
    pub(super) is_replicated: Cell<bool>,
    /// The number of replicas that are copying all of it.
    pub(super) pins: Cell<u32>,
    floor: Cell<i64>,
}

pub(super) struct Contents<S> {
    /// Never empty. Offsets run on from one to the next, and the last takes appends.
    pub segments: VecDeque<SharedSegment>,
    pub start_offset: i64,
    pub end_offset: i64,
    pub flushed_offset: i64,
    pub epochs: Vec<EpochStartT>,
    pub append_times: AppendTimes,
    pub state: S,
    /// The number of its latest change. The store counts changes across all its logs.
    pub change: u64,
    /// The number of the latest change that truncated or restarted it. Work that has waited
    /// compares this, to learn whether offsets still mean what they did.
    pub last_cut: u64,
    /// How often a repair has put batches in it that were compacted differently.
    pub recopies: u64,
    /// The number in the commit queue of an append that the next one may be merged into.
    pub open_append: Option<u64>,
    pub compaction: Progress,
    /// The segments that compaction or a repair is writing. Whoever takes one from here owns its files.
    pub drafts: Vec<SharedSegment>,
    pub damage: Damage,
    /// Where recent reads from disk ended, by segment id, so that the next needs no index.
    pub cursors: VecDeque<(u64, IndexEntry)>,
}

impl<S: Derived> Contents<S> {
    /// An empty log, made by `change`.
    pub fn new(change: u64) -> Self {
        Self::restored(
            change,
            0,
            VecDeque::from([Segment::empty(change, 0).shared()]),
            Vec::new(),
            S::default(),
        )
    }

    pub fn restored(
        change: u64,
        start_offset: i64,
        segments: VecDeque<SharedSegment>,
        epochs: Vec<EpochStartT>,
        state: S,
    ) -> Self {
        let end_offset = segments
            .back()
            .map_or(0, |segment| segment.borrow().info.next_offset);
        Self {
            segments,
            start_offset,
            end_offset,
            flushed_offset: end_offset,
            epochs,
            append_times: AppendTimes::default(),
            state,
            change,
            last_cut: 0,
            recopies: 0,
            open_append: None,
            compaction: Progress::default(),
            drafts: Vec::new(),
            damage: Damage::default(),
            cursors: VecDeque::new(),
        }
    }

    pub fn active(&self) -> &SharedSegment {
        self.segments.back().expect("a log always has a segment")
    }

    /// The segment that holds `offset`, or the last if that is the log's end.
    pub fn segment_at(&self, offset: i64) -> Option<&SharedSegment> {
        let after = self
            .segments
            .partition_point(|segment| segment.borrow().info.base_offset <= offset);
        self.segments.get(after.checked_sub(1)?)
    }

    /// Whether the batch can come next. The first of an empty log may begin before the log's start.
    pub fn is_continued_by(&self, header: &BatchHeader) -> bool {
        let is_empty = self.segments[0].borrow().info.bytes == 0;
        header.base_offset == self.end_offset
            || (is_empty && (header.base_offset..header.next_offset()).contains(&self.end_offset))
    }

    /// Only a control batch needs its `body`.
    pub fn note_batch(&mut self, header: &BatchHeader, body: &[u8], time: BatchTime) {
        let now_ms = time.ms;
        if header.base_offset < self.end_offset {
            self.epochs.clear();
        }
        self.active().borrow_mut().note_batch(header, now_ms);
        if self
            .epochs
            .last()
            .is_none_or(|last| last.epoch != header.leader_epoch)
        {
            self.epochs.push(EpochStartT {
                epoch: header.leader_epoch,
                offset: header.base_offset,
            });
        }
        self.end_offset = header.next_offset();
        let is_undated =
            header.record_count > 0 && (header.max_timestamp < 0 || header.has_log_append_time());
        (self.append_times).note(
            self.end_offset,
            time.is_leaders.then_some(now_ms),
            is_undated,
        );
        if self.append_times.is_crowded() {
            self.thin_append_times();
        }
        match Marker::read(header, body) {
            Some(marker) => self.state.apply_marker(marker, header.base_offset, now_ms),
            None => self.state.apply(header, now_ms),
        }
    }

    /// Retention and compaction ask for the times at the ends of segments and of ranges of tombstones.
    fn thin_append_times(&mut self) {
        let ends = |segment: &SharedSegment| {
            let info = &segment.borrow().info;
            [info.base_offset, info.next_offset - 1]
        };
        let tombstones = self.compaction.tombstones.iter().map(|range| range.to - 1);
        let mut exact: Vec<i64> = self
            .segments
            .iter()
            .flat_map(ends)
            .chain(tombstones)
            .collect();
        exact.sort();
        self.append_times.thin(&exact);
    }

    /// The batches before `end_offset` have been replaced by another replica's, so compaction starts over.
    pub fn note_recopied(&mut self, end_offset: i64) {
        self.compaction = Progress::default();
        self.state.forget_aborts_before(end_offset);
        self.recopies += 1;
    }

    /// Starts a segment, and returns the one that it seals.
    pub fn roll(&mut self, id: u64) -> SharedSegment {
        let sealed = self.active().clone();
        sealed.borrow_mut().sealed = true;
        self.segments
            .push_back(Segment::empty(id, self.end_offset).shared());
        sealed
    }

    /// Moves the start forward, and returns the segments that are left behind.
    pub fn trim(&mut self, start_offset: i64) -> Vec<SharedSegment> {
        self.start_offset = start_offset;
        self.state.trim(start_offset);
        self.compaction.forget_before(start_offset);
        let holds_start = self
            .segments
            .partition_point(|segment| segment.borrow().info.base_offset <= start_offset);
        let removed: Vec<_> = self
            .segments
            .drain(..holds_start.saturating_sub(1))
            .collect();
        let first_offset = self.segments[0].borrow().info.base_offset;
        let holds_first = self
            .epochs
            .partition_point(|start| start.offset <= first_offset);
        self.epochs.drain(..holds_first.saturating_sub(1));
        self.forget_removed_damage();
        removed
    }

    /// Moves the end back, starts a segment there, and returns the segments that reached further.
    /// `kept` is what stays of the first of those.
    pub fn truncate(
        &mut self,
        id: u64,
        end_offset: i64,
        kept: Option<SegmentInfoT>,
    ) -> Vec<SharedSegment> {
        let stays = |segment: &SharedSegment| {
            self.start_offset < end_offset && segment.borrow().info.next_offset <= end_offset
        };
        let removed = self
            .segments
            .split_off(self.segments.partition_point(stays));
        let added = kept.map(Segment::stored).into_iter();
        let added = added.chain([Segment::empty(id, end_offset)]);
        self.segments.extend(added.map(Segment::shared));
        self.start_offset = self.start_offset.min(end_offset);
        self.end_offset = end_offset;
        self.flushed_offset = self.flushed_offset.min(end_offset);
        self.epochs.retain(|start| start.offset < end_offset);
        self.append_times.truncate(end_offset);
        self.forget_removed_damage();
        self.state.truncate(end_offset);
        self.compaction.truncate(end_offset);
        self.cursors.clear();
        self.last_cut = id;
        removed.into()
    }

    /// Forgets everything, starts a segment at `start_offset`, and returns all the others.
    pub fn restart(&mut self, id: u64, start_offset: i64) -> Vec<SharedSegment> {
        let segments = VecDeque::from([Segment::empty(id, start_offset).shared()]);
        let empty = Self {
            last_cut: id,
            drafts: std::mem::take(&mut self.drafts),
            ..Self::restored(id, start_offset, segments, Vec::new(), S::default())
        };
        let removed = std::mem::replace(self, empty).segments.into();
        self.append_times.note(start_offset, None, false);
        removed
    }

    /// Puts `segment` in place of the sealed ones that span its offsets, and returns those.
    pub fn replace(&mut self, segment: SharedSegment) -> Option<Vec<SharedSegment>> {
        let SegmentInfoT {
            base_offset,
            next_offset,
            ..
        } = segment.borrow().info;
        let starting_at = |offset| {
            self.segments
                .binary_search_by_key(&offset, |segment| segment.borrow().info.base_offset)
                .ok()
        };
        let (from, to) = (starting_at(base_offset)?, starting_at(next_offset)?);
        let removed = self.segments.drain(from..to).collect();
        self.segments.insert(from, segment);
        self.forget_removed_damage();
        Some(removed)
    }

    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        let after = self.epochs.partition_point(|start| start.offset <= offset);
        Some(self.epochs[after.checked_sub(1)?].epoch)
    }
}

impl<S: Derived> Log<S> {
    pub(super) fn new(name: LogName, contents: Contents<S>) -> Self {
        Self {
            name,
            contents: RefCell::new(contents),
            gate: Gate::default(),
            has_directory: Cell::new(false),
            is_replicated: Cell::new(false),
            pins: Cell::new(0),
            floor: Cell::new(i64::MAX),
        }
    }

    pub fn key(&self) -> TopicIdPartition {
        self.name.key
    }

    pub fn slot(&self) -> u32 {
        self.name.slot
    }

    pub fn start_offset(&self) -> i64 {
        self.contents.borrow().start_offset
    }

    /// The offset of the next record. Those before it may not be durable yet.
    pub fn end_offset(&self) -> i64 {
        self.contents.borrow().end_offset
    }

    /// Every record before this offset survives a power cut.
    pub fn flushed_offset(&self) -> i64 {
        self.contents.borrow().flushed_offset
    }

    pub fn state(&self) -> Ref<'_, S> {
        Ref::map(self.contents.borrow(), |contents| &contents.state)
    }

    /// For changes that recovery may forget, such as expiry.
    pub fn state_mut(&self) -> RefMut<'_, S> {
        RefMut::map(self.contents.borrow_mut(), |contents| &mut contents.state)
    }

    /// The offset before which the leader had appended every record by `time_ms`.
    pub fn end_at_time(&self, time_ms: i64) -> i64 {
        self.contents.borrow().append_times.end_at(time_ms)
    }

    /// Gives `take` each known append time of these offsets, after the offset at which it ends.
    pub fn append_times(&self, offsets: Range<i64>, mut take: impl FnMut(i64, i64)) {
        let contents = self.contents.borrow();
        (contents.append_times.known(offsets))
            .for_each(|(end_offset, time_ms)| take(end_offset, time_ms));
    }

    /// The leader epoch of the record at `offset`, or of the last record if that is past the end.
    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        self.contents.borrow().epoch_at(offset)
    }

    /// The leader epoch of the record before the end, if the log knows it. A trim leaves it known.
    pub fn last_epoch(&self) -> Option<i32> {
        Some(self.contents.borrow().epochs.last()?.epoch)
    }

    /// Every replica has the records before this, so none can miss a tombstone or marker that is dropped there.
    pub fn floor(&self) -> i64 {
        self.floor.get()
    }

    /// Lowering it ends a pass of compaction that counted on more.
    pub fn set_floor(&self, offset: i64) -> bool {
        self.floor.replace(offset) != offset
    }

    /// Compaction may have dropped records before this.
    pub fn clean_offset(&self) -> i64 {
        self.contents.borrow().compaction.clean_offset
    }

    pub(super) fn last_cut(&self) -> u64 {
        self.contents.borrow().last_cut
    }

    /// It changes when batches that have been read, or their aborts, may no longer be the log's.
    pub fn generation(&self) -> (u64, u64) {
        (self.last_cut(), self.contents.borrow().recopies)
    }

    /// The largest epoch with records that is not above `epoch`, and the offset at which it ends.
    /// Without one, `epoch` itself, ending where the log's epochs begin.
    ///
    /// The offset is never before the log's start, so one at the start may hide an earlier end.
    pub fn end_of_epoch(&self, epoch: i32) -> (i32, i64) {
        let contents = self.contents.borrow();
        let after = contents
            .epochs
            .partition_point(|start| start.epoch <= epoch);
        let end = contents
            .epochs
            .get(after)
            .map_or(contents.end_offset, |next| {
                next.offset.max(contents.start_offset)
            });
        (
            after
                .checked_sub(1)
                .map_or(epoch, |index| contents.epochs[index].epoch),
            end,
        )
    }

    /// Oldest first. The last takes appends.
    pub fn segments(&self) -> Vec<SegmentSummary> {
        self.contents
            .borrow()
            .segments
            .iter()
            .map(|segment| segment.borrow().info.clone())
            .collect()
    }

    pub fn size_bytes(&self) -> u64 {
        self.contents
            .borrow()
            .segments
            .iter()
            .map(|segment| segment.borrow().info.bytes)
            .sum()
    }
}
