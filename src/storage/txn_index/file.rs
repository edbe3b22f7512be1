//! Searching and extending a segment's `.txnindex` file.

use std::io;
use std::ops::Range;

use ringlane_protocol::Offset;
use ringlane_runtime::{AlignedBuf, BLOCK, Flush, Open};

use crate::error::{ReadError, is_transient};
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::read::aborted_txns::AbortedTxnIndex;
use crate::store::Store;
use crate::store::files::{FileName, Part};
use crate::txn_index::Window;
use crate::txn_index::chunk::{Basis, ChunkCutter, Page, PageName, encode_chunk};

/// How much of an index is in its file.
#[derive(Clone, Copy, Default)]
pub(crate) struct TxnIndexExtent {
    pages: u32,
    /// Where the last chunk ends, once it has been checked.
    until: Option<Offset>,
}

impl TxnIndexExtent {
    pub fn of_file(bytes: u64) -> Self {
        Self {
            pages: u32::try_from(bytes / BLOCK as u64).unwrap_or(0),
            until: None,
        }
    }

    /// For when the last chunks may be out of date.
    pub fn unchecked(self) -> Self {
        Self {
            until: None,
            ..self
        }
    }
}

impl<S: ProducerTracker> Log<S> {
    fn basis_at(&self, last_offset: Offset) -> Option<Basis> {
        let epoch = self.epoch_at(last_offset)?;
        (last_offset < self.log_end_offset()).then_some(Basis { last_offset, epoch })
    }

    fn page_name(&self, segment: &SharedSegment, page: u32) -> PageName {
        PageName {
            incarnation: self.name().incarnation,
            segment_id: segment.borrow().info.id,
            page,
        }
    }
}

impl<S: ProducerTracker> Store<S> {
    /// `None` unless the index has a usable chunk for `offset`.
    pub(super) async fn search_txn_index(
        &self,
        log: &Log<S>,
        offset: Offset,
    ) -> Result<Option<Window>, ReadError> {
        let (generation, offset) = (log.generation(), offset.max(log.log_start_offset()));
        let Some(segment) = log.contents().segment_at(offset).cloned() else {
            return Ok(None);
        };
        let (extent, info) = (segment.borrow().txn_index, segment.borrow().info.clone());
        let mut pages = 0..extent.pages;
        let mut offsets = info.base_offset..extent.until.unwrap_or(info.next_offset);
        let mut probes = 0;
        while !pages.is_empty() && offsets.contains(&offset) {
            let number = guess(&pages, &offsets, offset, probes);
            probes += 1;
            let Some(page) = self.read_txn_page(log, &segment, number).await? else {
                break;
            };
            let (header, first) = (page.header.clone(), number - page.part);
            if offset < header.offsets.start {
                (pages.end, offsets.end) = (first, header.offsets.start);
            } else if offset >= header.offsets.end {
                (pages.start, offsets.start) = (first + header.pages(), header.offsets.end);
            } else {
                let payload = self.read_chunk(log, &segment, first, page).await?;
                // A truncation may have shortened the segment.
                let until = header.offsets.end.min(info.next_offset);
                return Ok(header.decode(&payload).map(|txns| Window {
                    generation,
                    from: header.offsets.start,
                    aborts: AbortedTxnIndex::new(txns, until),
                }));
            }
        }
        Ok(None)
    }

    /// The payloads of the chunk that starts at page `first` and has the page `known`, as far as they can be read.
    async fn read_chunk(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        first: u32,
        known: Page,
    ) -> Result<Vec<u8>, ReadError> {
        let mut payload = Vec::new();
        for part in 0..known.header.pages() {
            if part == known.part {
                payload.extend(&known.payload);
            } else if let Some(page) = self.read_txn_page(log, segment, first + part).await? {
                payload.extend(page.payload);
            } else {
                break;
            }
        }
        Ok(payload)
    }

