//! One initialisation for each key, with no lock held while it runs.
//!
//! Different keys run side by side, and may nest. Keys that wait for each other give an error that
//! names them. A failure lets the next caller try. A forked child keeps the keys that were done, and
//! starts afresh those that were running.
//!
//! It may import `sync` and `os`.
//!
//! ```
//! use unhang::{Deadline, once};
//!
//! let mut loads = 0;
//! for _ in 0..3 {
//!     once::call("kernels", Deadline::Never, || {
//!         loads += 1;
//!         Ok(())
//!     })?;
//! }
//! assert_eq!(loads, 1);
//! # Ok::<(), unhang::Error>(())
//! ```

mod table;

use std::cell::RefCell;
use std::sync::atomic::AtomicBool;

use once_cell::race::OnceBox;

pub use table::Claim;
use table::{Locked, Table};

use crate::os::fork_lock;
use crate::{Deadline, Result};

/// Runs `init` on this thread, unless it has already succeeded for `key`.
///
/// While another thread runs it, this waits until `deadline`. An error or a panic in `init` goes to
/// its own caller only.
pub fn call(
    key: impl AsRef<[u8]>,
    deadline: Deadline,
    init: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if let Some(claim) = begin(key, deadline)? {
        init()?;
        claim.complete();
    }
    Ok(())
}

/// The first half of [`call`]: the right to initialise `key`, or `None` if that has been done.
///
/// ```
/// use unhang::{Deadline, once};
///
/// drop(once::begin("tables", Deadline::Never)?); // given up, so the next caller may try
/// once::begin("tables", Deadline::Never)?.unwrap().complete();
/// assert!(once::begin("tables", Deadline::Never)?.is_none());
/// # Ok::<(), unhang::Error>(())
/// ```
pub fn begin(key: impl AsRef<[u8]>, deadline: Deadline) -> Result<Option<Claim<'static>>> {
    table().begin(key.as_ref(), deadline)
}

/// Frees the memory of a key that is done, so that its next caller initialises it again.
///
/// A key that is unknown is no error. One that is running is [`Invalid`](crate::Status::Invalid).
pub fn forget(key: impl AsRef<[u8]>) -> Result<()> {
    table().forget(key.as_ref())
}

thread_local!(static HELD_FOR_FORK: RefCell<Option<Locked<'static>>> = const { RefCell::new(None) });

/// A child must know which keys are done, so it takes the table over, locked across the fork.
fn table() -> &'static Table {
    static TABLE: OnceBox<Table> = OnceBox::new();
    static WATCHING: AtomicBool = AtomicBool::new(false);

    fn shared() -> &'static Table {
        TABLE.get_or_init(Box::default)
    }
    extern "C" fn lock() {
        let _ = HELD_FOR_FORK.try_with(|held| {
            held.borrow_mut().get_or_insert_with(|| shared().lock());
        });
    }
    extern "C" fn unlock() {
        let _ = HELD_FOR_FORK.try_with(RefCell::take);
    }

    fork_lock::around_fork(&WATCHING, lock, unlock);
    shared()
}

#[cfg(all(test, not(loom)))]
mod tests;
