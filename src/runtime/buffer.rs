//! Block-aligned memory for direct I/O, which can be shared across threads while it still grows.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::{Buf, Bytes};

/// The unit of direct I/O. It suits devices with 512-byte and with 4 KiB sectors.
pub const BLOCK: usize = 4096;

pub const fn block_floor(position: u64) -> u64 {
    position - position % BLOCK as u64
}

pub const fn block_ceil(position: u64) -> u64 {
    position.next_multiple_of(BLOCK as u64)
}

/// Takes the first `count` bytes off `parts`, after a write of them that may have stopped short.
pub fn advance_parts(parts: &mut VecDeque<Bytes>, mut count: usize) {
    while let Some(written) = parts.pop_front_if(|part| part.len() <= count) {
        count -= written.len();
    }
    if let Some(first) = parts.front_mut() {
        first.advance(count);
    }
}

struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns plain bytes. Only the one `AlignedBuf` writes them, and never where a view reads.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `start` came from `alloc` with this layout, and this is its only owner.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// An append-only buffer of fixed capacity. Bytes before `len` are initialised, and never change
/// while a view exists.
pub struct AlignedBuf {
    memory: Arc<Allocation>,
    len: usize,
}

impl AlignedBuf {
    /// The capacity is rounded up to whole blocks.
    pub fn with_capacity(capacity: usize) -> Self {
        let layout = Layout::from_size_align(capacity.max(1).next_multiple_of(BLOCK), BLOCK)
            .expect("buffers are far smaller than the address space");
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(layout));
        Self {
            memory: Arc::new(Allocation { start, layout }),
            len: 0,
        }
    }

    /// A copy of `bytes`, padded with zeros to whole blocks.
    pub fn padded(bytes: &[u8]) -> Self {
        let mut buffer = Self::with_capacity(bytes.len());
        buffer.extend_from_slice(bytes);
        buffer.pad_to_block();
        buffer
    }

    pub fn capacity(&self) -> usize {
        self.memory.layout.size()
    }

    pub fn room(&self) -> usize {
        self.capacity() - self.len
    }

    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.room());
        // SAFETY: the target is inside the allocation and past `len`, where no view or slice reaches.
        unsafe {
            self.end()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        self.len += bytes.len();
    }

    pub fn extend_zeros(&mut self, count: usize) {
        assert!(count <= self.room());
        // SAFETY: as in `extend_from_slice`.
        unsafe { self.end().write_bytes(0, count) };
        self.len += count;
    }

    pub fn pad_to_block(&mut self) {
        self.extend_zeros(self.len.next_multiple_of(BLOCK) - self.len);
    }

    /// Changes bytes already written. There must be no view.
    pub fn overwrite(&mut self, at: usize, bytes: &[u8]) {
        let memory = Arc::get_mut(&mut self.memory).expect("a buffer with views is never changed");
        // SAFETY: the first `len` bytes are initialised, and nothing else refers to them.
        let written = unsafe { std::slice::from_raw_parts_mut(memory.start.as_ptr(), self.len) };
        written[at..at + bytes.len()].copy_from_slice(bytes);
    }

    /// Shares written bytes without a copy. The view keeps the whole buffer alive.
    pub fn view(&self, range: Range<usize>) -> Bytes {
        assert!(range.start <= range.end && range.end <= self.len);
        Bytes::from_owner(View {
            memory: self.memory.clone(),
            range,
        })
    }

    pub fn freeze(self) -> Bytes {
        self.view(0..self.len)
    }

    /// Where the next byte goes.
    pub(super) fn end(&mut self) -> *mut u8 {
        self.memory.start.as_ptr().wrapping_add(self.len)
    }

    /// # Safety
    /// `count` bytes from [`Self::end`] must lie inside the buffer and have been written.
    pub(super) unsafe fn assume_filled(&mut self, count: usize) {
        self.len += count;
    }

    /// # Safety
    /// No view may reach past `len`, since the bytes there will be written again.
    pub(super) unsafe fn truncate(&mut self, len: usize) {
        assert!(len <= self.len);
        self.len = len;
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the first `len` bytes are initialised, and changing them needs `&mut self`.
        unsafe { std::slice::from_raw_parts(self.memory.start.as_ptr(), self.len) }
    }
}

struct View {
    memory: Arc<Allocation>,
    range: Range<usize>,
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `view` checked that the range was written, and it stays unchanged while views exist.
        unsafe {
            std::slice::from_raw_parts(
                self.memory.start.as_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}
