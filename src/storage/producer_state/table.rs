//! A partition's producers, in a packed table. None may be forgotten before it expires, and a shard can have
//! millions that wrote once, so each takes about 25 bytes.
//!
//! A page holds neighbouring ids in order. An entry is a varint of its id less the page's, a byte that counts the
//! rest, and the zigzag varints of [`Producer::pack`]. A checkpoint holds each page after varints of its id and its
//! length.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use ringlane_protocol::batch::{BatchHeader, Serial, sequence_after};
use ringlane_protocol::{Offset, ProducerEpoch, ProducerId, Timestamp, varint};
use ringlane_schema::partition as stored;
use smallvec::SmallVec;

/// A client has at most this many batches of a partition in flight, so it can retry no older one.
pub(super) const REMEMBERED_BATCHES: usize = 5;
pub(super) const ANY_SEQUENCE: i32 = -1;
/// A lookup passes over half of a page, and each page costs [`PAGE_OVERHEAD_BYTES`].
const PAGE_BYTES: usize = 768;
/// A page's node in the tree, and the allocator's rounding.
const PAGE_OVERHEAD_BYTES: usize = 128;

/// What is needed to recognise a retry of a batch, and to answer it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RecentBatch {
    pub base_offset: Offset,
    /// As in the batch's header, so it may be negative.
    pub max_timestamp: Timestamp,
    pub base_sequence: i32,
    pub last_offset_delta: i32,
}

impl RecentBatch {
    pub fn of(header: &BatchHeader) -> Self {
        Self {
            base_offset: header.base_offset(),
            max_timestamp: Timestamp(header.max_timestamp),
            base_sequence: header.base_sequence,
            last_offset_delta: header.last_offset_delta,
        }
    }

    pub fn from_stored(stored: &stored::RecentBatch) -> Self {
        Self {
            base_offset: Offset(stored.base_offset()),
            max_timestamp: Timestamp(stored.max_timestamp()),
            base_sequence: stored.base_sequence(),
            last_offset_delta: stored.last_offset_delta(),
        }
    }

