//! `anyccl run` with shells and signals.

use std::io::{BufRead, BufReader, Read};
use std::process::Command;

use rstest::rstest;
use rustix::process::{Pid, Signal, kill_process};

use crate::{Finished, Running, anyccl, finish, run, start, succeed, wait_until};

fn shell(ranks: usize, script: &str) -> Command {
    let mut command = anyccl(&format!("run -n {ranks} -- sh -c"));
    command.arg(script);
    command
}

/// Starts ranks that each start a child and sleep. Returns the launcher, and the ids of all those processes.
fn sleepers(ranks: usize, before: &str, after: &str) -> (Running, Vec<String>) {
    let mut running = start(&mut shell(ranks, &format!("{before} sleep 600 & echo $$ $!; {after} wait")));
    let mut output = BufReader::new(running.0.stdout.take().unwrap());
    let lines: Vec<_> = output.by_ref().lines().take(ranks).map(Result::unwrap).collect();
    running.0.stdout = Some(output.into_inner());
    (running, lines.iter().flat_map(|line| line.split(' ').skip(1).map(String::from)).collect())
}

fn assert_all_end(pids: &[String]) {
    let state = |pid| run(Command::new("ps").args(["-o", "stat=", "-p"]).arg(pid)).out;
    let is_running = |pid| state(pid).trim().chars().next().is_some_and(|letter| letter != 'Z');
    assert!(!pids.is_empty());
    wait_until(|| !pids.iter().any(is_running));
}

#[test]
fn run_gives_each_job_a_secret_of_its_own() {
    let secrets =
        || succeed(&mut shell(2, "echo $ANYCCL_SECRET")).lines().map(|line| line[4..].to_owned()).collect::<Vec<_>>();
    let (first, second) = (secrets(), secrets());
    assert!(first[0].len() == 64 && first[0] == first[1] && first[0] != second[0], "{first:?}");
    assert_eq!(succeed(shell(1, "echo $ANYCCL_SECRET").env("ANYCCL_SECRET", "given")), "[0] given\n");
}

#[test]
fn run_labels_output_and_sets_torchruns_variables() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR; printf 'no newline' >&2";
    let Finished { code, out, err } = run(&mut shell(2, script));
    let sorted = |text: &str| {
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort();
        lines.join("|")
    };
    assert_eq!(code, Some(0));
    assert_eq!(sorted(&out), "[0] 0 0 2 127.0.0.1|[1] 1 1 2 127.0.0.1");
    assert_eq!(sorted(&err), "[0] no newline|[1] no newline");
}

#[test]
fn run_passes_arguments_as_they_are() {
    assert_eq!(succeed(anyccl("run -n 1 -- echo").args(["$(id)", "a  b;", "--help"])), "[0] $(id) a  b; --help\n");
}

#[rstest]
#[case("exit 7", "rank 1 exited with code 7", 7)]
#[case("kill -SEGV $$", "rank 1 was killed by SIGSEGV", 139)]
fn run_names_the_failed_rank_and_ends_the_rest(#[case] failure: &str, #[case] message: &str, #[case] code: i32) {
    let (running, pids) = sleepers(3, "trap '' TERM;", &format!("[ $RANK = 1 ] && {failure};"));
    let finished = finish(running);
    assert!(finished.err.contains(message), "{}", finished.err);
    assert_eq!(finished.code, Some(code));
    assert_all_end(&pids);
}

/// Rank 1 fails `failures` times. Rank 0 runs until rank 1 has been started `starts` times, and a while longer.
#[rstest]
#[case::keep_going("--keep-going", 1, 1, Some(7), "the others go on")]
#[case::made_good("--restart 2", 2, 3, Some(0), "starting it again to join")]
#[case::too_few_restarts("--restart 1", 2, 2, Some(7), "the others go on")]
fn survivors_may_run_on_and_a_failed_rank_start_again(
    #[case] option: &str,
    #[case] failures: usize,
    #[case] starts: usize,
    #[case] code: Option<i32>,
    #[case] words: &str,
) {
    let (folder, count) = (tempfile::tempdir().unwrap(), "$(cat starts | wc -l)");
    let script = format!(
        "if [ $RANK = 1 ]; then echo join=$ANYCCL_JOIN >>starts; [ {count} -gt {failures} ] || exit 7; \
         else until [ {count} -ge {starts} ]; do sleep 0.05; done; sleep 1.5; echo survived; fi"
    );
    std::fs::write(folder.path().join("starts"), "").unwrap();
    let finished =
        run(anyccl(&format!("run -n 2 {option} -- sh -c")).arg(script).current_dir(&folder).env("ANYCCL_JOIN", "1"));
    assert_eq!((finished.code, &*finished.out), (code, "[0] survived\n"), "{}", finished.err);
    assert!(finished.err.contains(&format!("rank 1 exited with code 7; {words}")), "{}", finished.err);
    let expected = format!("join=\n{}", "join=1\n".repeat(starts - 1));
    assert_eq!(std::fs::read_to_string(folder.path().join("starts")).unwrap(), expected);
}

