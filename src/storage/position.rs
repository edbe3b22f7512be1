//! The type of a byte position in a segment file.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// Bytes from the start of a segment file. The difference of two positions is a plain count of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FilePosition(pub u64);

impl FilePosition {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn block_floor(self) -> Self {
        Self(ringlane_runtime::block_floor(self.0))
    }

    #[inline]
    pub(crate) fn block_ceil(self) -> Self {
        Self(ringlane_runtime::block_ceil(self.0))
    }

    #[inline]
    pub(crate) fn saturating_add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }

    #[inline]
    pub(crate) fn saturating_sub(self, bytes: u64) -> Self {
        Self(self.0.saturating_sub(bytes))
    }

    /// The bytes from `earlier` to this position, or 0 if `earlier` is past it.
    #[inline]
    pub(crate) fn saturating_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl From<u32> for FilePosition {
    #[inline]
    fn from(position: u32) -> Self {
        Self(position.into())
    }
}

impl Add<u64> for FilePosition {
    type Output = Self;

    #[inline]
    fn add(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

impl AddAssign<u64> for FilePosition {
    #[inline]
    fn add_assign(&mut self, bytes: u64) {
        self.0 += bytes;
    }
}

impl Sub<u64> for FilePosition {
    type Output = Self;

    #[inline]
    fn sub(self, bytes: u64) -> Self {
        Self(self.0 - bytes)
    }
}

impl Sub for FilePosition {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for FilePosition {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