    pub fn to_stored(&self) -> stored::RecentBatch {
        stored::RecentBatch::new(
            self.base_offset.0,
            self.max_timestamp.0,
            self.base_sequence,
            self.last_offset_delta,
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Producer {
    pub epoch: ProducerEpoch,
    pub next_sequence: i32,
    pub marker_serial: Serial,
    /// The offset of the producer's latest marker.
    pub marker_offset: Option<Offset>,
    /// The offset of the producer's latest record or marker. The producer expires by that offset's append time.
    pub last_offset: Offset,
    /// Oldest first, and all of `epoch`.
    pub batches: SmallVec<[RecentBatch; REMEMBERED_BATCHES]>,
}

#[inline(always)]
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    varint::read::<64>(|| bytes.split_off_first().copied())
}

#[inline(always)]
fn take_signed(bytes: &mut &[u8]) -> Option<i64> {
    take_varint(bytes).map(varint::unzigzag)
}

impl Producer {
    pub fn new(epoch: ProducerEpoch) -> Self {
        Self {
            epoch,
            next_sequence: ANY_SEQUENCE,
            marker_serial: Serial::NONE,
            marker_offset: None,
            last_offset: Offset::ZERO,
            batches: SmallVec::new(),
        }
    }

    pub fn last_sequence(&self) -> i32 {
        self.batches
            .last()
            .map_or(self.next_sequence.max(0) - 1, |last| {
                sequence_after(last.base_sequence, last.last_offset_delta)
            })
    }

    pub fn push(&mut self, header: &BatchHeader) {
        // A gap in the sequence means that the producer had expired. Replay does not repeat expiry, so its old batches
        // are dropped here.
        if self.epoch != header.producer_epoch() || header.base_sequence != self.next_sequence {
            self.batches.clear();
        }
        if self.batches.len() == REMEMBERED_BATCHES {
            self.batches.remove(0);
        }
        self.batches.push(RecentBatch::of(header));
        (self.epoch, self.last_offset) = (header.producer_epoch(), header.last_record_offset());
        self.next_sequence = sequence_after(self.last_sequence(), 1);
    }

    /// Forgets its batches that have an offset at or past `end_offset`, and expects the first of them next.
    pub fn truncate(&mut self, end_offset: Offset) {
        let stays =
            |it: &RecentBatch| it.base_offset < end_offset - i64::from(it.last_offset_delta);
        let staying = self.batches.partition_point(stays);
        if let Some(first) = self.batches.drain(staying..).next() {
            self.next_sequence = first.base_sequence.max(0);
        }
    }

    /// Batches go latest first, each as its differences from the one after it.
    fn pack(&self, out: &mut EntryBytes) {
        assert!(self.batches.len() <= REMEMBERED_BATCHES);
        let mut put = |value: i64| out.put_signed(value);
        put(self.epoch.0.into());
        put(self.next_sequence.into());
        put(self.marker_serial.0.into());
        put(Offset::to_raw(self.marker_offset));
        put(self.last_offset.0);
        let (mut offset, mut timestamp, mut sequence) =
            (self.last_offset.0, 0i64, self.next_sequence);
        for batch in self.batches.iter().rev() {
            put(offset.wrapping_sub(batch.base_offset.0));
            put(timestamp.wrapping_sub(batch.max_timestamp.0));
            put(sequence.wrapping_sub(batch.base_sequence).into());
            put(batch.last_offset_delta.into());
            (offset, timestamp, sequence) = (
                batch.base_offset.0,
                batch.max_timestamp.0,
                batch.base_sequence,
            );
        }
    }

    fn unpack(mut bytes: &[u8]) -> Option<Self> {
        let take = take_signed;
        let mut producer = Self {
            epoch: ProducerEpoch(take(&mut bytes)? as i16),
            next_sequence: take(&mut bytes)? as i32,
            marker_serial: Serial(take(&mut bytes)? as i32),
            marker_offset: Offset::from_raw(take(&mut bytes)?),
            last_offset: Offset(take(&mut bytes)?),
            batches: SmallVec::new(),
        };
        let (mut offset, mut timestamp, mut sequence) =
            (producer.last_offset.0, 0i64, producer.next_sequence);
        while !bytes.is_empty() && producer.batches.len() < REMEMBERED_BATCHES {
            offset = offset.wrapping_sub(take(&mut bytes)?);
            timestamp = timestamp.wrapping_sub(take(&mut bytes)?);
            sequence = sequence.wrapping_sub(take(&mut bytes)? as i32);
            producer.batches.push(RecentBatch {
                base_offset: Offset(offset),
                max_timestamp: Timestamp(timestamp),
                base_sequence: sequence,
                last_offset_delta: take(&mut bytes)? as i32,
            });
        }
        producer.batches.reverse();
        bytes.is_empty().then_some(producer)
    }
}

/// Takes the epoch and the next sequence off a packed producer, and returns whether they are the batch's.
fn expects(packed: &mut &[u8], header: &BatchHeader) -> bool {
    header.base_sequence != ANY_SEQUENCE
        && take_signed(packed) == Some(header.producer_epoch.into())
        && take_signed(packed) == Some(header.base_sequence.into())
}

/// Packs the producer as it is after the batch, or returns `None` if it does not expect that batch. Only the latest
/// of its earlier batches is packed anew: the others are differences that stay as they are.
fn pack_continued(mut packed: &[u8], header: &BatchHeader, out: &mut EntryBytes) -> Option<()> {
    let packed = &mut packed;
    expects(packed, header).then_some(())?;
    let (next_sequence, last_offset) = (
        sequence_after(
            sequence_after(header.base_sequence, header.last_offset_delta),
            1,
        ),
        header.last_record_offset().0,
    );
    out.put_signed(header.producer_epoch.into());
    out.put_signed(next_sequence.into());
    // The marker's serial and offset.
    out.put(take_varint(packed)?);
    out.put(take_varint(packed)?);
    let earlier_last_offset = take_signed(packed)?;
    out.put_signed(last_offset);
    out.put_signed(last_offset.wrapping_sub(header.base_offset));
    out.put_signed(header.max_timestamp.wrapping_neg());
    out.put_signed(next_sequence.wrapping_sub(header.base_sequence).into());
    out.put_signed(header.last_offset_delta.into());
    if packed.is_empty() {
        return Some(());
    }
    let earlier_base_offset = earlier_last_offset.wrapping_sub(take_signed(packed)?);
    out.put_signed(header.base_offset.wrapping_sub(earlier_base_offset));
    out.put_signed(header.max_timestamp.wrapping_add(take_signed(packed)?));
    // That batch's sequence is already relative to this one's. Its last two varints stay, with three more batches.
    let mut varints = 2 + 4 * (REMEMBERED_BATCHES - 2);
    for &byte in *packed {
        out.put_byte(byte);
        varints -= usize::from(byte < 0x80);
        if varints == 0 {
            break;
        }
    }
    Some(())
}

/// An entry while it is packed.
struct EntryBytes {
    /// A key, a length and 25 varints take under 256 bytes, so a `u8` can index them without a check.
    bytes: [u8; 256],
    len: u8,
    /// Where the byte that counts the rest goes.
    length_at: u8,
}

impl EntryBytes {
    #[inline(always)]
    fn new(relative_key: u64) -> Self {
        let mut entry = Self {
            bytes: [0; 256],
            len: 0,
            length_at: 0,
        };
        entry.put(relative_key);
        entry.length_at = entry.len;
        entry.put(0);
        entry
    }

    #[inline(always)]
    fn put_byte(&mut self, byte: u8) {
        self.bytes[usize::from(self.len)] = byte;
        self.len += 1;
    }

    #[inline(always)]
    fn put(&mut self, value: u64) {
        varint::for_each_byte(value, |byte| self.put_byte(byte));
    }

    #[inline(always)]
    fn put_signed(&mut self, value: i64) {
        self.put(varint::zigzag(value));
    }

    fn finish(&mut self) -> &[u8] {
        self.bytes[usize::from(self.length_at)] = self.len - self.length_at - 1;
        &self.bytes[..usize::from(self.len)]
    }
}

struct Entry<'a> {
    key: u64,
    positions: Range<usize>,
    packed: &'a [u8],
}

impl Entry<'_> {
    fn producer(&self) -> Producer {
        Producer::unpack(self.packed).expect("a page holds what was packed")
    }
}

