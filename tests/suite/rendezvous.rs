//! The ways for ranks to find each other.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;
use std::{fs, thread};

use anyccl::{ConfigBuilder, ErrorKind};
use rstest::rstest;

use crate::connecting::{join, total, wait_until};
use crate::support::processes::{self, Job, Port, in_each_rank};
use crate::support::{assert_error, builder, each_on_a_thread};

fn member(url: &str, rank: usize, size: usize) -> ConfigBuilder {
    builder("auto interface=127.0.0.1").set("rendezvous", url).rank(rank).world_size(size)
}

/// Forms two jobs of different sizes at once in the same store, three times over. The rank 0 of each starts last.
fn two_jobs_share(url: &str) {
    each_on_a_thread([("a", 2), ("b", 3)], |(name, size)| {
        each_on_a_thread(0..size, |rank| {
            for round in 0..3 {
                thread::sleep(Duration::from_millis(if rank == 0 { 30 } else { 0 }));
                let mut comm = join(member(&format!("{url}?job={name}"), rank, size)).unwrap();
                assert_eq!(total(&mut *comm, round), size * round);
            }
        });
    });
}

/// Leaves the entry of a rank 0 that was killed, for job `a`.
fn crash_in(url: &str, has_entry: impl FnMut() -> bool) {
    let mut job = Job::new("auto interface=127.0.0.1", 2);
    job.set("ANYCCL_RENDEZVOUS", format!("{url}?job=a"));
    job.start_rank(0);
    wait_until(has_entry);
}

#[test]
fn a_folder_serves_two_jobs_after_a_crash_and_is_left_empty() {
    in_each_rank(|| drop(processes::connect()));
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("new folder");
    let url = format!("file://{}", folder.display());
    crash_in(&url, || folder.join("anyccl-a-invitation").exists());
    two_jobs_share(&url);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    let in_a_file = std::env::current_exe().unwrap().join("x").display().to_string();
    let error = join(member(&format!("file://{in_a_file}"), 0, 2)).unwrap_err();
    assert_error(&error, ErrorKind::Unavailable, &[&format!("folder {in_a_file}")]);
}

#[test]
fn two_rank_zeros_in_one_store_are_told() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("file://{}", folder.path().display());
    let errors = each_on_a_thread(0..2, |_| join(member(&url, 0, 2).timeout(Duration::from_secs(3))).unwrap_err());
    let first = errors.iter().find(|error| error.kind() != ErrorKind::Timeout).unwrap();
    assert_error(first, ErrorKind::Mismatch, &["two processes claim to be rank 0", "?job="]);
}

#[rstest]
#[ignore = "needs IPv6 on loopback"]
fn the_master_may_be_ipv6_loopback(#[values("::1", "[::1]", "url")] master: &str) {
    let port = Port::reserve();
    each_on_a_thread(0..3, |rank| {
        let builder = builder("tcp").rank(rank).world_size(3);
        let builder = match master {
            "url" => builder.set("rendezvous", format!("tcp://[::1]:{}", port.number())),
            _ => builder.master(master, port.number()),
        };
        assert_eq!(total(&mut *join(builder).unwrap(), 1), 3);
    });
}

#[rstest]
fn a_custom_broadcast_is_made_once_by_every_rank(#[values("127.0.0.1", "nonesuch0")] interface: &str) {
    let shared = Arc::new((Mutex::new(Vec::new()), Barrier::new(3)));
    each_on_a_thread(0..3, |rank| {
        let shared = Arc::clone(&shared);
        let builder = builder("auto").set("interface", interface).rank(rank).world_size(3).broadcast(move |buffer| {
            shared.0.lock().unwrap().push((rank, buffer.to_vec()));
            shared.1.wait();
            buffer.copy_from_slice(&shared.0.lock().unwrap().iter().find(|call| call.0 == 0).unwrap().1);
            Ok(())
        });
        match (join(builder), rank) {
            (Ok(mut comm), _) => assert_eq!((total(&mut *comm, 1), interface), (3, "127.0.0.1")),
            (Err(error), 0) => {
                assert_error(&error, ErrorKind::Unavailable, &["nonesuch0 has no address", "lo has 127.0.0.1"])
            }
            (Err(error), _) => assert_error(&error, ErrorKind::PeerLost, &["rank 0 has failed"]),
        }
    });
    assert_eq!(shared.0.lock().unwrap().len(), 3);
}

#[test]
fn a_rank_with_a_bad_backend_still_takes_part_in_the_broadcast() {
    let (called, calls) = std::sync::mpsc::channel();
    let builder = builder("nonesuch").rank(0).world_size(2).broadcast(move |_| called.send(()).or(Ok(())));
    assert_error(&join(builder).unwrap_err(), ErrorKind::InvalidArgument, &["nonesuch"]);
    assert_eq!(calls.try_iter().count(), 1);
}

#[test]
fn a_full_port_range_is_a_prompt_error() {
    let (master, held) = (Port::reserve(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let range = format!("{0}-{0}", held.local_addr().unwrap().port());
    let error =
        join(builder("auto").rank(0).world_size(2).master("127.0.0.1", master.number()).set("port_range", &range));
    assert_error(&error.unwrap_err(), ErrorKind::Unavailable, &[&range, "widen"]);
}

struct Redis(Child, Port);

impl Redis {
    fn start() -> Self {
        let (port, mut command) = (Port::reserve(), Command::new("redis-server"));
        command.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &port.number().to_string(),
            "--save",
            "",
            "--requirepass",
            "p@ss",
        ]);
        let redis = Self(command.stdout(Stdio::null()).spawn().unwrap(), port);
        wait_until(|| redis.ask("PING").is_some());
        redis
    }

    fn ask(&self, command: &str) -> Option<String> {
        let mut stream = std::net::TcpStream::connect(("127.0.0.1", self.1.number())).ok()?;
        write!(stream, "AUTH p@ss\r\nSELECT 2\r\n{command}\r\n").ok()?;
        BufReader::new(stream).lines().nth(2)?.ok()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs redis-server"]
fn redis_serves_two_jobs_after_a_crash_and_is_left_empty() {
    in_each_rank(|| drop(processes::connect()));
    let redis = Redis::start();
    let url = |password: &str| format!("redis://:{password}@127.0.0.1:{}/2", redis.1.number());
    crash_in(&url("p%40ss"), || redis.ask("DBSIZE").unwrap() == ":1");
    assert!(!redis.ask("TTL anyccl/a/invitation").unwrap().starts_with(":-"), "the key has to expire");
    two_jobs_share(&url("p%40ss"));
    assert_eq!(redis.ask("DBSIZE").unwrap(), ":0");

    let error = join(member(&url("sesame"), 1, 2)).unwrap_err();
    assert_error(&error, ErrorKind::Unavailable, &["cannot use Redis at 127.0.0.1"]);
    assert!(!error.to_string().contains("sesame"));
}
