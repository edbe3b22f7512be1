//! The fuzzers' entry point.
#![no_main]

use std::sync::LazyLock;

use ringlane_broker::fuzz::{TARGETS, Target};

static TARGET: LazyLock<(&str, Target, u64)> = LazyLock::new(|| {
    // The registry refuses a schema at which a library panics. A panic in its own code is still a finding.
let abort = std::panic::take_hook();
std::panic::set_hook(Box::new(move |panic| {
let is_own = panic.location().is_some_and(|it| it.file().contains("src/registry/"));
if is_own || !ringlane_registry::is_panic_contained() {
abort(panic);
}
}));
let wanted = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    let found = TARGETS.iter().find(|(name, ..)| *name == wanted);
    *found.expect("FUZZ_TARGET names a target")
});

// libFuzzer's own limit on allocations works only under a sanitizer.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (_, target, most_heap_bytes) = *TARGET;
    let heap = allocation_counter::measure(|| target(input));
    assert!(heap.bytes_max < most_heap_bytes, "{heap:?}");
});
