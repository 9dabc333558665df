//! Environment variables as people type them: blanks are dropped, and an empty one is unset.

/// The variable's text, mended if it is not UTF-8.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    let value = value.to_string_lossy();
    let value = value.trim();
    (!value.is_empty()).then(|| value.to_owned())
}