    /// `None` if the page is damaged, or was made from records that have since been truncated. Test:
    /// `an_index_is_not_believed_once_a_marker_that_it_relies_on_is_replaced`.
    async fn read_txn_page(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        page: u32,
    ) -> Result<Option<Page>, ReadError> {
        let name = FileName::new(&segment.borrow().info, Part::TxnIndex);
        let read = async {
            let file = self.files().open(log.name(), name).await?;
            let position = u64::from(page) * BLOCK as u64;
            (file.read(position, BLOCK, AlignedBuf::with_capacity(BLOCK))).await
        };
        let block = match read.await {
            Ok(block) => block,
            Err(error) if is_transient(&error) => return Err(ReadError::Unavailable(error)),
            Err(_) => return Ok(None),
        };
        self.counters().record_read(BLOCK as u64);
        let is_current =
            |it: &Page| log.basis_at(it.header.basis.last_offset) == Some(it.header.basis);
        Ok(Page::decode(log.page_name(segment, page), &block).filter(is_current))
    }

    /// Where the index ends, without the last chunks if they are torn or out of date. The caller holds `building`.
    pub(super) async fn txn_index_end(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
    ) -> Result<Offset, ReadError> {
        loop {
            let extent = segment.borrow().txn_index;
            let Some(last) = extent.pages.checked_sub(1) else {
                let base_offset = segment.borrow().info.base_offset;
                return Ok(base_offset.max(log.log_start_offset()));
            };
            if let Some(until) = extent.until {
                return Ok(until.max(log.log_start_offset()));
            }
            let page = self.read_txn_page(log, segment, last).await?;
            let extent = &mut segment.borrow_mut().txn_index;
            match page.filter(|it| it.part + 1 == it.header.pages()) {
                Some(page) => extent.until = Some(page.header.offsets.end),
                None => extent.pages = last,
            }
        }
    }

    /// Starts the index over, and returns where it now ends. The caller holds `building`.
    pub(super) fn discard_txn_index(&self, log: &Log<S>, segment: &SharedSegment) -> Offset {
        let segment = &mut *segment.borrow_mut();
        let name = FileName::new(&segment.info, Part::TxnIndex);
        tracing::warn!(path = ?self.files().path(log.name(), name), "rebuilding an unreadable index");
        segment.txn_index = TxnIndexExtent::default();
        segment.info.base_offset.max(log.log_start_offset())
    }

    /// The offset up to which the log's indexes can be written now.
    pub(super) fn txn_index_limit(&self, log: &Log<S>) -> Offset {
        // The first release would neither remove these files nor keep them true. It cannot open a directory in
        // which a log has an append time.
        let may_write = log.contents().append_times.has_known()
            && self.holds(log)
            && self.spare_bytes_with_reserve() > 0;
        let settled = log.producer_state().settled_txns().filter(|_| may_write);
        settled.map_or(Offset::ZERO, |it| it.until.min(log.flushed_offset()))
    }

    /// Adds the window to the indexes that end within it. It leaves the active segment's alone unless
    /// `is_worth_a_page`. Returns false if that fails, which only costs time. The caller holds `building`.
    pub(super) async fn store_window(
        &self,
        log: &Log<S>,
        window: &Window,
        is_worth_a_page: bool,
    ) -> bool {
        let until = window.aborts.until.min(self.txn_index_limit(log));
        let (mut cutter, mut offset) = (ChunkCutter::new(window.aborts.txns()), window.from);
        loop {
            offset = offset.max(log.log_start_offset());
            if log.generation() != window.generation {
                return false;
            } else if offset >= until {
                return true;
            }
            let segment = log.contents().segment_at(offset).cloned();
            let segment = segment.expect("the offset is within the log");
            let Ok(start) = self.txn_index_end(log, &segment).await else {
                return false;
            };
            let end = until.min(segment.borrow().info.next_offset);
            if (offset..end).contains(&start) && (is_worth_a_page || segment.borrow().sealed) {
                let append = self.append_chunks(log, &segment, window, start..end, &mut cutter);
                if let Err(error) = append.await {
                    tracing::warn!(%error, "an index of aborted transactions cannot be written");
                    return false;
                }
            }
            offset = end;
        }
    }

