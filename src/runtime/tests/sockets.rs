//! Sockets on the ring, against blocking sockets on other threads.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use futures::channel::oneshot;
use futures::future::join_all;

use super::{run_on_executor, run_with_each_feature_set};
use crate::*;

async fn connection() -> (Stream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let accepted = Listener::new(listener).unwrap().accept().await.unwrap();
    (Stream::new(accepted).unwrap(), client)
}

async fn on_another_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, output) = oneshot::channel();
    thread::spawn(move || drop(sender.send(work())));
    output.await.unwrap()
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// Gives up on each send and read now and then, as their callers' timeouts do.
fn impatience() -> Duration {
    Duration::from_micros(fastrand::u64(..200))
}

async fn send_all(stream: &Stream, mut parts: VecDeque<Bytes>) {
    while !parts.is_empty() {
        let sent = timeout(impatience(), stream.send(parts.iter())).await;
        advance_parts(&mut parts, sent.transpose().unwrap().unwrap_or(0));
    }
}

async fn read_to_end(stream: &Stream) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let room = 1 << fastrand::u32(..18);
        bytes.reserve(room);
        let limit = bytes.len() + room;
        let read = timeout(impatience(), stream.read_into(&mut bytes, limit)).await;
        if read.transpose().unwrap() == Some(0) {
            return bytes;
        }
    }
}

#[test]
fn reads_and_sends_that_are_given_up_and_made_again_lose_and_repeat_nothing() {
    run_with_each_feature_set(|| async {
        let (stream, mut echo) = connection().await;
        let bytes = Bytes::from(noise(12 << 20));
        let total = bytes.len() as u64;
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(20));
            std::io::copy(&mut echo.try_clone().unwrap().take(total), &mut echo).unwrap()
        });
        let (mut rest, mut parts) = (bytes.clone(), VecDeque::new());
        while !rest.is_empty() {
            parts.push_back(rest.split_to(rest.len().min(1 << fastrand::u32(..14))));
        }
        let ((), echoed) = futures::join!(send_all(&stream, parts), read_to_end(&stream));
        assert!(echoed == bytes);
    });
}

#[test]
fn sockets_are_read_while_others_hold_every_provided_buffer() {
    run_with_each_feature_set(|| async {
        let mut pairs = join_all((0..100).map(|_| connection())).await;
        for (number, (stream, client)) in pairs.iter_mut().enumerate() {
            let mut bytes = Vec::with_capacity(100);
            let first = stream.read_into(&mut bytes, 100);
            assert!(timeout(Duration::ZERO, first).await.is_none());
            client.write_all(&[number as u8; 100]).unwrap();
            client.shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!(stream.read_into(&mut bytes, 1).await.unwrap(), 1);
        }
        for (number, (stream, _)) in pairs.iter().enumerate() {
            assert_eq!(read_to_end(stream).await, [number as u8; 99]);
        }
    });
}

#[test]
fn dropping_a_stream_closes_its_socket_though_a_read_and_a_send_are_waiting() {
    run_with_each_feature_set(|| async {
        let (stream, mut client) = connection().await;
        let (part, mut bytes) = ([Bytes::from(noise(1 << 20))], Vec::with_capacity(10));
        let pause = Duration::from_millis(50);
        while timeout(pause, stream.send(part.iter())).await.is_some() {}
        assert!(
            timeout(pause, stream.read_into(&mut bytes, 10))
                .await
                .is_none()
        );
        drop(stream);
        on_another_thread(move || client.read_to_end(&mut Vec::new()).unwrap()).await;
    });
}

/// Overwrites its bytes when it is dropped, as the next user of the memory would.
struct Scribbled(Vec<u8>, Arc<AtomicUsize>);

