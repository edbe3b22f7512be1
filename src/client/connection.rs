//! One connection to one broker: version negotiation, and pipelined requests with deadlines.
//!
//! Every wait can be cancelled and taken up again. After an error the connection must be dropped.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::time::{Instant, Sleep};

use super::error::check;
use super::login::{Socket, blame_tls};
use super::{Error, Result, Security};
use ringlane_protocol::messages::ApiVersionsRequest;
use ringlane_protocol::{ApiKey, Request, decode_response, encode_request};

const CLIENT_NAME: &str = "ringlane";
/// Above any real response, and below what the first bytes of HTTP or TLS read as.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const TLS_ALERT: &[u8] = &[21, 3];
/// Room for most responses to arrive in one read.
const READ_BYTES: usize = 16 << 10;
const SLICES_PER_WRITE: usize = 128;

pub struct Connection {
    stream: Box<dyn Socket>,
    /// A little before the broker will want another login.
    expires: Option<Instant>,
    address: String,
    timeout: Duration,
    /// The newest version of each API that both sides know.
    versions: HashMap<ApiKey, i16>,
    outbox: VecDeque<Bytes>,
    inbox: BytesMut,
    awaited: VecDeque<Awaited>,
    last_correlation_id: i32,
    /// When writing counts as stalled, if no response is awaited.
    write_deadline: Instant,
    /// Moved only when it rings early or would ring late, so most requests leave it alone.
    alarm: Pin<Box<Sleep>>,
}

struct Awaited {
    correlation_id: i32,
    version: i16,
    deadline: Instant,
}

/// The newest version that this client fills in correctly, where the codec knows a newer one.
fn newest_version(api: ApiKey) -> i16 {
    match api {
        // Version 10 names topics by id, which the offsets of a deleted topic no longer have.
        ApiKey::OffsetCommit | ApiKey::OffsetFetch => 9,
        _ => *api.versions().end(),
    }
}

impl Connection {
    pub async fn open(address: &str, timeout: Duration, security: &Security) -> Result<Self> {
        let connect = async { tokio::time::timeout(timeout, security.connect(address)).await? };
        let unreached = |address, cause| Error::Connect { address, cause };
        let stream = connect
            .await
            .map_err(|cause| blame_tls(address, cause, unreached))?;
        let mut connection = Self {
            stream,
            expires: None,
            address: address.to_owned(),
            timeout,
            // Every broker answers version 0, and later ones add nothing that is used here.
            versions: HashMap::from([(ApiKey::ApiVersions, 0)]),
            outbox: VecDeque::new(),
            inbox: BytesMut::new(),
            awaited: VecDeque::new(),
            last_correlation_id: 0,
            write_deadline: Instant::now() + timeout,
            alarm: Box::pin(tokio::time::sleep(timeout)),
        };
        let response = connection.call(&ApiVersionsRequest::default()).await?;
        check(response.error_code, None, || address.to_owned())?;
        for offered in response.api_keys {
            if let Some(api) = ApiKey::from_code(offered.api_key) {
                let version = offered.max_version.min(newest_version(api));
                if version >= offered.min_version.max(*api.versions().start()) {
                    connection.versions.insert(api, version);
                }
            }
        }
        if let Some(login) = &security.login {
            let (start, lifetime) = (
                Instant::now(),
                login.perform(&mut connection, address).await?,
            );
            connection.expires = lifetime.and_then(|lifetime| start.checked_add(lifetime / 10 * 8));
        }
        Ok(connection)
    }

    pub fn is_expiring(&self) -> bool {
        self.expires.is_some_and(|at| at <= Instant::now())
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.enqueue(request, Duration::ZERO)?;
        std::future::poll_fn(|context| self.poll_response::<R>(context)).await
    }

    /// Queues a request that the broker may hold for `wait` before it counts as late.
    pub fn enqueue<R: Request>(&mut self, request: &R, wait: Duration) -> Result<()> {
        let version = self.enqueue_unanswered(request)?;
        self.awaited.push_back(Awaited {
            correlation_id: self.last_correlation_id,
            version,
            deadline: self.write_deadline + wait,
        });
        Ok(())
    }

    /// Queues a request that gets no response, and returns the version used.
    pub fn enqueue_unanswered<R: Request>(&mut self, request: &R) -> Result<i16> {
        let unlisted = R::KEY.is_for_commands().then_some(0);
        let Some(version) = self.versions.get(&R::KEY).copied().or(unlisted) else {
            return Err(Error::Unsupported {
                address: self.address.clone(),
                api: R::KEY,
            });
        };
        self.last_correlation_id = self.last_correlation_id.wrapping_add(1);
        self.write_deadline = Instant::now() + self.timeout;
        let frame = encode_request(self.last_correlation_id, CLIENT_NAME, version, request);
        self.outbox.extend(frame.into_parts());
        Ok(version)
    }

