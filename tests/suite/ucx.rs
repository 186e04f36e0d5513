//! What only the UCX backend has: UCX's log, its releases, and its connections.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io::{self, Write};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use anyccl::{BufMut, ErrorKind};
use rstest::rstest;

use crate::connecting::total;
use crate::support::assert_error;
use crate::support::gpu::in_repository;
use crate::support::process_state::limit_descriptors;
use crate::support::processes::{self, Job, Signal, connect, in_each_rank, say, say_error};

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn record_log(level: tracing::Level) {
    tracing_subscriber::fmt().with_max_level(level).with_writer(|| Log).init();
}

fn logged() -> String {
    String::from_utf8_lossy(&LOG.lock().unwrap()).into_owned()
}

/// Logs a message as UCX's own code does, through the copy of UCX that the backend has loaded.
fn report(level: c_int, text: &std::ffi::CStr) {
    type Dispatch = unsafe extern "C" fn(*const c_char, c_uint, *const c_char, c_int, *mut c_void, *const c_char, ...);
    // SAFETY: `Dispatch` is the type of `ucs_log_dispatch`, and `ucs_global_opts` starts with a log component's settings.
    unsafe {
        let library = libloading::Library::new("libucs.so.0").unwrap();
        let options = *library.get::<*mut c_void>(b"ucs_global_opts").unwrap();
        let dispatch = library.get::<Dispatch>(b"ucs_log_dispatch").unwrap();
        dispatch(c"test.c".as_ptr(), 1, c"test".as_ptr(), level, options, c"%s".as_ptr(), text.as_ptr());
    }
}

#[test]
#[ignore = "needs UCX"]
fn an_error_is_a_warning_and_a_fatal_one_fails_the_call() {
    in_each_rank(|| {
        record_log(tracing::Level::WARN);
        let mut comm = connect();
        report(1, c"please raise ulimit -l");
        assert_eq!(total(&mut *comm, 1), 2);
        assert!(logged().contains("UCX: please raise ulimit -l"), "{}", logged());
        let error = std::thread::scope(|scope| {
            if comm.rank() == 1 {
                scope.spawn(|| {
                    std::thread::sleep(std::time::Duration::from_millis(200));
                    report(0, c"a receive completed with an error");
                });
            }
            comm.recv(BufMut::new(&mut [0]), 1 - comm.rank()).unwrap_err()
        });
        assert_error(&error, ErrorKind::Backend, &["UCX has stopped: a receive completed with an error"]);
        assert!(comm.rank() == 1 || error.peer() == Some(1), "{error}");
        assert_eq!(total(&mut *comm.shrink(&[]).unwrap(), 1), 2);
    });
    Job::start("ucx", 2).join_all();
}

#[test]
#[ignore = "needs UCX"]
fn a_job_that_ends_well_logs_no_warning() {
    in_each_rank(|| {
        record_log(tracing::Level::WARN);
        let mut comm = connect();
        (0..5).for_each(|_| assert_eq!(total(&mut *comm.split(Some(0), 0).unwrap().unwrap(), 1), 3));
        std::thread::sleep(std::time::Duration::from_millis(150 * comm.rank() as u64));
        drop(comm);
        assert_eq!(logged(), "");
    });
    Job::start("ucx", 3).join_all();
}

#[test]
#[ignore = "needs UCX"]
fn ucx_is_told_the_size_of_the_job_and_of_the_host() {
    in_each_rank(|| {
        record_log(tracing::Level::DEBUG);
        let on_host = if connect().rank() < 2 { 2 } else { 1 };
        for line in ["number of endpoints is 3\n".into(), format!("number of endpoints per node is {on_host}\n")] {
            assert!(logged().contains(&line), "no {line:?}");
        }
    });
    let mut job = Job::new("ucx hosts=aab", 3);
    job.set("UCX_LOG_LEVEL", "debug");
    job.start_all();
    job.join_all();
}

/// UCX only logs that it cannot accept a connection, and its peer sees a link that breaks.
#[rstest]
#[ignore = "needs UCX"]
fn a_rank_with_no_descriptor_for_a_connection_is_blamed(#[values(0, 1)] spare: u64) {
    in_each_rank(|| {
        let mut comm = connect();
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            limit_descriptors(fs::read_dir("/proc/self/fd").unwrap().count() as u64 - 1 + spare);
        }
        say_error(&comm.split(Some(0), 0).unwrap_err());
    });
    let mut job = Job::new("ucx", 3);
    job.set("UCX_TLS", "self,tcp");
    job.start_all();
    job.expect([1], &["ulimit -n"]);
    job.expect([0, 2], &["by Some(1)", "ulimit -n"]);
    job.join_all();
}

#[test]
#[ignore = "needs prepare_third_party.sh on Debian 12"]
fn debian_12s_release_is_refused() {
    in_each_rank(|| say_error(&anyccl::connect(&processes::config()).unwrap_err()));
    let (mut job, folder) =
        (Job::new("ucx", 1), in_repository(&format!("third_party/ucx-1.13/usr/lib/{}-linux-gnu", env::consts::ARCH)));
    ["LD_LIBRARY_PATH", "ANYCCL_UCX_LIBRARY"].iter().for_each(|name| job.set(name, folder.display()));
    job.start_all();
    job.expect([0], &["Unavailable", "is version 1.13.1, older than 1.17", "pip install libucx-cu12"]);
}

/// Otherwise a rank whose `split` fails at its last step would come to `shrink` a whole timeout after the others.
#[test]
#[ignore = "needs UCX"]
fn closing_does_not_wait_for_a_stopped_rank_that_was_sent_no_data() {
    in_each_rank(|| {
        let comm = connect();
        if comm.rank() == 1 {
            return processes::signal_self_after(Duration::ZERO, Signal::STOP);
        }
        sleep(Duration::from_millis(500));
        drop(comm);
        say("closed");
    });
    // `expect` gives up long before this timeout.
    Job::start("ucx timeout=3600", 2).expect([0], &["closed"]);
}

/// A sender that stops while it writes to a rank's UCX queue blocks that queue for all. A test cannot cause that at
/// will, so two ranks wait for each other, as they then would.
#[test]
#[ignore = "needs UCX"]
fn a_stopped_rank_is_blamed_for_what_looks_like_a_deadlock() {
    in_each_rank(|| {
        let mut comm = connect();
        match comm.rank() {
            2 => processes::signal_self_after(Duration::ZERO, Signal::STOP),
            rank => say_error(&comm.recv(BufMut::new(&mut [0]), 1 - rank).unwrap_err()),
        }
    });
    Job::start("ucx timeout=5", 3).expect(0..2, &["by Some(2)", "rank 2 does not answer"]);
}