/// The entries of a page, up to the first that is incomplete.
fn entries(first_key: u64, page: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let mut rest = page;
    std::iter::from_fn(move || {
        let start = page.len() - rest.len();
        let key = first_key.wrapping_add(take_varint(&mut rest)?);
        let length = *rest.split_off_first()?;
        let packed = rest.split_off(..usize::from(length))?;
        Some(Entry {
            key,
            positions: start..page.len() - rest.len(),
            packed,
        })
    })
}

#[derive(Clone, Debug)]
struct Page {
    bytes: Vec<u8>,
    /// Every entry's last offset is within these, which spares expiry and truncation most pages.
    last_offsets: (Offset, Offset),
}

impl Page {
    const EMPTY: Self = Self {
        bytes: Vec::new(),
        last_offsets: (Offset::MAX, Offset(i64::MIN)),
    };

    /// Puts an entry in place of the bytes at `positions`.
    fn splice(&mut self, positions: Range<usize>, relative_key: u64, producer: &Producer) {
        let mut entry = EntryBytes::new(relative_key);
        producer.pack(&mut entry);
        self.replace(positions, entry.finish(), producer.last_offset);
    }

    fn replace(&mut self, positions: Range<usize>, entry: &[u8], last_offset: Offset) {
        let (before, end) = (self.bytes.len(), positions.start + entry.len());
        if end != positions.end {
            let after = before - positions.len() + entry.len();
            self.bytes.reserve_exact(after.saturating_sub(before));
            self.bytes.resize(before.max(after), 0);
            self.bytes.copy_within(positions.end..before, end);
            self.bytes.truncate(after);
        }
        self.bytes[positions.start..end].copy_from_slice(entry);
        self.cover(last_offset);
    }

    fn cover(&mut self, last_offset: Offset) {
        let (lowest, highest) = self.last_offsets;
        self.last_offsets = (lowest.min(last_offset), highest.max(last_offset));
    }

    fn of(first_key: u64, producers: impl IntoIterator<Item = (u64, Producer)>) -> Self {
        let mut page = Self::EMPTY;
        for (key, producer) in producers {
            page.splice(
                page.bytes.len()..page.bytes.len(),
                key - first_key,
                &producer,
            );
        }
        page
    }

