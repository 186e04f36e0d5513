//! Forming a job: choosing a backend, ports that are reused or taken, settings that disagree, and custom stores.

use std::collections::HashMap;
use std::io::Write;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyccl::{Communicator, ConfigBuilder, ErrorKind, Io, ReduceOp, Result, Store};
use rstest::rstest;

use crate::support::processes::Port;
use crate::support::{assert_error, builder, each_on_a_thread};

fn member(setup: &str, rank: usize, size: usize, port: u16) -> ConfigBuilder {
    builder(setup).rank(rank).world_size(size).master("127.0.0.1", port)
}

pub fn join(builder: ConfigBuilder) -> Result<Box<dyn Communicator>> {
    anyccl::connect(&builder.build()?)
}

pub fn total(comm: &mut dyn Communicator, value: usize) -> usize {
    let mut sum = [value as u64];
    comm.all_reduce(Io::in_place(&mut sum), ReduceOp::Sum).unwrap();
    sum[0] as usize
}

#[test]
fn with_no_settings_the_job_is_one_rank() {
    let mut comm = anyccl::connect(&anyccl::Config::from_env().unwrap()).unwrap();
    assert_eq!((comm.rank(), comm.size(), total(&mut *comm, 5)), (0, 1, 5));
}

#[rstest]
#[case::one_host(["a", "a", "a"], "shm", [0, 0, 0])]
#[case::two_hosts(["a", "b", "b"], "hybrid", [0, 1, 1])]
#[case::a_host_each(["a", "b", "c"], "tcp", [0, 1, 2])]
fn auto_picks_by_host(#[case] hosts: [&str; 3], #[case] backend: &str, #[case] leaders: [usize; 3]) {
    let port = Port::reserve();
    each_on_a_thread(0..3, |rank| {
        let mut comm = join(member("auto", rank, 3, port.number()).set("host_id", hosts[rank])).unwrap();
        assert_eq!(comm.group().backend(), backend);
        assert_eq!([0, 1, 2].map(|rank| comm.group().host_of(rank).unwrap()), leaders);
        assert_eq!(total(&mut *comm, 1), 3);
    });
}

#[test]
fn shm_across_hosts_is_refused_on_every_rank() {
    let port = Port::reserve();
    each_on_a_thread(0..2, |rank| {
        let error = join(member("shm", rank, 2, port.number()).set("host_id", rank)).unwrap_err();
        assert_error(&error, ErrorKind::Unavailable, &["one host", "rank 1"]);
    });
}

#[rstest]
#[case::backend("backend", "tcp", &["backend is auto on rank 0, but tcp on rank 2"])]
#[case::exact_order("exact_order", "on", &["exact_order is false on rank 0, but true on rank 2"])]
#[case::size("world_size", "4", &["world_size is 3 on rank 0, but 4 on rank 2"])]
#[case::rank("rank", "1", &["two processes claim to be rank 1"])]
fn ranks_that_disagree_are_all_told(#[case] key: &str, #[case] value: &str, #[case] words: &[&str]) {
    let port = Port::reserve();
    each_on_a_thread(0..3, |rank| {
        let builder = member("auto", rank, 3, port.number());
        assert_error(
            &join(if rank == 2 { builder.set(key, value) } else { builder }).unwrap_err(),
            ErrorKind::Mismatch,
            words,
        );
    });
}

#[test]
fn fifty_jobs_on_one_port_and_four_at_once() {
    each_on_a_thread(["shm", "tcp", "shm", "tcp"], |setup| {
        let port = Port::reserve();
        each_on_a_thread(0..3, |rank| {
            for job in 0..50 {
                assert_eq!(total(&mut *join(member(setup, rank, 3, port.number())).unwrap(), job), 3 * job);
            }
        });
    });
}

#[rstest]
fn a_held_port_is_a_prompt_error(#[values("silent", "talks", "hangs up")] holder: &'static str) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, start) = (listener.local_addr().unwrap(), Instant::now());
    listener.set_nonblocking(true).unwrap();
    thread::scope(|scope| {
        let ranks =
            scope.spawn(|| each_on_a_thread(0..2, |rank| join(member("auto", rank, 2, address.port())).unwrap_err()));
        while holder != "silent" && !ranks.is_finished() {
            if let (Ok((mut stream, _)), "talks") = (listener.accept(), holder) {
                let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
            }
            thread::sleep(Duration::from_millis(1));
        }
        for error in ranks.join().unwrap() {
            assert_error(&error, ErrorKind::Unavailable, &[&address.to_string(), "MASTER_PORT"]);
        }
    });
    assert!(start.elapsed() < Duration::from_secs(15));
}

#[test]
fn rank_0_of_a_large_job_may_be_slow_to_answer() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = member("auto", 1, 256, silent.local_addr().unwrap().port()).timeout(Duration::from_secs(7));
    assert_error(&join(client).unwrap_err(), ErrorKind::Timeout, &["rank 0 did not appear"]);
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < crate::support::PATIENCE);
        thread::sleep(Duration::from_millis(5));
    }
}

#[derive(Default)]
struct CustomStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for CustomStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

#[test]
fn a_custom_store_serves_one_job_after_another() {
    let store = Arc::new(CustomStore::default());
    each_on_a_thread(0..3, |rank| {
        for job in 0..3 {
            // The others then find the last job's entry first.
            thread::sleep(Duration::from_millis(if rank == 0 { 50 } else { 0 }));
            let mut comm =
                join(builder("auto interface=127.0.0.1").rank(rank).world_size(3).store(store.clone())).unwrap();
            assert_eq!(total(&mut *comm, job), 3 * job);
        }
    });
    assert_eq!(Vec::from_iter(store.0.lock().unwrap().values().map(Vec::len)), [0], "the entry has to be emptied");
}
