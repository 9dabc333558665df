//! What /proc says of other processes on this host. None of it needs a privilege.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::file;

/// Deeper than any launcher's tree, and a bound if pids are reused during the walk.
const DEEPEST: usize = 64;

fn read(path: String) -> Option<String> {
    file::read_text(path).ok()
}

fn numbers_in(folder: String) -> impl Iterator<Item = u32> {
    file::numbers_in(folder).into_iter().flatten()
}

fn of_each_thread(pid: u32, name: &str) -> impl Iterator<Item = String> {
    let threads = numbers_in(format!("/proc/{pid}/task"));
    threads.filter_map(move |id| read(format!("/proc/{pid}/task/{id}/{name}")))
}

fn field(pid: u32, name: &str) -> Option<String> {
    let status = read(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().to_owned())
}

pub fn all() -> Vec<u32> {
    file::numbers_in("/proc").unwrap_or_default()
}

/// Its effective user. `None` if there is no such process.
pub fn user(pid: u32) -> Option<u32> {
    field(pid, "Uid:")?.split_whitespace().nth(1)?.parse().ok()
}

pub fn name(pid: u32) -> String {
    field(pid, "Name:").unwrap_or_default()
}

/// When it started, in clock ticks. `None` once it has ended.
pub fn birth(pid: u32) -> Option<u64> {
    birth_in(&read(format!("/proc/{pid}/stat"))?)
}

pub(super) fn birth_in(stat: &str) -> Option<u64> {
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let is_alive = !matches!(fields[0], "Z" | "X");
    fields.get(19).filter(|_| is_alive)?.parse().ok()
}

/// Whether it has given up its memory, as it does early in its exit.
pub fn is_exiting(pid: u32) -> bool {
    field(pid, "VmSize:").is_none()
}

/// Whether `pid` is `ancestor`, or was started by it at any remove.
pub fn is_under(pid: u32, ancestor: u32) -> bool {
    lineage(pid).any(|pid| pid == ancestor)
}

/// `pid`, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |&pid: &u32| field(pid, "PPid:")?.parse().ok();
    std::iter::successors(Some(pid), parent).take(DEEPEST)
}

/// Whether the process with this [`birth`] is known to be gone. A lack of descriptors proves nothing.
pub fn has_ended(pid: u32, born: u64) -> bool {
    match file::read_text(format!("/proc/{pid}/stat")) {
        Ok(stat) => birth_in(&stat) != Some(born),
        Err(why) => why.kind() == ErrorKind::NotFound && birth(std::process::id()).is_some(),
    }
}

/// The names of the variables that it was started with. `None` for another user's process.
pub fn variables(pid: u32) -> Option<BTreeSet<String>> {
    let all = read(format!("/proc/{pid}/environ"))?;
    let pairs = all.split('\0').filter_map(|pair| pair.split_once('='));
    let set = pairs.filter(|(_, value)| !value.trim().is_empty());
    Some(set.map(|(name, _)| name.to_owned()).collect())
}

/// Its executable, or why that is not shown. Asking takes no descriptor.
pub fn executable(pid: u32) -> Result<PathBuf, ErrorKind> {
    fs::read_link(format!("/proc/{pid}/exe")).map_err(|why| why.kind())
}

/// The file name of its executable, which for a script is the interpreter's.
pub fn program(pid: u32) -> Option<String> {
    Some(
        executable(pid)
            .ok()?
            .file_name()?
            .to_string_lossy()
            .into_owned(),
    )
}

/// The CPU time of all that `pid` has started at any remove, those that have ended included.
pub fn descendants_cpu(pid: u32) -> Duration {
    /// Linux gives programs this tick on every machine that unhang runs on.
    const TICK_MS: u64 = 10;
    let (mut ticks, mut level) = (0, vec![pid]);
    for depth in 0..DEEPEST {
        for stat in level
            .iter()
            .filter_map(|it| read(format!("/proc/{it}/stat")))
        {
            // Its own user and system time, and then those of the children that it has reaped.
            let times = stat.rsplit(") ").next().unwrap_or_default().split(' ');
            let times = times.skip(11).take(4).skip(if depth == 0 { 2 } else { 0 });
            ticks += times.filter_map(|it| it.parse::<u64>().ok()).sum::<u64>();
        }
        level = level.into_iter().flat_map(children).collect();
    }
    Duration::from_millis(ticks * TICK_MS)
}

pub fn children(pid: u32) -> Vec<u32> {
    if fs::metadata("/proc/thread-self/children").is_err() {
        let is_child = |&other: &u32| field(other, "PPid:") == Some(pid.to_string());
        return all().into_iter().filter(is_child).collect();
    }
    let lists: String = of_each_thread(pid, "children").collect();
    lists.split(' ').filter_map(|it| it.parse().ok()).collect()
}

/// Why none of its threads runs, if that is so.
pub fn halt(pid: u32) -> Option<String> {
    match field(pid, "State:")?.chars().next()? {
        'T' => Some(format!("process {pid} is stopped by a signal")),
        't' => Some(format!(
            "process {pid} is stopped by a debugger, process {}",
            field(pid, "TracerPid:")?
        )),
        _ => is_frozen(pid).then(|| format!("process {pid} is stopped in a frozen cgroup")),
    }
}

fn is_frozen(pid: u32) -> bool {
    let groups = read(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::"));
    let events = group.and_then(|group| read(format!("/sys/fs/cgroup{group}/cgroup.events")));
    events.is_some_and(|events| events.contains("frozen 1"))
}

/// Every release gives the guard's thread this name.
pub fn has_guard(pid: u32) -> bool {
    of_each_thread(pid, "comm").any(|name| name == "unhang-guard\n")
}

pub fn has_socket(pid: u32, inode: u64) -> bool {
    let name = PathBuf::from(format!("socket:[{inode}]"));
    let mut open = numbers_in(format!("/proc/{pid}/fd"));
    open.any(|fd| fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|target| target == name))
}

/// Whether its abstract sockets are known to be out of this process's reach.
pub fn is_in_another_network(pid: u32) -> bool {
    let namespace = |path: &str| fs::metadata(path).ok().map(|found| found.ino());
    let theirs = namespace(&format!("/proc/{pid}/ns/net"));
    theirs.is_some() && theirs != namespace("/proc/thread-self/ns/net")
}
