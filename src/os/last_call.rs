//! Lets a signal handler write to connections that another thread owns, with no lock or allocation.
//!
//! The handler's message goes only between two whole messages of the owner's, and never waits
//! for the peer.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use once_cell::race::OnceBox;

use super::unshared::{Identity, Unshared};
use crate::Deadline;

/// More than a rank has neighbours.
const MOST_LINES: usize = 256;
const SIGNALS: i32 = 32;
/// A write wakes its reader, which often takes the writer's core before it is done.
const WRITER_PATIENCE: Duration = Duration::from_millis(40);

/// The owner is writing, or has more of a message to write.
const TAKEN: u64 = 1;
const OPEN: u64 = 2;
const CALLING: u64 = 3;

struct Slot {
    /// One of the above, with the process's id. So a forked child finds every slot free.
    state: AtomicU64,
    identity: [AtomicU64; 3],
}

static SLOTS: [Slot; MOST_LINES] = [const {
    Slot {
        state: AtomicU64::new(0),
        identity: [const { AtomicU64::new(0) }; 3],
    }
}; MOST_LINES];
static MESSAGES: OnceBox<Vec<Vec<u8>>> = OnceBox::new();

fn stamp() -> u64 {
    u64::from(std::process::id()) << 2
}

/// A socket that a handler may write to, from its owner's next whole write on.
pub struct Line {
    slot: &'static Slot,
    stamp: u64,
}

impl Line {
    /// `message` gives the bytes for each signal, and must be the same each time.
    pub fn open<T>(socket: &Unshared<T>, message: fn(Option<i32>) -> Vec<u8>) -> Option<Self> {
        let all = || (0..SIGNALS).map(|signal| message((signal != 0).then_some(signal)));
        MESSAGES.get_or_init(|| Box::new(all().collect()));
        let stamp = stamp();
        let take = |state: u64| (state & !3 != stamp).then_some(stamp | TAKEN);
        let slot = (SLOTS.iter()).find(|it| it.state.fetch_update(SeqCst, SeqCst, take).is_ok())?;
        let words = slot.identity.iter().zip(socket.identity().to_words());
        words.for_each(|(word, value)| word.store(value, SeqCst));
        Some(Self { slot, stamp })
    }

    /// Keeps handlers off the socket.
    pub fn take(&self) {
        let take = |state| (state != self.stamp | CALLING).then_some(self.stamp | TAKEN);
        while self.slot.state.fetch_update(SeqCst, SeqCst, take).is_err() {
            std::thread::yield_now();
        }
    }

    /// Lets them on again, as what has been written ends with a whole message.
    pub fn release(&self) {
        self.slot.state.store(self.stamp | OPEN, SeqCst);
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if self.stamp == stamp() {
            self.take();
            self.slot.state.store(0, SeqCst);
        }
    }
}

/// Sends the message for this signal, or for none, on each line that is free. Async-signal-safe.
pub fn call(signal: Option<i32>) {
    let Some(message) = MESSAGES
        .get()
        .and_then(|all| all.get(signal.unwrap_or(0) as usize))
    else {
        return;
    };
    let [taken, open, calling] = [TAKEN, OPEN, CALLING].map(|state| stamp() | state);
    let patience = Deadline::after(WRITER_PATIENCE);
    for slot in &SLOTS {
        while slot.state.load(SeqCst) == taken && !patience.has_passed() {
            std::thread::sleep(Duration::from_micros(200));
        }
        if (slot.state.compare_exchange(open, calling, SeqCst, SeqCst)).is_ok() {
            let words = slot.identity.each_ref().map(|word| word.load(SeqCst));
            if let Some(fd) = Identity::from_words(words).number_if_it_holds() {
                send_whole(fd, message);
            }
            slot.state.store(open, SeqCst);
        }
    }
}

fn send_whole(fd: i32, message: &[u8]) {
    let mut room = libc::pollfd {
        fd,
        events: libc::POLLOUT,
        revents: 0,
    };
    // SAFETY: one valid pollfd, and the pointer and the length describe `message`. A socket that
    // counts as writable has room for far more than that.
    unsafe {
        if libc::poll(&mut room, 1, 0) == 1 && room.revents == libc::POLLOUT {
            let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            libc::send(fd, message.as_ptr().cast(), message.len(), flags);
        }
    }
}
