//! Which of io_uring's features a ring uses.

use std::io;

use io_uring::IoUring;

/// A ring uses either all of the features that Linux 6.1 has added, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingFeatures {
    /// Only what Linux 5.15 has. Threads wake each other through eventfds, a socket is polled before it is read,
    /// and every send copies.
    Baseline,
    /// Also `DEFER_TASKRUN`, `MSG_RING`, rings of provided buffers and `SENDMSG_ZC`.
    Current,
}

impl RingFeatures {
    pub(crate) fn is_current(self) -> bool {
        self == Self::Current
    }

    /// Makes a ring, and says which features it has.
    pub(super) fn build(self, entries: u32) -> io::Result<(IoUring, Self)> {
        if self.is_current() {
            // With `DEFER_TASKRUN` the kernel completes operations only when the ring is entered, and does not
            // interrupt a busy thread for each one. It is the newest feature, so it proves the others.
            let built = IoUring::builder()
                .setup_single_issuer()
                .setup_defer_taskrun()
                .setup_taskrun_flag()
                .setup_submit_all()
                .build(entries);
            match built {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                built => return Ok((built?, Self::Current)),
            }
        }
        Ok((IoUring::new(entries)?, Self::Baseline))
    }
}