    async fn append_chunks(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        window: &Window,
        offsets: Range<Offset>,
        cutter: &mut ChunkCutter,
    ) -> io::Result<()> {
        let _writing = log.file_lock().enter().await;
        let markers_end = log.producer_state().settled_txns().map(|it| it.markers_end);
        let basis = markers_end.and_then(|it| log.basis_at(it.max(offsets.end) - 1));
        let is_current = log.generation() == window.generation && !segment.borrow().deleted;
        let Some(basis) = basis.filter(|_| is_current) else {
            return Ok(());
        };
        let first = log.page_name(segment, segment.borrow().txn_index.pages);
        let (mut pages, mut start) = (Vec::new(), offsets.start);
        while start < offsets.end {
            let (end, txns) = cutter.cut(start..offsets.end);
            encode_chunk(&mut pages, first, start..end, basis, txns);
            start = end;
        }
        let name = FileName::new(&segment.borrow().info, Part::TxnIndex);
        let file = match first.page {
            0 => self.files().create(log, name, Open::Empty).await?,
            _ => match self.files().open(log.name(), name).await {
                // The pages that went missing are rebuilt when they are next read.
                Err(_) => self.files().create(log, name, Open::OrCreate).await?,
                Ok(file) => file,
            },
        };
        self.space().take(pages.len() as u64);
        let (position, blocks) = (
            u64::from(first.page) * BLOCK as u64,
            AlignedBuf::padded(&pages),
        );
        file.write(position, vec![blocks.freeze()], Flush::Now)
            .await?;
        segment.borrow_mut().txn_index = TxnIndexExtent {
            pages: first.page + (pages.len() / BLOCK) as u32,
            until: Some(offsets.end),
        };
        Ok(())
    }

    /// Durably removes the indexes that may rely on a marker in the segment at `base_offset`. Call before a repair
    /// puts an abort marker there, since `ringlane repair` writes one in place of a commit that is lost. Test:
    /// `a_repair_that_changes_an_outcome_leaves_no_index_with_the_old_one`.
    pub(crate) async fn remove_txn_indexes_before(
        &self,
        log: &Log<S>,
        base_offset: Offset,
    ) -> io::Result<()> {
        let indexes = self.txn_indexes();
        let _building = indexes.building.enter().await;
        indexes.cache.clear();
        indexes.long_txns.clear();
        let mut offset = base_offset;
        while let Some(segment) = { log.contents().segment_at(offset - 1).cloned() } {
            let (info, pages) = (
                segment.borrow().info.clone(),
                segment.borrow().txn_index.pages,
            );
            offset = info.base_offset;
            if let Some(last) = pages.checked_sub(1)
                && let Ok(Some(Page { header, .. })) = self.read_txn_page(log, &segment, last).await
                && header.offsets.end >= info.next_offset
                && header.basis.last_offset < base_offset
            {
                // No transaction reaches from here to the marker, and so none from further back does.
                break;
            }
            let name = FileName::new(&info, Part::TxnIndex);
            self.files().remove(log.name(), name).await?;
            segment.borrow_mut().txn_index = TxnIndexExtent::default();
        }
        if log.has_directory() {
            let directory = self.files().directory(log.name());
            self.disk().sync_dir(&directory).await?;
        }
        Ok(())
    }
}

/// The page to read next in a search for `offset`. Aborts are often spread evenly, so two of three guesses
/// interpolate. The third halves the range in case they are not.
fn guess(pages: &Range<u32>, offsets: &Range<Offset>, offset: Offset, probes: u32) -> u32 {
    let count = pages.end - pages.start;
    let share = match probes % 3 {
        2 => 0.5,
        _ => (offset - offsets.start) as f64 / (offsets.end - offsets.start) as f64,
    };
    pages.start + ((share * f64::from(count)) as u32).min(count - 1)
}
