//! `anyccl run` with job objects. The ranks are this test binary again.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

use rstest::rstest;

use crate::{Running, TIMEOUT, anyccl, finish, start, succeed, wait_until};

/// Starts three ranks that each start a child and sleep. Each of those processes holds a port for as long as it lives.
/// Returns the launcher and the ports.
fn sleepers(folder: &Path, status_of_rank_1: Option<i32>) -> (Running, Vec<u16>) {
    let (program, name) = (env::current_exe().unwrap(), thread::current().name().unwrap().to_owned());
    let arguments = ["--exact", &name, "--nocapture"];
    if let Ok(rank) = env::var("RANK") {
        let held = TcpListener::bind("127.0.0.1:0").unwrap();
        println!("\nport {}", held.local_addr().unwrap().port());
        if rank != "child" {
            let mut child = Running(
                Command::new(program).args(arguments).env("RANK", "child").stdout(Stdio::piped()).spawn().unwrap(),
            );
            let mut lines = BufReader::new(child.0.stdout.take().unwrap()).lines().map(Result::unwrap);
            println!("{}", lines.find(|line| line.starts_with("port")).unwrap());
            std::mem::forget(child);
        }
        if let Some(status) = status_of_rank_1.filter(|_| rank == "1") {
            wait_until(|| std::fs::exists(env::var("GO").unwrap()).unwrap());
            std::process::exit(status);
        }
        thread::sleep(2 * TIMEOUT);
        std::process::exit(0);
    }
    let go = folder.join("go");
    let mut running = start(anyccl("run -n 3 --pin --").arg(program).args(arguments).env("GO", &go));
    let mut output = BufReader::new(running.0.stdout.take().unwrap());
    let port = |line: String| line.split_once("] port ")?.1.parse().ok();
    let ports: Vec<u16> = output.by_ref().lines().map(Result::unwrap).filter_map(port).take(6).collect();
    running.0.stdout = Some(output.into_inner());
    assert!(ports.len() == 6 && ports.iter().all(|&port| is_held(port)));
    status_of_rank_1.inspect(|_| std::fs::write(go, "").unwrap());
    (running, ports)
}

fn is_held(port: u16) -> bool {
    TcpListener::bind(("127.0.0.1", port)).is_err()
}

#[test]
fn run_labels_output_and_sets_torchruns_variables() {
    let output = succeed(anyccl("run -n 2 -- cmd /c").arg("echo %RANK% %WORLD_SIZE% %MASTER_ADDR%"));
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    assert_eq!(lines, ["[0] 0 2 127.0.0.1", "[1] 1 2 127.0.0.1"]);
}

#[rstest]
#[case(7, "rank 1 exited with code 7", 7)]
#[case(0xc000_0100_u32 as i32, "rank 1 ended with status 0xc0000100", 255)]
fn run_names_the_failed_rank_and_ends_the_rest(#[case] status: i32, #[case] message: &str, #[case] code: i32) {
    let folder = tempfile::tempdir().unwrap();
    let (running, ports) = sleepers(folder.path(), Some(status));
    let finished = finish(running);
    assert!(finished.err.contains(message) && finished.code == Some(code), "{:?} {}", finished.code, finished.err);
    wait_until(|| !ports.iter().any(|&port| is_held(port)));
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let (running, ports) = sleepers(&env::temp_dir(), None);
    drop(running);
    wait_until(|| !ports.iter().any(|&port| is_held(port)));
}
