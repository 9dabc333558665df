//! Descriptors of the library's own, which the program and its children never meet.
//!
//! No forked child inherits one, so it closes when this process ends. Its number lies above those
//! that programs use. If the program closes it anyway, it is never used or closed again.

use std::cell::UnsafeCell;
use std::fs::File;
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use super::fork::Origin;
use super::thread::BlockedSignals;

/// The lowest numbers to try, in turn, as `ulimit -n` may rule the first ones out.
const FLOORS: [RawFd; 4] = [1024, 1000, 512, 3];

/// A descriptor's number, and the file that it stood for when it was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    fd: RawFd,
    device: libc::dev_t,
    inode: libc::ino_t,
}

impl Identity {
    fn of(fd: RawFd) -> Option<Self> {
        let mut found = MaybeUninit::uninit();
        // SAFETY: fstat checks the number, and fills the struct if it succeeds.
        let found: libc::stat =
            unsafe { (libc::fstat(fd, found.as_mut_ptr()) == 0).then(|| found.assume_init()) }?;
        Some(Self {
            fd,
            device: found.st_dev,
            inode: found.st_ino,
        })
    }

    /// Async-signal-safe.
    fn still_holds(self) -> bool {
        // A file that NFS calls stale is still open.
        let is_open = || io::Error::last_os_error().raw_os_error() != Some(libc::EBADF);
        Self::of(self.fd).map_or_else(is_open, |found| found == self)
    }

    pub fn number_if_it_holds(self) -> Option<RawFd> {
        self.still_holds().then_some(self.fd)
    }

    pub fn to_words(self) -> [u64; 3] {
        [self.fd as u64, self.device, self.inode]
    }

    pub fn from_words([fd, device, inode]: [u64; 3]) -> Self {
        let fd = fd as RawFd;
        Self { fd, device, inode }
    }
}

/// A spin lock, as it is taken before `fork` and given back by another handler after it.
struct Table {
    locked: AtomicBool,
    descriptors: UnsafeCell<Vec<Identity>>,
}

// SAFETY: `descriptors` is touched only while `locked` is held.
unsafe impl Sync for Table {}

static TABLE: Table = Table {
    locked: AtomicBool::new(false),
    descriptors: UnsafeCell::new(Vec::new()),
};
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn lock() {
    while TABLE.locked.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock() {
    TABLE.locked.store(false, Ordering::Release);
}

extern "C" fn close_in_child() {
    // SAFETY: the lock was taken before the fork. The owners of these never close them in a child.
    let inherited = unsafe { &mut *TABLE.descriptors.get() }.drain(..);
    for identity in inherited.filter(|identity| identity.still_holds()) {
        // SAFETY: as above.
        unsafe { libc::close(identity.fd) };
    }
    unlock();
}

fn with_table<T>(body: impl FnOnce(&mut Vec<Identity>) -> T) -> T {
    if !WATCHING.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(close_in_child)) };
    }
    // A handler that forks or exits would come back for the lock.
    let _blocked = BlockedSignals::asynchronous();
    lock();
    // SAFETY: the lock is held.
    let result = body(unsafe { &mut *TABLE.descriptors.get() });
    unlock();
    result
}

fn move_out_of_the_way(low: OwnedFd) -> io::Result<OwnedFd> {
    for floor in FLOORS {
        if low.as_raw_fd() >= floor {
            return Ok(low);
        }
        // SAFETY: fcntl checks both numbers.
        let copy = unsafe { libc::fcntl(low.as_raw_fd(), libc::F_DUPFD_CLOEXEC, floor) };
        if copy != -1 {
            // SAFETY: the descriptor is new, and has no other owner.
            return Ok(unsafe { OwnedFd::from_raw_fd(copy) });
        }
    }
    Err(io::Error::last_os_error())
}

/// Owns such a descriptor. An eventfd will not do, as all of them are one file to `fstat`.
pub struct Unshared<T> {
    owner: ManuallyDrop<T>,
    identity: Identity,
    origin: Origin,
    is_listed: bool,
}

impl<T: From<OwnedFd> + Into<OwnedFd>> Unshared<T> {
    /// Runs `open`, which must not block, with `fork` held off.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        Self::open_many(|| open().map(|owner| [owner])).map(|[one]| one)
    }

    pub fn open_many<const N: usize>(
        open: impl FnOnce() -> io::Result<[T; N]>,
    ) -> io::Result<[Self; N]> {
        let origin = Origin::current();
        with_table(|table| {
            let mut moved = Vec::with_capacity(N);
            for owner in open()? {
                let fd = move_out_of_the_way(owner.into())?;
                let identity = Identity::of(fd.as_raw_fd()).ok_or_else(io::Error::last_os_error)?;
                moved.push((fd, identity));
            }
            Ok(std::array::from_fn(|_| {
                let (fd, identity) = moved.remove(0);
                table.push(identity);
                Self {
                    owner: ManuallyDrop::new(fd.into()),
                    identity,
                    origin,
                    is_listed: true,
                }
            }))
        })
    }

    /// For a file that is soon closed. This does not wait for a `fork`, which may be
    /// stuck, so a child that is forked meanwhile has the file until it calls `exec`.
    pub fn briefly(opened: T) -> io::Result<Self> {
        let fd = move_out_of_the_way(opened.into())?;
        Ok(Self {
            identity: Identity::of(fd.as_raw_fd()).ok_or_else(io::Error::last_os_error)?,
            owner: ManuallyDrop::new(fd.into()),
            origin: Origin::current(),
            is_listed: false,
        })
    }
}

impl<T> Unshared<T> {
    /// The descriptor, unless the program has closed it. Async-signal-safe.
    pub fn get(&self) -> io::Result<&T> {
        if self.identity.still_holds() {
            Ok(&self.owner)
        } else {
            Err(io::Error::from_raw_os_error(libc::EBADF))
        }
    }

    pub(super) fn identity(&self) -> Identity {
        self.identity
    }

    /// Its number, for `poll` alone.
    pub fn number(&self) -> RawFd {
        self.identity.fd
    }
}

impl io::Read for Unshared<File> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.get()?.read(bytes)
    }
}

impl io::Write for Unshared<File> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.get()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<T> Drop for Unshared<T> {
    fn drop(&mut self) {
        let mut close = || {
            if self.identity.still_holds() {
                // SAFETY: this is its last use.
                unsafe { ManuallyDrop::drop(&mut self.owner) };
            }
        };
        if !self.is_listed {
            close();
        } else if !self.origin.is_inherited() {
            with_table(|table| {
                table.retain(|&identity| identity != self.identity);
                close();
            });
        }
    }
}
