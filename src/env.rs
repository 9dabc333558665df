//! Environment variables as people type them: blanks are dropped, and an empty one is unset. One
//! that looks like ours and is not is named, once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::os::output;

const PREFIX: &str = "UNHANG_";

/// Each variable that the library reads, less the prefix.
#[rustfmt::skip]
const OURS: &[&str] = &[
    "AGREE", "ALLOW_UNFINALIZED",
    "AUTO", "DEADLINE", "DEADLOCK", "DISABLE", "FAN_OUT", "FINISH_REPORT", "FINISH_TIMEOUT", "GRACE", "INTERFACE",
    "JOB_ID", "JOIN", "LAST_WORDS", "NAME_SENDERS", "NOTICE", "ON_DEADLINE", "PORTS", "PROGRESS", "PROGRESS_LOG_INTERVAL", "PROTECT",
    "ON_ORPHAN", "ON_STARTUP_FAILURE", "SAVE_WHEN_STUCK", "STARTUP_NOTICE",
    "RENDEZVOUS", "REPORT", "SECRET", "STALL_REPORT", "STALL_TIMEOUT", "STOP_SIGNALS", "UNREACHABLE",
];

/// The variable's text, mended if it is not UTF-8.
pub fn variable(name: &str) -> Option<String> {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    if let Some(ours) = name.strip_prefix(PREFIX) {
        debug_assert!(OURS.contains(&ours), "{name} is missing from the list");
        if !HAS_LOOKED.swap(true, Relaxed) {
            let set = std::env::vars_os().filter(|(_, value)| !value.is_empty());
            set.filter_map(|(name, _)| complaint(&name.to_string_lossy()))
                .for_each(|text| output::warn(&text));
        }
    }
    let value = std::env::var_os(name)?;
    let value = value.to_string_lossy();
    let value = value.trim();
    (!value.is_empty()).then(|| value.to_owned())
}

fn complaint(name: &str) -> Option<String> {
    let capitals = name.to_ascii_uppercase();
    let typed = capitals.strip_prefix(PREFIX)?;
    if name == capitals && OURS.contains(&typed) {
        return None;
    }
    let likeness = |ours: &str| {
        strsim::normalized_damerau_levenshtein(typed, ours)
            + f64::from(ours.starts_with(typed) || typed.starts_with(ours)) / 4.0
    };
    let nearest = OURS
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(format!(
        "{} is not a variable of unhang's, and has no effect; the nearest is {PREFIX}{nearest}",
        crate::text::one_line(name)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_variable_is_named_with_the_nearest() {
        for (typed, meant) in [
            ("UNHANG_DEADLNE", "DEADLINE"),
            ("UNHANG_DISABLED", "DISABLE"),
            ("UNHANG_STOP_SIGNAL", "STOP_SIGNALS"),
            ("UNHANG_PROTECT_TIMEOUT", "PROTECT"),
            ("UNHANG_STALL_TIMOUT", "STALL_TIMEOUT"),
            ("unhang_grace", "GRACE"),
        ] {
            let text = complaint(typed).unwrap();
            assert!(
                text.starts_with(typed) && text.ends_with(&format!(" UNHANG_{meant}")),
                "{text}"
            );
        }
        assert_eq!(complaint("UNHANG_GRACE").or(complaint("PATH")), None);
    }
}
