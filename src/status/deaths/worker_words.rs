//! Carries a worker's last words to its rank, which reads them only when it fails.
//!
//! They wait in the backlog of the rank's socket, so the rank needs no thread for them, and they
//! outlast the worker. Each side has the kernel vouch for the other.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Mutex;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::lifeline::LastWords;
use crate::os::fork::PerProcess;
use crate::os::unshared::Unshared;
use crate::os::{peer, process};
use crate::status::{address, processes};
use crate::sync::plain::lock;

const BACKLOG: i32 = 256;
const MESSAGE_LIMIT: u64 = 256 << 10;
/// Older words are of a worker whose end the program has dealt with, unless its error names it.
const FRESH: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Mailbox {
    socket: Option<Unshared<Socket>>,
    /// By process id.
    words: BTreeMap<u32, (LastWords, u64)>,
}

static MAILBOX: PerProcess<Mutex<Mailbox>> = PerProcess::new();

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

fn now_ms() -> u64 {
    let since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_1970.as_millis() as u64
}

/// In a rank: takes its workers' words from now on.
pub fn listen() {
    let mut mailbox = lock(MAILBOX.get());
    if mailbox.socket.as_ref().is_none_or(|it| it.get().is_err()) {
        let open = || {
            let socket = new_socket()?;
            socket.bind(&address::for_last_words()?)?;
            socket.listen(BACKLOG).map(|()| socket)
        };
        mailbox.socket = Unshared::open(open).ok();
    }
    mailbox.collect();
}

/// In a rank: the words of the worker `pid`, and whether they are fresh.
pub fn of(pid: u32) -> Option<(LastWords, bool)> {
    let mut mailbox = lock(MAILBOX.get());
    mailbox.collect();
    let (words, time_ms) = mailbox.words.get(&pid)?;
    let age = Duration::from_millis(now_ms().saturating_sub(*time_ms));
    Some((words.clone(), age < FRESH))
}

/// In a rank: drops the words of all but these workers.
pub fn keep_only(is_kept: impl Fn(u32) -> bool) {
    lock(MAILBOX.get()).words.retain(|&pid, _| is_kept(pid));
}

impl Mailbox {
    fn collect(&mut self) {
        let accept = || Unshared::briefly(self.socket.as_ref()?.get().ok()?.accept().ok()?.0).ok();
        let calls = std::iter::from_fn(accept).take(2 * BACKLOG as usize);
        for (pid, said) in calls
            .filter_map(|call| read(call.get().ok()?))
            .collect::<Vec<_>>()
        {
            match said {
                Some(words) => self.words.insert(pid, words),
                None => self.words.remove(&pid),
            };
        }
    }
}

/// A call holds each draft in turn, and the last whole one counts.
fn read(call: &Socket) -> Option<(u32, Option<(LastWords, u64)>)> {
    let caller = peer::of(call)
        .ok()
        .filter(|it| it.user == process::user_id())?;
    call.set_nonblocking(true).ok()?;
    let mut bytes = Vec::new();
    let _ = call.take(MESSAGE_LIMIT).read_to_end(&mut bytes);
    let (mut rest, mut last) = (&bytes[..], None);
    while let Ok((said, after)) = postcard::take_from_bytes(rest) {
        (rest, last) = (after, Some(said));
    }
    caller.pid.zip(last)
}

/// In a worker: its call to its rank, which lasts for one signal.
#[derive(Default)]
pub struct Call(Option<Unshared<Socket>>);

impl Call {
    pub fn tell(&mut self, words: Option<&LastWords>) {
        self.0 = self.0.take().or_else(dial);
        let bytes = postcard::to_stdvec(&words.map(|it| (it, now_ms()))).unwrap_or_default();
        let is_sent = |it: &Unshared<Socket>| {
            it.get()
                .and_then(|it| peer::send(it, &bytes))
                .is_ok_and(|sent| sent == bytes.len())
        };
        self.0 = self.0.take().filter(is_sent).filter(|_| words.is_some());
    }
}

/// The nearest process above this one that takes last words.
fn dial() -> Option<Unshared<Socket>> {
    let mailboxes = address::of_last_words();
    processes::lineage(std::process::id())
        .skip(1)
        .find_map(|ancestor| {
            let mut claimed = mailboxes.iter().filter(|it| it.0 == ancestor);
            claimed.find_map(|(_, address)| {
                let socket = Unshared::briefly(new_socket().ok()?).ok()?;
                socket.get().ok()?.connect(address).ok()?;
                (peer::of(socket.get().ok()?).ok()?.pid == Some(ancestor)).then_some(socket)
            })
        })
}
