//! Any answers from the engine's store at start-up give one line of text, or an error.

#![no_main]

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (client, mut store) = UnixStream::pair().unwrap();
    // Every piece but the last is a value with a true header, as a fuzzer would seldom guess one.
    let mut pieces: Vec<_> = bytes.split(|&byte| byte == 0xfe).collect();
    let mut answers = pieces.pop().unwrap().to_vec();
    for value in pieces.into_iter().rev() {
        answers = [
            &[0],
            &(value.len() as u64).to_ne_bytes()[..],
            value,
            &answers,
        ]
        .concat();
    }
    store.write_all(&answers).unwrap();
    store.shutdown(Shutdown::Write).unwrap();
    if let Ok(words) = unhang::fuzzing::visit_store(client, bytes.len().is_multiple_of(2)) {
        assert!(!words.contains(char::is_control), "{words:?}");
    }
});
