//! Linux's ways to forbid shared memory or the reading of a peer's: case S5.

use anyccl::Operation;
use rstest::rstest;

use crate::connecting::{join, total};
use crate::support::processes::{self, Job, in_each_rank, say_error};
use crate::support::scenario::{COLLECTIVES, Placement, Scenario};

/// Makes one system call fail in this thread and those that it starts, as a container's filter would.
fn forbid(call: libc::c_long) {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program outlives the call, which copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) }, 0);
}

fn restrict(how: &str, rank: usize) {
    match how {
        "seccomp" if rank == 1 => forbid(libc::SYS_process_vm_readv),
        "not dumpable" => {
            // Without this, root could read the memory anyway.
            let mut sets = rustix::thread::capabilities(None).unwrap();
            sets.effective = rustix::thread::CapabilitySet::empty();
            rustix::thread::set_capabilities(None, sets).unwrap();
            if rank == 1 {
                rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
            }
        }
        _ => {}
    }
}

fn ranks_that_cannot_read_each_other(how: &str, wrapper: &[&str]) {
    in_each_rank(|| {
        restrict(how, processes::config().rank());
        let mut comm = processes::connect();
        assert_eq!(comm.group().backend(), "shm");
        // Enough calls of a large enough size that the search would try reading, if it thought it could.
        for operation in [Operation::AllGather; 100].into_iter().chain(COLLECTIVES) {
            Scenario::new(operation, 20_000, Placement::Apart, 1).check(&mut *comm, true);
        }
        say_error(&join(anyccl::Config::builder().backend("shm").set("shm_method", "read")).unwrap_err());
    });
    let mut job = Job::new("auto", 3);
    (0..3).for_each(|rank| job.start_rank_under(rank, wrapper));
    job.expect(0..3, &["Unavailable", "shm_method = read cannot read the memory of rank"]);
    job.join_all();
}

#[rstest]
fn s5_all_ranks_fall_back_together(#[values("seccomp", "not dumpable")] how: &str) {
    ranks_that_cannot_read_each_other(how, &[]);
}

#[test]
#[ignore = "needs unshare and the right to make user namespaces"]
fn s5_in_user_and_pid_namespaces() {
    ranks_that_cannot_read_each_other("", &["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]);
}

#[test]
fn s5_without_shared_memory_auto_takes_tcp_on_all_ranks() {
    in_each_rank(|| {
        if processes::config().rank() == 0 {
            forbid(libc::SYS_memfd_create);
        }
        let mut comm = processes::connect();
        assert_eq!((total(&mut *comm, 1), comm.group().backend()), (2, "tcp"));
        say_error(&join(anyccl::Config::builder().backend("shm")).unwrap_err());
    });
    Job::start("auto", 2).expect(0..2, &["Unavailable by Some(0)", "memfd_create", "Operation not permitted"]);
}
