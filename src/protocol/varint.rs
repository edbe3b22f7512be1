//! Variable-length integers: plain in messages, zigzag in records.

use bytes::BufMut;

/// Reads an integer of at most `BITS` bits. `None` if it is longer, or if the bytes run out.
#[inline(always)]
pub fn read<const BITS: u32>(mut next_byte: impl FnMut() -> Option<u8>) -> Option<u64> {
    let first = next_byte()?;
    if first < 0x80 {
        return Some(first.into());
    }
    let mut value = u64::from(first & 0x7f);
    let mut shift = 7;
    while shift < BITS {
        let byte = next_byte()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            // Clients disagree on what surplus bits mean, so they are refused.
            return (u64::from(byte) >> (BITS - shift).min(7) == 0).then_some(value);
        }
        shift += 7;
    }
    None
}

#[inline]
pub fn write(out: &mut impl BufMut, value: u64) {
    for_each_byte(value, |byte| out.put_u8(byte));
}

#[inline(always)]
pub fn for_each_byte(mut value: u64, mut put: impl FnMut(u8)) {
    while value >= 0x80 {
        put(value as u8 | 0x80);
        value >>= 7;
    }
    put(value as u8);
}

#[inline]
pub(crate) fn encoded_len(value: u64) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline]
pub fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}
