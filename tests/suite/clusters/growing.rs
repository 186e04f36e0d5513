//! Newcomers from other hosts.

use rstest::rstest;

use super::job;
use crate::groups::exercise;
use crate::grow::{grow_to, is_newcomer};
use crate::support::PATIENCE;
use crate::support::network::Network;
use crate::support::processes::{Job, Signal, connect, in_each_rank, say, say_error};

fn newcomer(members: &Job) -> Job {
    let mut newcomer = job("auto", 1, "10.77.0.1");
    newcomer.set("MASTER_PORT", members.port.number());
    newcomer.set("ANYCCL_JOIN", 1);
    newcomer
}

#[test]
#[ignore = "needs root"]
fn a_job_on_one_host_grows_to_two() {
    in_each_rank(|| {
        let comm = connect();
        assert_eq!(comm.group().backend(), if is_newcomer(&*comm) { "hybrid" } else { "shm" });
        let mut grown = grow_to(comm, 3);
        assert_eq!((grown.group().backend(), grown.group().host_of(2)), ("hybrid", Some(2)));
        exercise(&mut *grown, 50_000, 0);
    });
    let (network, mut members) = (Network::new(2), job("auto", 2, "10.77.0.1"));
    let mut newcomer = newcomer(&members);
    network.start_all(&mut members, &[0, 0]);
    network.start_all(&mut newcomer, &[1]);
    members.join_all();
    newcomer.join_all();
}

#[rstest]
#[case::a_rank_is_left_on_the_masters_host(&[0, 1, 0], "3 ranks")]
#[case::none_is(&[0, 1, 1], "Unsupported by None: grow: no rank can open the rendezvous")]
#[ignore = "needs root"]
fn the_master_port_is_served_by_a_rank_on_its_host(#[case] hosts: &[usize], #[case] outcome: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        if !is_newcomer(&*comm) {
            say("ready");
            std::iter::repeat_with(|| comm.barrier()).find_map(Result::err);
            comm = comm.shrink(&[]).unwrap();
            match comm.grow(PATIENCE) {
                Ok(grown) => comm = grown.inspect(|grown| say(format_args!("{} ranks", grown.size()))).unwrap(),
                Err(error) => say_error(&error),
            }
        }
        exercise(&mut *comm, 1000, 0);
    });
    let (network, mut members) = (Network::new(3), job("auto", 3, "10.77.0.1"));
    let mut newcomer = newcomer(&members);
    network.start_all(&mut members, hosts);
    network.start_all(&mut newcomer, &[2]);
    members.expect(0..3, &["ready"]);
    members.signal(0, Signal::KILL);
    members.expect(1..3, &[outcome]);
    (1..3).for_each(|rank| drop(members.join(rank)));
}
