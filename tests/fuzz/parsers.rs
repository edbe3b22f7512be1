//! The fuzzers' entry point.
#![no_main]

use std::sync::LazyLock;

use ringlane::fuzz;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("request") => fuzz::request,
        Ok("batch") => fuzz::batch,
        Ok("peer") => fuzz::peer,
        Ok("journal") => fuzz::journal,
        Ok("segment") => fuzz::segment,
        Ok("checkpoint") => fuzz::checkpoint,
        other => panic!("FUZZ_TARGET is {other:?}"),
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
