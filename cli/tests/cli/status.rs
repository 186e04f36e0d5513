//! `anyccl status`. Other tests' jobs run at the same time, so each test picks out its own.

use std::io::{BufRead, BufReader};
use std::sync::Mutex;
use std::thread;

use anyccl::{BufMut, Communicator, Config, Io, ReduceOp};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{anyccl, run, start, succeed, wait_until};

/// Makes no call until the test has finished looking.
type Idle<'a> = dyn Fn() -> anyccl::Result<()> + 'a;

fn job_named(id: &str) -> Value {
    serde_json::from_str::<Value>(&succeed(&mut anyccl(&format!("status --format json --job {id}")))).unwrap()["jobs"]
        [0]
    .take()
}

/// Runs `program` on four ranks, and `look` with the job's id meanwhile. The ranks are then aborted.
fn while_running(
    program: impl Fn(&mut dyn Communicator, &Idle<'_>) -> anyccl::Result<()> + Sync,
    look: impl FnOnce(&str),
) {
    let folder = TempDir::new().unwrap();
    let config = Config::builder().set("trace_dir", folder.path().display()).timeout(crate::TIMEOUT).build().unwrap();
    let (mut ranks, looking) = (anyccl::connect_local(&config, 4).unwrap(), Mutex::new(()));
    let (file, abort) = (ranks[0].group().write_trace().unwrap(), ranks[0].abort_handle());
    thread::scope(|scope| {
        let guard = looking.lock().unwrap();
        for comm in &mut ranks {
            scope.spawn(|| program(&mut **comm, &|| looking.lock().map(drop).or(Ok(()))));
        }
        look(file.file_name().unwrap().to_str().unwrap().split('-').nth(1).unwrap());
        abort.abort();
        drop(guard);
    });
}

fn await_verdict(id: &str, group: usize, words: [&str; 2]) -> Value {
    let mut job = Value::Null;
    wait_until(|| {
        job = job_named(id);
        job["groups"][group]["verdict"].as_str().is_some_and(|it| it.starts_with(words[0]) && it.ends_with(words[1]))
    });
    job
}

#[test]
fn it_says_who_waits_for_whom_and_saves_the_traces() {
    let program = |comm: &mut dyn Communicator, idle: &Idle<'_>| {
        (0..6).try_for_each(|_| comm.all_reduce(Io::in_place(&mut [1u32; 256]), ReduceOp::Sum))?;
        if comm.rank() == 2 { idle() } else { comm.barrier() }
    };
    while_running(program, |id| {
        let job =
            await_verdict(id, 0, ["ranks 0-1, 3 have waited ", " s in barrier #7 for rank 2, which is in no call"]);
        let (group, pid) = (&job["groups"][0], std::process::id());
        assert_eq!(job["ranks"][2], json!({"rank": 2, "host": "127.0.0.1", "pid": pid, "state": "running"}));
        assert_eq!(
            group["members"][2],
            json!({"rank": 2, "collectives": 6, "bytes": 6144, "call": null, "failure": null})
        );
        assert_eq!((&group["backend"], &group["members"][3]["call"]["operation"]), (&json!("shm"), &json!("barrier")));

        let folder = TempDir::new().unwrap();
        let table = succeed(anyccl(&format!("status --job {id} --write-traces")).arg(folder.path().join("new")));
        assert!(table.contains("group job, on shm: ranks 0-1, 3") && table.contains("6.00 KiB  no call"), "{table}");
        assert!(succeed(anyccl("trace").arg(folder.path().join("new"))).contains("traces of 4 of its 4 ranks"));

        let mut watching = start(&mut anyccl(&format!("status --job {id} --format json --watch 0.1")));
        let lines = BufReader::new(watching.0.stdout.take().unwrap()).lines().take(2);
        let seconds = |line: String| {
            let view: Value = serde_json::from_str(&line).unwrap();
            view["jobs"][0]["groups"][0]["members"][0]["call"]["seconds"].as_f64().unwrap()
        };
        assert!(
            matches!(lines.map(Result::unwrap).map(seconds).collect::<Vec<_>>()[..], [first, next] if first < next)
        );
    });
}

#[test]
fn it_follows_a_wait_into_another_group() {
    let program = |comm: &mut dyn Communicator, idle: &Idle<'_>| {
        let mut pair = comm.split(Some(comm.rank() as u32 / 2), 0)?.unwrap();
        match comm.rank() {
            2 => pair.recv(BufMut::new(&mut [0u8]), 1),
            3 => idle(),
            _ => comm.barrier(),
        }
    };
    while_running(program, |id| {
        await_verdict(
            id,
            0,
            [
                "ranks 0-1 have waited ",
                "rank 3, which is in no call, and rank 2, which is in recv of the group job/1:1",
            ],
        );
        await_verdict(id, 2, ["rank 2 has waited ", " s in recv for rank 3, which is in no call"]);
    });
}

#[test]
fn a_job_that_is_not_there_is_an_error() {
    let finished = run(&mut anyccl("status --job none"));
    assert!(finished.code == Some(1) && finished.err.contains("no job none has a rank on this host"));
}

#[cfg(unix)]
#[test]
fn a_stopped_rank_is_named_and_the_job_is_not_disturbed() {
    use rustix::process::{Pid, Signal, kill_process};
    let script = format!("echo $$; exec {} bench -b 1M -e 1M --iters 1000000 >/dev/null", crate::ANYCCL);
    let mut running = start(anyccl("run -n 2 -- sh -c").arg(script));
    let lines = BufReader::new(running.0.stdout.as_mut().unwrap()).lines().take(2).map(Result::unwrap);
    let mut pids: Vec<_> = lines.collect();
    pids.sort();
    let (pid, mut id) = (pids[1][4..].parse::<i32>().unwrap(), None);
    wait_until(|| {
        let view: Value = serde_json::from_str(&succeed(&mut anyccl("status --format json"))).unwrap();
        let is_own = |job: &&Value| job["ranks"][1]["pid"] == pid && job["groups"][0]["backend"] == "shm";
        id = view["jobs"].as_array().unwrap().iter().find(is_own).map(|job| job["id"].as_str().unwrap().to_owned());
        id.is_some()
    });
    let (id, pid) = (id.unwrap(), Pid::from_raw(pid).unwrap());
    kill_process(pid, Signal::STOP).unwrap();
    let stopped = &await_verdict(&id, 0, ["rank 0 has waited ", "for rank 1, which is stopped"])["ranks"][1];
    assert_eq!((&stopped["state"], &stopped["pid"]), (&json!("stopped"), &json!(pid.as_raw_nonzero().get())));
    kill_process(pid, Signal::CONT).unwrap();
    await_verdict(&id, 0, ["no call has waited long", ""]);
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs root"]
fn another_user_sees_nothing() {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::process::CommandExt;
    let folder = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap();
    // Another process copies it, since a fork by another test would inherit the open file and keep it from running.
    succeed(std::process::Command::new("cp").arg(crate::ANYCCL).arg(folder.path()));
    while_running(
        |_, idle| idle(),
        |id| {
            assert_eq!(job_named(id)["id"], id);
            let seen = succeed(std::process::Command::new(folder.path().join("anyccl")).arg("status").uid(54_322));
            assert_eq!(seen, "no job of this user has a rank on this host\n");
        },
    );
}
