//! Provided buffers. The kernel picks one only when bytes arrive, so an idle connection holds none.

use std::cell::Cell;
use std::io;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

pub(crate) const BUFFER_GROUP: u16 = 0;
/// Takes several small requests at once. Most of a large one is read straight into its frame.
pub(crate) const BUFFER_BYTES: usize = 32 << 10;
/// A buffer is free again when its task has run. If more sockets than this get bytes in one turn, the rest are read
/// with a system call each.
const BUFFERS: u16 = 32;
const ENTRIES_BYTES: usize = BUFFERS as usize * size_of::<BufRingEntry>();

/// One mapping, which is never unmapped: the ring of entries, and then the buffers.
pub(super) struct BufferRing {
    memory: NonNull<u8>,
    tail: Cell<u16>,
}

impl BufferRing {
    pub fn register(uring: &IoUring) -> io::Result<Rc<Self>> {
        let bytes = ENTRIES_BYTES + usize::from(BUFFERS) * BUFFER_BYTES;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other memory is affected.
        let memory =
            unsafe { mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE) }?;
        // SAFETY: the entries start on a page, and stay mapped for as long as the process runs.
        unsafe {
            (uring.submitter()).register_buf_ring_with_flags(
                memory as u64,
                BUFFERS,
                BUFFER_GROUP,
                0,
            )
        }?;
        let ring = Self {
            memory: NonNull::new(memory.cast()).expect("a mapping is never at zero"),
            tail: Cell::new(0),
        };
        (0..BUFFERS).for_each(|id| ring.provide(id));
        Ok(Rc::new(ring))
    }

    /// For a completion that says that the kernel has put `len` bytes into buffer `id`.
    pub fn take(self: &Rc<Self>, id: u16, len: usize) -> ProvidedBuffer {
        assert!(id < BUFFERS && len <= BUFFER_BYTES);
        ProvidedBuffer {
            ring: self.clone(),
            id,
            start: 0,
            end: len,
        }
    }

    fn address_of(&self, id: u16) -> *mut u8 {
        (self.memory.as_ptr()).wrapping_add(ENTRIES_BYTES + usize::from(id) * BUFFER_BYTES)
    }

    fn provide(&self, id: u16) {
        let (entries, tail) = (self.memory.cast::<BufRingEntry>(), self.tail.get());
        // SAFETY: the index is within the ring. There are as many entries as buffers and this buffer is not
        // provided, so the kernel is done with the entry at the tail.
        let entry = unsafe { entries.add(usize::from(tail % BUFFERS)).as_mut() };
        entry.set_addr(self.address_of(id) as u64);
        entry.set_len(BUFFER_BYTES as u32);
        entry.set_bid(id);
        self.tail.set(tail.wrapping_add(1));
        // SAFETY: the tail is an aligned field of the first entry, which only this thread writes.
        let shared =
            unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries.as_ptr()).cast_mut()) };
        shared.store(self.tail.get(), Ordering::Release);
    }
}

/// Received bytes. Dropping them gives the buffer back to the kernel.
pub(crate) struct ProvidedBuffer {
    ring: Rc<BufferRing>,
    id: u16,
    start: usize,
    end: usize,
}

impl ProvidedBuffer {
    /// Takes up to `most` of the bytes that are left.
    pub fn split_off(&mut self, most: usize) -> &[u8] {
        let (start, len) = (self.start, most.min(self.end - self.start));
        self.start += len;
        // SAFETY: the kernel wrote the buffer up to `end`, and leaves it alone until `self` is dropped.
        unsafe { std::slice::from_raw_parts(self.ring.address_of(self.id).add(start), len) }
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }
}

impl Drop for ProvidedBuffer {
    fn drop(&mut self) {
        self.ring.provide(self.id);
    }
}
