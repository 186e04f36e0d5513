//! `split`, and how failures cross from one group to another.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Buf, BufMut, Call, Communicator, ErrorKind, Io, ReduceOp, Transfer};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::process_state::Resources;
use crate::support::processes::{self, Job, Signal, connect, in_each_rank, say, say_error};
use crate::support::scenario::{COLLECTIVES, Placement, Scenario};
use crate::support::{assert_error, each_on_a_thread, host_backends, on_threads};
use crate::transfers::receive_one;

/// Returns the job rank of each member of the group, after checking the list against what the members themselves send.
pub fn members(comm: &mut dyn Communicator) -> Vec<usize> {
    let (own, mut all) = (comm.group().job_rank(comm.rank()).unwrap() as u64, vec![0; comm.size()]);
    comm.all_gather(Io::new(&[own], &mut all)).unwrap();
    let listed: Vec<_> = (0..comm.size()).map(|rank| comm.group().job_rank(rank).unwrap()).collect();
    assert!(all.iter().map(|&rank| rank as usize).eq(listed.iter().copied()));
    listed
}

/// Runs every collective and a ring of transfers, and checks their results.
pub fn exercise(comm: &mut dyn Communicator, count: usize, seed: u64) {
    COLLECTIVES
        .iter()
        .for_each(|&operation| Scenario::new(operation, count, Placement::Mixed, seed).check(comm, false));
    let (rank, size, mut got) = (comm.rank(), comm.size(), vec![0; count]);
    let (sent, before) = (vec![seed + rank as u64; count], (rank + size - 1) % size);
    comm.batch(&mut [
        Transfer::send(Buf::new(&sent), (rank + 1) % size),
        Transfer::recv(BufMut::new(&mut got), before),
    ])
    .unwrap();
    assert_eq!(got, vec![seed + before as u64; count]);
}

#[apply(host_backends)]
#[case::outside("outside")]
fn split_orders_by_key_and_then_by_rank(#[case] setup: &str) {
    on_threads(setup, 7, |comm| {
        let rank = comm.rank();
        let (color, key) =
            ((rank != 3).then_some(if rank % 2 == 0 { 0 } else { u32::MAX }), if rank < 4 { 9 } else { i64::MIN });
        let Some(mut child) = comm.split(color, key).unwrap() else {
            assert_eq!(rank, 3);
            return comm.barrier().unwrap();
        };
        let expected: &[usize] = if rank % 2 == 0 { &[4, 6, 0, 2] } else { &[5, 1] };
        assert_eq!(members(&mut *child), expected);
        assert_eq!((child.group().former_rank(child.rank()), child.group().former_rank(9)), (Some(rank), None));
        exercise(&mut *child, 50, color.unwrap().into());
        comm.barrier().unwrap();
    });
}

#[apply(host_backends)]
fn groups_nest_and_outlive_their_parents(#[case] setup: &str) {
    in_each_rank(|| {
        let (before, mut comm) = (Resources::now(), connect());
        let own = comm.rank();
        for depth in 0..40 {
            let (rank, size) = (comm.rank(), comm.size());
            let color = if depth % 10 == 9 { 2 * rank / size } else { 0 };
            comm = comm.split(Some(color as u32), -(rank as i64)).unwrap().unwrap();
            assert_eq!(comm.group().former_rank(comm.rank()), Some(rank));
            assert_eq!(members(&mut *comm)[comm.rank()], own);
        }
        assert_eq!(comm.size(), 1);
        drop(comm);
        before.assert_restored();
    });
    Job::start(setup, 6).join_all();
}

#[apply(host_backends)]
fn groups_are_used_and_split_from_several_threads_at_once(#[case] setup: &str) {
    on_threads(setup, 4, |comm| {
        let rank = comm.rank() as u32;
        let children = [0, rank % 2, rank / 2, 0].map(|color| comm.split(Some(color), 0).unwrap().unwrap());
        each_on_a_thread(children.into_iter().zip(0..), |(mut child, seed)| {
            for count in [1, 3000, 70_000] {
                exercise(&mut *child, count, seed);
                exercise(&mut *child.split(Some(0), 0).unwrap().unwrap(), count, seed + 10);
            }
        });
    });
}

