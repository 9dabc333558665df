//! Gives a thread a stack for signal handlers, so that they can run after its own has overflowed.

use std::ffi::c_void;

/// The program's handlers run on it too. Only the pages that are used take memory.
const SIZE: usize = 256 << 10;
/// On a thread of the program's, its handler may count on as much as the thread's own stack.
const SIZE_FOR_THE_PROGRAM: usize = 8 << 20;
/// Inaccessible, and as large as any machine's page.
const GUARD: usize = 64 << 10;

/// It belongs to the thread that made it, and a stack that the thread had before stays in use.
pub struct SignalStack(*mut c_void, usize);

fn exchange(new: Option<&libc::stack_t>) -> Option<libc::stack_t> {
    let (new, mut old) = (new.map_or(std::ptr::null(), std::ptr::from_ref), NONE);
    // SAFETY: `new` is NULL, no stack, or one that stays mapped for as long as it is in use.
    (unsafe { libc::sigaltstack(new, &mut old) } == 0).then_some(old)
}

const NONE: libc::stack_t = libc::stack_t {
    ss_sp: std::ptr::null_mut(),
    ss_flags: libc::SS_DISABLE,
    ss_size: 0,
};

impl SignalStack {
    /// `None` if the thread has one, or the system refuses.
    pub fn install() -> Option<Self> {
        Self::of_size(SIZE)
    }

    fn of_size(size: usize) -> Option<Self> {
        exchange(None).filter(|old| old.ss_flags & libc::SS_DISABLE != 0)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
        let (anywhere, access) = (std::ptr::null_mut(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a new mapping, of which nothing else knows.
        let start = unsafe { libc::mmap(anywhere, GUARD + size, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        // SAFETY: the start of that mapping.
        unsafe { libc::mprotect(start, GUARD, libc::PROT_NONE) };
        exchange(Some(&libc::stack_t {
            ss_sp: start.wrapping_byte_add(GUARD),
            ss_flags: 0,
            ss_size: size,
        }));
        Some(Self(start, size))
    }

    /// For the rest of the calling thread's life.
    pub fn install_for_good() {
        thread_local!(static KEPT: Option<SignalStack> = SignalStack::of_size(SIZE_FOR_THE_PROGRAM));
        let _ = KEPT.try_with(|_| ());
    }
}

impl Drop for SignalStack {
    /// Whoever has put another in its place may put it back, and a handler may be running on it.
    fn drop(&mut self) {
        let is_ours = |it: libc::stack_t| it.ss_sp == self.0.wrapping_byte_add(GUARD);
        if exchange(None).is_some_and(is_ours) && exchange(Some(&NONE)).is_some() {
            // SAFETY: the kernel no longer uses the mapping.
            unsafe { libc::munmap(self.0, GUARD + self.1) };
        }
    }
}
