//! The process that started this rank: which it is, whether it is still there, and whether it gives
//! the job up when this process fails.
//!
//! It is the nearest ancestor that lacks the rank's variable, so wrappers in between do not count.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::status::processes;
use crate::{env, text};

/// A launcher that never starts a single rank again.
struct Kind {
    /// It sets this for its ranks, and does not have it itself.
    mark: &'static str,
    size: &'static str,
    /// The same on all ranks of one run.
    job: &'static [&'static str],
}

const fn kind(mark: &'static str, size: &'static str, job: &'static [&'static str]) -> Kind {
    Kind { mark, size, job }
}

/// Inner launchers come first: torchrun under srun inherits srun's variables.
#[rustfmt::skip]
const KINDS: [Kind; 6] = [
    kind("TORCHELASTIC_RESTART_COUNT", "WORLD_SIZE", &["TORCHELASTIC_RUN_ID"]),
    kind("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["PMIX_NAMESPACE"]),
    kind("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", &[]),
    kind("PMI_RANK", "PMI_SIZE", &[]),
    kind("PALS_RANKID", "PALS_WORLD_SIZE", &["PALS_APID"]),
    kind("SLURM_PROCID", "SLURM_NTASKS", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
];
/// What any other launcher sets.
const OTHER_MARKS: [&str; 2] = ["RANK", "LOCAL_RANK"];
/// A shell that starts ranks in the background may well end before they do.
const SHELLS: [&str; 9] = [
    "sh", "bash", "dash", "ash", "zsh", "ksh", "csh", "tcsh", "fish",
];
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

fn is_set(name: &str) -> bool {
    env::variable(name).is_some()
}

/// One that runs a script has the script's name, and BusyBox's has only its name.
fn is_shell(pid: u32) -> bool {
    let names = [
        processes::name(pid),
        processes::program(pid).unwrap_or_default(),
    ];
    names.iter().any(|name| SHELLS.contains(&name.as_str()))
}

fn innermost() -> Option<&'static Kind> {
    KINDS.iter().find(|kind| is_set(kind.mark))
}

/// The launcher that has started all of these ranks, and no others.
fn of_job(world_size: u32) -> Option<&'static Kind> {
    innermost().filter(|kind| env::variable(kind.size) == Some(world_size.to_string()))
}

/// What tells this run from others, as far as the launcher says.
pub fn job_id(world_size: u32) -> Vec<String> {
    let names = of_job(world_size).map_or(&[][..], |kind| kind.job);
    names.iter().copied().filter_map(env::variable).collect()
}

/// Whether nobody starts this rank again once this process has failed. A wrapper script might.
pub fn never_restarts_a_rank(world_size: u32) -> bool {
    let parent = std::os::unix::process::parent_id();
    of_job(world_size).is_some_and(|kind| match processes::variables(parent) {
        Some(variables) => !variables.contains(kind.mark),
        // It may be sudo, or lie outside this container.
        None => processes::name(parent) == "slurmstepd",
    })
}

/// After an `MPI_Abort`, Hydra drops what is still in the ranks' pipes.
pub fn drops_unread_output() -> bool {
    is_set("PMI_RANK")
}

/// Looks out for the launcher's end.
pub struct Watch {
    pid: u32,
    birth: u64,
    executable: Result<PathBuf, ErrorKind>,
    name: String,
    looked: Instant,
}

impl Watch {
    /// `None` if no launcher is seen. It reads variables, so call it on the program's thread.
    pub fn new() -> Option<Self> {
        let marks = KINDS.iter().map(|kind| kind.mark).chain(OTHER_MARKS);
        let mut marks = Vec::from_iter(marks.filter(|mark| is_set(mark)));
        if marks.is_empty() {
            return None;
        }
        // One that the script has set itself says nothing of who started it.
        let given = processes::variables(std::process::id()).unwrap_or_default();
        if innermost().is_some_and(|kind| given.contains(kind.mark)) {
            marks.retain(|&mark| given.contains(mark));
        }
        let mut ancestors = processes::lineage(std::process::id()).skip(1);
        let pid = loop {
            let (pid, count) = (ancestors.next()?, marks.len());
            let its = processes::variables(pid).unwrap_or_default();
            marks.retain(|&mark| its.contains(mark));
            if marks.len() < count && !is_shell(pid) {
                break pid;
            }
            if marks.is_empty() {
                return None;
            }
        };
        Some(Self {
            pid,
            executable: processes::executable(pid),
            birth: processes::birth(pid)?,
            name: processes::name(pid),
            looked: Instant::now(),
        })
    }

    /// It looks only now and then, so it can be called often.
    pub fn has_ended(&mut self) -> bool {
        if self.looked.elapsed() < BETWEEN_LOOKS {
            return false;
        }
        self.looked = Instant::now();
        // A healthy job opens no file for this, as each has a low number for a moment.
        let executable = processes::executable(self.pid);
        if executable == self.executable && executable != Err(ErrorKind::NotFound) {
            return false;
        }
        let has_ended = processes::has_ended(self.pid, self.birth);
        if !has_ended {
            self.executable = executable;
        }
        has_ended
    }

    /// Such as "process 7 (mpirun)".
    pub fn describe(&self) -> String {
        format!("process {} ({})", self.pid, text::one_line(&self.name))
    }
}
