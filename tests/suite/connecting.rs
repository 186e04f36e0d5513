//! Forming a job: cases S3 and S5, disagreements, strangers and stores.

use std::collections::HashMap;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyccl::{Communicator, ConfigBuilder, ErrorKind, Io, Operation, ReduceOp, Result, Store};
use rstest::rstest;

use crate::support::processes::{self, Job, Port, in_each_rank, say, say_error};
use crate::support::scenario::{COLLECTIVES, Placement, Scenario};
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

#[rstest]
fn a_rank_that_dies_while_the_job_forms_is_named(#[values(0, 1)] victim: usize) {
    in_each_rank(|| say_error(&anyccl::connect(&processes::config()).unwrap_err()));
    let mut job = Job::new("auto", 3);
    (0..2).for_each(|rank| job.start_rank(rank));
    // Rank 1 listens from just before it hands in its card.
    wait_until(|| !listeners(job.pid(1)).is_empty());
    thread::sleep(Duration::from_secs(1));
    job.signal(victim, rustix::process::Signal::KILL);
    job.expect([1 - victim], &[&format!("PeerLost by Some({victim})")]);
}

#[test]
fn s3_fifty_jobs_on_one_port_and_four_at_once() {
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
fn s3_a_held_port_is_a_prompt_error(#[values("silent", "talks", "hangs up")] holder: &'static str) {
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

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < crate::support::PATIENCE);
        thread::sleep(Duration::from_millis(5));
    }
}

/// The TCP addresses that a process of ours listens on, as the kernel prints them, with their ports.
pub fn listeners(pid: u32) -> Vec<(String, u16)> {
    let links =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().filter_map(|fd| fs::read_link(fd.path()).ok());
    let sockets: Vec<_> = links.map(|link| link.display().to_string()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default())
        .concat();
    let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let listening = rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9])));
    let split =
        |row: Vec<&str>| row[1].split_once(':').map(|(ip, port)| (ip.into(), u16::from_str_radix(port, 16).unwrap()));
    listening.filter_map(split).collect()
}

/// Sends each of a process's ports junk, lies about length, and more silent callers than it will keep.
fn pester(pid: u32) -> Vec<TcpStream> {
    let greetings: [&[u8]; 6] = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"accl\xff\xff\xff\xff",
        b"accl\x00\x01\x00\x00half",
        b"accl\x02\x00\x00\x00\xff\xff",
        b"ac",
        b"accs\x02\x00\x00\x00\x00\x07",
    ];
    let mut callers = Vec::new();
    for (ip, port) in listeners(pid) {
        assert_eq!(ip, "0100007F", "a job on one host has to listen on loopback only");
        for greeting in greetings.into_iter().chain([&b""[..]; 70]) {
            callers.push(TcpStream::connect(("127.0.0.1", port)).unwrap());
            let _ = callers.last().unwrap().write_all(greeting);
        }
    }
    assert!(!callers.is_empty());
    callers
}

#[rstest]
fn junk_and_silence_neither_break_nor_delay_a_job(#[values("tcp", "tcp secret=0123456789abcdef")] setup: &str) {
    in_each_rank(|| {
        let mut comm = processes::connect();
        say("ready");
        // The data links are opened after this, past the strangers.
        wait_until(|| fs::exists(std::env::var("GO").unwrap()).unwrap());
        assert_eq!(total(&mut *comm, 1), 2);
    });
    let (mut job, folder) = (Job::new(setup, 2), tempfile::tempdir().unwrap());
    job.set("GO", folder.path().join("go").display());
    job.start_rank(0);
    wait_until(|| listeners(job.pid(0)).len() == 3);
    let (_before, start) = (pester(job.pid(0)), Instant::now());
    job.start_rank(1);
    job.expect(0..2, &["ready"]);
    assert_eq!(listeners(job.pid(0)).len(), 1, "the store and the rendezvous have to close");
    let _after = [pester(job.pid(0)), pester(job.pid(1))];
    fs::write(folder.path().join("go"), "").unwrap();
    job.join_all();
    assert!(start.elapsed() < Duration::from_secs(9), "a silent caller is dropped only after 10 s");
}

#[derive(Default)]
struct OwnStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for OwnStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

#[test]
fn a_store_of_ones_own_serves_one_job_after_another() {
    let store = Arc::new(OwnStore::default());
    each_on_a_thread(0..3, |rank| {
        for job in 0..3 {
            // The others then find the last job's entry first.
            thread::sleep(Duration::from_millis(if rank == 0 { 50 } else { 0 }));
            let mut comm = join(builder("auto interface=lo").rank(rank).world_size(3).store(store.clone())).unwrap();
            assert_eq!(total(&mut *comm, job), 3 * job);
        }
    });
}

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
