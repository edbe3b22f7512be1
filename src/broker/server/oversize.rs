//! Reads a produce request that is larger than the memory for requests, so that it can be answered.
//!
//! Closing the connection would make the client send the same request until it times out. Instead
//! the request is read as a stream, and copied with only the batches that fit. Each other batch is
//! cut down to its header, for which the handler answers MESSAGE_TOO_LARGE.

use bytes::Bytes;
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_protocol::messages::PRODUCE_WITH_TOPIC_IDS;
use ringlane_protocol::{ApiKey, varint};
use ringlane_runtime::{Charge, now, timeout, yield_if_due};

use super::close_reason::CloseReason;
use super::frames::{FrameReader, HEAD_BYTES, PREFIX_BYTES};
use super::stall::{CHECK_INTERVAL, StallDetector};

/// One part in this many of the limit is kept for the fields that follow the last batch that fits.
const FIELDS_DIVISOR: usize = 8;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the request has {size} bytes, but the broker's --memory allows {limit}")]
pub(super) struct Oversize {
    pub size: usize,
    pub limit: usize,
}

impl Oversize {
    /// Takes the frame whose head has arrived. One that is not a produce request ends the
    /// connection.
    pub async fn read_produce(self, frames: &mut FrameReader<'_>) -> Result<Bytes, CloseReason> {
        if !frames.is_produce() {
            return Err(self.close_reason());
        }
        let mut reader = Reader {
            charge: frames.head_pool().overdraw(HEAD_BYTES),
            frames,
            oversize: self,
            remaining: PREFIX_BYTES + self.size,
            is_flexible: false,
            kept: Vec::new(),
            stall: StallDetector::default(),
        };
        reader.skip(PREFIX_BYTES).await?;
        reader.request().await?;
        let Reader {
            mut kept,
            mut charge,
            ..
        } = reader;
        kept.shrink_to_fit();
        charge.resize(2 * kept.len());
        Ok(charge.hold(kept))
    }

    fn close_reason(self) -> CloseReason {
        CloseReason::RequestTooLarge(self.to_string())
    }
}

struct Reader<'a, 'b> {
    frames: &'a mut FrameReader<'b>,
    oversize: Oversize,
    /// The bytes of the frame that are yet to be read.
    remaining: usize,
    is_flexible: bool,
    kept: Vec<u8>,
    /// Covers [`HEAD_BYTES`] until `kept` outgrows that, and then the whole limit, with its copy in the cache.
    charge: Charge,
    stall: StallDetector,
}

impl Reader<'_, '_> {
    async fn request(&mut self) -> Result<(), CloseReason> {
        const CORRELATION_ID_BYTES: usize = 4;
        const ACKS_AND_TIMEOUT_BYTES: usize = 6;
        let [_, _, version @ ..] = self.fixed::<4>().await?;
        let version = i16::from_be_bytes(version);
        if !ApiKey::Produce.versions().contains(&version) {
            return Err(self.oversize.close_reason());
        }
        self.keep(CORRELATION_ID_BYTES).await?;
        // The client id has its classic form in every version.
        self.string().await?;
        self.is_flexible = ApiKey::Produce.is_flexible(version);
        self.tagged_fields().await?;
        self.string().await?;
        self.keep(ACKS_AND_TIMEOUT_BYTES).await?;
        for _topic in 0..self.length().await? {
            match version >= PRODUCE_WITH_TOPIC_IDS {
                true => self.keep(size_of::<uuid::Uuid>()).await?,
                false => self.string().await?,
            }
            for _partition in 0..self.length().await? {
                self.keep(size_of::<i32>()).await?;
                self.batch().await?;
                self.tagged_fields().await?;
            }
            self.tagged_fields().await?;
        }
        self.tagged_fields().await?;
        self.skip(self.remaining).await
    }

    async fn batch(&mut self) -> Result<(), CloseReason> {
        let (start, limit) = (self.kept.len(), self.oversize.limit);
        let length = self.length().await?;
        if length <= HEADER_BYTES || self.kept.len() + length <= limit - limit / FIELDS_DIVISOR {
            return self.keep(length).await;
        }
        self.kept.truncate(start);
        match self.is_flexible {
            true => varint::write(&mut self.kept, HEADER_BYTES as u64 + 1),
            false => self.kept.extend((HEADER_BYTES as i32).to_be_bytes()),
        }
        self.keep(HEADER_BYTES).await?;
        self.skip(length - HEADER_BYTES).await
    }

    async fn string(&mut self) -> Result<(), CloseReason> {
        let length = match self.is_flexible {
            true => self.length().await?,
            false => i16::from_be_bytes(self.fixed().await?).max(0) as usize,
        };
        self.keep(length).await
    }

    /// Reads the length of an array or of a bytes field. Null counts as empty.
    async fn length(&mut self) -> Result<usize, CloseReason> {
        Ok(match self.is_flexible {
            true => self.varint().await?.saturating_sub(1),
            false => i32::from_be_bytes(self.fixed().await?).max(0) as usize,
        })
    }

    async fn tagged_fields(&mut self) -> Result<(), CloseReason> {
        if self.is_flexible {
            for _ in 0..self.varint().await? {
                let (_tag, length) = (self.varint().await?, self.varint().await?);
                self.keep(length).await?;
            }
        }
        Ok(())
    }

    async fn varint(&mut self) -> Result<usize, CloseReason> {
        let start = self.kept.len();
        while self.fixed::<1>().await?[0] >= 0x80 {}
        let mut bytes = self.kept[start..].iter().copied();
        let value = varint::read::<32>(|| bytes.next());
        let too_long = || CloseReason::Malformed("in Produce, a length is impossible".into());
        value.map(|value| value as usize).ok_or_else(too_long)
    }

    async fn fixed<const N: usize>(&mut self) -> Result<[u8; N], CloseReason> {
        self.keep(N).await?;
        Ok(*self.kept.last_chunk().expect("they were just kept"))
    }

    async fn keep(&mut self, count: usize) -> Result<(), CloseReason> {
        let (end, limit) = (self.kept.len() + count, self.oversize.limit);
        if end > limit {
            return Err(self.oversize.close_reason());
        }
        if end > self.charge.bytes() {
            self.charge = self.frames.large_pool().reserve(2 * limit).await;
            self.kept.reserve_exact(limit - self.kept.len());
            self.stall = StallDetector::default();
        }
        while self.kept.len() < end {
            let bytes = self.next_bytes(end - self.kept.len()).await?;
            self.kept.extend_from_slice(&bytes);
        }
        Ok(())
    }

    async fn skip(&mut self, mut count: usize) -> Result<(), CloseReason> {
        while count > 0 {
            count -= self.next_bytes(count).await?.len();
        }
        Ok(())
    }

    async fn next_bytes(&mut self, wanted: usize) -> Result<Bytes, CloseReason> {
        if wanted > self.remaining {
            return Err(CloseReason::Malformed(
                "in Produce, a field runs past the end of the message".into(),
            ));
        }
        yield_if_due().await;
        loop {
            let read = timeout(CHECK_INTERVAL, self.frames.next_bytes(wanted)).await;
            let read = read.transpose()?;
            self.stall.record(read.as_ref().map_or(0, Bytes::len));
            if self.stall.should_close(now(), self.charge.has_waiters()) {
                let detail = "it stopped within a request, while others waited for memory";
                return Err(CloseReason::Stalled(detail.into()));
            }
            if let Some(bytes) = read {
                self.remaining -= bytes.len();
                return Ok(bytes);
            }
        }
    }
}
