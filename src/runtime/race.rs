//! Waiting for the first of two things.

use std::pin::pin;

use futures::future::select;

/// The output of whichever ends first. The other is dropped.
pub async fn race<T>(one: impl Future<Output = T>, other: impl Future<Output = T>) -> T {
    select(pin!(one), pin!(other)).await.factor_first().0
}
