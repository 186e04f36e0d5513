//! Reads the variables that launchers such as torchrun, mpirun and srun set. Launchers can be nested, and all values
//! then come from the innermost.

use super::MAX_RANKS;
use crate::platform::os::process;
use crate::types::error::{Error, error};
use crate::types::signature::checksum;

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The variables of one kind of launcher. Of several names for a value, the first that is set counts.
#[derive(PartialEq)]
struct LauncherKind {
    name: &'static str,
    /// If any of these variables is set, this kind of launcher is present.
    markers: &'static [&'static str],
    ranks: &'static [&'static str],
    sizes: &'static [&'static str],
    local_rank: &'static str,
    local_size: &'static str,
}

const TORCHRUN: LauncherKind = LauncherKind {
    name: "torchrun or a script",
    markers: &["RANK", "WORLD_SIZE"],
    ranks: &["RANK"],
    sizes: &["WORLD_SIZE"],
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
};
const OPEN_MPI: LauncherKind = LauncherKind {
    name: "Open MPI",
    markers: &["OMPI_COMM_WORLD_RANK"],
    ranks: &["OMPI_COMM_WORLD_RANK"],
    sizes: &["OMPI_COMM_WORLD_SIZE"],
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
};
/// `srun --mpi=pmi2` sets `PMI_RANK` too, but not the local rank. With `-pmi-port` there is `PMI_ID`, and no size.
const HYDRA: LauncherKind = LauncherKind {
    name: "mpiexec",
    markers: &["MPI_LOCALRANKID"],
    ranks: &["PMI_ID", "PMI_RANK"],
    sizes: &["PMI_SIZE"],
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
};
/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but a program that it runs without `srun` is alone.
const SLURM: LauncherKind = LauncherKind {
    name: "Slurm",
    markers: &["SLURM_STEP_NODELIST"],
    ranks: &["SLURM_PROCID"],
    sizes: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
};
const OTHER_PMI: LauncherKind = LauncherKind { name: "a PMI launcher", markers: &["PMI_RANK", "PMI_ID"], ..HYDRA };
const PMIX: LauncherKind =
    LauncherKind { name: "a PMIx launcher", markers: &["PMIX_RANK"], ranks: &["PMIX_RANK"], sizes: &[], ..HYDRA };

