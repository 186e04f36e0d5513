//! Tests of launchers' variables. They are not in the process's real environment, so its ancestors do not show which
//! launcher is the inner one.

use rstest::rstest;

use super::tests::{assert_refused, build};
use super::*;

const SRUN: &str = "SLURM_PROCID=5 SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=9 SLURM_STEP_ID=0 \
                    SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_STEP_NODELIST=r[1-2]-n[07,09-12],z";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2";

const PMI_PORT: &str = "PMI_ID=1 PMI_PORT=a:1 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";

fn launch(builder: ConfigBuilder, variables: &[&str]) -> Result<Config> {
    let pairs = variables.iter().flat_map(|text| text.split_whitespace()).filter_map(|pair| pair.split_once('='));
    build(builder, &pairs.collect::<Vec<_>>())
}

fn launched(variables: &[&str]) -> Config {
    launch(Config::builder(), variables).unwrap()
}

#[rstest]
#[case::srun(&[SRUN], (5, 8, Some(1)), "Master r1-n07")]
#[case::srun_with_pmi2(&[SRUN, "PMI_RANK=5 PMI_SIZE=8 SLURM_STEP_NODELIST=a,b[1-2]"], (5, 8, Some(1)), "Master a")]
#[case::srun_on_one_node(&[SRUN, "SLURM_STEP_TASKS_PER_NODE=8"], (5, 8, Some(1)), "Private")]
#[case::batch_script(&["SLURM_PROCID=0 SLURM_NTASKS=8"], (0, 1, None), "Master")]
#[case::mpirun_in_slurm(&[SRUN, MPIRUN], (3, 4, Some(2)), "Unknown")]
#[case::mpirun_with_an_address(&[MPIRUN, "MASTER_ADDR=[::1] MASTER_PORT=1"], (3, 4, Some(2)), "Master ::1")]
#[case::mpirun_on_one_host(&[MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE=4"], (3, 4, Some(2)), "Private")]
#[case::hydra_in_slurm(&[SRUN, "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"], (1, 2, Some(1)), "Private")]
#[case::torchrun_in_all(&[SRUN, MPIRUN, "RANK=0 WORLD_SIZE=2 MASTER_PORT=1 TORCHELASTIC_USE_AGENT_STORE=True"], (0, 2, None), "Torchrun")]
#[case::a_script_copies_the_size(&[SRUN, "WORLD_SIZE=8"], (5, 8, Some(1)), "Master r1-n07")]
#[case::a_script_copies_both(&[MPIRUN, "RANK=3 WORLD_SIZE=4 MASTER_ADDR=a"], (3, 4, None), "Master a")]
#[case::own_settings_settle_it(&[MPIRUN, "RANK=0 WORLD_SIZE=1 ANYCCL_RANK=6 ANYCCL_WORLD_SIZE=7"], (6, 7, None), "Master")]
#[case::pmi_port_with_a_size(&[PMI_PORT, "ANYCCL_WORLD_SIZE=2"], (1, 2, Some(1)), "Private")]
#[case::a_url_wins(&[SRUN, "ANYCCL_RENDEZVOUS=TCP://[fd00::1]:5/"], (5, 8, Some(1)), "Master fd00::1")]
fn the_innermost_launcher_counts(
    #[case] variables: &[&str],
    #[case] identity: (usize, usize, Option<usize>),
    #[case] place: &str,
) {
    let config = launched(variables);
    let store_kind = match config.store_kind {
        StoreKind::Master => "Master",
        StoreKind::Torchrun => "Torchrun",
        StoreKind::Private => "Private",
        _ => "Unknown",
    };
    assert_eq!((config.rank, config.world_size, config.local_rank), identity);
    assert_eq!(format!("{store_kind} {}", config.master_addr.unwrap_or_default()).trim(), place);
}

#[test]
fn each_slurm_step_has_a_port_of_its_own() {
    let port = |step| launched(&[SRUN, step]).master_port.unwrap();
    assert!(port("SLURM_STEP_ID=0") != port("SLURM_STEP_ID=1") && (20_000..30_000).contains(&port("")));
}

#[rstest]
#[case(&[MPIRUN, "RANK=0 WORLD_SIZE=1"], &["disagree", "RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=4"])]
#[case(&[SRUN, "RANK=0 WORLD_SIZE=8"], &["disagree", "(RANK=0", "SLURM_PROCID=5"])]
#[case(&[MPIRUN, "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0"], &["disagree", "Open MPI", "mpiexec"])]
#[case(&[PMI_PORT], &["PMI_ID=1", "no size", "ANYCCL_WORLD_SIZE"])]
#[case(&[SRUN, PMI_PORT], &["PMI_ID=1", "no size"])]
#[case(&["PMIX_RANK=0"], &["PMIX_RANK=0", "no size"])]
#[case(&["OMPI_COMM_WORLD_RANK=0"], &["Open MPI", "no size"])]
#[case(&["RANK=0"], &["RANK=0", "no size", "set WORLD_SIZE"])]
fn a_launch_that_is_in_doubt_is_refused(#[case] variables: &[&str], #[case] words: &[&str]) {
    assert_refused(launch(Config::builder(), variables), words);
}

#[test]
fn rank_0_is_sought_on_every_host_of_a_slurm_step() {
    assert_eq!(launched(&[SRUN, "SLURM_STEP_NODELIST=n[08-10,12],z"]).other_hosts, ["n09", "n10", "n12", "z"]);
    assert!(launched(&[SRUN, "MASTER_ADDR=chosen"]).other_hosts.is_empty());
}

const SCRIPT: &str = "RANK=5 WORLD_SIZE=8";

#[rstest]
#[case::two_slurm_jobs(SRUN, "SLURM_JOB_ID=1", "SLURM_JOB_ID=2", false)]
#[case::two_steps(SRUN, "SLURM_STEP_ID=1", "SLURM_STEP_ID=2", false)]
#[case::two_mpi_jobs("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", "PMIX_NAMESPACE=a", "PMIX_NAMESPACE=b", false)]
#[case::two_torchruns(SCRIPT, "TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RUN_ID=b", false)]
#[case::static_torchruns("RANK=5 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=none", "SLURM_JOB_ID=1", "SLURM_JOB_ID=2", false)]
#[case::pbs(SCRIPT, "PBS_JOBID=1", "PBS_JOBID=2", false)]
#[case::lsf(SCRIPT, "LSB_JOBID=1", "LSB_JOBID=2", false)]
#[case::elastic("RANK=5 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=a", "SLURM_JOB_ID=1", "SLURM_JOB_ID=2", true)]
#[case::heterogeneous(SRUN, "SLURM_JOB_ID_HET_GROUP_0=9", "SLURM_JOB_ID_HET_GROUP_0=9 SLURM_JOB_ID=10", true)]
#[case::one_through_ssh(SCRIPT, "SLURM_JOB_ID=1", "", true)]
#[case::named("RANK=5 WORLD_SIZE=8 ANYCCL_RENDEZVOUS=tcp://a:1?job=x", "SLURM_JOB_ID=1", "SLURM_JOB_ID=2", true)]
fn jobs_are_told_apart(#[case] both: &str, #[case] first: &str, #[case] second: &str, #[case] is_one: bool) {
    for builder in [Config::builder(), Config::builder().ignore_launcher().rank(5).world_size(8)] {
        let [first, second] = [first, second].map(|own| launch(builder.clone(), &[both, own]).unwrap().job);
        assert_eq!(first.difference(&second).is_none(), is_one, "{first:?} and {second:?}");
    }
}
