//! The calls that `unhang/mpi.h` lends of a program's MPI, as the core's engine.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Arc, Mutex};

use super::context::{Callback, Context, Hook, Notice, notify, unhang_context_fn, unhang_hook_fn};
use super::guard_options::UNHANG_CARD_CAPACITY;
use super::keep::unhang_keep_until_exit;
use super::pointers::{self, SizedStruct};
use super::status::{UNHANG_OK, UNHANG_TIMEOUT, unhang_status};
use crate::mpi::{Engine, NAME_CAPACITY, Place};
use crate::sync::plain::lock;
use crate::{Error, Result};

/// A text of MPI's name service fits in this many bytes with its NUL.
pub const UNHANG_MPI_NAME_CAPACITY: usize = 256;

/// cbindgen:ignore
const _: () = assert!(UNHANG_MPI_NAME_CAPACITY == NAME_CAPACITY);

/// One communicator of the caller's MPI. `unhang/mpi.h` fills it. Every function is needed, returns
/// MPI's errors, and but for `is_finalized` runs only on the thread that entered the guard.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_mpi_engine {
    /// `sizeof(unhang_mpi_engine)`.
    pub size: usize,
    /// This process's rank in the communicator.
    pub rank: i32,
    /// The size of `MPI_COMM_WORLD`.
    pub world_size: i32,
    /// Each member's rank in `MPI_COMM_WORLD`, or a negative number if it has none.
    pub members: *const i32,
    /// How many of them there are.
    pub member_count: usize,
    /// Starts a nonblocking all-gather of `UNHANG_CARD_CAPACITY` bytes from each rank.
    pub start_gather: Option<
        unsafe extern "C" fn(
            own: *const c_char,
            all: *mut c_char,
            context: *mut c_void,
        ) -> unhang_status,
    >,
    /// Tests it, and returns `UNHANG_TIMEOUT` while it goes on.
    pub test_gather: unhang_hook_fn,
    /// `MPI_Publish_name`.
    pub publish: Option<
        unsafe extern "C" fn(
            name: *const c_char,
            text: *const c_char,
            context: *mut c_void,
        ) -> unhang_status,
    >,
    /// `MPI_Unpublish_name`.
    pub unpublish: Option<
        unsafe extern "C" fn(
            name: *const c_char,
            text: *const c_char,
            context: *mut c_void,
        ) -> unhang_status,
    >,
    /// `MPI_Lookup_name`, into `UNHANG_MPI_NAME_CAPACITY` bytes.
    pub lookup: Option<
        unsafe extern "C" fn(
            name: *const c_char,
            text: *mut c_char,
            context: *mut c_void,
        ) -> unhang_status,
    >,
    /// Has `MPI_Finalize` start with a barrier, if the launcher needs one. All ranks call it, or none.
    pub finalize_together: unhang_context_fn,
    /// `MPI_Finalize`.
    pub finalize: unhang_hook_fn,
    /// `MPI_Abort` on `MPI_COMM_WORLD`.
    pub abort: Option<unsafe extern "C" fn(status: i32, context: *mut c_void)>,
    /// `MPI_Finalized`.
    pub is_finalized: Option<unsafe extern "C" fn(context: *mut c_void) -> i32>,
    /// Passed to each.
    pub context: *mut c_void,
    /// Releases `context`, on any thread.
    pub release_context: unhang_context_fn,
}

// SAFETY: `repr(C)`, `size` first, no padding, and valid when zeroed.
unsafe impl SizedStruct for unhang_mpi_engine {}

/// cbindgen:ignore
type Writes = unsafe extern "C" fn(*const c_char, *mut c_char, *mut c_void) -> unhang_status;
/// cbindgen:ignore
type Reads = unsafe extern "C" fn(*const c_char, *const c_char, *mut c_void) -> unhang_status;

/// cbindgen:ignore
pub(super) struct Lent {
    start_gather: Callback<Writes>,
    test_gather: Callback<Hook>,
    publish: Callback<Reads>,
    unpublish: Callback<Reads>,
    lookup: Callback<Writes>,
    finalize_together: Callback<Notice>,
    finalize: Callback<Hook>,
    abort: Callback<unsafe extern "C" fn(i32, *mut c_void)>,
    is_finalized: Callback<unsafe extern "C" fn(*mut c_void) -> i32>,
    pub(super) context: Arc<Context>,
    member_count: usize,
    /// This rank's card and then all ranks', while MPI may write there.
    cards: Mutex<Vec<u8>>,
}

