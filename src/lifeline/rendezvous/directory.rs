//! A rendezvous in a shared directory: one small file for each rank, readable by its owner alone.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use crate::lifeline::wire::CARD_CAPACITY;
use crate::os::process;
use crate::os::unshared::Unshared;
use crate::{Error, Result, Status, env, file};

const SCHEDULER_JOBS: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];
/// Only the first that is set counts: one job may start its nodes with an srun or mpirun each.
const LAUNCHES: [&str; 4] = [
    "MASTER_PORT",
    "PMIX_NAMESPACE",
    "PALS_APID",
    "SLURM_STEP_ID",
];

pub struct Directory {
    path: PathBuf,
    job: u64,
}

/// Tells apart jobs that share a directory, from what their launchers set.
fn job_key() -> u64 {
    let first_set = |names: &[&str]| {
        names
            .iter()
            .find_map(|name| env::variable(name))
            .unwrap_or_default()
    };
    let name = env::variable("UNHANG_JOB_ID")
        .unwrap_or_else(|| format!("{} {}", first_set(&SCHEDULER_JOBS), first_set(&LAUNCHES)));
    // FNV-1a, which is the same in every build, unlike the standard hasher.
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl Directory {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            job: job_key(),
        }
    }

    fn file(&self, rank: u32) -> PathBuf {
        self.path
            .join(format!("unhang-{:016x}-{rank}.card", self.job))
    }

    pub fn publish(&self, rank: u32, card: &str) -> Result<()> {
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.path);
        made.and_then(|()| file::replace(&self.file(rank), card.as_bytes(), 0o600))
            .map_err(|why| {
                Error::new(
                    Status::Unavailable,
                    format!(
                        "cannot write to the rendezvous directory {:?}: {why}",
                        self.path
                    ),
                )
            })
    }

    pub fn lookup(&self, rank: u32) -> Option<String> {
        // Opening the directory makes an NFS client forget that the file was missing.
        drop(File::open(&self.path));
        let file = OpenOptions::new()
            .read(true)
            .custom_flags(process::OPEN_WARILY)
            .open(self.file(rank))
            .and_then(Unshared::briefly)
            .ok()?;
        file.get()
            .and_then(File::metadata)
            .ok()
            .filter(|found| found.is_file() && found.uid() == process::user_id())?;
        let mut card = String::new();
        file.take(CARD_CAPACITY as u64)
            .read_to_string(&mut card)
            .ok()?;
        Some(card)
    }

    /// Removes the card, unless a later run has replaced it.
    pub fn withdraw(&self, rank: u32, card: &str) {
        if self.lookup(rank).as_deref() == Some(card) {
            let _ = fs::remove_file(self.file(rank));
        }
    }
}
