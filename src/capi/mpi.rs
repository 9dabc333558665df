//! Guards for MPI jobs, and for a whole process. `unhang/mpi.h` is the short way to use them.

use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::guard::{create, unhang_guard};
use super::guard_failure::UNHANG_ERROR_FROM_ENGINE;
use super::guard_options::unhang_guard_options;
use super::mpi_engine::{Lent, unhang_mpi_engine};
use super::rendezvous_poll::unhang_set_rendezvous_poll;
use super::status::unhang_status;
use super::{mpi_interposer, pointers, terminate};
use crate::guard;
use crate::mpi::{self, linked, unmodified};

/// A flag of `unhang_guard_process`: it enters no guard in a program that can enter its own.
pub const UNHANG_PROCESS_UNLESS_LINKED: u64 = 1;

/// `unhang_guard_new` for every rank of a communicator, which all call it as they would a collective.
///
/// The rank, the scope and, unless the options give one, the rendezvous come from MPI. `MPI_Finalize`
/// follows `clean` and `MPI_Abort` follows `abort`, both only on this thread. Inside another such
/// guard, it leaves MPI to that one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_new_on_mpi(
    engine: *const unhang_mpi_engine,
    options: *const unhang_guard_options,
    guard: *mut *mut unhang_guard,
) -> unhang_status {
    extern "C" fn poll(_: *mut c_void) {
        if !linked::poll() {
            // SAFETY: NULL ends the polling.
            unsafe { unhang_set_rendezvous_poll(None, std::ptr::null_mut()) };
        }
    }
    // SAFETY: the caller's pointers, and `poll` uses no context.
    call(|| unsafe {
        let (engine, place) = Lent::read(engine)?;
        mpi_interposer::catch_up(false);
        create(options, guard, |options| {
            let entered = linked::enter(engine.clone(), &place, options)?;
            engine.context.take();
            if entered.1.is_some() {
                unhang_set_rendezvous_poll(Some(poll), std::ptr::null_mut());
            }
            Ok(entered)
        })
    })
}

/// Puts unhang's wrappers between Open MPI or MPICH and the objects that are loaded now, beneath any
/// wrappers of theirs. They record each call, and name an `MPI_Abort` or a fatal error.
///
/// `unhang/mpi.h` calls it as the program is loaded. It calls no MPI function, and does nothing
/// under `UNHANG_DISABLE`, with another MPI, or in a program that has `unhang_mpi.c` compiled in.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_mpi_interpose() {
    call(|| {
        if !guard::is_disabled()? {
            mpi_interposer::interpose();
        }
        Ok(())
    });
}

/// Takes the active guard's failure path, ahead of an `MPI_Abort` with this `code`.
///
/// `error` is MPI's text for a fatal error, or NULL if the program asked for the abort. `flags` may
/// be `UNHANG_ERROR_FROM_ENGINE`, for an error that another rank's death could have caused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_mpi_aborting(
    code: i32,
    error: *const c_char,
    flags: u32,
) -> unhang_status {
    call(|| {
        pointers::flags(flags.into(), UNHANG_ERROR_FROM_ENGINE.into(), "flags")?;
        // SAFETY: a C string or NULL.
        let error = unsafe { pointers::text(error) };
        mpi::aborting(code, error.as_deref(), flags != 0);
        Ok(())
    })
}

/// Guards the rest of this process, as `unhang run` does, until `MPI_Finalize` or the exit.
///
/// It interposes as `unhang_mpi_interpose` does, and connects the ranks once MPI has started, with no
/// collective. If MPI is running, call it on the thread that started it, before any communication.
/// It enters one guard however often it is called, and none under `UNHANG_DISABLE`.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_guard_process(flags: u64) -> unhang_status {
    call(|| {
        pointers::flags(flags, UNHANG_PROCESS_UNLESS_LINKED, "flags")?;
        if guard::is_disabled()? {
            return Ok(());
        }
        if flags == 0 || !mpi_interposer::has_its_own_guard() {
            unmodified::enter()?;
            terminate::catch_without_headers();
        }
        mpi_interposer::interpose();
        mpi_interposer::catch_up(true);
        Ok(())
    })
}
