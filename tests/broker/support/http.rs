//! Reading the admin listener.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::TIMEOUT;

pub struct Page {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub fn exchange(address: SocketAddr, request: &[u8]) -> io::Result<Page> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(request)?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let parse = || {
        let (head, body) = text.split_once("\r\n\r\n")?;
        Some(Page {
            status: head.split(' ').nth(1)?.parse().ok()?,
            head: head.into(),
            body: body.into(),
        })
    };
    parse().ok_or_else(|| io::Error::other(format!("not HTTP: {text:?}")))
}

/// Each sample of `/metrics`, by its name and labels as they are written.
pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let sample = |line: &str| {
            let (series, value) = line.rsplit_once(' ').expect("a sample has a value");
            (series.into(), value.parse().expect("a value is a number"))
        };
        let samples = text.lines().filter(|line| !line.starts_with('#'));
        Self(samples.map(sample).collect())
    }

    /// The total over all shards and labels. It fails if there is no sample.
    #[track_caller]
    pub fn sum(&self, name: &str) -> f64 {
        self.sum_with(name, "")
    }

    /// The total of the samples whose labels contain `label`. It fails if there is none.
    #[track_caller]
    pub fn sum_with(&self, name: &str, label: &str) -> f64 {
        match self.try_sum_with(name, label) {
            Some(total) => total,
            None => panic!("/metrics has no sample of {name} with {label:?}"),
        }
    }

    /// For a series that appears only with its first event.
    pub fn try_sum_with(&self, name: &str, label: &str) -> Option<f64> {
        let matches = |series: &str| {
            let (found, labels) = series.split_once('{').unwrap_or((series, ""));
            found == name && labels.contains(label)
        };
        let samples = self.0.iter().filter(|(series, _)| matches(series));
        samples.map(|(_, value)| *value).reduce(|a, b| a + b)
    }
}