    /// Ready once the socket has taken all that is queued.
    pub fn poll_flush(&mut self, context: &mut Context) -> Poll<Result<()>> {
        while !self.outbox.is_empty() {
            let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE];
            for (slice, part) in slices.iter_mut().zip(&self.outbox) {
                *slice = IoSlice::new(part);
            }
            let slices = &slices[..self.outbox.len().min(SLICES_PER_WRITE)];
            let Poll::Ready(written) =
                Pin::new(&mut self.stream).poll_write_vectored(context, slices)
            else {
                return self.poll_deadline(context).map(Err);
            };
            let mut written = written.map_err(|cause| self.disconnected(cause))?;
            while let Some(part) = self.outbox.pop_front_if(|part| part.len() <= written) {
                written -= part.len();
            }
            if let Some(part) = self.outbox.front_mut() {
                part.advance(written);
            }
        }
        // TLS keeps what the socket had no room for.
        match Pin::new(&mut self.stream).poll_flush(context) {
            Poll::Ready(flushed) => Poll::Ready(flushed.map_err(|cause| self.disconnected(cause))),
            Poll::Pending => self.poll_deadline(context).map(Err),
        }
    }

    /// Writes what is queued, and reads the response to the oldest request, which is an `R`.
    pub fn poll_response<R: Request>(
        &mut self,
        context: &mut Context,
    ) -> Poll<Result<R::Response>> {
        if let Poll::Ready(flushed) = self.poll_flush(context) {
            flushed?;
        }
        let Poll::Ready(frame) = self.poll_frame(context)? else {
            return self.poll_deadline(context).map(Err);
        };
        let awaited = self
            .awaited
            .pop_front()
            .expect("a response is polled for after its request");
        Poll::Ready(
            match decode_response::<R>(&frame, awaited.version, &mut { MAX_RESPONSE_BYTES }) {
                Ok((id, response)) if id == awaited.correlation_id => Ok(response),
                Ok(_) => Err(self.not_kafka("it answered a request that was not sent")),
                Err(cause) => Err(self.not_kafka(cause)),
            },
        )
    }

    fn poll_frame(&mut self, context: &mut Context) -> Poll<Result<Bytes>> {
        loop {
            let mut missing = READ_BYTES;
            if let Some((prefix, body)) = self.inbox.split_first_chunk() {
                let size = u32::from_be_bytes(*prefix) as usize;
                if prefix.starts_with(TLS_ALERT) {
                    return Poll::Ready(Err(self.not_kafka("it speaks TLS; see --tls-ca")));
                } else if size > MAX_RESPONSE_BYTES {
                    let cause = format!("it announced a response of {size} bytes");
                    return Poll::Ready(Err(self.not_kafka(cause)));
                }
                if size <= body.len() {
                    self.inbox.advance(size_of::<u32>());
                    return Poll::Ready(Ok(self.inbox.split_to(size).freeze()));
                }
                missing = size - body.len();
            }
            self.inbox.reserve(missing);
            let read = ready!(pin!(self.stream.read_buf(&mut self.inbox)).poll(context));
            if read.map_err(|cause| self.disconnected(cause))? == 0 {
                return Poll::Ready(Err(
                    self.disconnected(io::Error::other("the broker closed it"))
                ));
            }
        }
    }

    fn poll_deadline(&mut self, context: &mut Context) -> Poll<Error> {
        let deadline = self
            .awaited
            .front()
            .map_or(self.write_deadline, |oldest| oldest.deadline);
        loop {
            if self.alarm.deadline() <= deadline {
                ready!(self.alarm.as_mut().poll(context));
            }
            if self.alarm.deadline() == deadline {
                let address = self.address.clone();
                return Poll::Ready(Error::TimedOut {
                    address,
                    waited: self.timeout,
                });
            }
            self.alarm.as_mut().reset(deadline);
        }
    }

    fn disconnected(&self, cause: io::Error) -> Error {
        blame_tls(&self.address, cause, |address, cause| Error::Disconnected {
            address,
            cause,
        })
    }

    fn not_kafka(&self, cause: impl ToString) -> Error {
        Error::Protocol {
            address: self.address.clone(),
            cause: cause.to_string(),
        }
    }
}
