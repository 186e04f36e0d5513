//! Tests that watch which ports a rank listens on, as Linux lists them.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rstest::rstest;

use crate::connecting::{total, wait_until};
use crate::support::processes::{self, Job, Signal, in_each_rank, say, say_error};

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

/// Connects to each port that a process listens on. Some connections send junk or wrong lengths, and more stay silent
/// than the process will keep open.
fn send_junk(pid: u32) -> Vec<TcpStream> {
    let messages: [&[u8]; 6] = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"accl\xff\xff\xff\xff",
        b"accl\x00\x01\x00\x00half",
        b"accl\x02\x00\x00\x00\xff\xff",
        b"ac",
        b"accs\x02\x00\x00\x00\x00\x07",
    ];
    let mut clients = Vec::new();
    for (ip, port) in listeners(pid) {
        assert_eq!(ip, "0100007F", "a job on one host has to listen on loopback only");
        for message in messages.into_iter().chain([&b""[..]; 70]) {
            clients.push(TcpStream::connect(("127.0.0.1", port)).unwrap());
            let _ = clients.last().unwrap().write_all(message);
        }
    }
    assert!(!clients.is_empty());
    clients
}

#[rstest]
fn junk_and_silence_neither_break_nor_delay_a_job(#[values("tcp", "tcp secret=0123456789abcdef")] setup: &str) {
    in_each_rank(|| {
        let mut comm = processes::connect();
        say("ready");
        // The data links are opened after this, while the junk connections are still open.
        wait_until(|| fs::exists(std::env::var("GO").unwrap()).unwrap());
        assert_eq!(total(&mut *comm, 1), 2);
    });
    let (mut job, folder) = (Job::new(setup, 2), tempfile::tempdir().unwrap());
    job.set("GO", folder.path().join("go").display());
    job.start_rank(0);
    wait_until(|| listeners(job.pid(0)).len() == 3);
    let (_before, start) = (send_junk(job.pid(0)), Instant::now());
    job.start_rank(1);
    job.expect(0..2, &["ready"]);
    assert_eq!(listeners(job.pid(0)).len(), 1, "the store and the rendezvous have to close");
    let _after = [send_junk(job.pid(0)), send_junk(job.pid(1))];
    fs::write(folder.path().join("go"), "").unwrap();
    job.join_all();
    assert!(start.elapsed() < Duration::from_secs(9), "a silent client is dropped only after 10 s");
}

#[rstest]
fn a_rank_that_dies_while_the_job_forms_is_named(#[values(0, 1)] victim: usize) {
    in_each_rank(|| say_error(&anyccl::connect(&processes::config()).unwrap_err()));
    let mut job = Job::new("auto", 3);
    (0..2).for_each(|rank| job.start_rank(rank));
    // Rank 1 starts to listen just before it introduces itself to rank 0.
    wait_until(|| !listeners(job.pid(1)).is_empty());
    thread::sleep(Duration::from_secs(1));
    job.signal(victim, Signal::KILL);
    job.expect([1 - victim], &[&format!("PeerLost by Some({victim})")]);
}
