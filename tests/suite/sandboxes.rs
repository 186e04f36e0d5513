//! Sandboxes in which Linux forbids shared memory, or reading a peer's memory.

use std::os::unix::fs::FileExt;

use anyccl::{Buf, BufMut, Operation, Transfer};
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
        // With this many calls of this size, the tuner would try single copy if it took that to be allowed.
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
fn all_ranks_fall_back_together(#[values("seccomp", "not dumpable")] how: &str) {
    ranks_that_cannot_read_each_other(how, &[]);
}

/// Each group is first refused in a different call. With seccomp only rank 1 is refused, and otherwise only the others.
#[rstest]
fn a_read_that_stops_being_allowed_is_replaced_in_the_same_call(
    #[values("seccomp", "not dumpable")] how: &str,
    #[values("shm shm_method=read", "shm tune=restless", "hybrid hosts=aab shm_method=read")] setup: &str,
) {
    in_each_rank(|| {
        let mut comm = processes::connect();
        let cases = COLLECTIVES.into_iter().flat_map(|op| [(op, Placement::Apart), (op, Placement::Mixed)]);
        let groups: Vec<_> = cases.map(|case| (case, comm.split(Some(0), 0).unwrap().unwrap())).collect();
        restrict(how, comm.rank());
        comm.barrier().unwrap();
        for ((operation, placement), mut group) in groups {
            for seed in 0..if setup.contains("restless") { 8 } else { 2 } {
                Scenario::new(operation, 20_000, placement, seed).check(&mut *group, setup.starts_with("shm"));
            }
        }
        let (rank, mut received) = (comm.rank(), vec![0u8; 300_000]);
        for round in 0..8 {
            let sent = vec![round + rank as u8; received.len()];
            let send = Transfer::send(Buf::new(&sent), (rank + 1) % 3);
            comm.batch(&mut [send, Transfer::recv(BufMut::new(&mut received), (rank + 2) % 3)]).unwrap();
            assert!(received.iter().all(|&byte| byte == round + (rank as u8 + 2) % 3));
        }
    });
    Job::start(setup, 3).join_all();
}

/// Another thread takes the permission away after a reduction in place has overwritten part of its input.
#[test]
fn a_read_that_is_refused_half_way_through_a_reduction_spoils_nothing() {
    use rustix::process::{DumpableBehavior, set_dumpable_behavior};
    in_each_rank(|| {
        let mut comm = processes::connect();
        restrict("not dumpable", 0);
        let (rank, mut data) = (comm.rank(), vec![0u8; 3 << 20]);
        for delay in 0..12 {
            let mut group = comm.split(Some(0), 0).unwrap().unwrap();
            data.fill(rank as u8 + 1);
            let (first, last) = (rank << 20, data[rank << 20..].as_mut_ptr().wrapping_add((delay + 1) << 16).addr());
            std::thread::scope(|scope| {
                // This thread waits until the result has reached the address `last`.
                scope.spawn(|| {
                    let mut byte = [0];
                    let memory = std::fs::File::open("/proc/self/mem").unwrap();
                    while rank == 1 && memory.read_exact_at(&mut byte, last as u64).is_ok() && byte == [2] {}
                    if rank == 1 {
                        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
                    }
                });
                group.reduce_scatter(anyccl::Io::in_place(&mut data), anyccl::ReduceOp::Sum).unwrap();
            });
            assert!(data[first..][..1 << 20] == vec![6; 1 << 20]);
            set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        }
    });
    Job::start("shm shm_method=read", 3).join_all();
}

#[test]
#[ignore = "needs unshare and the right to make user namespaces"]
fn ranks_fall_back_in_user_and_pid_namespaces() {
    ranks_that_cannot_read_each_other("", &["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]);
}

#[test]
fn without_shared_memory_auto_takes_tcp_on_all_ranks() {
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
