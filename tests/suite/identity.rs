//! The right job forms, or none does: nested launchers, and two jobs that meet in one place.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{env, fs};

use anyccl::{Config, ErrorKind, Result, Store};
use rstest::rstest;

use crate::connecting::{join, total};
use crate::support::processes::{self, Job, in_each_rank, say, say_error};
use crate::support::{assert_error, builder, each_on_a_thread};

/// One launcher runs inside another, as `mpirun` does in a Kubeflow pod. A shell plays the inner launcher, and stays as
/// the rank's parent.
#[cfg(target_os = "linux")]
#[rstest]
#[case::mpirun_in_a_pod(["RANK", "WORLD_SIZE"], ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"])]
#[case::a_script_under_mpirun(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"], ["RANK", "WORLD_SIZE"])]
fn the_launcher_that_came_last_counts(#[case] outer: [&str; 2], #[case] inner: [&str; 2]) {
    in_each_rank(|| assert_eq!(total(&mut *processes::connect(), 1), 2));
    let mut job = Job::new("auto", 2);
    job.set(outer[0], 0);
    job.set(outer[1], 1);
    for rank in 0..2 {
        let script = format!(r#"{}={rank} {}=2 "$@"; exit $?"#, inner[0], inner[1]);
        job.start_rank_under(rank, &["env", "-u", inner[0], "-u", inner[1], "sh", "-c", &script, "sh"]);
    }
    job.join_all();
}

/// Stands for the store of a framework, which has the same keys for every job.
struct OneFile(PathBuf);

impl Store for OneFile {
    fn set(&self, _: &str, value: &[u8]) -> Result<()> {
        let draft = self.0.with_extension("new");
        fs::write(&draft, value).and_then(|()| fs::rename(draft, &self.0)).unwrap();
        Ok(())
    }

    fn get(&self, _: &str) -> Result<Option<Vec<u8>>> {
        Ok(fs::read(&self.0).ok())
    }
}

#[rstest]
#[case::master_port("port", "auto", &["Mismatch", "Slurm job 1", "Slurm job 2"])]
#[case::with_the_same_secret("port", "auto secret=0123456789abcdef", &["Mismatch", "Slurm job 1", "Slurm job 2"])]
#[case::a_frameworks_store("store", "auto interface=127.0.0.1", &["Mismatch", "Slurm job 1", "Slurm job 2"])]
#[case::folder("folder", "auto interface=127.0.0.1", &["Timeout", "did not appear", "Slurm job 2"])]
fn a_rank_of_another_slurm_job_is_refused(#[case] place: &str, #[case] setup: &str, #[case] words: &[&str]) {
    in_each_rank(|| {
        let (launched, folder) = (processes::config(), PathBuf::from(env::var("FOLDER").unwrap()));
        let own = Config::builder().ignore_launcher().rank(launched.rank()).world_size(2);
        let joined = match place {
            "store" => join(own.store(Arc::new(OneFile(folder.join("entry"))))),
            "folder" => join(Config::builder().set("rendezvous", format!("file://{}", folder.display()))),
            _ => anyccl::connect(&launched),
        };
        let id = env::var("SLURM_JOB_ID").unwrap().parse().unwrap();
        joined.map_or_else(|error| say_error(&error), |mut comm| say(format_args!("sum {}", total(&mut *comm, id))));
    });
    let (folder, mut ours, mut theirs) = (tempfile::tempdir().unwrap(), Job::new(setup, 2), Job::new(setup, 2));
    theirs.set("MASTER_PORT", ours.port.number());
    if place == "folder" {
        theirs.set("ANYCCL_TIMEOUT", 1);
    }
    for (job, id) in [(&mut ours, 1), (&mut theirs, 2)] {
        job.set("SLURM_JOB_ID", id);
        job.set("FOLDER", folder.path().display());
    }
    ours.start_rank(0);
    theirs.start_rank(1);
    theirs.expect([1], words);
    ours.start_rank(1);
    ours.expect(0..2, &["sum 2"]);
}

#[test]
fn a_rank_of_another_job_is_refused_after_a_broadcast() {
    let sent = Arc::new(OnceLock::new());
    let member = |rank, job| {
        let (sent, url) = (Arc::clone(&sent), format!("tcp://127.0.0.1:1?job={job}"));
        let builder = builder("auto interface=127.0.0.1").set("rendezvous", url).rank(rank).world_size(2);
        join(builder.broadcast(move |buffer| {
            let first = if rank == 0 { sent.get_or_init(|| buffer.to_vec()) } else { sent.wait() };
            buffer.copy_from_slice(first);
            Ok(())
        }))
    };
    each_on_a_thread(0..2, |rank| {
        if rank == 1 {
            assert_error(&member(1, "b").unwrap_err(), ErrorKind::Mismatch, &["is of job b", "job a"]);
        }
        assert_eq!(total(&mut *member(rank, "a").unwrap(), 1), 2);
    });
}

#[test]
fn one_host_needs_no_home() {
    in_each_rank(|| assert_eq!(total(&mut *processes::connect(), 1), 2));
    let mut job = Job::new("auto", 2);
    // Not even root can make a folder in a file.
    ["HOME", "USERPROFILE"].into_iter().for_each(|name| job.set(name, env::current_exe().unwrap().display()));
    job.start_all();
    job.join_all();
}
