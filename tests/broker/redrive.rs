//! `ringlane group redrive` sends each dead letter once, wherever its runs are cut short.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ringlane_protocol::batch::{BatchBuilder, Header, Producer};
use ringlane_protocol::{ApiKey, dead_letter};

use crate::support::*;

/// Passes requests on until `writes_left` produces and commits have gone. It then drops all connections,
/// so that the last write takes effect and is never answered.
fn relay(
    mut client: TcpStream,
    broker: SocketAddr,
    writes_left: &AtomicI32,
) -> std::io::Result<()> {
    let mut upstream = TcpStream::connect(broker)?;
    let read_frame = |stream: &mut TcpStream| {
        let mut size = [0; 4];
        stream.read_exact(&mut size)?;
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        stream
            .read_exact(&mut frame)
            .map(|()| [&size[..], &frame].concat())
    };
    while writes_left.load(SeqCst) > 0 {
        let request = read_frame(&mut client)?;
        let api = ApiKey::from_code(i16::from_be_bytes([request[4], request[5]]));
        let is_write = matches!(api, Some(ApiKey::Produce | ApiKey::OffsetCommit));
        upstream.write_all(&request)?;
        let response = read_frame(&mut upstream)?;
        if writes_left.fetch_sub(is_write.into(), SeqCst) > is_write.into() {
            client.write_all(&response)?;
        }
    }
    client.shutdown(Shutdown::Both)
}

#[test]
fn runs_that_are_cut_short_after_any_write_send_each_letter_once() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let session = Session::at(proxy.local_addr().unwrap());
    let advertise = format!("--advertise={}", proxy.local_addr().unwrap());
    let broker = Broker::started(&[
        "--shards=1",
        "--set=offsets.topic.num.partitions=1",
        &advertise,
    ]);
    let (address, writes_left) = (broker.address(), Arc::new(AtomicI32::new(0)));
    let shared = writes_left.clone();
    thread::spawn(move || {
        for client in proxy.incoming().flatten() {
            let writes_left = shared.clone();
            thread::spawn(move || relay(client, address, &writes_left));
        }
    });

    let mut client = broker.client();
    client.create_topic("letters", 1, &[]);
    // A whole run makes 13 writes: the oversized letter has its batch halved.
    for cut_after in 1..=12 {
        let name = format!("g{cut_after}");
        client.create_topic(&name, 2, &[("max.message.bytes", "1000")]);
        let mut builder = BatchBuilder::default();
        for (partition, value) in [
            ("1", "a"),
            ("0", "b"),
            ("1", "c"),
            ("0", &"x".repeat(2000)),
            ("0", "d"),
        ] {
            let headers = [
                (dead_letter::GROUP, &*name),
                (dead_letter::TOPIC, &name),
                (dead_letter::PARTITION, partition),
                (dead_letter::OFFSET, "0"),
            ]
            .map(|(key, value)| Header {
                key: key.as_bytes(),
                value: Some(value.as_bytes()),
            });
            builder.push(
                ringlane_client::timestamp_now(),
                None,
                Some(value.as_bytes()),
                &headers,
            );
        }
        client
            .produce("letters", 0, builder.finish(Producer::NONE))
            .unwrap();

        let words = format!("group redrive {name} --topic letters");
        for writes in [cut_after, 1] {
            writes_left.store(writes, SeqCst);
            let cut = session.pipe(&format!("{words} --timeout 400ms"), "");
            assert!(cut.is_err(), "{cut:?}");
        }
        writes_left.store(i32::MAX, SeqCst);
        session.run(&words);
        assert_eq!(session.run(&words), "Sent back 0 dead letters\n");
        let sent = [0, 1].map(|partition| client.values(&name, partition));
        assert_eq!(
            sent,
            [["b", "d"], ["a", "c"]],
            "cut after {cut_after} writes"
        );
    }
}
