//! The system calls that a thread can sleep in: their names, and which arguments name a file.

/// Where a call has its file.
#[derive(Clone, Copy)]
pub enum Subject {
    None,
    /// The first argument is a descriptor.
    Descriptor,
    /// The first argument is a path.
    Path,
    /// The second argument is a path, in the directory that the first stands for.
    PathAt,
}

macro_rules! calls {
    ($number:ident, $($subject:ident: $($name:ident)*;)*) => {
        $($(if $number == libc::$name {
            return Some((&stringify!($name)["SYS_".len()..], Subject::$subject));
        })*)*
    };
}

pub fn describe(number: i64) -> Option<(&'static str, Subject)> {
    calls! { number,
        None: SYS_futex SYS_nanosleep SYS_clock_nanosleep SYS_ppoll SYS_pselect6 SYS_epoll_pwait
            SYS_wait4 SYS_waitid SYS_rt_sigsuspend SYS_rt_sigtimedwait SYS_restart_syscall
            SYS_semop SYS_semtimedop SYS_msgrcv SYS_msgsnd SYS_mq_timedreceive SYS_mq_timedsend
            SYS_io_getevents SYS_io_uring_enter SYS_mmap SYS_munmap SYS_mprotect SYS_madvise
            SYS_msync SYS_mlock SYS_brk SYS_clone SYS_clone3 SYS_sync SYS_getrandom
            SYS_sched_yield SYS_exit SYS_exit_group;
        Descriptor: SYS_read SYS_readv SYS_pread64 SYS_preadv SYS_preadv2 SYS_write SYS_writev
            SYS_pwrite64 SYS_pwritev SYS_pwritev2 SYS_fsync SYS_fdatasync SYS_flock SYS_fcntl
            SYS_ioctl SYS_fstat SYS_lseek SYS_getdents64 SYS_ftruncate SYS_fallocate SYS_close
            SYS_splice SYS_copy_file_range SYS_accept SYS_accept4 SYS_connect SYS_recvfrom
            SYS_recvmsg SYS_recvmmsg SYS_sendto SYS_sendmsg SYS_sendmmsg;
        Path: SYS_execve SYS_chdir SYS_statfs SYS_truncate;
        PathAt: SYS_openat SYS_openat2 SYS_newfstatat SYS_statx SYS_faccessat SYS_faccessat2
            SYS_readlinkat SYS_mkdirat SYS_unlinkat SYS_renameat2;
    }
    #[cfg(target_arch = "x86_64")]
    calls! { number,
        None: SYS_poll SYS_select SYS_epoll_wait SYS_pause SYS_vfork;
        Descriptor: SYS_sendfile;
        Path: SYS_open SYS_creat SYS_stat SYS_lstat SYS_access SYS_readlink SYS_mkdir SYS_rmdir
            SYS_unlink SYS_rename;
        PathAt: SYS_renameat;
    }
    None
}
