//! The `anyccl` command, run as a user runs it.

mod trace;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rstest::rstest;

const ANYCCL: &str = env!("CARGO_BIN_EXE_anyccl");
const PATIENCE: Duration = Duration::from_secs(120);

/// Killed when dropped, and its ranks with it.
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
        assert!(start.elapsed() < PATIENCE, "waited too long");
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
fn s3_four_jobs_at_once_get_four_ports() {
    let jobs = [0; 4].map(|_| start(anyccl("run -n 3 --").args([ANYCCL, "self-test"])));
    for Finished { code, err, .. } in jobs.map(finish) {
        assert_eq!(code, Some(0), "{err}");
    }
}

#[rstest]
#[case("run -n 2 -- no-such-program", "cannot start no-such-program")]
#[case("run -n 0 -- true", "1..=1024")]
#[case("bench -b 1M -e 1K", "expected at most -e")]
#[case("bench -e 12X", "such as 8, 64K or 1G")]
#[case("bench -e 1024G", "lower -e or -n")]
#[case("bench -f 1", "2..")]
#[case("bench --op allreduce", "all_reduce")]
#[case("bench -d f8", "f16, bf16, f32")]
#[case("bench -o bit_or", "bit_or cannot reduce f32")]
#[case("bench --backend mpi", "auto, shm, hybrid, tcp")]
#[case("bench --plot no/such/folder.svg", "cannot write the plot")]
fn bad_arguments_are_refused_with_the_reason(#[case] arguments: &str, #[case] reason: &str) {
    let Finished { code, out, err } = run(&mut anyccl(arguments));
    assert!(code.is_some_and(|code| code != 0) && out.is_empty() && err.contains(reason), "{out}{err}");
}

#[test]
fn bench_prints_a_table() {
    let table = succeed(&mut anyccl("bench -b 8 -e 8K -f 32 --iters 5"));
    let rows: Vec<Vec<_>> =
        table.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_whitespace().collect()).collect();
    assert!(table.contains("all_reduce f32 sum on shm, 2 ranks") && table.contains("0 OK"), "{table}");
    let shown: Vec<_> = rows.iter().map(|row| (row[0], row[1], row[5], row.len())).collect();
    assert_eq!(shown, [("8", "2", "0", 10), ("256", "64", "0", 10), ("8192", "2048", "0", 10)]);
}

fn json(arguments: &str) -> Vec<serde_json::Value> {
    serde_json::from_str(&succeed(&mut anyccl(&format!("bench --format json {arguments}")))).unwrap()
}

#[rstest]
fn bench_checks_every_operation(#[values("", "--in-place --rewrite")] mode: &str) {
    let rows = json(&format!("-n 3 --op all --backend shm,tcp -b 12 -e 120000 -f 100 --iters 4 {mode}"));
    assert_eq!(rows.len(), 2 * (14 * 3 + 1));
    for row in rows {
        let number = |field: &str| row[field].as_f64().unwrap();
        let factor = match row["op"].as_str().unwrap() {
            "all_reduce" => 4.0 / 3.0,
            "reduce" | "broadcast" | "send_recv" | "barrier" => 1.0,
            _ => 2.0 / 3.0,
        };
        let near = |a: f64, b: f64| (a - b).abs() < 1e-3 + a * 1e-3;
        assert!(near(number("algbw_gbs"), number("bytes") / number("time_us") / 1e3), "{row}");
        assert!(near(number("busbw_gbs"), number("algbw_gbs") * factor), "{row}");
        assert!(["min_us", "p50_us", "p99_us", "max_us"].map(number).is_sorted() && number("min_us") > 0.0, "{row}");
        assert_eq!(row["wrong"], 0, "{row}");
    }
}

#[rstest]
#[case("i8,u8,i16,u16,i32,u32,i64,u64,f16,bf16,f32,f64", "sum,prod,min,max,avg", 60)]
#[case("i8,u64", "bit_and,bit_or,bit_xor", 6)]
fn bench_checks_every_type_and_reduction(#[case] types: &str, #[case] reductions: &str, #[case] count: usize) {
    let rows = json(&format!("-n 7 --backend tcp -d {types} -o {reductions} -b 16K -e 16K --iters 1"));
    assert_eq!(rows.iter().filter(|row| row["wrong"] == 0).count(), count);
}

#[test]
fn bench_writes_csv_and_a_plot() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("a & plot.svg");
    let csv = succeed(anyccl("bench --op gather,reduce -e 64 --iters 3 --format csv --plot").arg(&plot));
    let lines: Vec<_> = csv.lines().collect();
    assert!(
        lines[0].starts_with("backend,op,dtype,reduce_op,ranks,in_place,on_device,bytes,count,iters,time_us,"),
        "{csv}"
    );
    assert!(lines.len() == 9 && lines[1].starts_with("shm,gather,f32,,2,false,false,8,2,3,"), "{csv}");
    let svg = fs::read_to_string(plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("gather f32 on shm") && svg.contains("reduce f32 sum on shm"));
}

#[test]
fn bench_joins_the_job_of_a_launcher() {
    let output = succeed(anyccl("run -n 3 --").arg(ANYCCL).args("bench -e 8 --iters 2 --format csv".split(' ')));
    assert!(output.lines().count() == 2 && output.contains("[0] shm,all_reduce,f32,sum,3,"), "{output}");
}

#[test]
fn doctor_tests_each_backend() {
    let report = succeed(&mut anyccl("doctor"));
    let self_test = report.split_once("Self-test").unwrap().1;
    assert!(self_test.contains("shm    ok") && self_test.contains("tcp    ok"), "{report}");
}

#[test]
fn doctor_reports_a_bad_setting() {
    let Finished { code, out, .. } = run(anyccl("doctor").env("ANYCCL_TUNE", "fast"));
    assert!(code == Some(1) && out.contains("ANYCCL_TUNE = \"fast\": expected one of off, safe, full"), "{out}");
}

#[test]
fn doctor_lists_what_it_tried() {
    let report = succeed(anyccl("doctor").env("ANYCCL_RCCL_LIBRARY", "/no/such/librccl.so"));
    assert!(report.contains("rccl   no  RCCL cannot be used") && report.contains("/no/such/librccl.so"), "{report}");
}

#[test]
#[ignore = "needs UCX and two GPUs, or the stand-ins"]
fn doctor_and_bench_use_the_devices() {
    let report = succeed(&mut anyccl("doctor"));
    assert!(
        report.contains("nccl   ok  NCCL 2.")
            && report.contains("/libnccl.so.2")
            && report.contains("ucx    ok  UCX 1."),
        "{report}"
    );
    assert!(report.split_once("Self-test").unwrap().1.contains("nccl   ok"), "{report}");
    let rows = json("--device cuda --backend auto,shm,ucx --op all -b 4K -e 4K --iters 2");
    assert!(rows.len() == 45 && rows[0]["backend"] == "nccl");
    assert!(rows.iter().all(|row| row["wrong"] == 0 && row["on_device"] == true));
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
