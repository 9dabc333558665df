//! Any values in the launchers' variables give a sound rank, or an error that names a variable.

#![no_main]

use std::cell::RefCell;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Each variable that is asked for takes the next value, so every family can be reached.
    let (values, asked) = (RefCell::new(text.split(',')), RefCell::new(Vec::new()));
    let detected = unhang::rank::detect_from(|name| {
        asked.borrow_mut().push(name.to_owned());
        values.borrow_mut().next().map(str::to_owned)
    });
    match detected {
        Ok(found) => assert!(
            found.world_size.is_none_or(|size| found.rank < size)
                && i32::try_from(found.rank).is_ok()
        ),
        Err(error) => {
            assert!(
                asked
                    .borrow()
                    .iter()
                    .any(|name| error.message().contains(name)),
                "{error}"
            );
            assert!(!error.message().contains(char::is_control), "{error:?}");
        }
    }
});
