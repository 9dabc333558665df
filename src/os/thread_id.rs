//! Tells live threads apart, cheaply enough for a counter's increment.

/// A number that no other live thread has. A later thread may get it again.
#[inline(always)]
pub fn current() -> usize {
    let pointer: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ELF ABI keeps the address of the thread's control block at fs:0.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        // SAFETY: pthread_self has no preconditions.
        pointer = unsafe { libc::pthread_self() } as usize;
    }
    pointer
}
