//! One blocking connection. It follows no leader, and retries only where it says so.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, ErrorCode, Request, decode_response, encode_request};

use super::TIMEOUT;
use super::requests::*;

pub struct Client {
    pub stream: TcpStream,
    last_id: i32,
}

/// The newest version that names topics, rather than giving their ids.
pub fn usual_version<R: Request>() -> i16 {
    match R::KEY {
        ApiKey::Produce | ApiKey::Fetch => 12,
        ApiKey::OffsetCommit | ApiKey::OffsetFetch => 9,
        ApiKey::ApiVersions => 2,
        _ => *R::VERSIONS.end(),
    }
}

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, TIMEOUT)?;
        stream.set_nodelay(true)?;
        let client = Self { stream, last_id: 0 };
        client.set_patience(TIMEOUT);
        Ok(client)
    }

    pub fn set_patience(&self, patience: Duration) {
        self.stream.set_read_timeout(Some(patience)).unwrap();
        self.stream.set_write_timeout(Some(patience)).unwrap();
    }

    /// Returns the request's correlation id.
    pub fn send<R: Request>(&mut self, request: &R) -> io::Result<i32> {
        self.send_version(usual_version::<R>(), request)
    }

    pub fn send_version<R: Request>(&mut self, version: i16, request: &R) -> io::Result<i32> {
        self.last_id += 1;
        let frame = encode_request(self.last_id, "test", version, request);
        self.stream.write_all(&frame.to_vec())?;
        Ok(self.last_id)
    }

    /// The next response, which must be the one to request `id`.
    pub fn receive<R: Request>(&mut self, id: i32) -> io::Result<R::Response> {
        self.receive_version::<R>(usual_version::<R>(), id)
    }

    pub fn receive_version<R: Request>(
        &mut self,
        version: i16,
        id: i32,
    ) -> io::Result<R::Response> {
        let (frame, mut budget) = (self.receive_frame()?, usize::MAX);
        let (answered, response) = decode_response::<R>(&frame, version, &mut budget).unwrap();
        assert_eq!(answered, id, "responses come in the order of requests");
        Ok(response)
    }

    /// Without its size prefix.
    pub fn receive_frame(&mut self) -> io::Result<Bytes> {
        let mut size = [0; 4];
        self.stream.read_exact(&mut size)?;
        let mut frame = vec![0; i32::from_be_bytes(size).try_into().unwrap()];
        self.stream.read_exact(&mut frame)?;
        Ok(frame.into())
    }

    pub fn try_call<R: Request>(&mut self, request: &R) -> io::Result<R::Response> {
        let id = self.send(request)?;
        self.receive::<R>(id)
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, request: &R) -> R::Response {
        self.call_version(usual_version::<R>(), request)
    }

    #[track_caller]
    pub fn call_version<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        let id = self.send_version(version, request).unwrap();
        self.receive_version::<R>(version, id).unwrap()
    }

    #[track_caller]
    pub fn assert_closed(&mut self) {
        match self.stream.read(&mut [0]) {
            Ok(0) => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
            other => panic!("the connection is still open: {other:?}"),
        }
    }

    /// With the default replication factor.
    #[track_caller]
    pub fn create_topic(&mut self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let response = self.call(&create_topic_request(name, partitions, -1, settings));
        let topic = &response.topics[0];
        assert_eq!(topic.error_code, ErrorCode::NONE, "{topic:?}");
    }

    /// It does not create the topic.
    #[track_caller]
    pub fn topic(&mut self, name: &str) -> MetadataResponseTopic {
        self.call(&metadata_request(name)).topics.remove(0)
    }

    /// Retries while the broker says to.
    #[track_caller]
    pub fn producer_id(&mut self) -> i64 {
        let request = InitProducerIdRequest {
            transactional_id: None,
            ..Default::default()
        };
        super::eventually("a producer id", || {
            let response = self.call(&request);
            let code = response.error_code;
            assert!(code.is_ok() || code.is_retriable(), "{code}");
            code.is_ok().then_some(response.producer_id)
        })
    }

    /// With `acks=all`. Returns the batch's offset.
    #[track_caller]
    pub fn produce(&mut self, topic: &str, partition: i32, batch: Bytes) -> Result<i64, ErrorCode> {
        appended(&self.call(&produce_request(topic, -1, [(partition, batch)])))[0]
    }

    /// Without waiting for records.
    #[track_caller]
    pub fn fetch(&mut self, topic: &str, partition: i32, offset: i64) -> PartitionData {
        let mut response = self.call(&fetch_request(topic, [(partition, offset)]));
        assert_eq!(response.error_code, ErrorCode::NONE);
        response.responses.remove(0).partitions.remove(0)
    }

    /// The offsets and values from `offset` to the high watermark.
    #[track_caller]
    pub fn read_from(&mut self, topic: &str, partition: i32, mut offset: i64) -> Vec<(i64, Bytes)> {
        let mut all = Vec::new();
        loop {
            let data = self.fetch(topic, partition, offset);
            assert_eq!(data.error_code, ErrorCode::NONE, "{topic}-{partition}");
            if offset >= data.high_watermark {
                return all;
            }
            all.extend(records(&data).into_iter().filter(|(at, _)| *at >= offset));
            let next = all.last().map_or(offset, |(last, _)| last + 1);
            assert!(
                next > offset,
                "{topic}-{partition} gave nothing at {offset}"
            );
            offset = next;
        }
    }

    /// The values of an untrimmed partition, whose offsets must have no gaps.
    #[track_caller]
    pub fn values(&mut self, topic: &str, partition: i32) -> Vec<Bytes> {
        let (offsets, values): (Vec<_>, _) =
            self.read_from(topic, partition, 0).into_iter().unzip();
        assert!(offsets.iter().copied().eq(0..offsets.len() as i64));
        values
    }

    /// `timestamp` may be [`EARLIEST`] or [`LATEST`].
    #[track_caller]
    pub fn offset(
        &mut self,
        topic: &str,
        partition: i32,
        timestamp: i64,
    ) -> Result<i64, ErrorCode> {
        let response = self.call(&list_offsets_request(topic, partition, timestamp));
        let found = &response.topics[0].partitions[0];
        unless_error(found.error_code, found.offset)
    }

    /// From outside the group. Retries while the broker says to.
    #[track_caller]
    pub fn commit(&mut self, group: &str, topic: &str, partition: i32, offset: i64) {
        self.find_coordinator(group);
        let request = commit_request(group, topic, partition, offset);
        super::wait_until("a commit", || {
            let code = self.call(&request).topics[0].partitions[0].error_code;
            assert!(code.is_ok() || code.is_retriable(), "{code}");
            code.is_ok()
        });
    }

    /// -1 if there is none. Retries while the broker says to.
    #[track_caller]
    pub fn committed(&mut self, group: &str, topic: &str, partition: i32) -> i64 {
        let request = committed_request(group, topic, partition);
        super::eventually("a committed offset", || {
            let group = self.call(&request).groups.remove(0);
            let code = group.error_code;
            assert!(code.is_ok() || code.is_retriable(), "{code}");
            code.is_ok()
                .then(|| group.topics[0].partitions[0].committed_offset)
        })
    }

    /// Retries while the broker says to.
    #[track_caller]
    pub fn find_coordinator(&mut self, group: &str) -> Coordinator {
        let request = FindCoordinatorRequest {
            coordinator_keys: vec![group.into()],
            ..Default::default()
        };
        super::eventually("a coordinator", || {
            Some(self.call(&request).coordinators.remove(0))
                .filter(|found| found.error_code.is_ok())
        })
    }
}
