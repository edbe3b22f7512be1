//! Packets. A frame holds the head's length and checksum, the head, and a payload of record batches,
//! which have checksums of their own.

use std::io;

use bytes::{Buf, Bytes};
use ringlane_schema::peer::{HeadT, Packet, PacketT};
use ringlane_schema::{to_bytes, verified};

use super::shared::DirectPermit;
use super::{Socket, Wire, protocol_error};

/// Above the largest batch that a client can send by default, and the largest snapshot.
const MAX_PACKET_BYTES: usize = 1 << 30;

pub struct Link(Box<dyn Wire>, Option<DirectPermit>);

impl Link {
    pub fn open(socket: &dyn Socket) -> io::Result<Self> {
        Ok(Self(socket.open()?, None))
    }

    pub(super) fn holding(mut self, permit: DirectPermit) -> Self {
        self.1 = Some(permit);
        self
    }

    pub async fn send(&self, head: HeadT, payload: Vec<Bytes>) -> io::Result<()> {
        self.0.send(Self::frame(head, payload)).await
    }

    pub(super) fn frame(head: HeadT, payload: Vec<Bytes>) -> Vec<Bytes> {
        let head = to_bytes(|builder| PacketT { head }.pack(builder));
        let lead = [head.len() as u32, crc32fast::hash(&head)].map(u32::to_le_bytes);
        let parts = [lead.concat().into(), head.into()]
            .into_iter()
            .chain(payload);
        parts.collect()
    }

    /// Waits for the next packet and returns its size, so that memory can be reserved for it.
    pub async fn next_length(&self) -> io::Result<usize> {
        Ok(self.0.next_length().await?.min(MAX_PACKET_BYTES))
    }

    pub async fn receive(&self) -> io::Result<(HeadT, Bytes)> {
        self.receive_at_most(MAX_PACKET_BYTES).await
    }

    pub(super) async fn receive_at_most(&self, max_bytes: usize) -> io::Result<(HeadT, Bytes)> {
        Self::parse(self.0.receive(max_bytes).await?)
    }

    pub fn parse(mut frame: Bytes) -> io::Result<(HeadT, Bytes)> {
        let length = frame.try_get_u32_le().map_err(protocol_error)? as usize;
        let checksum = frame.try_get_u32_le().map_err(protocol_error)?;
        let head = frame
            .get(..length)
            .filter(|head| crc32fast::hash(head) == checksum);
        let head = head.ok_or_else(|| protocol_error("a packet fails its checksum"))?;
        let packet = verified::<Packet>(head).map_err(protocol_error)?.unpack();
        Ok((packet.head, frame.slice(length..)))
    }
}
