//! Which rank this process is. Rank, world size and local rank all come from one launcher's
//! variables, never from a mix, and a variable that is wrong is named.
//!
//! ```
//! let rank = unhang::rank::detect()?;
//! if rank.rank == 0 {
//!     println!("this process writes the checkpoints");
//! }
//! # Ok::<(), unhang::Error>(())
//! ```

use crate::{Error, Result, env, text};

/// The C API holds these numbers in an `int32_t`, as MPI does.
const LARGEST: u32 = i32::MAX as u32;

/// A process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// The index among all the job's processes.
    pub rank: u32,
    /// How many processes the job has, if that is known.
    pub world_size: Option<u32>,
    /// The index among the job's processes on this host, if that is known.
    pub local_rank: Option<u32>,
    /// The variables that were used, such as `RANK, WORLD_SIZE`. Empty if there were none.
    pub source: String,
}

impl Rank {
    /// A rank given by the caller.
    ///
    /// ```
    /// use unhang::rank::Rank;
    /// assert!(Rank::new(3, Some(4), None).is_ok());
    /// assert!(Rank::new(4, Some(4), None).is_err());
    /// ```
    pub fn new(rank: u32, world_size: Option<u32>, local_rank: Option<u32>) -> Result<Self> {
        let named = |name, value| Number { name, value };
        Self::checked(
            named("rank", rank),
            world_size.map(|value| named("world_size", value)),
            local_rank.map(|value| named("local_rank", value)),
        )
    }

    /// Rank 0 of 1: a process that no launcher started.
    pub fn alone() -> Self {
        Self {
            rank: 0,
            world_size: Some(1),
            local_rank: Some(0),
            source: String::new(),
        }
    }

    // A local rank is not held to the world size, as people also use it to pick a device.
    fn checked(rank: Number, size: Option<Number>, local: Option<Number>) -> Result<Self> {
        let mut given = [Some(rank), size, local].into_iter().flatten();
        if let Some(Number { name, value }) = given.find(|number| number.value > LARGEST) {
            return Err(not_a_number(name, &value.to_string()));
        }
        match size {
            Some(Number { name, value: 0 }) => Err(Error::invalid(format!(
                "{name} is 0; a job has at least 1 rank"
            ))),
            Some(size) if rank.value >= size.value => Err(Error::invalid(format!(
                "{} is {} but {} is {}; ranks count from 0, so give one below the world size",
                rank.name, rank.value, size.name, size.value
            ))),
            _ => Ok(Self {
                rank: rank.value,
                world_size: size.map(|size| size.value),
                local_rank: local.map(|local| local.value),
                source: String::new(),
            }),
        }
    }
}

#[derive(Clone, Copy)]
struct Number {
    name: &'static str,
    value: u32,
}

/// The variables that one launcher sets.
struct Family {
    rank: &'static str,
    /// `None` for the last resorts, which leave the world size unknown.
    world_size: Option<&'static str>,
    local_rank: &'static [&'static str],
}

const fn family(
    rank: &'static str,
    world_size: Option<&'static str>,
    local_rank: &'static [&'static str],
) -> Family {
    Family {
        rank,
        world_size,
        local_rank,
    }
}

/// Inner launchers come first: torchrun under srun inherits srun's variables.
#[rustfmt::skip]
const FAMILIES: [Family; 11] = [
    family("RANK", Some("WORLD_SIZE"), &["LOCAL_RANK"]),
    family("HOROVOD_RANK", Some("HOROVOD_SIZE"), &["HOROVOD_LOCAL_RANK"]),
    family("OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE"), &["OMPI_COMM_WORLD_LOCAL_RANK"]),
    family("MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE"), &["MV2_COMM_WORLD_LOCAL_RANK"]),
    family("PMI_RANK", Some("PMI_SIZE"), &["MPI_LOCALRANKID", "PMI_LOCAL_RANK"]),
    family("PALS_RANKID", Some("PALS_WORLD_SIZE"), &["PALS_LOCAL_RANKID"]),
    family("JSM_NAMESPACE_RANK", Some("JSM_NAMESPACE_SIZE"), &["JSM_NAMESPACE_LOCAL_RANK"]),
    // An sbatch shell has SLURM_PROCID and SLURM_NTASKS too, but it is no rank.
    family("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS"), &["SLURM_LOCALID"]),
    // PALS sets no world size itself; only some job scripts add one.
    family("PALS_RANKID", None, &["PALS_LOCAL_RANKID"]),
    family("PMIX_RANK", None, &[]),
    family("RANK", None, &["LOCAL_RANK"]),
];

