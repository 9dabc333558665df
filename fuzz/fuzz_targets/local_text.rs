//! Any bytes in /proc, in a cgroup's files or on the status socket are read without a panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unhang::fuzzing::read_as_local_text(bytes));
