//! An `MPI_Abort` that is not the guard's own: it is named on every rank, it waits for protected
//! sections, and its code stays the job's status, whichever rank aborts first.

use crate::guard::{self, EXIT_FAILED, Failure};
use crate::os::{output, process};

/// Each is followed by the code, which is how the other ranks learn it.
const CALLED: &str = "the program called MPI_Abort with code ";
const FATAL: &str = "fatal MPI error ";

/// Takes the failure path ahead of an abort. `error` is MPI's text, if MPI itself asks for it.
pub fn aborting(code: i32, error: Option<&str>, may_be_a_symptom: bool) {
    let message = match error {
        Some(error) => format!("{FATAL}{code}: {error}"),
        None => format!("{CALLED}{code}"),
    };
    let failure = Failure {
        exit_status: Some(code as u8).filter(|&status| status != 0),
        is_from_engine: may_be_a_symptom,
        // An abort after a failure is the guard's own, or the program's answer to it.
        is_printed: error.is_none() && guard::failing_since().is_some(),
        ..message.as_str().into()
    };
    if guard::fail(failure).is_err() && error.is_some() {
        output::warn(&message);
    }
    process::flush_stdio();
}

/// The status for the guard's own abort. The first rank to give one sets the job's.
pub fn status() -> i32 {
    let code = guard::outcome().and_then(|outcome| {
        let message = &outcome.cause.message;
        let rest = (message.strip_prefix(CALLED)).or_else(|| message.strip_prefix(FATAL))?;
        rest.split(':').next()?.parse().ok()
    });
    code.unwrap_or(EXIT_FAILED)
}