    fn producers(&self, first_key: u64) -> Vec<(u64, Producer)> {
        entries(first_key, &self.bytes)
            .map(|it| (it.key, it.producer()))
            .collect()
    }
}

/// A key is a producer's id, read as unsigned.
#[derive(Clone, Debug, Default)]
pub(super) struct ProducerTable {
    /// By the lowest key that each may hold.
    pages: BTreeMap<u64, Page>,
    count: usize,
    packed_bytes: usize,
}

impl PartialEq for ProducerTable {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl ProducerTable {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn memory_bytes(&self) -> usize {
        self.packed_bytes + self.pages.len() * PAGE_OVERHEAD_BYTES
    }

    fn entry(&self, id: ProducerId) -> Option<Entry<'_>> {
        let (&first_key, page) = self.pages.range(..=id.0 as u64).next_back()?;
        let entry = entries(first_key, &page.bytes).find(|it| it.key >= id.0 as u64)?;
        (entry.key == id.0 as u64).then_some(entry)
    }

    pub fn get(&self, id: ProducerId) -> Option<Producer> {
        self.entry(id).map(|entry| entry.producer())
    }

    /// Whether the batch is the one that its producer is expected to send next. That takes no unpacking.
    pub fn is_continued_by(&self, header: &BatchHeader) -> bool {
        let entry = self.entry(header.producer_id());
        entry.is_some_and(|entry| expects(&mut { entry.packed }, header))
    }

    /// Adds a batch to its producer's, if it is the expected one and its entry stays within the page. Otherwise it
    /// returns false, and changes nothing. The result is that of [`Producer::push`], for less work.
    pub fn try_continue(&mut self, header: &BatchHeader) -> bool {
        let key = header.producer_id as u64;
        let Some((&first_key, page)) = self.pages.range_mut(..=key).next_back() else {
            return false;
        };
        let found = entries(first_key, &page.bytes).find(|it| it.key >= key);
        let Some(old) = found.filter(|it| it.key == key) else {
            return false;
        };
        let mut new = EntryBytes::new(key - first_key);
        let (positions, before) = (old.positions, page.bytes.len());
        if pack_continued(old.packed, header, &mut new).is_none()
            || before - positions.len() + usize::from(new.len) > PAGE_BYTES
        {
            return false;
        }
        page.replace(positions, new.finish(), header.last_record_offset());
        self.packed_bytes = self.packed_bytes + page.bytes.len() - before;
        true
    }

    /// The producers, sorted by id.
    pub fn iter(&self) -> impl Iterator<Item = (ProducerId, Producer)> {
        let all = self
            .pages
            .iter()
            .flat_map(|(&key, page)| entries(key, &page.bytes));
        all.map(|entry| (ProducerId(entry.key as i64), entry.producer()))
    }

    pub fn put(&mut self, id: ProducerId, producer: &Producer) {
        self.update(id, producer.epoch, |stored| stored.clone_from(producer));
    }

    /// Changes a producer with one lookup. One that is unknown starts with `epoch`.
    pub fn update(
        &mut self,
        id: ProducerId,
        epoch: ProducerEpoch,
        change: impl FnOnce(&mut Producer),
    ) {
        let key = id.0 as u64;
        let (first_key, page) = match self.pages.range_mut(..=key).next_back() {
            Some((&first_key, page)) => (first_key, page),
            None => (0, self.pages.entry(0).or_insert(Page::EMPTY)),
        };
        let before = page.bytes.len();
        let next = entries(first_key, &page.bytes).find(|it| it.key >= key);
        let (positions, mut producer) = match next {
            Some(entry) if entry.key == key => (entry.positions.clone(), entry.producer()),
            Some(entry) => (
                entry.positions.start..entry.positions.start,
                Producer::new(epoch),
            ),
            None => (before..before, Producer::new(epoch)),
        };
        change(&mut producer);
        self.count += usize::from(positions.is_empty());
        page.splice(positions, key - first_key, &producer);
        self.packed_bytes = self.packed_bytes + page.bytes.len() - before;
        if page.bytes.len() > PAGE_BYTES {
            let mut lower = page.producers(first_key);
            // Ids mostly rise, so a page that is left behind stays full.
            let is_last = lower.last().is_some_and(|(last, _)| *last == key);
            let upper = lower.split_off(if is_last {
                lower.len() - 1
            } else {
                lower.len() / 2
            });
            self.set_page(first_key, lower);
            self.set_page(upper[0].0, upper);
        }
    }

