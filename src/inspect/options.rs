//! How much a snapshot holds, and how long it may take.

use std::time::Duration;

/// What to put in a snapshot. The default is what a person wants to read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// Whose native frames to give.
    pub native: Native,
    /// Whether to look up native frames' functions and lines, which reads files.
    pub symbols: bool,
    /// The most threads. The main thread is kept first, then busy ones, then Python's.
    pub max_threads: usize,
    /// The most frames of one thread. The middle of a deeper stack is cut.
    pub max_frames: usize,
    /// The longest wait, as a file may be on a dead server. What is known by then is given.
    pub timeout: Duration,
}

/// Whose native frames to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Native {
    /// Nobody's. This is the cheapest, and is for sampling.
    None,
    /// Those of sleeping threads, which are not touched.
    Sleeping,
    /// Those of running threads too, which are sent a signal. One that has just entered `poll` or
    /// `nanosleep` may return early, so this is only for a person who asks for it.
    All,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            native: Native::Sleeping,
            symbols: true,
            max_threads: 512,
            max_frames: 128,
            timeout: Duration::from_millis(700),
        }
    }
}
