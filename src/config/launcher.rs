//! What launchers tell a rank. They nest, so all values come from the first family that is present.

use crate::signature::checksum;

struct Family {
    /// Any of these shows that the family is present.
    signs: &'static [&'static str],
    rank: &'static str,
    sizes: &'static [&'static str],
    local_rank: &'static str,
    local_size: &'static str,
    /// Together, the same on all ranks of one job and on no other's.
    identity: &'static [&'static str],
}

const TORCHRUN: Family = Family {
    signs: &["RANK", "WORLD_SIZE"],
    rank: "RANK",
    sizes: &["WORLD_SIZE"],
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    identity: &["TORCHELASTIC_RUN_ID"],
};
const OPEN_MPI: Family = Family {
    signs: &["OMPI_COMM_WORLD_RANK"],
    rank: "OMPI_COMM_WORLD_RANK",
    sizes: &["OMPI_COMM_WORLD_SIZE"],
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    identity: &["PMIX_NAMESPACE"],
};
/// `srun --mpi=pmi2` sets `PMI_RANK` too, but not the local rank.
const HYDRA: Family = Family {
    signs: &["MPI_LOCALRANKID"],
    rank: "PMI_RANK",
    sizes: &["PMI_SIZE"],
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    identity: &[],
};
/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but a program that it runs without `srun` is alone.
const SLURM: Family = Family {
    signs: &["SLURM_STEP_NODELIST"],
    rank: "SLURM_PROCID",
    sizes: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
    identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};
const OTHER_PMI: Family = Family { signs: &["PMI_RANK"], ..HYDRA };

#[derive(Default)]
pub(super) struct Launch {
    /// The variables that hold the rank, the size and the local rank.
    pub variables: [&'static str; 3],
    pub local_size: Option<usize>,
    pub job_name: String,
    /// Whether it is no mistake that there is no `MASTER_ADDR`.
    pub lacks_address: bool,
    pub master: Option<(String, u16)>,
    pub serves_store: bool,
}

impl Launch {
    pub fn detect(variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let is_set = |name: &&str| variable(name).is_some();
        let family =
            [TORCHRUN, OPEN_MPI, HYDRA, SLURM, OTHER_PMI].into_iter().find(|family| family.signs.iter().any(is_set));
        let family = family.unwrap_or(TORCHRUN);
        let identity: Vec<_> = family.identity.iter().filter_map(|name| variable(name)).collect();
        let hash = checksum(identity.join(".").bytes().map(u64::from));
        let first_host =
            variable("SLURM_STEP_NODELIST").filter(|_| family.rank == SLURM.rank).map(|list| first_host(&list));
        Self {
            variables: [
                family.rank,
                family.sizes.iter().copied().find(is_set).unwrap_or(family.sizes[0]),
                family.local_rank,
            ],
            local_size: variable(family.local_size).and_then(|count| count.parse().ok()),
            job_name: if identity.is_empty() { String::new() } else { format!("{hash:08x}") },
            lacks_address: family.rank != TORCHRUN.rank,
            // Below the ports that the kernel hands out by itself.
            master: first_host.map(|host| (host, 20_000 + (hash % 10_000) as u16)),
            serves_store: family.rank == TORCHRUN.rank
                && variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value.eq_ignore_ascii_case("true")),
        }
    }
}

/// Of a list such as `rack[1-2]-node[07,09-12],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((prefix, (choices, after))) = rest
        .split_once('[')
        .filter(|(prefix, _)| !prefix.contains(','))
        .and_then(|(prefix, tail)| Some((prefix, tail.split_once(']')?)))
    {
        host.extend([prefix, choices.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or_default()
}