#[test]
fn a_restarted_rank_does_not_wait_for_a_job_that_has_ended() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "[ $ANYCCL_JOIN ] && touch again && exec {} self-test; [ $RANK = 1 ] && exit 7; until [ -e again ]; do sleep 0.05; done",
        crate::ANYCCL
    );
    let Finished { code, err, .. } = run(anyccl("run -n 2 --restart 1 -- sh -c").arg(script).current_dir(&folder));
    assert!(code == Some(7) && err.contains("the job ended without admitting it again"), "{err}");
}

#[rstest]
fn a_job_that_cannot_form_is_ended(#[values("--keep-going", "--restart 1")] option: &str, #[values(0, 1)] victim: u8) {
    let script = format!("[ $RANK$ANYCCL_JOIN = {victim} ] && exit 7; exec {} self-test", crate::ANYCCL);
    let Finished { code, err, .. } = run(anyccl(&format!("run -n 3 {option} -- sh -c")).arg(script));
    let words = format!("rank {victim} exited with code 7 before the job had formed");
    assert!(code == Some(7) && err.contains(&words), "{err}");
}

#[test]
fn a_stopped_rank_that_the_others_have_done_without_is_ended() {
    let (folder, await_stop) =
        (tempfile::tempdir().unwrap(), "until ps -o stat= -p $(cat pid) | grep -q T; do sleep 0.05; done");
    let script = format!("if [ $RANK = 1 ]; then echo $$ >pid; kill -STOP $$; else {await_stop}; fi");
    let Finished { code, err, .. } = run(shell(2, &script).current_dir(&folder));
    assert!(code == Some(1) && err.contains("rank 1 was stopped, and the others ended without it"), "{err}");
}

#[test]
fn other_output_ends_a_progress_bars_line() {
    let folder = tempfile::tempdir().unwrap();
    let rank = "printf \"\\r1%%\" >&2; until grep -q % log; do sleep 0.05; done; echo line";
    let script = format!("{} run -n 1 -- sh -c '{rank}' >log 2>&1; cat log", crate::ANYCCL);
    assert_eq!(succeed(Command::new("sh").args(["-c", &script]).current_dir(&folder)), "[0] 1%\n[0] line\n");
}

#[test]
fn a_progress_bar_is_shown_before_its_line_ends() {
    let (mut running, mut shown) = (start(&mut shell(1, "printf '\\r1%%\\r2%%'; sleep 600")), [0; 13]);
    let mut output = running.0.stdout.take().unwrap();
    let reader = std::thread::spawn(move || output.read_exact(&mut shown).map(|()| shown));
    wait_until(|| reader.is_finished());
    assert_eq!(&reader.join().unwrap().unwrap(), b"[0] 1%\r[0] 2%");
}

#[test]
fn run_forwards_ctrl_c() {
    let (running, pids) = sleepers(2, "trap 'echo saved; exit' INT;", "");
    kill_process(Pid::from_child(&running.0), Signal::INT).unwrap();
    let finished = finish(running);
    assert_eq!((finished.code, finished.out.matches("saved").count()), (Some(130), 2), "{}", finished.out);
    assert_all_end(&pids);
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let (running, pids) = sleepers(2, "", "");
    drop(running);
    assert_all_end(&pids);
}

#[cfg(target_os = "linux")]
#[test]
fn pin_gives_ranks_cpus_of_their_own_among_those_allowed() {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    // The launcher inherits this thread's affinity.
    let lists = |arguments: &str, allowed: &[usize]| {
        let mut affinity = CpuSet::new();
        allowed.iter().for_each(|&cpu| affinity.set(cpu));
        sched_setaffinity(None, &affinity).unwrap();
        let out = succeed(&mut anyccl(&format!("run {arguments} -- grep Cpus_allowed_list /proc/self/status")));
        let ends = |line: &str| line.split(['\t', ',', '-']).skip(1).map(|cpu| cpu.parse().unwrap()).collect();
        let mut lists: Vec<Vec<usize>> = out.lines().map(ends).collect();
        lists.sort();
        lists
    };
    let own = sched_getaffinity(None).unwrap();
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| own.is_set(cpu)).take(2).collect();
    let (count, last) = (allowed.len(), &allowed[allowed.len() - 1..]);

    assert_eq!(lists(&format!("-n {count} --pin"), &allowed), Vec::from_iter(allowed.chunks(1)));
    assert_eq!(lists("-n 1 --pin", last), [last]);
    assert_eq!(lists(&format!("-n {count}"), &allowed), vec![allowed.clone(); count]);
    assert_eq!(lists("-n 3 --pin", &allowed), vec![allowed.clone(); 3]);
}
