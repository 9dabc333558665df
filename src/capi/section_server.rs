//! The C face of the section server.

use std::ffi::c_char;

use super::boundary::call;
use super::pointers;
use super::status::unhang_status;
use crate::section_server::SectionServer;

/// Tells the ranks of other guarded jobs whether this process is in a protected section. It is for
/// jobs that one launcher ends together, as `MPI_Abort` does those on parts of `MPI_COMM_WORLD`.
pub struct unhang_section_server(SectionServer);

/// Starts a thread that answers on a UDP port. The caller frees `*server`.
///
/// `network_interface` is as the guard's option, or NULL. Gives `UNHANG_UNAVAILABLE` with no port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_section_server_new(
    network_interface: *const c_char,
    server: *mut *mut unhang_section_server,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let out = pointers::new_handle(server, "server")?;
        let interfaces = crate::guard::interfaces(pointers::text(network_interface));
        *out = pointers::into_handle(unhang_section_server(SectionServer::start(&interfaces)?));
        Ok(())
    })
}

/// Copies the text by which others can ask it, as `snprintf` does: at most 255 bytes, with no space.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_section_server_address(
    server: *mut unhang_section_server,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let address = pointers::handle(server, "server")?.0.address();
        pointers::text_out(address, buffer, capacity, length)
    })
}

/// Waits until no section is open at those addresses, nor on any rank of the active guard.
/// A collective one does not count, nor one whose limit has passed since the failure.
///
/// Call it from `on_failure`, on the rank that failed: that hook's section holds this job's exit
/// meanwhile, and its limit bounds the wait. A server that is silent for 2 s is not waited for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_section_server_wait(
    server: *mut unhang_section_server,
    addresses: *const *const c_char,
    count: usize,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let given = pointers::array(addresses, count, i32::MAX as usize, ["addresses", "count"])?;
        let text = |&address: &*const c_char| pointers::text(address).unwrap_or_default();
        let addresses: Vec<_> = given.iter().map(text).collect();
        pointers::handle(server, "server")?.0.wait(&addresses)
    })
}

/// Stops the thread, and frees the server.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_section_server_free(server: *mut unhang_section_server) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(server) }
}
