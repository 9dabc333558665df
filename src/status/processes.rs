//! What /proc says of other processes on this host. None of it needs a privilege.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// Deeper than any launcher's tree, and a bound if pids are reused during the walk.
const DEEPEST: usize = 64;

fn read(path: String) -> Option<String> {
    fs::read(path)
        .ok()
        .map(|it| String::from_utf8_lossy(&it).into_owned())
}

fn field(pid: u32, name: &str) -> Option<String> {
    let status = read(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().to_owned())
}

pub fn all() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.collect()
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
    // While it lives, this takes no descriptor from under the program.
    let link = fs::read_link(format!("/proc/{pid}/exe"));
    if !link.is_err_and(|why| why.kind() == std::io::ErrorKind::NotFound) {
        return false;
    }
    match fs::read(format!("/proc/{pid}/stat")) {
        Ok(stat) => birth_in(&String::from_utf8_lossy(&stat)) != Some(born),
        Err(why) => {
            why.kind() == std::io::ErrorKind::NotFound && birth(std::process::id()).is_some()
        }
    }
}

/// Whether it was started with this variable. `None` for another user's process.
pub fn has_variable(pid: u32, name: &str) -> Option<bool> {
    let all = read(format!("/proc/{pid}/environ"))?;
    let mut pairs = all.split('\0').filter_map(|pair| pair.split_once('='));
    Some(pairs.any(|(other, value)| other == name && !value.trim().is_empty()))
}

/// The file name of its executable, which for a script is the interpreter's.
pub fn program(pid: u32) -> Option<String> {
    let path = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    Some(path.file_name()?.to_string_lossy().into_owned())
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
    let threads = fs::read_dir(format!("/proc/{pid}/task"));
    let threads = threads.into_iter().flatten().flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    let lists: String = lists.collect();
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
    let threads = fs::read_dir(format!("/proc/{pid}/task"));
    let mut threads = threads.into_iter().flatten().flatten();
    threads.any(|it| fs::read(it.path().join("comm")).is_ok_and(|name| name == b"unhang-guard\n"))
}

pub fn has_socket(pid: u32, inode: u64) -> bool {
    let name = std::path::PathBuf::from(format!("socket:[{inode}]"));
    let open = fs::read_dir(format!("/proc/{pid}/fd"));
    let mut open = open.into_iter().flatten().flatten();
    open.any(|it| fs::read_link(it.path()).is_ok_and(|target| target == name))
}

/// Whether its abstract sockets are known to be out of this process's reach.
pub fn is_in_another_network(pid: u32) -> bool {
    let namespace = |path: &str| fs::metadata(path).ok().map(|found| found.ino());
    let theirs = namespace(&format!("/proc/{pid}/ns/net"));
    theirs.is_some() && theirs != namespace("/proc/thread-self/ns/net")
}
