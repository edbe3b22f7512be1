//! The least that this machine needs for a broker's work, for `bench/compare`. Nothing here parses or checks.
//!
//! Each measurement has a server, which prints its port, and a client, which prints its figures as JSON. The two are
//! separate processes, so that their CPU times can be told apart and they can run on different hosts.

use std::env::args;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

const BLOCK: usize = 4096;
const PIECE_BYTES: usize = 256 << 10;
/// A record of 1 KiB with the headers around it, an acknowledgement, and a fetch request.
const RECORD_BYTES: usize = 1100;
const ACKNOWLEDGEMENT_BYTES: usize = 60;
const FETCH_BYTES: usize = 100;

fn main() -> io::Result<()> {
    let words: Vec<String> = args().skip(1).collect();
    let number = |word: &str| word.parse::<u64>().map_err(io::Error::other);
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["floor-server", host] => floor_server(&listen(host)?),
        ["floor-client", address, rate, records] => {
            floor_client(address, number(rate)?, number(records)?)
        }
        ["socket-server", host, streams] => socket_server(&listen(host)?, number(streams)?),
        ["socket-client", address, streams, millis] => {
            socket_client(address, number(streams)?, number(millis)?)
        }
        _ => Err(io::Error::other("bench/compare runs this program")),
    }
}

fn listen(host: &str) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((host, 0))?;
    println!("{}", listener.local_addr()?.port());
    Ok(listener)
}

fn without_delay(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

/// Five blocking calls for all the records that have arrived: receive, overwrite whole blocks, deliver, acknowledge,
/// and read the next fetch. Standard input is a written file, open with `O_DIRECT | O_DSYNC`.
fn floor_server(listener: &TcpListener) -> io::Result<()> {
    let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut producer = without_delay(listener.accept()?.0)?;
    let mut consumer = without_delay(listener.accept()?.0)?;
    let mut memory = vec![1; 4 * PIECE_BYTES + BLOCK];
    let start = memory.as_ptr().align_offset(BLOCK);
    let buffer = &mut memory[start..][..4 * PIECE_BYTES];
    let (size, mut position) = (file.metadata()?.len(), 0);
    loop {
        let count = producer.read(buffer)?;
        if count == 0 {
            return Ok(());
        }
        let blocks = &buffer[..count.next_multiple_of(BLOCK)];
        if position + blocks.len() as u64 > size {
            position = 0;
        }
        file.write_all_at(blocks, position)?;
        position += blocks.len() as u64;
        consumer.write_all(&buffer[..count])?;
        producer.write_all(&[0; ACKNOWLEDGEMENT_BYTES])?;
        if consumer.read(&mut [0; BLOCK])? == 0 {
            return Ok(());
        }
    }
}

/// Sends records at `rate` a second, and times each from its sending until it has been delivered.
fn floor_client(address: &str, rate: u64, records: u64) -> io::Result<()> {
    let mut producer = without_delay(TcpStream::connect(address)?)?;
    let mut consumer = without_delay(TcpStream::connect(address)?)?;
    let (began, mut acknowledgements) = (Instant::now(), producer.try_clone()?);
    let due = move |record: u64| Duration::from_nanos(record * 1_000_000_000 / rate);
    let sending = thread::spawn(move || -> io::Result<Vec<Duration>> {
        let (mut sent, bytes) = (Vec::new(), vec![1; 1000 * RECORD_BYTES]);
        while (sent.len() as u64) < records {
            thread::sleep(due(sent.len() as u64).saturating_sub(began.elapsed()));
            let now = began.elapsed();
            let waiting = (sent.len() as u64..records).take_while(|&record| due(record) <= now);
            let count = waiting.take(1000).count();
            sent.resize(sent.len() + count, now);
            producer.write_all(&bytes[..count * RECORD_BYTES])?;
        }
        Ok(sent)
    });
    let (mut delivered, mut bytes, mut buffer) = (Vec::new(), 0, vec![0; 8 * PIECE_BYTES]);
    thread::spawn(move || io::copy(&mut acknowledgements, &mut io::sink()));
    while (delivered.len() as u64) < records {
        match consumer.read(&mut buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => bytes += count,
        }
        delivered.resize(bytes / RECORD_BYTES, began.elapsed());
        consumer.write_all(&[0; FETCH_BYTES])?;
    }
    let sent = sending.join().expect("the sender does not panic")?;
    let mut micros: Vec<u128> = (delivered.iter().zip(sent))
        .map(|(delivered, sent)| (*delivered - sent).as_micros())
        .collect();
    micros.sort_unstable();
    let (p50, p99) = (micros[micros.len() / 2], micros[micros.len() * 99 / 100]);
    println!(r#"{{"p50": {p50}, "p99": {p99}}}"#);
    Ok(())
}

/// Sends on each stream until the client hangs up.
fn socket_server(listener: &TcpListener, streams: u64) -> io::Result<()> {
    let piece = &vec![1; PIECE_BYTES];
    thread::scope(|scope| {
        for _ in 0..streams {
            let mut stream = listener.accept()?.0;
            scope.spawn(move || while stream.write_all(piece).is_ok() {});
        }
        Ok(())
    })
}

fn socket_client(address: &str, streams: u64, millis: u64) -> io::Result<()> {
    let began = Instant::now();
    let read = || -> io::Result<usize> {
        let (mut stream, mut piece) = (TcpStream::connect(address)?, vec![0; PIECE_BYTES]);
        let mut bytes = 0;
        while began.elapsed() < Duration::from_millis(millis) {
            bytes += stream.read(&mut piece)?;
        }
        Ok(bytes)
    };
    let bytes: io::Result<usize> = thread::scope(|scope| {
        let readers: Vec<_> = (0..streams).map(|_| scope.spawn(read)).collect();
        let join = |reader: thread::ScopedJoinHandle<_>| reader.join().expect("it does not panic");
        readers.into_iter().map(join).sum()
    });
    let (bytes, seconds) = (bytes?, began.elapsed().as_secs_f64());
    println!(r#"{{"bytes": {bytes}, "seconds": {seconds}}}"#);
    Ok(())
}
