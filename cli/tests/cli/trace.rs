//! `anyccl trace`, on the files of real jobs.

use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::time::Duration;
use std::{fs, thread};

use anyccl::{Buf, BufMut, Call, Communicator, Config, ErrorKind, Io, ReduceOp, Worker};
use rstest::rstest;
use serde_json::Value;
use tempfile::TempDir;

use crate::{anyccl, run, succeed};

/// Runs `body` on a thread for each rank, with traces in `folder`. No rank leaves before all have finished.
fn run_job(folder: &Path, backend: &str, ranks: usize, body: impl Fn(&mut dyn Communicator) + Sync) {
    let config = Config::builder().set("backend", backend).set("algorithm", "ring").set("trace_dir", folder.display());
    let comms = anyccl::connect_local(&config.timeout(crate::TIMEOUT).build().unwrap(), ranks).unwrap();
    let _comms: Vec<_> = thread::scope(|scope| {
        let start = |mut comm: Box<dyn Communicator>| scope.spawn(|| (body(&mut *comm), comm).1);
        comms.into_iter().map(start).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    });
}

fn report(folder: &Path) -> String {
    succeed(anyccl("trace").arg(folder))
}

#[track_caller]
fn assert_says(report: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(report.contains(phrase), "{phrase:?} is not in:\n{report}"));
}

fn sum(comm: &mut dyn Communicator, count: usize) -> anyccl::Result<()> {
    comm.all_reduce(Io::in_place(&mut vec![1.0f32; count]), ReduceOp::Sum)
}

fn events(folder: &Path) -> Vec<Value> {
    let timeline: Value = serde_json::from_slice(&fs::read(folder.join("timeline.json")).unwrap()).unwrap();
    timeline["traceEvents"].as_array().unwrap().clone()
}

#[rstest]
fn a_failure_leaves_traces_that_show_where_the_ranks_diverged(#[values("shm", "tcp")] backend: &str) {
    let folder = TempDir::new().unwrap();
    run_job(&folder.path().join("new"), backend, 4, |comm| {
        (0..1000).for_each(|_| sum(comm, 8).unwrap());
        let count = if comm.rank() == 2 { 9 } else { 8 };
        sum(comm, count).unwrap_err();
    });
    assert_says(
        &report(&folder.path().join("new")),
        &[
            "traces of 4 of its 4 ranks",
            "with Mismatch",
            "at collective #1001: ranks 0-1, 3 made all_reduce #1001 (f32, count 8, sum); rank 2 made all_reduce #1001 (f32, count 9",
        ],
    );
}

#[test]
fn a_rank_that_never_came_is_shown_to_be_behind() {
    let (folder, failed) = (TempDir::new().unwrap(), Barrier::new(3));
    run_job(folder.path(), "tcp", 3, |comm| {
        sum(comm, 1).unwrap();
        if comm.rank() != 1 {
            comm.run(Call::barrier().timeout(Duration::from_millis(500))).unwrap_err();
        }
        failed.wait();
    });
    let phrases =
        ["ranks 0, 2 made barrier #2, but rank 1 did not (last collective: all_reduce #1", "slow: rank 1 kept"];
    assert_says(&report(folder.path()), &phrases);
}

/// Most ranks wait for a neighbour, or in another group, and never for rank 3 itself.
#[rstest]
fn the_slow_rank_is_found_through_those_that_only_waited(#[values("shm", "tcp")] backend: &str) {
    let folder = TempDir::new().unwrap();
    run_job(folder.path(), backend, 6, |comm| {
        let (rank, mut pair) = (comm.rank(), comm.split(Some(comm.rank() as u32 / 2), 0).unwrap().unwrap());
        for _ in 0..4 {
            thread::sleep(Duration::from_millis(if rank == 3 { 250 } else { 0 }));
            sum(&mut *pair, 4).and_then(|()| sum(comm, 60)).unwrap();
        }
        assert!(comm.group().write_trace().unwrap().starts_with(folder.path()));
    });
    let report = report(folder.path());
    assert_says(&report, &["agree on every collective"]);
    assert!(report.lines().find(|line| line.starts_with("slow")).unwrap().starts_with("slow: rank 3 "), "{report}");
    let waits =
        events(folder.path()).into_iter().filter(|event| event["ph"] == "X" && event["dur"].as_f64() > Some(1e5));
    assert!(waits.filter(|event| event["name"] == "all_reduce").count() >= 5 * 4);
}

