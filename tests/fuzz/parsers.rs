//! The fuzzers' entry point.
#![no_main]

use std::sync::LazyLock;

use ringlane::fuzz::{MOST_HEAP_BYTES, TARGETS};

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    let found = TARGETS.iter().find(|(name, _)| *name == wanted);
    found.expect("FUZZ_TARGET names a target").1
});

// libFuzzer's own limit on allocations works only under a sanitizer.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let heap = allocation_counter::measure(|| TARGET(input));
    assert!(heap.bytes_max < MOST_HEAP_BYTES, "{heap:?}");
});
