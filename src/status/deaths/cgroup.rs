//! A memory cgroup's files, of version 1 or 2. They are the kernel's, so no read waits for a disk.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::file;
use crate::os::unshared::Unshared;

const MOUNT: &str = "/sys/fs/cgroup";
/// Version 1 writes "no limit" as a huge number.
const NO_LIMIT: u64 = 1 << 60;

/// A small file that is kept open, so that looking again takes no descriptor among the program's.
pub struct Gauge(Unshared<File>);

impl Gauge {
    pub fn open(path: impl AsRef<Path>) -> Option<Self> {
        Unshared::open(|| File::open(path)).ok().map(Self)
    }

    pub fn text(&self) -> Option<String> {
        let (mut bytes, mut piece) = (Vec::new(), [0; 4096]);
        loop {
            match self
                .0
                .get()
                .ok()?
                .read_at(&mut piece, bytes.len() as u64)
                .ok()?
            {
                0 => return Some(String::from_utf8_lossy(&bytes).into_owned()),
                count => bytes.extend(&piece[..count]),
            }
        }
    }
}

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    file::read_text(path).ok()
}

/// The number after `name` on its line.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words
            .next()
            .filter(|&word| word == name)
            .and(words.next())?
            .parse()
            .ok()
    })
}

pub fn number(text: Option<String>) -> Option<u64> {
    text?.trim().parse().ok().filter(|&it| it < NO_LIMIT)
}

/// What one version calls each file.
pub struct Names {
    /// The first that is there has the count of this cgroup alone, or else with those below it.
    kills: &'static [&'static str],
    limit: &'static str,
    pub usage: &'static str,
    pub peak: &'static str,
    /// The fields of `memory.stat` that the kernel can take back.
    pub cache: [&'static str; 2],
}

const VERSIONS: [Names; 2] = [
    Names {
        kills: &["memory.oom_control"],
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        peak: "memory.max_usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
    Names {
        kills: &["memory.events.local", "memory.events"],
        limit: "memory.max",
        usage: "memory.current",
        peak: "memory.peak",
        cache: ["active_file", "inactive_file"],
    },
];

pub struct Cgroup {
    pub folder: PathBuf,
    pub inode: u64,
    pub names: &'static Names,
    pub kills: PathBuf,
}

impl Cgroup {
    pub fn at(folder: &Path) -> Option<Self> {
        folder.starts_with(MOUNT).then_some(())?;
        VERSIONS.iter().find_map(|names| {
            let mut kills = names.kills.iter().map(|it| folder.join(it));
            Some(Self {
                kills: kills.find(|it| it.exists())?,
                inode: fs::metadata(folder).ok()?.ino(),
                folder: folder.to_owned(),
                names,
            })
        })
    }

    /// The one that the text of /proc/PID/cgroup names.
    pub fn of(listing: &str) -> Option<Self> {
        let mut places: Vec<_> = (listing.lines())
            .filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
                ("", path) => Some(("", path)),
                (controllers, path) => controllers
                    .split(',')
                    .any(|it| it == "memory")
                    .then_some(("memory", path)),
            })
            .collect();
        places.sort_by_key(|(mount, _)| mount.is_empty());
        places.into_iter().find_map(|(mount, path)| {
            let (mount, path) = (Path::new(MOUNT).join(mount), path.trim_matches('/'));
            // A container may have only its own cgroup mounted.
            let folder = Some(mount.join(path)).filter(|it| it.exists());
            // The controller may be on only further up.
            folder.unwrap_or(mount).ancestors().find_map(Self::at)
        })
    }

    /// The cgroup at or above this one that has the lowest limit, and that limit.
    pub fn tightest(&self) -> Option<(PathBuf, u64)> {
        let above = self
            .folder
            .ancestors()
            .take_while(|it| it.starts_with(MOUNT));
        let limits = above.filter_map(|it| Some((it, number(read(it.join(self.names.limit)))?)));
        let (folder, limit) = limits.min_by_key(|&(_, limit)| limit)?;
        Some((folder.components().collect(), limit))
    }
}
