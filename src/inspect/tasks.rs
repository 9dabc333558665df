//! What the kernel says of each thread, in /proc. Nothing here waits for a thread or a file system.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use super::bounds::{NAME_LIMIT, name_from};
use super::snapshot::{State, SystemCall};
use crate::file;
use crate::os::system_calls::{self, Subject};
use crate::os::{own_memory, peer_thread};

/// One thread. All of it holds for as long as [`Task::has_run`] is false.
#[derive(Clone)]
pub struct Task {
    pub id: u32,
    pub name: String,
    pub state: State,
    pub cpu_ns: u64,
    pub blocked_signals: u64,
    pub sleep: Option<Sleep>,
}

/// The registers of a thread that is off its core.
#[derive(Clone, Copy)]
pub struct Sleep {
    /// The system call's number and its first arguments.
    pub call: Option<(i64, [u64; 2])>,
    pub sp: u64,
    pub pc: u64,
}

/// The kernel writes a short file whole, in one read.
fn read(id: u32, name: &str) -> io::Result<String> {
    let mut text = [0; 2048];
    let length = file::open(format!("/proc/self/task/{id}/{name}"))?.read(&mut text)?;
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}

/// Every thread, by id.
pub fn all() -> io::Result<Vec<Task>> {
    let mut ids = file::numbers_in("/proc/self/task")?;
    ids.sort_unstable();
    ids.dedup();
    Ok(ids.into_iter().filter_map(Task::read).collect())
}

/// A thread that sleeps in the dynamic loader. It holds the lock that starting another takes.
pub fn sleeper_in_loader() -> Option<u32> {
    let loader = peer_thread::loader()?;
    let sleep = |id| Sleep::parse(&read(id, "syscall").ok()?);
    let ids = file::numbers_in("/proc/self/task").ok()?;
    (ids.into_iter()).find(|&id| sleep(id).is_some_and(|it| loader.contains(&it.pc)))
}

/// Why no thread's registers can be read, as in a program that has changed its user.
pub fn refusal(own_id: u32) -> Option<io::Error> {
    read(own_id, "syscall").err()
}

impl Task {
    /// `None` if the thread has ended.
    pub fn read(id: u32) -> Option<Self> {
        let cpu_ns = peer_thread::cpu_ns(id).unwrap_or(0);
        let stat = read(id, "stat").ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let mut fields = fields.split(' ');
        let letter = fields.next()?;
        let call = read(id, "syscall").unwrap_or_default();
        let state = match letter {
            "Z" | "X" => State::Exited,
            _ if call.starts_with("running") => State::Running,
            "R" => State::Running,
            "S" | "I" => State::Sleeping,
            "D" => State::Uninterruptible,
            "T" | "t" => State::Stopped,
            _ => State::Unknown,
        };
        Some(Self {
            id,
            name: name.to_owned(),
            state,
            cpu_ns,
            blocked_signals: fields.nth(28)?.parse().ok()?,
            sleep: Sleep::parse(&call).filter(|_| !matches!(state, State::Running | State::Exited)),
        })
    }

    pub fn has_run(&self) -> bool {
        peer_thread::cpu_ns(self.id) != Some(self.cpu_ns)
    }

    pub fn sleeps_in(&self) -> Option<SystemCall> {
        let Some((number, [first, second])) = self.sleep?.call else {
            let (name, file) = ("page fault".to_owned(), None);
            return (self.state != State::Stopped).then_some(SystemCall { name, file });
        };
        let known = system_calls::describe(number);
        let name = known.map_or_else(|| format!("system call {number}"), |it| it.0.to_owned());
        let file = match known.map_or(Subject::None, |it| it.1) {
            Subject::None => None,
            Subject::Descriptor => self.file_of(first as i32),
            Subject::Path => self.path_at(libc::AT_FDCWD, first),
            Subject::PathAt => self.path_at(first as i32, second),
        };
        // Once the call has returned, its buffer may hold anything.
        let file = file.filter(|_| !self.has_run());
        Some(SystemCall { name, file })
    }

    fn file_of(&self, fd: i32) -> Option<String> {
        let link = match fd {
            libc::AT_FDCWD => format!("/proc/self/task/{}/cwd", self.id),
            _ => format!("/proc/self/task/{}/fd/{fd}", self.id),
        };
        let target = fs::read_link(link).ok()?;
        Some(name_from(target.as_os_str().as_encoded_bytes()))
    }

    fn path_at(&self, directory: i32, address: u64) -> Option<String> {
        let mut bytes = [0; NAME_LIMIT + 1];
        let length = own_memory::read(address, &mut bytes);
        let path = name_from(bytes[..length].split(|&byte| byte == 0).next()?);
        let directory = self.file_of(directory).unwrap_or_default();
        let whole = match path.is_empty() {
            true => directory.into(),
            false => Path::new(&directory).join(path),
        };
        (length > 0).then(|| name_from(whole.as_os_str().as_encoded_bytes()))
    }
}

impl Sleep {
    /// "NUMBER ARGUMENTS... SP PC", or "-1 SP PC" outside a call.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let number: i64 = words.next()?.parse().ok()?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let (call, sp, pc) = match words.map(hex).collect::<Option<Vec<_>>>()?[..] {
            [first, second, .., sp, pc] => (Some((number, [first, second])), sp, pc),
            [sp, pc] => (None, sp, pc),
            _ => return None,
        };
        (pc != 0).then_some(Self { call, sp, pc })
    }
}
