//! Which batches belong to aborted transactions.
//!
//! A log's derived state knows the recent ones. Older ones, for which memory had no room, are found
//! again by reading on from a batch to its producer's next marker.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Buf;
use rustc_hash::FxHashMap;

use super::ReadError;
use super::log::{Derived, Log};
use super::read::{Slice, Want};
use super::store::Store;
use ringlane_protocol::batch::{Batch, BatchHeader, HEADER_BYTES, Marker};
use ringlane_runtime::Gate;

/// A search goes on for this many bytes, so that the reads that follow can use its result too.
const SEARCH_BYTES: usize = 4 << 20;
/// As many readers as this can each go through old transactions with one search for every stretch.
const KEPT_SEARCHES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Aborted {
    pub producer_id: i64,
    pub first_offset: i64,
    pub marker_offset: i64,
}

/// Every aborted transaction that has a batch in a stretch of a log, and perhaps others.
#[derive(Clone, Debug)]
pub struct Aborts {
    /// Where the stretch ends.
    pub until: i64,
    sorted: Rc<[Aborted]>,
}

impl Aborts {
    pub fn new(mut aborted: Vec<Aborted>, until: i64) -> Self {
        aborted.sort_unstable();
        Self {
            until,
            sorted: aborted.into(),
        }
    }

    /// The aborted transaction of which this is a batch or the marker.
    pub fn of(&self, header: &BatchHeader) -> Option<Aborted> {
        let place = (header.producer_id, header.last_offset());
        let after = (self.sorted).partition_point(|it| (it.producer_id, it.first_offset) <= place);
        let found = self.sorted[after.checked_sub(1)?];
        (header.is_transactional()
            && found.producer_id == header.producer_id
            && header.base_offset <= found.marker_offset)
            .then_some(found)
    }

    /// Those with a batch in the slice, oldest first. No other may be named to a consumer:
    /// compaction may have taken its marker, and the producer's later records would pass for aborted.
    pub fn among(&self, slice: &Slice) -> Vec<Aborted> {
        if self.sorted.is_empty() {
            return Vec::new();
        }
        let mut found: Vec<_> = slice.headers().filter_map(|it| self.of(&it)).collect();
        found.sort_unstable_by_key(|aborted| aborted.first_offset);
        found.dedup();
        found
    }
}

impl Slice {
    /// Copies no batch, unlike [`Slice::batches`].
    pub fn headers(&self) -> impl Iterator<Item = BatchHeader> {
        let (mut parts, mut part) = (self.parts.iter(), &[][..]);
        let mut take = move |mut count: usize, mut into: Option<&mut Vec<u8>>| {
            while count > 0 {
                if part.is_empty() {
                    part = &parts.next()?[..];
                }
                let piece = &part[..count.min(part.len())];
                into.iter_mut().for_each(|into| into.extend(piece));
                count -= piece.len();
                part.advance(piece.len());
            }
            Some(())
        };
        let mut bytes = Vec::with_capacity(HEADER_BYTES);
        std::iter::from_fn(move || {
            bytes.clear();
            take(HEADER_BYTES, Some(&mut bytes))?;
            let header = BatchHeader::parse(&bytes).expect("a slice holds checked batches");
            take(header.size - HEADER_BYTES, None).map(|()| header)
        })
    }
}

struct Search {
    /// The log's incarnation and generation.
    log: (u64, (u64, u64)),
    from: i64,
    aborts: Aborts,
}

/// A store's latest searches. It makes one at a time, which bounds their memory.
#[derive(Default)]
pub(super) struct Recalled {
    searches: RefCell<VecDeque<Search>>,
    searching: Gate,
}

impl<S: Derived> Store<S> {
    /// The stretch reaches past `offset` if the transactions that span it have ended. Read its
    /// batches after this call: what compaction had dropped by then is not listed.
    pub async fn aborts_from(&self, log: &Log<S>, offset: i64) -> Result<Aborts, ReadError> {
        if let Some(aborts) = log.state().aborts_from(offset) {
            return Ok(aborts);
        }
        let (name, searches) = (
            (log.name.incarnation, log.generation()),
            &self.recalled.searches,
        );
        let recall = || {
            let covers =
                |it: &&Search| it.log == name && (it.from..it.aborts.until).contains(&offset);
            searches
                .borrow()
                .iter()
                .find(covers)
                .map(|it| it.aborts.clone())
        };
        if let Some(aborts) = recall() {
            return Ok(aborts);
        }
        let _only_search = self.recalled.searching.enter().await;
        if let Some(aborts) = recall() {
            return Ok(aborts);
        }
        let aborts = self.search_aborts(log, offset).await?;
        if log.generation() != name.1 {
            return Err(ReadError::Gone);
        }
        searches.borrow_mut().truncate(KEPT_SEARCHES - 1);
        searches.borrow_mut().push_front(Search {
            log: name,
            from: offset,
            aborts: aborts.clone(),
        });
        Ok(aborts)
    }

    async fn search_aborts(&self, log: &Log<S>, offset: i64) -> Result<Aborts, ReadError> {
        let (mut open, mut aborted) = (FxHashMap::<i64, i64>::default(), Vec::new());
        // While a long transaction is open, the stretch grows with it, up to this many aborts.
        const MOST_ABORTS: usize = 16_384;
        let (mut bytes, mut until) = (0, None);
        // How many of the open transactions began within the first bytes.
        let mut awaited = (0, i64::MAX);
        let visit = |batch: &Batch, _| {
            let header = &batch.header;
            if bytes >= SEARCH_BYTES && awaited.1 == i64::MAX {
                awaited = (open.len(), header.base_offset);
            }
            if awaited.0 == 0 && awaited.1 != i64::MAX {
                return Some(header.base_offset);
            }
            bytes += header.size;
            if aborted.len() >= MOST_ABORTS {
                until.get_or_insert(header.base_offset);
            }
            if let Some(marker) = Marker::read(header, &batch.body) {
                let first_offset = open.remove(&marker.producer_id)?;
                awaited.0 -= usize::from(awaited.1 != i64::MAX && first_offset < awaited.1);
                if !marker.commits {
                    aborted.push(Aborted {
                        producer_id: marker.producer_id,
                        first_offset,
                        marker_offset: header.base_offset,
                    });
                }
            } else if header.is_transactional() && until.is_none() {
                open.entry(header.producer_id).or_insert(header.base_offset);
            }
            None
        };
        let end_offset = log.flushed_offset();
        let stopped_at = self.scan(log, offset, end_offset, visit).await?;
        let known_until = open.into_values().chain(until).chain(stopped_at).min();
        Ok(Aborts::new(aborted, known_until.unwrap_or(end_offset)))
    }

    /// Reads batches before the last stable offset, and names the aborted transactions among them.
    pub async fn read_stable(
        &self,
        log: &Log<S>,
        mut want: Want,
    ) -> Result<(Slice, Vec<Aborted>), ReadError> {
        let (end_offset, (_, recopies)) = (want.end_offset, log.generation());
        loop {
            let aborts = self.aborts_from(log, want.offset).await?;
            want.end_offset = end_offset.min(aborts.until);
            let slice = self.read(log, want).await?;
            if log.generation().1 != recopies {
                return Err(ReadError::recopied());
            }
            // Not every consumer can pass a stretch that has only empty batches.
            if slice.bytes == HEADER_BYTES && slice.next_offset < end_offset {
                want.offset = slice.next_offset;
                continue;
            }
            let aborted = aborts.among(&slice);
            return Ok((slice, aborted));
        }
    }
}