#[test]
fn a_group_on_one_host_gets_shared_memory() {
    in_each_rank(|| {
        let mut comm = connect();
        let host = comm.group().host_of(comm.rank()).unwrap();
        let mut local = comm.split(Some(host as u32), 0).unwrap().unwrap();
        assert_eq!(
            (comm.group().backend(), local.group().backend(), local.group().host_of(1)),
            ("hybrid", "shm", Some(0))
        );
        exercise(&mut *local, 100, 0);
    });
    let mut job = Job::new("auto", 4);
    for rank in 0..4 {
        job.set("ANYCCL_HOST_ID", rank % 2);
        job.start_rank(rank);
    }
    job.join_all();
}

#[cfg(target_os = "linux")]
#[apply(host_backends)]
fn sixty_four_groups_fit_the_descriptor_limit_and_use_no_cpu_when_idle(#[case] setup: &str) {
    use crate::support::process_state;

    in_each_rank(|| {
        process_state::limit_descriptors(1024);
        let mut comm = connect();
        let memory = || process_state::kib("RssAnon") + process_state::kib("RssShmem");
        let before = memory();
        let mut groups: Vec<_> = (0..64).map(|_| comm.split(Some(0), 0).unwrap().unwrap()).collect();
        // Every link that a group can have gets opened.
        for (group, value) in groups.iter_mut().zip(1u32..) {
            let (sent, mut got) = ([value; 8], [0; 8]);
            let sends = (0..8).map(|peer| Transfer::send(Buf::new(&sent[..1]), peer));
            let recvs = got.chunks_mut(1).enumerate().map(|(peer, one)| Transfer::recv(BufMut::new(one), peer));
            group.batch(&mut sends.chain(recvs).collect::<Vec<_>>()).unwrap();
            assert_eq!(got, sent);
            (0..8).for_each(|root| group.gather(Io::new(&[value + 1], &mut got), root).unwrap());
            assert_eq!(got, [value + 1; 8]);
        }
        comm.barrier().unwrap();
        let (each, idle) = ((memory() - before) / 64, process_state::cpu_while_idle());
        say(format_args!(
            "{} descriptors, {each} KiB a group, {idle:?} of CPU in an idle second",
            Resources::now().descriptors
        ));
        assert!(each < 1024 && idle < Duration::from_millis(5), "{each} KiB a group, {idle:?} of CPU");
        comm.barrier().unwrap();
    });
    let mut job = Job::start(setup, 8);
    println!("{}", job.hear(0));
    job.join_all();
}

#[apply(host_backends)]
fn a_split_against_another_call_is_a_mismatch(#[case] setup: &str) {
    on_threads(setup, 3, |comm| {
        let error = if comm.rank() == 1 { comm.barrier().unwrap_err() } else { comm.split(Some(0), 0).unwrap_err() };
        assert_error(&error, ErrorKind::Mismatch, &["split #1", "barrier #1"]);
    });
}

#[apply(host_backends)]
fn a_failure_stays_in_its_group(#[case] setup: &str) {
    on_threads(setup, 4, |comm| {
        let (rank, mut pair) = (comm.rank(), comm.split(Some(comm.rank() as u32 / 2), 0).unwrap().unwrap());
        if rank == 3 {
            pair.abort_handle().abort();
        }
        match pair.barrier() {
            Ok(()) => assert!(rank < 2),
            Err(error) => {
                assert_error(&error, ErrorKind::Aborted, &["rank 1 is rank 3 of the job"]);
                assert_eq!((rank / 2, error.peer(), error.job_peer()), (1, Some(1), Some(3)));
            }
        }
        drop(pair);
        exercise(comm, 40_000, 0);
    });
}

