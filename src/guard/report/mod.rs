//! Causes and stalls in words and in JSON. Every function is pure, and writes nothing itself.
//!
//! It may import `config`.

pub mod cause;
pub mod documents;
pub mod whereabouts;

use std::time::Duration;

/// "0.5 s", or "300 s".
pub fn in_seconds(span: Duration) -> String {
    match span.as_secs_f64() {
        seconds @ ..10.0 => format!("{} s", (seconds * 100.0).round() / 100.0),
        seconds => format!("{seconds:.0} s"),
    }
}