impl Lent {
    pub(super) unsafe fn read(pointer: *const unhang_mpi_engine) -> Result<(Arc<Self>, Place)> {
        // SAFETY: the caller's struct, and its array.
        let (given, members) = unsafe {
            let given = pointers::read_struct(pointer, "engine")?;
            let (names, limit) = (["engine->members", "member_count"], i32::MAX as usize);
            let members = pointers::array(given.members, given.member_count, limit, names)?;
            (given, members)
        };
        let context = Context::offered(given.context, given.release_context);
        let lent = || {
            Some(Self {
                start_gather: context.bind(given.start_gather)?,
                test_gather: context.bind(given.test_gather)?,
                publish: context.bind(given.publish)?,
                unpublish: context.bind(given.unpublish)?,
                lookup: context.bind(given.lookup)?,
                finalize_together: context.bind(given.finalize_together)?,
                finalize: context.bind(given.finalize)?,
                abort: context.bind(given.abort)?,
                is_finalized: context.bind(given.is_finalized)?,
                context: Arc::clone(&context),
                member_count: members.len(),
                cards: Mutex::default(),
            })
        };
        let lent = lent().ok_or_else(|| pointers::null("a function of the engine"))?;
        let count = |value: i32, name| {
            u32::try_from(value)
                .map_err(|_| Error::invalid(format!("engine->{name} is {value}; give MPI's own")))
        };
        let place = Place {
            rank: count(given.rank, "rank")?,
            members: members.iter().map(|&it| it.try_into().ok()).collect(),
            world_size: count(given.world_size, "world_size")?,
        };
        Ok((Arc::new(lent), place))
    }
}

fn text_in(bytes: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
    text.to_string_lossy().into_owned()
}

fn call_with(callback: &Callback<Reads>, name: &str, text: &str) -> Result<()> {
    let [name, text] = [name, text].map(|it| CString::new(it).unwrap_or_default());
    // SAFETY: the caller gave this function for this context.
    callback.try_call("MPI's name service", |call, context| unsafe {
        call(name.as_ptr(), text.as_ptr(), context)
    })
}

impl Engine for Lent {
    fn start_gather(&self, card: &str) -> Result<()> {
        let mut cards = vec![0; (1 + self.member_count) * UNHANG_CARD_CAPACITY];
        let card = crate::text::prefix(card, UNHANG_CARD_CAPACITY - 1);
        cards[..card.len()].copy_from_slice(card.as_bytes());
        let own = cards.as_mut_ptr().cast::<c_char>();
        *lock(&self.cards) = cards;
        // SAFETY: as above, and the buffer stays in place until the gather has ended.
        (self.start_gather).try_call("start_gather", |start, context| unsafe {
            start(own, own.add(UNHANG_CARD_CAPACITY), context)
        })
    }

    fn gathered(&self) -> Result<Option<Vec<String>>> {
        let mut is_pending = false;
        self.test_gather.try_call("test_gather", |test, context| {
            // SAFETY: the caller gave this function for this context.
            let status = unsafe { test(context) };
            is_pending = status == UNHANG_TIMEOUT;
            if is_pending { UNHANG_OK } else { status }
        })?;
        Ok((!is_pending).then(|| {
            let cards = std::mem::take(&mut *lock(&self.cards));
            (cards.chunks(UNHANG_CARD_CAPACITY).skip(1).map(text_in)).collect()
        }))
    }

    fn publish(&self, name: &str, text: &str) -> Result<()> {
        call_with(&self.publish, name, text)
    }

    fn unpublish(&self, name: &str, text: &str) {
        let _ = call_with(&self.unpublish, name, text);
    }

    fn lookup(&self, name: &str) -> Option<String> {
        let (name, mut text) = (CString::new(name).ok()?, [0u8; NAME_CAPACITY]);
        // SAFETY: as above, and the buffer has the size that it was promised.
        let status = (self.lookup).call(|lookup, context| unsafe {
            lookup(name.as_ptr(), text.as_mut_ptr().cast(), context)
        });
        (status == Some(UNHANG_OK)).then(|| text_in(&text))
    }

    fn finalize_together(&self) {
        notify(Some(&self.finalize_together));
    }

    fn finalize(&self) -> Result<()> {
        self.finalize.run("MPI_Finalize")
    }

    fn abort(&self, status: i32) {
        // SAFETY: the caller gave this function for this context.
        (self.abort).call(|abort, context| unsafe { abort(status, context) });
    }

    fn is_finalized(&self) -> bool {
        // SAFETY: as above.
        (self.is_finalized).call(|is_finalized, context| unsafe { is_finalized(context) })
            != Some(0)
    }
}

impl Drop for Lent {
    /// A collective cannot be cancelled, so its buffer has to outlive everything.
    fn drop(&mut self) {
        let cards = std::mem::take(&mut *lock(&self.cards));
        if !cards.is_empty() {
            unhang_keep_until_exit(cards.leak().as_ptr().cast());
        }
    }
}
