//! Any value in a variable of the guard's gives its limits, or an error that names the variable.

#![no_main]

const NAMES: [&str; 4] = [
    "UNHANG_DEADLOCK",
    "UNHANG_LAST_WORDS",
    "UNHANG_ON_ORPHAN",
    "UNHANG_SAVE_WHEN_STUCK",
];

libfuzzer_sys::fuzz_target!(|text: &str| {
    for name in NAMES {
        // SAFETY: no other thread reads the environment.
        unsafe { std::env::set_var(name, text.replace('\0', "")) };
        if let Err(error) = unhang::fuzzing::read_limits() {
            assert!(error.message().contains(name), "{error}");
            assert!(!error.message().contains(char::is_control), "{error:?}");
        }
        // SAFETY: as above.
        unsafe { std::env::remove_var(name) };
    }
});