/// This process's rank, from the environment. With no launcher it is rank 0 of 1.
pub fn detect() -> Result<Rank> {
    detect_from(env::variable)
}

/// As [`detect`], with `lookup` in place of the environment.
///
/// ```
/// let rank = unhang::rank::detect_from(|name| match name {
///     "PMI_RANK" => Some(" 2 ".into()),
///     "PMI_SIZE" => Some("8".into()),
///     _ => None,
/// })?;
/// assert_eq!((rank.rank, rank.world_size, rank.local_rank), (2, Some(8), None));
/// assert_eq!(rank.source, "PMI_RANK, PMI_SIZE");
/// # Ok::<(), unhang::Error>(())
/// ```
pub fn detect_from(lookup: impl Fn(&str) -> Option<String>) -> Result<Rank> {
    let read = |name| parse(name, lookup(name).unwrap_or_default().trim());
    for family in &FAMILIES {
        if family.rank == "PMIX_RANK" && is_mpi_singleton(&lookup) {
            continue;
        }
        let rank = read(family.rank)?;
        let size = family.world_size.map_or(Ok(None), read)?;
        let Some(rank) = rank.filter(|_| size.is_some() || family.world_size.is_none()) else {
            continue;
        };
        let mut locals = family.local_rank.iter();
        let local = locals.find_map(|name| read(name).transpose()).transpose()?;
        let local = local.or_else(|| local_rank_from_srun(read, rank, size?));
        let used = [Some(rank), size, local].into_iter().flatten();
        let used: Vec<_> = used.map(|number| number.name).collect();
        return Ok(Rank {
            source: used.join(", "),
            ..Rank::checked(rank, size, local)?
        });
    }
    Ok(Rank::alone())
}

/// With no launcher, Open MPI's `MPI_Init` sets `PMIX_RANK` itself.
fn is_mpi_singleton(lookup: impl Fn(&str) -> Option<String>) -> bool {
    lookup("OMPI_MCA_ess").is_some_and(|component| component == "singleton")
}

