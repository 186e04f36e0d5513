//! The tuner changes its choices between calls, and keeps them in profiles.

use std::fs;
use std::path::{Path, PathBuf};

use anyccl::{Communicator, DType, Io, Operation, ReduceOp};
use rstest::rstest;
use rstest_reuse::apply;
use serde_json::{Value, json};

use crate::support::processes::{Job, connect, in_each_rank, say};
use crate::support::scenario::Placement::Mixed;
use crate::support::scenario::{COLLECTIVES, Scenario};
use crate::support::{host_backends, is_exact, on_threads};

#[apply(host_backends)]
#[case::tcp_exact_order("tcp exact_order=true")]
#[case::outside("outside")]
fn results_hold_with_another_choice_for_every_call(#[case] setup: &str, #[values(2, 5)] ranks: usize) {
    on_threads(&format!("{setup} tune=restless"), ranks, |comm| {
        for operation in COLLECTIVES {
            for (seed, count) in (0..24).map(|seed| (seed, [3, 4_100][seed as usize % 2])) {
                let dtype = if is_exact(setup) { DType::F64 } else { DType::I64 };
                Scenario { dtype, ..Scenario::new(operation, count, Mixed, seed) }.check(comm, is_exact(setup));
            }
        }
    });
}

/// Returns the bits of sums of numbers that round differently in almost any other order.
fn sums(comm: &mut dyn Communicator, operation: Operation, count: usize) -> Vec<u32> {
    let value =
        |index: usize| ((index * 7919 + comm.rank() * 104_729) % 1009) as f32 / 7.0 * 3f32.powi(comm.rank() as i32);
    let mut values: Vec<_> = (0..count * comm.size()).map(value).collect();
    match operation {
        Operation::AllReduce => comm.all_reduce(Io::in_place(&mut values), ReduceOp::Sum),
        Operation::Reduce => comm.reduce(Io::in_place(&mut values), ReduceOp::Sum, 1),
        _ => comm.reduce_scatter(Io::in_place(&mut values), ReduceOp::Sum),
    }
    .unwrap();
    values.into_iter().map(f32::to_bits).collect()
}

fn all_sums(setup: &str, calls: usize) -> Vec<Vec<Vec<u32>>> {
    on_threads(setup, 5, |comm| {
        let cases =
            [Operation::AllReduce, Operation::Reduce, Operation::ReduceScatter].map(|op| [(op, 100), (op, 30_000)]);
        let distinct = |(operation, count)| {
            let mut results: Vec<_> = (0..calls).map(|_| sums(comm, operation, count)).collect();
            results.dedup();
            results
        };
        cases.into_iter().flatten().flat_map(distinct).collect()
    })
}

#[apply(host_backends)]
fn no_safe_choice_changes_a_bit(#[case] setup: &str) {
    assert!(all_sums(&format!("{setup} tune=restless"), 16) == all_sums(&format!("{setup} tune=off"), 1));
}

#[test]
fn full_tuning_tries_other_orders() {
    assert!(all_sums("tcp tune=full", 20)[0].len() > 6);
}

fn setup_with(backend: &str, folder: &Path) -> String {
    format!("{backend} profile_dir={}", folder.display())
}

fn write_profile(setup: &str, ranks: usize, calls: usize) -> (PathBuf, Value) {
    let paths = on_threads(setup, ranks, |comm| {
        (0..calls).for_each(|_| drop(sums(comm, Operation::AllReduce, 30_000)));
        (comm.rank() == 0).then(|| comm.group().write_profile().unwrap())
    });
    let path = paths[0].clone().unwrap();
    let profile = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    (path, profile)
}

/// Replaces the choices of a profile with one for a large all_reduce.
fn with_choice(mut profile: Value, method: &str) -> Value {
    profile["choices"] = json!([{
        "operation": "all_reduce", "kind": "rounding", "from_bytes": 524_288,
        "method": method, "segment_bytes": 32_768, "depth": 1, "streams_result": false,
    }]);
    profile
}

#[test]
fn a_profile_is_saved_and_used_but_never_changes_a_safe_result() {
    let folder = tempfile::tempdir().unwrap();
    let setup = setup_with("tcp", folder.path());
    let (path, profile) = write_profile(&setup, 5, 60);
    assert_eq!((&profile["version"], &profile["choices"][0]["operation"]), (&json!(1), &json!("all_reduce")));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    let first_sums =
        |more: &str| on_threads(&format!("{setup} {more}"), 5, |comm| sums(comm, Operation::AllReduce, 30_000));
    let (untuned, usual) = (first_sums("tune=off"), &profile["choices"][0]["method"]);
    let other = if usual == "two_step" || usual == "direct" { "chunked_ring" } else { "two_step" };
    fs::write(&path, with_choice(profile, other).to_string()).unwrap();
    assert!(first_sums("tune=full") == first_sums(&format!("tune=off algorithm={other}")));
    assert!(first_sums("tune=full") != untuned);
    assert!(first_sums("tune=safe") == untuned && first_sums("tune=off") == untuned);
}

#[rstest]
#[case::cut_off(|profile: Value| profile.to_string()[..100].to_owned(), "EOF")]
#[case::empty(|_| String::new(), "EOF")]
#[case::later(|profile| changed(profile, "/version", json!(2)), "version 2")]
#[case::foreign(|profile| changed(profile, "/hardware", json!("an abacus")), "another machine")]
#[case::foreign_peers(|profile| changed(profile, "/all_hardware", json!("0")), "other hardware")]
#[case::bad_size(|profile| changed(profile, "/choices/0/segment_bytes", json!(0)), "power of two")]
fn a_bad_profile_is_ignored_by_all_with_one_warning(#[case] damage: fn(Value) -> String, #[case] words: &str) {
    in_each_rank(|| {
        let log = tempfile::NamedTempFile::new().unwrap();
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(log.reopen().unwrap()).init();
        let mut comm = connect();
        Scenario::new(Operation::AllReduce, 150_000, Mixed, 0).check(&mut *comm, false);
        say(format_args!("warnings: {:?}", fs::read_to_string(log).unwrap()));
    });
    let folder = tempfile::tempdir().unwrap();
    let setup = setup_with("tcp", folder.path());
    let (path, profile) = write_profile(&setup, 2, 0);
    fs::write(path, damage(with_choice(profile, "direct"))).unwrap();
    let mut job = Job::start(&setup, 2);
    job.expect([0], &["is ignored", words]);
    job.expect([1], &["warnings: \"\""]);
    job.join_all();
}

fn changed(mut profile: Value, pointer: &str, value: Value) -> String {
    *profile.pointer_mut(pointer).unwrap() = value;
    profile.to_string()
}