/// A launcher whose variables this process has.
#[derive(Clone)]
struct Launcher {
    kind: &'static LauncherKind,
    /// The rank and the size, each as the name of its variable and its text.
    rank: Option<(&'static str, String)>,
    size: Option<(&'static str, String)>,
}

fn number(given: &Option<(&str, String)>) -> Option<usize> {
    given.as_ref()?.1.parse().ok()
}

impl Launcher {
    fn find(kind: &'static LauncherKind, variable: Lookup<'_>) -> Option<Self> {
        let first = |names: &[&'static str]| names.iter().find_map(|&name| Some((name, variable(name)?)));
        first(kind.markers).map(|_| Self { kind, rank: first(kind.ranks), size: first(kind.sizes) })
    }

    fn is_complete(&self) -> bool {
        self.rank.is_some() && self.size.is_some()
    }

    fn agrees_with(&self, other: &Self) -> bool {
        let fits = |own, theirs| number(own).zip(number(theirs)).is_none_or(|(own, theirs)| own == theirs);
        fits(&self.rank, &other.rank) && fits(&self.size, &other.size)
    }

    fn variables(&self) -> impl Iterator<Item = &(&'static str, String)> {
        self.rank.iter().chain(&self.size)
    }

    /// How many processes in a row, from this one up through its ancestors, were started with this launcher's rank and
    /// size. An outer launcher's variables have passed through more processes.
    fn inheritance_depth(&self, ancestors: &[Vec<String>]) -> usize {
        let entries: Vec<_> = self.variables().map(|(name, text)| format!("{name}={text}")).collect();
        ancestors.iter().take_while(|inherited| entries.iter().all(|entry| inherited.contains(entry))).count()
    }

    /// Decides the nesting when the ancestors do not show it. MPI's launchers use `srun` to start their daemons, and
    /// `torchrun` is started once on each host by the others. A bare `RANK` may come from a script on either side of a
    /// launcher.
    fn is_known_to_be_inside(&self, other: &Self, variable: Lookup<'_>) -> bool {
        match *self.kind {
            TORCHRUN => {
                ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"].into_iter().any(|name| variable(name).is_some())
            }
            OPEN_MPI | HYDRA => *other.kind == SLURM,
            _ => false,
        }
    }

    /// The launcher's name for the job, which is the same on all the ranks that it has started, and on no others.
    fn job(&self, variable: Lookup<'_>) -> Option<String> {
        match *self.kind {
            TORCHRUN => torchrun_job(variable),
            OPEN_MPI | PMIX => variable("PMIX_NAMESPACE").map(|id| format!("MPI job {id}")),
            SLURM => Some(format!("{}.{}", slurm_job(variable)?, variable("SLURM_STEP_ID").unwrap_or_default())),
            _ => None,
        }
    }

    fn describe(&self) -> String {
        let variables: Vec<_> = self.variables().map(|(name, text)| format!("{name}={text}")).collect();
        format!("{} ({})", self.kind.name, variables.join(" "))
    }
}

/// Names torchrun's job. The id `none` does not count, since every job with a static rendezvous has it.
fn torchrun_job(variable: Lookup<'_>) -> Option<String> {
    variable("TORCHELASTIC_RUN_ID").filter(|id| id != "none").map(|id| format!("torchrun job {id}"))
}

/// Names the Slurm job. The parts of a heterogeneous job have an id each, so they all use that of the first part.
fn slurm_job(variable: Lookup<'_>) -> Option<String> {
    let id = variable("SLURM_JOB_ID_HET_GROUP_0").or_else(|| variable("SLURM_JOB_ID"))?;
    Some(format!("Slurm job {id}"))
}

/// All the launchers that are present, in the order in which those that agree are preferred.
fn launchers(variable: Lookup<'_>) -> Vec<Launcher> {
    let find = |kind| Launcher::find(kind, variable);
    let (open_mpi, hydra, slurm) = (find(&OPEN_MPI), find(&HYDRA), find(&SLURM));
    let other = find(&OTHER_PMI).filter(|_| hydra.is_none());
    let mut found: Vec<_> = [open_mpi, hydra, slurm, other].into_iter().flatten().collect();
    // Any of those may set PMIx's variables as well.
    found.extend(find(&PMIX).filter(|_| found.is_empty()));
    find(&TORCHRUN).into_iter().chain(found).collect()
}

/// Returns the innermost of `all`, and any launcher that disagrees with it and could equally be the innermost.
fn innermost<'a>(all: &'a [Launcher], variable: Lookup<'_>) -> Option<(&'a Launcher, Option<&'a Launcher>)> {
    let ancestors = if all.len() > 1 { process::inherited_environments() } else { Vec::new() };
    let least = all.iter().map(|launcher| launcher.inheritance_depth(&ancestors)).min()?;
    let mut newest = all.iter().filter(|launcher| launcher.inheritance_depth(&ancestors) == least);
    let first = newest.next()?;
    let conflicting = newest.find(|other| !first.agrees_with(other) && !first.is_known_to_be_inside(other, variable));
    // A script may have copied only one of a launcher's two values.
    let complete = all.iter().find(|other| other.is_complete() && !first.is_complete() && first.agrees_with(other));
    Some((complete.filter(|_| *first.kind == TORCHRUN).unwrap_or(first), conflicting))
}

/// What the innermost launcher says.
#[derive(Default)]
pub(super) struct Launch {
    /// The variables that hold the rank, the size and the local rank.
    pub variables: [&'static str; 3],
    /// The error to report if two launchers disagree.
    pub conflict: Option<Error>,
    /// The error to report if the launcher gives no size and no setting does either.
    pub missing_size: Option<Error>,
    pub size: Option<usize>,
    pub local_size: Option<usize>,
    /// The launcher's own name for the job, and that of the Slurm job around it.
    pub job: Option<String>,
    pub allocation: Option<String>,
    /// Whether this kind of launcher sets no `MASTER_ADDR`, so that its absence is no mistake.
    pub lacks_address: bool,
    /// Whether `MASTER_ADDR` and `MASTER_PORT` belong to another job, around this one.
    pub has_outer_address: bool,
    /// If Slurm has placed the ranks: the step's hosts, and a port for it.
    pub step: Option<(Vec<String>, u16)>,
    /// Whether torchrun's agent serves a store on the master port.
    pub serves_store: bool,
}

impl Launch {
    pub fn detect(variable: Lookup<'_>) -> Self {
        let (all, allocation) = (launchers(variable), slurm_job(variable));
        let Some((inner, conflicting)) = innermost(&all, variable) else {
            return Self { variables: ["RANK", "WORLD_SIZE", "LOCAL_RANK"], allocation, ..Self::default() };
        };
        let (kind, name) = (inner.kind, |given: &Option<(&'static str, _)>| given.as_ref().map_or("", |it| it.0));
        let conflict = |conflicting: &Launcher| {
            error!(
                InvalidArgument,
                "two launchers disagree, and it cannot be told which started this process: {} and {}; unset the \
                 variables of the outer one, or set ANYCCL_RANK and ANYCCL_WORLD_SIZE",
                inner.describe(),
                conflicting.describe()
            )
        };
        let size_variable = if *kind == TORCHRUN { "WORLD_SIZE" } else { "ANYCCL_WORLD_SIZE" };
        let missing_size = || {
            error!(InvalidArgument, "{} gives no size; set {size_variable} to the number of ranks", inner.describe())
        };
        let step = |slurm: &Launcher| {
            let hash = checksum(slurm.job(variable).unwrap_or_default().bytes().map(u64::from));
            // The range is below the ephemeral ports, which the kernel hands out by itself.
            Some((expand_hosts(&variable("SLURM_STEP_NODELIST")?), 20_000 + (hash % 10_000) as u16))
        };
        let is_script = *kind == TORCHRUN;
        Self {
            variables: [name(&inner.rank), name(&inner.size), kind.local_rank],
            conflict: conflicting.map(conflict),
            missing_size: inner.size.is_none().then(missing_size),
            size: number(&inner.size),
            local_size: variable(kind.local_size).and_then(|count| count.parse().ok()),
            job: inner.job(variable),
            allocation,
            lacks_address: !is_script,
            has_outer_address: !is_script && *all[0].kind == TORCHRUN && all[0].is_complete(),
            step: (all.iter().find(|slurm| *slurm.kind == SLURM))
                .filter(|slurm| *kind == SLURM || (is_script && slurm.agrees_with(inner)))
                .and_then(step),
            serves_store: is_script
                && variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value.eq_ignore_ascii_case("true")),
        }
    }
}

/// The job of each launcher that gives this very rank and size, by the launcher's name. A script or a framework may
/// have taken them from it.
pub(super) fn jobs_with(rank: usize, size: usize, variable: Lookup<'_>) -> Vec<(String, String)> {
    let fits = |launcher: &Launcher| (number(&launcher.rank), number(&launcher.size)) == (Some(rank), Some(size));
    let job = |launcher: Launcher| match *launcher.kind {
        HYDRA => Some((HYDRA.name.into(), format!("the job of the mpiexec at {}", process::launcher_address()?))),
        _ => Some((launcher.kind.name.into(), launcher.job(variable)?)),
    };
    launchers(variable).into_iter().filter(fits).filter_map(job).collect()
}

/// The batch jobs that this process is in, by the scheduler's name. There are none for a job that torchrun has named,
/// since an elastic job may span several.
pub(super) fn allocations(variable: Lookup<'_>) -> Vec<(String, String)> {
    let job = |scheduler, name| variable(name).map(|id| format!("{scheduler} job {id}"));
    let jobs = [("sbatch", slurm_job(variable)), ("qsub", job("PBS", "PBS_JOBID")), ("bsub", job("LSF", "LSB_JOBID"))];
    let present = jobs.into_iter().filter_map(|(scheduler, job)| Some((scheduler.into(), job?)));
    present.filter(|_| torchrun_job(variable).is_none()).collect()
}

/// The hosts in a list such as `rack[1-2]-node[07,09-12],login`.
fn expand_hosts(list: &str) -> Vec<String> {
    let mut is_in_brackets = false;
    let patterns = list.split(|character| {
        is_in_brackets = character == '[' || (is_in_brackets && character != ']');
        character == ',' && !is_in_brackets
    });
    patterns.flat_map(expand_pattern).take(MAX_RANKS).collect()
}

fn expand_pattern(mut rest: &str) -> Vec<String> {
    let mut hosts = vec![String::new()];
    while let Some((prefix, (ranges, after))) =
        rest.split_once('[').and_then(|(prefix, tail)| Some((prefix, tail.split_once(']')?)))
    {
        let numbers: Vec<_> = ranges.split(',').filter_map(expand_range).flatten().take(MAX_RANKS).collect();
        let longer = hosts.iter().flat_map(|host| numbers.iter().map(move |number| format!("{host}{prefix}{number}")));
        (hosts, rest) = (longer.take(MAX_RANKS).collect(), after);
    }
    hosts.into_iter().map(|host| host + rest).collect()
}

/// Expands a range such as `08-10`, keeping the leading zeros.
fn expand_range(range: &str) -> Option<impl Iterator<Item = String>> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let width = first.len().min(64);
    Some((first.parse::<u64>().ok()?..=last.parse().ok()?).map(move |number| format!("{number:0width$}")))
}