/// `srun --mpi=pmi2` sets PMI's rank and size, but only its own local rank. An `mpiexec` inside an
/// srun step numbers its ranks otherwise, and that local rank is then not theirs.
fn local_rank_from_srun(
    read: impl Fn(&'static str) -> Result<Option<Number>>,
    rank: Number,
    size: Number,
) -> Option<Number> {
    let read = |name| read(name).ok().flatten();
    let is_sruns_task = rank.name == "PMI_RANK"
        && read("SLURM_PROCID")?.value == rank.value
        && read("SLURM_STEP_NUM_TASKS")?.value == size.value;
    read("SLURM_LOCALID").filter(|_| is_sruns_task)
}

fn parse(name: &'static str, given: &str) -> Result<Option<Number>> {
    // Training scripts use LOCAL_RANK=-1 for "not distributed".
    if given.is_empty() || (name, given) == ("LOCAL_RANK", "-1") {
        return Ok(None);
    }
    let value = given.parse().map_err(|_| not_a_number(name, given))?;
    Ok(Some(Number { name, value }))
}

fn not_a_number(name: &str, given: &str) -> Error {
    let given = text::one_line(&text::cut(given.into(), 64));
    Error::invalid(format!(
        "{name} is \"{given}\"; set it to a whole number from 0 to {LARGEST}, or leave it unset"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    type Found = (u32, Option<u32>, Option<u32>);

    fn with(variables: &str) -> Result<Found> {
        let pairs = || variables.split(';').filter_map(|pair| pair.split_once('='));
        let found = detect_from(|name| Some(pairs().find(|pair| pair.0 == name)?.1.into()))?;
        assert!(found.source.len() < 96, "the C field holds the source");
        Ok((found.rank, found.world_size, found.local_rank))
    }

    #[test]
    fn each_launcher_beats_those_after_it_and_lends_them_nothing() {
        let launchers = [
            "RANK WORLD_SIZE LOCAL_RANK",
            "HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK",
            "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK",
            "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK",
            "PMI_RANK PMI_SIZE MPI_LOCALRANKID",
            "PALS_RANKID PALS_WORLD_SIZE PALS_LOCAL_RANKID",
            "JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE JSM_NAMESPACE_LOCAL_RANK",
            "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID",
        ];
        let mut later = String::from("PMIX_RANK=99");
        for (n, names) in (0..).zip(launchers.iter().rev()) {
            let names: Vec<_> = names.split(' ').collect();
            let own = format!("{}={};{}={};{later}", names[0], 10 + n, names[1], 20 + n);
            assert_eq!(with(&own).unwrap(), (10 + n, Some(20 + n), None));
            later = format!("{}={n};{own}", names[2]);
            assert_eq!(with(&later).unwrap(), (10 + n, Some(20 + n), Some(n)));
        }
    }

    #[test]
    fn partial_and_untidy_variables_work() {
        let alone = (0, Some(1), Some(0));
        for (variables, expected) in [
            ("", alone),
            ("RANK=;WORLD_SIZE= ", alone),
            ("WORLD_SIZE=8", alone),
            ("SLURM_PROCID=0;SLURM_NTASKS=8", alone),
            ("RANK= 3 ;WORLD_SIZE=4\n;LOCAL_RANK=-1", (3, Some(4), None)),
            ("RANK=3;LOCAL_RANK=1", (3, None, Some(1))),
            ("RANK=3;PMIX_RANK=5", (5, None, None)),
            ("PALS_RANKID=5;PALS_LOCAL_RANKID=1", (5, None, Some(1))),
            ("RANK=3;PMI_RANK=1;PMI_SIZE=2", (1, Some(2), None)),
            ("PMIX_RANK=0;OMPI_MCA_ess=singleton", alone),
            ("PMIX_RANK=0;OMPI_MCA_ess=singleton;RANK=3", (3, None, None)),
            ("PMIX_RANK=0;OMPI_MCA_ess=pmi", (0, None, None)),
        ] {
            assert_eq!(with(variables).unwrap(), expected, "{variables}");
        }
    }

    #[test]
    fn srun_lends_its_local_rank_only_to_its_own_pmi_tasks() {
        let srun = "SLURM_PROCID=5;SLURM_STEP_NUM_TASKS=8;SLURM_LOCALID=1";
        for (inner, expected) in [
            ("PMI_RANK=5;PMI_SIZE=8", Some(1)),
            ("PMI_RANK=5;PMI_SIZE=8;MPI_LOCALRANKID=5", Some(5)),
            ("PMI_RANK=4;PMI_SIZE=8", None),
            ("PMI_RANK=5;PMI_SIZE=16", None),
            ("PMI_RANK=5;PMI_SIZE=8;SLURM_PROCID=five", None),
            ("RANK=5;WORLD_SIZE=8", None),
        ] {
            let (_, _, local) = with(&format!("{inner};{srun}")).unwrap();
            assert_eq!(local, expected, "{inner}");
        }
    }

    #[test]
    fn a_wrong_variable_is_named() {
        for (variables, expected) in [
            ("RANK=one", "RANK is \"one\""),
            ("RANK=-1;WORLD_SIZE=2", "RANK is \"-1\""),
            ("RANK=2147483648", "RANK is \"2147483648\""),
            ("RANK=0;WORLD_SIZE=0", "WORLD_SIZE is 0"),
            ("PMI_RANK=4;PMI_SIZE=4", "PMI_RANK is 4 but PMI_SIZE is 4"),
            ("RANK=0;LOCAL_RANK=\x1b[J", "LOCAL_RANK is \"\\u{1b}[J\""),
        ] {
            let error = with(variables).unwrap_err();
            assert!(error.message().starts_with(expected), "{error}");
        }
    }
}
