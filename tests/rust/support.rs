//! What every test here shares: a time limit, an empty census at the end, and things to count with.

use std::fmt::Debug;
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use unhang::{Error, Status, registry};

pub const NOW: Duration = Duration::ZERO;
pub const BRIEFLY: Duration = Duration::from_millis(30);
pub const PATIENTLY: Duration = Duration::from_secs(30);

/// Runs a test alone, as the registry belongs to the process, and checks that it leaves nothing.
pub fn scenario(test: impl FnOnce() + Send + 'static) {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let (running, ended) = channel::<()>();
    let runner = std::thread::spawn(move || {
        let _running = running;
        test();
        registry::wait_for_threads(PATIENTLY).unwrap();
        assert_eq!(registry::census(), []);
    });
    let is_hung = ended.recv_timeout(2 * PATIENTLY) == Err(RecvTimeoutError::Timeout);
    assert!(!is_hung, "the test hangs: {:#?}", registry::census());
    runner
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

#[track_caller]
pub fn error<T>(result: Result<T, impl Into<Error>>) -> Error {
    result.err().expect("the call should have failed").into()
}

#[track_caller]
pub fn status<T>(result: Result<T, impl Into<Error>>) -> Status {
    error(result).status()
}

#[track_caller]
pub fn all<T, E: Debug>(items: impl Iterator<Item = Result<T, E>>) -> Vec<T> {
    items.collect::<Result<_, _>>().unwrap()
}

/// Waits for a state that no event announces, such as a thread being asleep in the library.
#[track_caller]
pub fn until(is_reached: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_reached() {
        assert!(start.elapsed() < PATIENTLY, "the state was never reached");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Closed until it is opened, and open from then on.
#[derive(Clone, Default)]
pub struct Latch(Arc<(Mutex<bool>, Condvar)>);

impl Latch {
    pub fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    pub fn opener(&self) -> impl FnOnce() + Send + use<> {
        let latch = self.clone();
        move || latch.open()
    }

    pub fn is_open(&self) -> bool {
        *self.0.0.lock().unwrap()
    }

    pub fn wait(&self) {
        drop(
            self.0
                .1
                .wait_while(self.0.0.lock().unwrap(), |is_open| !*is_open),
        );
    }
}

/// Where a callback stops until the test lets it go on.
#[derive(Clone, Default)]
pub struct Trap {
    pub entered: Latch,
    pub exit: Latch,
}

impl Trap {
    pub fn enter(&self) {
        self.entered.open();
        self.exit.wait();
    }
}

/// Makes items, and knows how many of them are alive.
#[derive(Clone, Default)]
pub struct Ledger(Arc<AtomicIsize>);

#[derive(Debug)]
pub struct Counted(pub u64, Arc<AtomicIsize>);

impl Ledger {
    pub fn item(&self, value: u64) -> Counted {
        self.0.fetch_add(1, SeqCst);
        Counted(value, self.0.clone())
    }

    pub fn endless(&self) -> impl Iterator<Item = Counted> + Send + use<> {
        let ledger = self.clone();
        (0..).map(move |value| ledger.item(value))
    }

    pub fn alive(&self) -> isize {
        self.0.load(SeqCst)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(1, SeqCst);
    }
}
