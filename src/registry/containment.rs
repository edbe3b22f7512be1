//! Turns a panic of a parser into an error. The libraries panic at some malformed schemas, and input must not end a broker.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// How such an error starts.
pub(crate) const PARSER_FAILED: &str = "the parser failed on it";

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// For a panic hook, which must then let the panic unwind.
pub fn is_panic_contained() -> bool {
    IS_CONTAINED.get()
}

/// `work` must change nothing that outlives it, but for output that an error discards.
pub(crate) fn contained<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    let was_contained = IS_CONTAINED.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(was_contained);
    outcome.unwrap_or_else(|panic| {
        let cause = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(format!("{PARSER_FAILED}: {}", cause.unwrap_or_default()))
    })
}
