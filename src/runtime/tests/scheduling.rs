//! Wake-ups, deadlines and the shares of tasks, on real executor threads.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures_lite::future::yield_now;

use super::{FEATURE_SETS, run_on_executor, run_with};
use crate::executor::start_thread_with;
use crate::*;

/// Returns the number of slices that the task has had.
fn keep_busy(spawn: fn(LocalBoxFuture<'static, ()>)) -> Rc<Cell<u32>> {
    let slices = Rc::new(Cell::new(0));
    let counted = slices.clone();
    spawn(Box::pin(async move {
        loop {
            let mut yielding = std::pin::pin!(yield_if_due());
            if futures::poll!(&mut yielding).is_pending() {
                counted.update(|slices| slices + 1);
                yield_now().await;
            }
        }
    }));
    slices
}

#[test]
fn a_thread_that_never_idles_still_answers_other_threads_and_fires_deadlines() {
    for features in FEATURE_SETS {
        let (sender, questions) = inbox::<(u32, ReplyTo<u32>)>();
        let answer = move || async move {
            keep_busy(spawn);
            keep_busy(spawn_background);
            while let Some((number, reply)) = questions.next().await {
                sleep(Duration::from_micros(50)).await;
                reply.send(number + 1);
            }
        };
        let busy = start_thread_with(features, "busy".into(), None, answer).unwrap();
        run_with(features, move || async move {
            for number in 0..300 {
                assert_eq!(sender.ask(|reply| (number, reply)).await, Some(number + 1));
            }
        });
        busy.join().unwrap();
    }
}

/// No thread has a deadline, so a lost wake-up hangs the test.
#[test]
fn no_wakeup_is_lost_between_threads_that_keep_falling_asleep() {
    for (asking, answering) in FEATURE_SETS
        .iter()
        .flat_map(|&it| FEATURE_SETS.map(|other| (it, other)))
    {
        let (sender, questions) = inbox::<ReplyTo<()>>();
        let (hand_over, handed_over) = std::sync::mpsc::channel::<ReplyTo<()>>();
        std::thread::spawn(move || handed_over.iter().for_each(|reply| reply.send(())));
        let answer = move || async move {
            while let Some(reply) = questions.next().await {
                match fastrand::bool() {
                    true => reply.send(()),
                    false => hand_over.send(reply).unwrap(),
                }
                (0..fastrand::u32(..300)).for_each(|_| std::hint::spin_loop());
            }
        };
        start_thread_with(answering, "answering".into(), None, answer).unwrap();
        run_with(asking, move || async move {
            for _ in 0..5000 {
                let answered = sender.ask(|reply| reply);
                (0..fastrand::u32(..300)).for_each(|_| std::hint::spin_loop());
                assert_eq!(answered.await, Some(()));
            }
        });
    }
}

#[test]
fn a_background_task_gets_fewer_slices_than_a_foreground_one_but_is_never_starved() {
    run_on_executor(|| async {
        let (foreground, background) = (keep_busy(spawn), keep_busy(spawn_background));
        while background.get() < 40 {
            sleep(Duration::from_millis(1)).await;
        }
        assert!(foreground.get() > 2 * background.get());
    });
}

#[test]
fn a_task_that_wakes_itself_as_it_ends_leaves_the_thread_able_to_sleep_and_wake() {
    run_on_executor(|| async {
        let task = || {
            std::future::poll_fn(|context| {
                context.waker().wake_by_ref();
                std::task::Poll::Ready(())
            })
        };
        for _ in 0..3 {
            spawn(task());
            spawn_background(task());
            let deadline = now() + Duration::from_millis(2);
            sleep_until(deadline).await;
            assert!(now() >= deadline);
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