    fn set_page(&mut self, first_key: u64, producers: Vec<(u64, Producer)>) {
        let page = Page::of(first_key, producers);
        self.packed_bytes += page.bytes.len();
        let replaced = match page.bytes.is_empty() {
            true => self.pages.remove(&first_key),
            false => self.pages.insert(first_key, page),
        };
        self.packed_bytes -= replaced.map_or(0, |it| it.bytes.len());
    }

    /// Calls `edit` for each producer whose last offset is in the range, and removes those for which it returns
    /// false.
    pub fn edit(
        &mut self,
        last_offsets: RangeInclusive<Offset>,
        mut edit: impl FnMut(ProducerId, &mut Producer) -> bool,
    ) {
        let overlaps = |page: &Page| {
            page.last_offsets.0 <= *last_offsets.end()
                && *last_offsets.start() <= page.last_offsets.1
        };
        let pages = self.pages.iter().filter(|(_, page)| overlaps(page));
        for first_key in pages.map(|(&key, _)| key).collect::<Vec<_>>() {
            let mut producers = self.pages[&first_key].producers(first_key);
            self.count -= producers.len();
            producers.retain_mut(|(key, it)| {
                !last_offsets.contains(&it.last_offset) || edit(ProducerId(*key as i64), it)
            });
            self.count += producers.len();
            self.set_page(first_key, producers);
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.packed_bytes + 12 * self.pages.len());
        for (&first_key, page) in &self.pages {
            varint::write(&mut bytes, first_key);
            varint::write(&mut bytes, page.bytes.len() as u64);
            bytes.extend_from_slice(&page.bytes);
        }
        bytes
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let (mut table, mut last_key) = (Self::default(), None);
        while !bytes.is_empty() {
            let (first_key, length) = (take_varint(&mut bytes)?, take_varint(&mut bytes)?);
            let packed = bytes.split_off(..usize::try_from(length).ok()?)?;
            (last_key < Some(first_key)).then_some(())?;
            let (mut page, mut end) = (Page::EMPTY, 0);
            for entry in entries(first_key, packed) {
                (entry.key >= first_key && last_key < Some(entry.key)).then_some(())?;
                page.cover(Producer::unpack(entry.packed)?.last_offset);
                (last_key, end) = (Some(entry.key), entry.positions.end);
                table.count += 1;
            }
            (end == packed.len() && end > 0).then_some(())?;
            page.bytes = packed.to_vec();
            table.packed_bytes += packed.len();
            table.pages.insert(first_key, page);
        }
        Some(table)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use ringlane_protocol::batch::{self, BatchBuilder};

    use super::*;

    fn any_producer() -> impl Strategy<Value = Producer> {
        let batch = any::<(i64, i64, i32, i32)>().prop_map(
            |(base_offset, max_timestamp, base_sequence, last_offset_delta)| RecentBatch {
                base_offset: Offset(base_offset),
                max_timestamp: Timestamp(max_timestamp),
                base_sequence,
                last_offset_delta,
            },
        );
        let batches = prop::collection::vec(batch, 0..=REMEMBERED_BATCHES);
        (any::<(i16, i32, i32, i64)>(), 0..100i64, batches).prop_map(
            |((epoch, next_sequence, serial, marker_offset), last_offset, batches)| Producer {
                epoch: ProducerEpoch(epoch),
                next_sequence,
                marker_serial: Serial(serial),
                marker_offset: Offset::from_raw(marker_offset),
                last_offset: Offset(last_offset),
                batches: batches.into(),
            },
        )
    }

    #[test]
    fn a_producer_that_wrote_once_takes_under_32_bytes_and_they_are_counted() {
        let mut table = ProducerTable::default();
        let allocated = allocation_counter::measure(|| {
            for id in 0..20_000 {
                let batch = RecentBatch {
                    base_offset: Offset(1_000_000_000 + id),
                    max_timestamp: Timestamp(1_800_000_000_000),
                    ..Default::default()
                };
                let producer = Producer {
                    next_sequence: 1,
                    last_offset: batch.base_offset,
                    batches: smallvec::smallvec![batch],
                    ..Producer::new(ProducerEpoch::ZERO)
                };
                table.put(ProducerId(5_000_000 + id), &producer);
            }
        });
        assert!(allocated.bytes_current as usize <= table.memory_bytes());
        assert!(
            table.memory_bytes() < 32 * 20_000,
            "{}",
            table.memory_bytes()
        );
    }

    #[test]
    fn continuing_a_packed_producer_gives_what_unpacking_it_would() {
        let random = &mut fastrand::Rng::with_seed(1);
        let (mut fast, mut plain) = (ProducerTable::default(), ProducerTable::default());
        let batch = BatchBuilder::default().finish(batch::Producer::NONE);
        let (mut header, mut continued) = (BatchHeader::parse(&batch).unwrap(), 0);
        header.last_offset_delta = 0;
        for _ in 0..20_000 {
            header.base_offset += i64::from(header.last_offset_delta) + 1;
            header.last_offset_delta = random.i32(0..i32::MAX) >> random.u32(..32);
            header.max_timestamp = random.i64(..) >> random.u32(..64);
            header.producer_id = random.i64(0..40) << 7;
            let id = header.producer_id();
            let known = plain.get(id).unwrap_or(Producer::new(ProducerEpoch::ZERO));
            (header.producer_epoch, header.base_sequence) = (known.epoch.0, known.next_sequence);
            match random.u8(..40) {
                0 => header.producer_epoch += 1,
                1 => header.base_sequence = random.i32(0..),
                2 => {
                    let mut marked = known;
                    marked.marker_serial = Serial(random.i32(..));
                    marked.last_offset = header.base_offset();
                    marked.marker_offset = Some(marked.last_offset);
                    marked.batches.truncate(random.usize(..6));
                    fast.put(id, &marked);
                    plain.put(id, &marked);
                    continue;
                }
                _ => {}
            }
            let is_expected = header.base_sequence != ANY_SEQUENCE
                && (header.producer_epoch(), header.base_sequence)
                    == (known.epoch, known.next_sequence);
            assert_eq!(fast.is_continued_by(&header), is_expected);
            plain.update(id, header.producer_epoch(), |it| it.push(&header));
            match fast.try_continue(&header) {
                true => continued += 1,
                false => fast.update(id, header.producer_epoch(), |it| it.push(&header)),
            }
            let summary = |table: &ProducerTable| {
                let covered: Vec<_> = table.pages.values().map(|it| it.last_offsets).collect();
                (table.to_bytes(), table.memory_bytes(), covered)
            };
            assert_eq!(summary(&fast), summary(&plain));
        }
        assert!(continued > 15_000, "{continued}");
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]
        #[test]
        fn it_holds_what_a_map_would_through_expiry_and_checkpoints(
            steps in prop::collection::vec((prop_oneof![-3..80i64, any::<i64>()], any_producer(), 0..400i64), 1..120),
        ) {
            let (mut table, mut map) = (ProducerTable::default(), BTreeMap::new());
            for (id, producer, cutoff) in steps {
                prop_assert_eq!(table.get(ProducerId(id)), map.get(&(id as u64)).cloned());
                table.put(ProducerId(id), &producer);
                map.insert(id as u64, producer);
                if cutoff < 30 {
                    table.edit(Offset::ZERO..=Offset(cutoff), |_, _| false);
                    map.retain(|_, it: &mut Producer| it.last_offset > Offset(cutoff));
                } else if cutoff > 380 {
                    table = ProducerTable::from_bytes(&table.to_bytes()).unwrap();
                }
            }
            prop_assert_eq!(table.count(), map.len());
            prop_assert!(table.iter().eq(map.into_iter().map(|(key, it)| (ProducerId(key as i64), it))));
            table.edit(Offset::ZERO..=Offset(100), |_, _| false);
            prop_assert_eq!(table.memory_bytes(), 0);
        }
    }
}