/// Rank 0 shares a group with rank 1 only, which shares another with rank 2, the victim.
#[apply(host_backends)]
fn a_failure_in_another_group_is_traced_to_its_cause(#[case] setup: &str, #[values(true, false)] is_killed: bool) {
    in_each_rank(|| {
        let mut comm = connect();
        let rank = comm.rank();
        let mut near = comm.split((rank < 2).then_some(0), 0).unwrap();
        let mut far = comm.split((rank > 0).then_some(0), 0).unwrap();
        comm.barrier().unwrap();
        drop(comm);
        say("ready");
        let error = match (&mut near, &mut far) {
            (Some(_), Some(far)) => far.barrier().unwrap_err(),
            (Some(near), None) if is_killed => near.barrier().unwrap_err(),
            (Some(near), None) => near.run(Call::barrier().timeout(Duration::from_secs(3))).unwrap_err(),
            _ => return processes::wait_to_be_killed(),
        };
        say(format_args!("{:?}, {:?} of the job: {error}", error.peer(), error.job_peer()));
    });
    let mut job = Job::start(setup, 3);
    job.expect(0..3, &["ready"]);
    job.signal(2, if is_killed { Signal::KILL } else { Signal::STOP });
    job.expect(
        [0],
        &["None, Some(2) of the job", if is_killed { "died" } else { "rank 2 of the job does not answer" }],
    );
}

#[apply(host_backends)]
fn groups_called_in_opposite_orders_are_reported_as_a_deadlock(#[case] setup: &str) {
    let done = Barrier::new(2);
    on_threads(setup, 2, |comm| {
        let mut both = [(); 2].map(|()| comm.split(Some(0), 0).unwrap().unwrap());
        comm.barrier().unwrap();
        let (rank, mut data) = (comm.rank(), [0]);
        let limit = Duration::from_secs(1 + 2 * rank as u64);
        let error =
            both[rank].run(Call::all_reduce(Io::in_place(&mut data), ReduceOp::Sum).timeout(limit)).unwrap_err();
        done.wait();
        assert_error(&error, ErrorKind::Timeout, &["deadlock: rank 0 waits for rank 1 waits for rank 0"]);
    });
}

#[apply(host_backends)]
fn a_death_during_a_split_is_named(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        say("ready");
        say_error(
            &std::iter::repeat_with(|| comm.split(Some(comm.rank() as u32 % 2), 0)).find_map(Result::err).unwrap(),
        );
    });
    for delay in [0, 3, 10, 40] {
        let mut job = Job::start(setup, 5);
        job.expect(0..5, &["ready"]);
        std::thread::sleep(Duration::from_millis(delay));
        job.signal(2, Signal::KILL);
        job.expect([0, 1, 3, 4], &["PeerLost by Some(2)"]);
    }
}

/// Ranks 0 and 3 have no link when rank 0 drops the job's communicator. Rank 3's long wait opens one.
#[apply(host_backends)]
fn a_clean_exit_is_no_death_in_a_group_that_was_left_earlier(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        let (rank, mut all) = (comm.rank(), comm.split(Some(0), 0).unwrap().unwrap());
        if rank == 0 {
            drop(comm);
            std::thread::sleep(Duration::from_millis(300));
            return all.send(Buf::new(&[1]), 3).unwrap();
        }
        if rank == 3 {
            assert_eq!(receive_one(&mut *all, 0), 1);
            std::thread::sleep(Duration::from_millis(300));
            return (1..8).filter(|&peer| peer != 3).for_each(|peer| comm.send(Buf::new(&[2]), peer).unwrap());
        }
        assert_eq!(receive_one(&mut *comm, 3), 2);
    });
    Job::start(setup, 8).join_all();
}

#[test]
fn a_failure_that_was_recovered_from_is_not_the_cause_of_a_later_timeout() {
    let done = Barrier::new(3);
    on_threads("shm", 3, |comm| {
        if let Some(mut pair) = comm.split((comm.rank() > 0).then_some(0), 0).unwrap() {
            if comm.rank() == 2 {
                pair.abort_handle().abort();
            }
            pair.barrier().unwrap_err();
            pair.shrink(&[]).unwrap();
        }
        done.wait();
        let outcome = (comm.rank() != 1).then(|| comm.run(Call::barrier().timeout(Duration::from_secs(1))));
        done.wait();
        outcome.map(Result::unwrap_err).inspect(|error| assert_eq!(error.peer(), Some(1), "{error}"));
    });
}
