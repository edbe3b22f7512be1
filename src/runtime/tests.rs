//! Each of glommio's traps, on real executor threads. A regression shows as a hang, not as slowness.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use super::*;

fn run_on_executor<F: Future<Output = ()> + 'static>(test: impl FnOnce() -> F + Send + 'static) {
    let (finished, done) = mpsc::channel();
    let main = move || async move {
        test().await;
        finished.send(()).unwrap();
    };
    start_thread("test".into(), None, main).unwrap();
    done.recv_timeout(Duration::from_secs(120))
        .expect("the test hung or panicked");
}

fn keep_busy(stop: Rc<Cell<bool>>, spawn: fn(futures::future::LocalBoxFuture<'static, ()>)) {
    spawn(Box::pin(async move {
        while !stop.get() {
            breathe().await;
        }
    }));
}

#[test]
fn a_thread_that_never_idles_still_answers_other_threads_and_fires_deadlines() {
    let (postbox, questions) = inbox::<(u32, ReplyTo<u32>)>();
    let answer = move || async move {
        let stop = Rc::new(Cell::new(false));
        keep_busy(stop.clone(), spawn);
        keep_busy(stop.clone(), spawn_background);
        while let Some((number, reply)) = questions.next().await {
            sleep(Duration::from_micros(50)).await;
            reply.send(number + 1);
        }
        stop.set(true);
    };
    start_thread("busy".into(), None, answer).unwrap();
    // More round trips than the watchdog could rescue before the test gives up.
    run_on_executor(move || async move {
        for number in 0..300 {
            assert_eq!(postbox.ask(|reply| (number, reply)).await, Some(number + 1));
        }
    });
}

#[test]
fn a_dropped_question_resolves_to_none_and_a_dropped_sleep_leaves_no_deadline() {
    run_on_executor(|| async {
        let (reply, awaited) = reply_channel::<u8>();
        std::thread::spawn(move || drop(reply));
        assert_eq!(timeout(Duration::MAX, awaited).await, Some(None));
        assert_eq!(timer::next_deadline(), None);
    });
}

#[test]
fn the_real_disk_writes_more_buffers_than_one_call_takes_and_stops_reading_at_the_end() {
    run_on_executor(|| async {
        let directory = tempfile::tempdir().unwrap();
        let disk = DirectDisk::new(
            directory.path(),
            &std::fs::File::open(directory.path()).unwrap(),
        )
        .unwrap();
        let path = directory.path().join("file");
        let file = disk.open(&path, Open::OrCreate).await.unwrap();
        let blocks: Vec<_> = (0..1500)
            .map(|index| AlignedBuf::padded(&[index as u8; BLOCK]).freeze())
            .collect();
        file.write(0, blocks.clone(), Flush::Now).await.unwrap();
        let read = file
            .read(0, 2000 * BLOCK, AlignedBuf::with_capacity(2000 * BLOCK))
            .await
            .unwrap();
        assert!(*read == blocks.concat());
        disk.remove_file(&path).await.unwrap();
        let error = disk.open(&path, Open::Existing).await.err().unwrap();
        assert!(error.to_string().contains("file"), "{error}");
    });
}

#[test]
fn a_small_request_passes_a_huge_one_and_a_waiter_that_gives_up_blocks_nobody() {
    sim::run(1, async {
        let budget = Budget::new(1 << 20);
        let held = budget.reserve(900 << 10).await;
        let mut huge = Box::pin(budget.reserve(1 << 20));
        assert!(futures::poll!(&mut huge).is_pending());
        assert!(held.is_wanted());
        drop(budget.reserve(1024).await);
        drop(huge);
        assert!(!held.is_wanted());
        drop(held);
        assert_eq!(budget.reserve(5 << 20).await.bytes(), 5 << 20);
        assert_eq!(budget.used(), 0);
    });
}
