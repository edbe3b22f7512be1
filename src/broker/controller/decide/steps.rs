//! Decisions that are too large for one round.

use super::Draft;

/// A decision that goes on from round to round, and ends with a `T`.
///
/// It lives only in the active controller's memory. The next controller starts again from the request, so the
/// image after any step must be safe to stay, and safe to decide the same request on.
#[must_use]
pub struct Steps<T>(Box<Advance<T>>);

type Advance<T> = dyn FnMut(&mut Draft) -> Option<T>;

impl<T: 'static> Steps<T> {
    pub fn done(outcome: T) -> Self {
        let mut outcome = Some(outcome);
        Self(Box::new(move |_| outcome.take()))
    }

    /// One step for each item. Each counts as a visit, so that a round ends even if nothing changes.
    pub fn fold<I: 'static>(
        items: impl IntoIterator<Item = I, IntoIter: 'static>,
        state: T,
        mut step: impl FnMut(&mut Draft, &mut T, I) + 'static,
    ) -> Self {
        let (mut items, mut state) = (items.into_iter().peekable(), Some(state));
        Self(Box::new(move |draft| {
            while let Some(item) = items.next_if(|_| !draft.is_full()) {
                draft.visits += 1;
                step(draft, state.as_mut().expect("it has not ended"), item);
            }
            state.take_if(|_| items.peek().is_none())
        }))
    }

    /// `finish` runs in the round of the last step.
    pub fn then<U>(mut self, finish: impl FnOnce(&mut Draft, T) -> U + 'static) -> Steps<U> {
        let mut finish = Some(finish);
        Steps(Box::new(move |draft| {
            let outcome = self.advance(draft)?;
            Some(finish.take().expect("it ends once")(draft, outcome))
        }))
    }

    pub fn map<U>(self, finish: impl FnOnce(T) -> U + 'static) -> Steps<U> {
        self.then(|_, outcome| finish(outcome))
    }

    /// Takes steps until the draft is full. Must not be called again once it has given the outcome.
    pub fn advance(&mut self, draft: &mut Draft) -> Option<T> {
        self.0(draft)
    }
}

/// Deciding one topic or resource of an admin request takes as long as visiting this many partitions.
const VISITS_PER_ITEM: usize = 32;

impl Draft {
    /// Decides the items of an admin request in turn. With `validate_only`, each sees the effects of the
    /// earlier ones, and all records are discarded.
    pub(super) fn decide_each<I: 'static, R: 'static>(
        &self,
        items: Vec<I>,
        validate_only: bool,
        mut decide: impl FnMut(&mut Self, I) -> R + 'static,
    ) -> Steps<Vec<R>> {
        let mut scratch = validate_only.then(|| Self::new(&self.image, self.context.clone()));
        Steps::fold(items, Vec::new(), move |draft, results, item| {
            draft.visits += VISITS_PER_ITEM;
            results.push(decide(scratch.as_mut().unwrap_or(draft), item));
            let discarded = scratch.as_mut().map_or(0, |it| it.records.drain(..).len());
            draft.visits += discarded * super::VISITS_PER_RECORD;
        })
    }
}
