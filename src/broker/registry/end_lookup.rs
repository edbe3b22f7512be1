//! Lets requests that arrive together share one look-up of the topic's end.

use std::cell::{Cell, RefCell};

use ringlane_runtime::Gate;

type End = Result<i64, String>;

#[derive(Default)]
pub(super) struct EndLookup {
    turn: Gate,
    begun: Cell<u64>,
    /// With its number among those that were begun.
    last: RefCell<Option<(u64, End)>>,
}

impl EndLookup {
    /// The answer of a look-up that began after this call did. An earlier one could miss an acknowledged change.
    ///
    /// It takes as long as two look-ups at most. No caller's deadline cuts one short, since others wait for it.
    pub async fn get(&self, look_up: impl Future<Output = End>) -> End {
        let before = self.begun.get();
        let _turn = self.turn.enter().await;
        if let Some((_, end)) = self.last.borrow().as_ref().filter(|it| it.0 > before) {
            return end.clone();
        }
        self.begun.update(|it| it + 1);
        let end = look_up.await;
        self.last.replace(Some((self.begun.get(), end.clone())));
        end
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::join_all;
    use ringlane_runtime::{now, sim, sleep};

    use super::*;

    #[test]
    fn callers_share_a_lookup_but_never_one_that_began_before_they_came() {
        sim::run(0, async {
            let (lookup, start, count) = (EndLookup::default(), now(), Cell::new(0));
            // The topic grows by one offset each millisecond, and an answer takes ten.
            let ask = async |at_ms: u64| {
                sleep(Duration::from_millis(at_ms)).await;
                let look_up = async {
                    count.update(|it| it + 1);
                    let end = (now() - start).as_millis() as i64;
                    sleep(Duration::from_millis(10)).await;
                    Ok(end)
                };
                let end = lookup.get(look_up).await;
                assert!(end.unwrap() >= at_ms as i64);
                assert!(now() - start <= Duration::from_millis(at_ms + 21));
            };
            join_all((0..100).map(ask)).await;
            assert!(count.get() <= 12, "{count:?}");
        });
    }
}
