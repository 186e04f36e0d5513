//! The `anyccl` command, run as a user runs it.

mod bench;
mod doctor;
#[cfg_attr(unix, path = "launcher/unix.rs")]
#[cfg_attr(windows, path = "launcher/windows.rs")]
mod launcher;
mod status;
mod trace;

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rstest::rstest;

const ANYCCL: &str = env!("CARGO_BIN_EXE_anyccl");
const TIMEOUT: Duration = Duration::from_secs(120);

/// A started command. Dropping it kills the command, whose ranks then end too.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Finished {
    code: Option<i32>,
    out: String,
    err: String,
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "waited too long");
        thread::sleep(Duration::from_millis(5));
    }
}

fn start(command: &mut Command) -> Running {
    Running(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

fn finish(mut running: Running) -> Finished {
    fn drain(pipe: Option<impl Read + Send + 'static>) -> thread::JoinHandle<String> {
        thread::spawn(|| pipe.map(|pipe| std::io::read_to_string(pipe).unwrap()).unwrap_or_default())
    }
    let (out, err) = (drain(running.0.stdout.take()), drain(running.0.stderr.take()));
    wait_until(|| running.0.try_wait().unwrap().is_some());
    Finished { code: running.0.wait().unwrap().code(), out: out.join().unwrap(), err: err.join().unwrap() }
}

fn anyccl(arguments: &str) -> Command {
    let mut command = Command::new(ANYCCL);
    command.args(arguments.split_whitespace());
    command
}

fn run(command: &mut Command) -> Finished {
    finish(start(command))
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let Finished { code, out, err } = run(command);
    assert_eq!(code, Some(0), "{out}{err}");
    out
}

#[test]
fn four_jobs_at_once_get_four_ports() {
    let jobs = [0; 4].map(|_| start(anyccl("run -n 3 --").args([ANYCCL, "self-test"])));
    for Finished { code, err, .. } in jobs.map(finish) {
        assert_eq!(code, Some(0), "{err}");
    }
}

#[rstest]
#[case("run -n 2 -- no-such-program", "cannot start no-such-program")]
#[case("run -n 0 -- true", "1..=1024")]
#[case("status --watch 0", "0.1 to 86400")]
#[case("bench -b 1M -e 1K", "expected at most -e")]
#[case("bench -e 12X", "such as 8, 64K or 1G")]
#[case("bench -e 1024G", "lower -e or -n")]
#[case("bench -f 1", "2..")]
#[case("bench --op allreduce", "all_reduce")]
#[case("bench -d f8", "f16, bf16, f32")]
#[case("bench -o bit_or", "bit_or cannot reduce f32")]
#[case("bench --compress zip", "bf16, int8")]
#[case("bench --compress int8 --op scan", "expected only those after --op")]
#[case("bench --compress int8 -o max", "max cannot be compressed")]
#[case("bench --compress bf16 -d i32", "i32 cannot be compressed")]
#[case("bench --backend mpi", "auto, shm, hybrid, tcp")]
#[case("bench --plot no/such/folder.svg", "cannot write the plot")]
fn bad_arguments_are_refused_with_the_reason(#[case] arguments: &str, #[case] reason: &str) {
    let Finished { code, out, err } = run(&mut anyccl(arguments));
    assert!(code.is_some_and(|code| code != 0) && out.is_empty() && err.contains(reason), "{out}{err}");
}

#[rstest]
fn tune_saves_a_profile_and_says_what_it_chose(#[values("shm", "tcp")] backend: &str) {
    let folder = tempfile::tempdir().unwrap();
    let tune = |mode| {
        let mut command = anyccl("tune --op all_reduce,all_gather -b 128K -e 256K");
        run(command.env("ANYCCL_PROFILE_DIR", folder.path()).env("ANYCCL_BACKEND", backend).env("ANYCCL_TUNE", mode))
    };
    let refused = tune("off");
    assert!(refused.code == Some(1) && refused.err.contains("nothing to choose"), "{}", refused.err);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    let tuned = tune("safe");
    assert_eq!(tuned.code, Some(0), "{}", tuned.err);
    let saved: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(saved.len() == 1 && tuned.out.contains(saved[0].to_str().unwrap()) && tuned.out.contains("Gain"));
    let profile: serde_json::Value = serde_json::from_slice(&fs::read(&saved[0]).unwrap()).unwrap();
    let choices = profile["choices"].as_array().unwrap();
    assert_eq!((choices.len(), profile["backend"].as_str()), (4, Some(backend)));
    assert!(choices.iter().all(|choice| tuned.out.contains(choice["method"].as_str().unwrap())), "{}", tuned.out);
}