#[test]
fn transfers_and_refusals_are_recorded_too() {
    let folder = TempDir::new().unwrap();
    run_job(folder.path(), "shm", 2, |comm| {
        let (peer, worker) = (1 - comm.rank(), Worker::new(comm.split(Some(7), 0).unwrap().unwrap()).unwrap());
        let (_waiting, _sent) = (worker.recv([0u8], peer, 5), worker.send([0u16; 3], peer, 6).wait().unwrap());
        if peer == 1 { comm.send(Buf::new(&[1i64]), 1) } else { comm.recv(BufMut::new(&mut [0i64]), 0) }.unwrap();
        comm.broadcast(BufMut::new(&mut [0]), 2).unwrap_err();
        let text = fs::read_to_string(comm.group().write_trace().unwrap()).unwrap();
        serde_json::from_str::<Value>(&text).unwrap();
        let blocking = if peer == 1 { "i64, count 1, to rank 1, tag 0" } else { "i64, count 1, from rank 0, tag 0" };
        let posted = format!(r#""state":"running","arguments":"u8, count 1, from rank {peer}, tag 5","posted":true"#);
        assert_says(&text, &[blocking, &posted, r#""refused","state":"failed","sequence":2"#, r#""name":"job/1:7""#]);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_trace_that_cannot_be_written_hides_no_error() {
    let unset = anyccl::connect(&Config::default()).unwrap().group().write_trace().unwrap_err();
    assert!(unset.kind() == ErrorKind::InvalidArgument && unset.to_string().contains("ANYCCL_TRACE_DIR"));
    let in_a_file = std::env::current_exe().unwrap().join("traces");
    run_job(&in_a_file, "shm", 2, |comm| {
        assert_says(
            &comm.group().write_trace().unwrap_err().to_string(),
            &[&format!("cannot write the trace {}", in_a_file.display())],
        );
        let count = 1 + comm.rank();
        assert_eq!(sum(comm, count).unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

/// Copies the sample trace files, and returns their folder and their paths in rank order.
fn samples() -> (TempDir, Vec<PathBuf>) {
    let (folder, source) =
        (TempDir::new().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats/trace-v1"));
    let copy = |entry: fs::DirEntry| {
        Some(folder.path().join(entry.file_name())).inspect(|path| _ = fs::copy(entry.path(), path).unwrap())
    };
    let mut paths: Vec<_> = fs::read_dir(source).unwrap().flatten().filter_map(copy).collect();
    paths.sort();
    (folder, paths)
}

const SAMPLE_DIVERGENCE: &str = "sum); rank 2 made reduce #4 (f32, count 8, sum, root 0)";

#[test]
fn version_1_is_read_whole() {
    let (folder, _) = samples();
    assert_says(&report(folder.path()), &["3 of its 3 ranks", "with Mismatch", SAMPLE_DIVERGENCE, "slow: rank 1 "]);
    let count = |phase: &str| events(folder.path()).iter().filter(|event| event["ph"] == phase).count();
    assert!(count("X") >= 9 && count("b") == count("e") && count("b") > 0);
}

#[test]
fn missing_cut_and_damaged_files_give_a_partial_answer() {
    let (folder, paths) = samples();
    let text = fs::read_to_string(&paths[2]).unwrap();
    fs::remove_file(&paths[1]).unwrap();
    for length in (0..text.len() - 2).step_by(41) {
        fs::write(&paths[2], &text[..length]).unwrap();
        let report = report(folder.path());
        assert_says(&report, &["is cut off", "no trace of rank", "partial", "with Mismatch"]);
        let has_newest_call = text[..length].split("\"calls\":[\n").nth(1).is_some_and(|calls| calls.contains('\n'));
        assert_eq!(report.contains(SAMPLE_DIVERGENCE), has_newest_call, "{report}");
    }
    for (from, to, says) in [
        ("\"version\":1", "\"version\":2", "has version 2"),
        ("\"groups\"", "groups", "is damaged"),
        ("\"ranks\":3", "\"ranks\":99999999999", "is damaged"),
        ("\"kind\":\"Mismatch", "\"kind\":\"\\u001b[2JOdd", "with  [2JOdd"),
    ] {
        fs::write(&paths[2], text.replace(from, to)).unwrap();
        assert_says(&report(folder.path()), &[says]);
    }
}

#[test]
fn the_latest_job_is_read_unless_another_is_named() {
    let (folder, paths) = samples();
    let old = paths[0].file_name().unwrap().to_str().unwrap().split('-').nth(1).unwrap();
    paths
        .iter()
        .for_each(|path| fs::write(path, fs::read_to_string(path).unwrap().replace("_ns\":1", "_ns\":")).unwrap());
    run_job(folder.path(), "shm", 1, |comm| drop(comm.group().write_trace().unwrap()));
    assert_says(&report(folder.path()), &["1 of its 1 ranks", &format!("for --job: {old}")]);
    assert_says(&succeed(anyccl("trace --job").arg(old).arg(folder.path())), &[SAMPLE_DIVERGENCE]);

    let empty = TempDir::new().unwrap();
    for (arguments, folder, says) in [
        ("trace --job 0", folder.path(), "there is no job \"0\""),
        ("trace", empty.path(), "has no trace to read"),
        ("trace", &empty.path().join("missing"), "cannot read the folder"),
    ] {
        let finished = run(anyccl(arguments).arg(folder));
        assert_eq!(finished.code, Some(1));
        assert_says(&finished.err, &[says]);
    }
}

/// Without limits on what is parsed, each of these files would need many times its size in memory.
#[cfg(target_os = "linux")]
#[rstest]
#[case::short_calls(r#""calls":["#, r#"{"group":0,"operation":"a","state":"b","start_ns":1},"#, 48, "too much to hold")]
#[case::a_long_string(r#""calls":""#, "\u{80}", 3, "longer than the limit")]
fn a_large_file_is_read_in_little_memory(
    #[case] head: &str,
    #[case] item: &str,
    #[case] mib: usize,
    #[case] says: &str,
) {
    let (folder, paths) = samples();
    let start = fs::read_to_string(&paths[2]).unwrap().split_once("\"calls\"").unwrap().0.to_owned();
    fs::write(&paths[2], [&start, head, &item.repeat((mib << 20) / item.len()), "\n{"].concat()).unwrap();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "ulimit -v 262144 && exec \"$@\"", "sh", crate::ANYCCL, "trace"]).arg(folder.path());
    assert_says(&succeed(&mut command), &[says, "with Mismatch"]);
}
