//! Reads a produce request that is larger than the memory for requests, so that it can be answered.
//!
//! A client whose connection is closed sends the same request again until it times out. So the
//! request is read as a stream, and copied with only the batches that fit. Each other batch is cut
//! down to its header, for which the handler answers MESSAGE_TOO_LARGE.

use bytes::Bytes;

use super::Hangup;
use super::frames::{Charged, Frames, HEAD_BYTES, PREFIX_BYTES};
use super::progress::{CHECK_INTERVAL, Progress};
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_protocol::messages::PRODUCE_WITH_TOPIC_IDS;
use ringlane_protocol::{ApiKey, varint};
use ringlane_runtime::{Charge, now, timeout, yield_if_due};

/// One part in this many of the limit is kept for the fields that follow the last batch that fits.
const FIELDS_DIVISOR: usize = 8;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the request has {size} bytes, but the broker's --memory allows {limit}")]
pub(super) struct Oversize {
    pub size: usize,
    pub limit: usize,
}

impl Oversize {
    /// Takes the frame whose head has arrived. One that is not a produce request ends the connection.
    pub async fn read_produce(self, frames: &mut Frames<'_>) -> Result<Bytes, Hangup> {
        if !frames.is_produce() {
            return Err(self.hangup());
        }
        let mut reader = Reader {
            charge: frames.head_pool().overdraw(HEAD_BYTES),
            frames,
            oversize: self,
            left: PREFIX_BYTES + self.size,
            is_flexible: false,
            kept: Vec::new(),
            progress: Progress::default(),
        };
        reader.skip(PREFIX_BYTES).await?;
        reader.request().await?;
        let Reader {
            mut kept,
            mut charge,
            ..
        } = reader;
        kept.shrink_to_fit();
        charge.resize(kept.len());
        Ok(Bytes::from_owner(Charged(kept, charge)))
    }

    fn hangup(self) -> Hangup {
        Hangup::because("too_large", self)
    }
}

struct Reader<'a, 'b> {
    frames: &'a mut Frames<'b>,
    oversize: Oversize,
    /// Of the frame, yet to be read.
    left: usize,
    is_flexible: bool,
    kept: Vec<u8>,
    /// For a head, until `kept` outgrows that. From then on, for the whole limit.
    charge: Charge,
    progress: Progress,
}

impl Reader<'_, '_> {
    async fn request(&mut self) -> Result<(), Hangup> {
        const CORRELATION_ID_BYTES: usize = 4;
        const ACKS_AND_TIMEOUT_BYTES: usize = 6;
        let [_, _, version @ ..] = self.fixed::<4>().await?;
        let version = i16::from_be_bytes(version);
        if !ApiKey::Produce.versions().contains(&version) {
            return Err(self.oversize.hangup());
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
        self.skip(self.left).await
    }

    async fn batch(&mut self) -> Result<(), Hangup> {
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

    async fn string(&mut self) -> Result<(), Hangup> {
        let length = match self.is_flexible {
            true => self.length().await?,
            false => i16::from_be_bytes(self.fixed().await?).max(0) as usize,
        };
        self.keep(length).await
    }

    /// Of an array or of bytes. Null counts as empty.
    async fn length(&mut self) -> Result<usize, Hangup> {
        Ok(match self.is_flexible {
            true => self.varint().await?.saturating_sub(1),
            false => i32::from_be_bytes(self.fixed().await?).max(0) as usize,
        })
    }

    async fn tagged_fields(&mut self) -> Result<(), Hangup> {
        if self.is_flexible {
            for _ in 0..self.varint().await? {
                let (_tag, length) = (self.varint().await?, self.varint().await?);
                self.keep(length).await?;
            }
        }
        Ok(())
    }

    async fn varint(&mut self) -> Result<usize, Hangup> {
        let start = self.kept.len();
        while self.fixed::<1>().await?[0] >= 0x80 {}
        let mut bytes = self.kept[start..].iter().copied();
        let value = varint::read::<32>(|| bytes.next());
        let too_long = || Hangup::malformed("in Produce, a length is impossible");
        value.map(|value| value as usize).ok_or_else(too_long)
    }

    async fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Hangup> {
        self.keep(N).await?;
        Ok(*self.kept.last_chunk().expect("they were just kept"))
    }

    async fn keep(&mut self, count: usize) -> Result<(), Hangup> {
        let (end, limit) = (self.kept.len() + count, self.oversize.limit);
        if end > limit {
            return Err(self.oversize.hangup());
        }
        if end > self.charge.bytes() {
            self.charge = self.frames.large_pool().reserve(limit).await;
            self.kept.reserve_exact(limit - self.kept.len());
            self.progress = Progress::default();
        }
        while self.kept.len() < end {
            let bytes = self.next_bytes(end - self.kept.len()).await?;
            self.kept.extend_from_slice(&bytes);
        }
        Ok(())
    }

    async fn skip(&mut self, mut count: usize) -> Result<(), Hangup> {
        while count > 0 {
            count -= self.next_bytes(count).await?.len();
        }
        Ok(())
    }

    async fn next_bytes(&mut self, wanted: usize) -> Result<Bytes, Hangup> {
        if wanted > self.left {
            return Err(Hangup::malformed(
                "in Produce, a field runs past the end of the message",
            ));
        }
        yield_if_due().await;
        loop {
            let read = timeout(CHECK_INTERVAL, self.frames.next_bytes(wanted)).await;
            let read = read.transpose()?;
            self.progress.note(read.as_ref().map_or(0, Bytes::len));
            if self.progress.must_go(now(), self.charge.is_wanted()) {
                let detail = "it stopped within a request, while others waited for memory";
                return Err(Hangup::because("stalled", detail));
            }
            if let Some(bytes) = read {
                self.left -= bytes.len();
                return Ok(bytes);
            }
        }
    }
}