impl AsRef<[u8]> for Scribbled {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Scribbled {
    fn drop(&mut self) {
        std::hint::black_box(&mut self.0).fill(0);
        std::hint::black_box(&self.0);
        self.1.fetch_add(1, SeqCst);
    }
}

#[test]
fn zero_copy_sends_keep_their_bytes_until_the_kernel_is_done() {
    run_on_executor(|| async {
        if !ring::features().is_current() {
            return assert!(!connection().await.0.may_zero_copy().get());
        }
        let (stream, mut client) = connection().await;
        let (dropped, mut sent, mut parts) = (Arc::new(AtomicUsize::new(0)), Vec::new(), 0);
        // The client reads nothing, so the last sends stay in the socket's queue.
        loop {
            stream.may_zero_copy().set(true);
            let part = [Bytes::from_owner(Scribbled(
                noise(64 << 10),
                dropped.clone(),
            ))];
            parts += 1;
            match timeout(Duration::from_millis(200), stream.send(part.iter())).await {
                Some(count) => sent.extend_from_slice(&part[0][..count.unwrap()]),
                None => break,
            }
        }
        assert!(net::pinned_bytes() > 0 && dropped.load(SeqCst) < parts);
        drop(stream);
        let mut received = Vec::new();
        let read = move || client.read_to_end(&mut received).map(|_| received);
        let total = sent.len();
        let read = on_another_thread(read);
        assert!(read.await.unwrap() == sent, "{total} bytes were sent");
        while dropped.load(SeqCst) < parts {
            sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(net::pinned_bytes(), 0);
    });
}

#[test]
fn a_socket_stops_sending_without_a_copy_once_the_kernel_has_copied_anyway() {
    run_on_executor(|| async {
        let (stream, mut client) = connection().await;
        assert!(!stream.may_zero_copy().get(), "loopback always copies");
        stream.may_zero_copy().set(ring::features().is_current());
        let part = Bytes::from(noise(64 << 10));
        send_all(&stream, [part.clone()].into()).await;
        let mut received = vec![0; part.len()];
        let read = move || client.read_exact(&mut received).map(|()| received);
        assert!(on_another_thread(read).await.unwrap() == part);
        while stream.may_zero_copy().get() {
            sleep(Duration::from_millis(1)).await;
        }
    });
}

#[test]
fn a_peer_that_never_reads_cannot_keep_a_dropped_streams_bytes_pinned() {
    run_on_executor(|| async {
        let (stream, _client) = connection().await;
        let (part, pause) = ([Bytes::from(noise(64 << 10))], Duration::from_millis(200));
        loop {
            stream.may_zero_copy().set(ring::features().is_current());
            if timeout(pause, stream.send(part.iter())).await.is_none() {
                break;
            }
        }
        assert_eq!(net::pinned_bytes() > 0, ring::features().is_current());
        drop(stream);
        while net::pinned_bytes() > 0 {
            sleep(pause).await;
        }
    });
}

#[test]
fn a_full_socket_whose_peer_has_shut_down_its_half_is_not_tried_in_a_busy_loop() {
    run_with_each_feature_set(|| async {
        let (stream, client) = connection().await;
        let (part, pause) = ([Bytes::from(noise(1 << 20))], Duration::from_millis(200));
        client.shutdown(std::net::Shutdown::Write).unwrap();
        while timeout(pause, stream.send(part.iter())).await.is_some() {}
        let (mut polls, mut send) = (0, std::pin::pin!(stream.send(part.iter())));
        let counted = std::future::poll_fn(|context| {
            polls += 1;
            send.as_mut().poll(context)
        });
        timeout(pause, counted).await;
        assert!(polls < 100, "{polls}");
    });
}

#[test]
fn bytes_that_arrived_while_the_thread_was_held_are_read_before_their_timeouts_fire() {
    run_with_each_feature_set(|| async {
        let (mut outcomes, mut clients) = (Vec::new(), Vec::new());
        for _ in 0..250 {
            let ((stream, client), (reply, outcome)) = (connection().await, reply_channel());
            let mut bytes = Vec::with_capacity(1);
            spawn(async move {
                let read = timeout(Duration::from_secs(1), stream.read_into(&mut bytes, 1));
                reply.send(read.await.is_some());
            });
            outcomes.push(outcome);
            clients.push(client);
        }
        sleep(Duration::from_millis(10)).await;
        // In reverse, so that the first timeout belongs to the last completion.
        (clients.iter_mut().rev()).for_each(|client| client.write_all(&[1]).unwrap());
        thread::sleep(Duration::from_millis(1100));
        assert_eq!(join_all(outcomes).await, [Some(true); 250]);
    });
}
