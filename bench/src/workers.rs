//! The worker threads of a run, each with its share of the producers and consumers.

use std::rc::Rc;
use std::sync::Arc;

use ringlane_client::{Client, ClientConfig, Fetcher, Offsets, Producer, ProducerOptions};
use ringlane_protocol::batch::Compression;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::{JoinSet, LocalSet};

use super::run::Run;
use super::schedule::Schedule;
use super::writer::Writer;
use super::{Error, reader, transactional_writer};

pub struct Workers {
    count: usize,
    /// Each thread reports twice: that it has connected, and that it has written everything. Or it reports an
    /// error.
    reports: mpsc::UnboundedReceiver<Result<(), Error>>,
    /// Set to start the run. Dropping this sender ends the threads.
    start: watch::Sender<bool>,
}

struct Worker {
    index: usize,
    count: usize,
    run: Arc<Run>,
    reports: mpsc::UnboundedSender<Result<(), Error>>,
}

impl Workers {
    /// Returns once every client has connected, with the run under way.
    pub async fn start(config: ClientConfig, run: &Arc<Run>) -> Result<Self, Error> {
        let ((report_sender, reports), (start, start_signal)) =
            (mpsc::unbounded_channel(), watch::channel(false));
        let workload = &run.workload;
        let count = workload
            .threads
            .min(workload.producers + workload.consumers * workload.groups);
        for index in 0..count {
            let worker = Worker {
                index,
                count,
                run: run.clone(),
                reports: report_sender.clone(),
            };
            let (config, start_signal) = (config.clone(), start_signal.clone());
            let mut builder = tokio::runtime::Builder::new_current_thread();
            let runtime = builder.enable_all().build().map_err(Error::Thread)?;
            let work = move || {
                LocalSet::new().block_on(&runtime, worker.work_until_stopped(config, start_signal))
            };
            std::thread::Builder::new()
                .spawn(work)
                .map_err(Error::Thread)?;
        }
        let mut workers = Self {
            count,
            reports,
            start,
        };
        workers.all_done().await?;
        workers.start.send_replace(true);
        Ok(workers)
    }

    /// Waits until everything has been written.
    pub async fn all_done(&mut self) -> Result<(), Error> {
        for _ in 0..self.count {
            self.reports.recv().await.expect("a thread panicked")?;
        }
        Ok(())
    }

    /// Waits for a consumer to fail, which is the only report that can follow [`Self::all_done`].
    pub async fn failure(&mut self) -> Result<(), Error> {
        self.reports.recv().await.expect("a thread panicked")
    }
}

impl Worker {
    async fn work_until_stopped(
        self,
        config: ClientConfig,
        mut start_signal: watch::Receiver<bool>,
    ) {
        tokio::select! {
            Err(error) = self.work(config, start_signal.clone()) => drop(self.reports.send(Err(error))),
            _ = start_signal.wait_for(|_| false) => {}
        }
    }

    async fn work(
        &self,
        config: ClientConfig,
        mut start_signal: watch::Receiver<bool>,
    ) -> Result<(), Error> {
        let client = Client::connect(config).await?;
        let (producers, fetchers) = (
            self.producers(&client).await?,
            self.fetchers(&client).await?,
        );
        let _ = self.reports.send(Ok(()));
        if start_signal.wait_for(|start| *start).await.is_err() {
            return Ok(());
        }

        let (mut readers, mut writers) = (JoinSet::new(), JoinSet::new());
        for (group, fetcher) in fetchers {
            let run = self.run.clone();
            readers.spawn_local(async move { reader::read(fetcher, group, &run).await });
        }
        let turn = Rc::new(Mutex::new(()));
        for (index, producer) in producers {
            let (run, turn) = (self.run.clone(), turn.clone());
            let schedule = Schedule::new(&run.workload, index as u64);
            writers.spawn_local(async move {
                match run.workload.transaction_size {
                    Some(size) => {
                        transactional_writer::transact(producer, schedule, size, &run).await
                    }
                    None => Writer::new(producer, schedule, &run).run(&run, &turn).await,
                }
            });
        }
        let write = async {
            while let Some(outcome) = writers.join_next().await {
                outcome.expect("a producer panicked")?;
            }
            let _ = self.reports.send(Ok(()));
            std::future::pending().await
        };
        tokio::select! {
            outcome = write => outcome,
            Some(outcome) = readers.join_next() => outcome.expect("a consumer panicked"),
        }
    }

    async fn producers(&self, client: &Client) -> Result<Vec<(usize, Producer)>, Error> {
        let Run {
            workload, topic, ..
        } = &*self.run;
        let options = ProducerOptions {
            acks: workload.acks,
            compression: Compression::None,
            batch_bytes: workload.batch_bytes,
        };
        let mut producers = Vec::new();
        for index in (self.index..workload.producers).step_by(self.count) {
            let id = format!("{}-bench-{index}", topic.name);
            let producer = match workload.transaction_size {
                Some(_) => {
                    Producer::open_transactional(client, topic.clone(), options, &id).await?
                }
                None => Producer::open(client, topic.clone(), options).await?,
            };
            producers.push((index, producer));
        }
        Ok(producers)
    }

    /// This thread's fetchers, each with the index of its group. Fetchers are dealt out to the threads after
    /// the producers.
    async fn fetchers(&self, client: &Client) -> Result<Vec<(usize, Fetcher)>, Error> {
        let Run {
            workload, starts, ..
        } = &*self.run;
        let in_group = workload.consumers.min(starts.len());
        let is_ours = |index: &usize| (workload.producers + index) % self.count == self.index;
        let mut fetchers = Vec::new();
        for index in (0..workload.groups * in_group).filter(is_ours) {
            let share = starts.iter().skip(index % in_group).step_by(in_group);
            let share: Offsets = share
                .map(|(partition, &offset)| (partition.clone(), offset))
                .collect();
            let fetcher =
                Fetcher::open_isolated(client, &share, workload.transaction_size.is_some());
            fetchers.push((index / in_group, fetcher.await?));
        }
        Ok(fetchers)
    }
}
