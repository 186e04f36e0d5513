//! Tests of the search, on made-up times.

use rstest::rstest;

use super::*;
use crate::coll::tune::Method;
use crate::comm::tuning::{Case, Kind};
use crate::types::operation::Operation;

const BYTES: usize = 1 << 20;

fn search(mode: Mode, known: Option<Choice>) -> Search {
    let methods = (0..4).map(|number| Method::new(number, "", true)).collect();
    let case = Case::new(Operation::AllReduce, Kind::Plain, BYTES);
    Search::new(Space { depths: 0..=2, ..Space::new(case, methods, 14..=20, 17, 4 << 20) }, BYTES, mode, known)
}

/// A cost function that is `nanos` at `optimum`, and rises with the distance from it.
fn convex_cost(optimum: Choice, nanos: u64) -> impl Fn(Choice) -> u64 + Copy {
    move |choice| {
        let percent = 40 * u64::from(choice.method != optimum.method)
            + 12 * u64::from(choice.segment.abs_diff(optimum.segment))
            + 8 * u64::from(choice.depth.abs_diff(optimum.depth))
            + 10 * u64::from(choice.streams_result != optimum.streams_result);
        nanos * (100 + percent) / 100
    }
}

/// Makes `calls` calls, whose times `cost` gives, and returns their mean time.
fn drive(search: &mut Search, calls: u64, cost: impl FnMut(Choice) -> u64) -> u64 {
    drive_with_latency(search, calls, 0, cost)
}

fn drive_with_latency(search: &mut Search, calls: u64, latency: u64, mut cost: impl FnMut(Choice) -> u64) -> u64 {
    let call = |_| {
        let nanos = cost(search.next_call().0);
        if search.record(nanos).is_some() {
            search.conclude(latency);
        }
        nanos
    };
    (0..calls).map(call).sum::<u64>() / calls
}

#[rstest]
fn finds_the_optimum_in_200_calls_and_then_costs_under_2_percent(
    #[values(0, 3)] method: u8,
    #[values(14, 17, 20)] segment: u8,
    #[values(0, 1)] depth: u8,
    #[values(false, true)] streams_result: bool,
) {
    let (optimum, mut search) = (Choice { method, segment, depth, streams_result }, search(Mode::Adaptive, None));
    drive(&mut search, 200, convex_cost(optimum, 100_000));
    assert_eq!(search.best, optimum);
    assert!(drive(&mut search, 100_000, convex_cost(optimum, 100_000)) < 102_000);
}

#[test]
fn a_large_result_is_stored_the_faster_way_within_20_calls() {
    let mut search = search(Mode::Adaptive, None);
    drive(&mut search, 20, |choice| if choice.streams_result { 1_000_000 } else { 1_500_000 });
    assert!(search.next_call().0.streams_result);
}

#[test]
fn a_method_that_is_slow_to_warm_up_is_found() {
    let (mut search, mut run) = (search(Mode::Adaptive, None), 0);
    drive(&mut search, 200, |choice| {
        run = if choice.method == 3 { run + 1 } else { 0 };
        [1000, 1400, 1400, if run > 8 { 850 } else { 1100 }][usize::from(choice.method)]
    });
    assert_eq!(search.best.method, 3);
}

#[test]
fn a_method_that_caches_its_result_is_tried_without_streaming() {
    let mut search = search(Mode::Adaptive, None);
    search.space.methods[3].caches_result = true;
    drive(&mut search, 200, |choice| match (choice.method, choice.streams_result) {
        (3, false) => 700,
        (3, true) => 1500,
        (_, false) => 1200,
        (_, true) => 1000,
    });
    assert_eq!((search.best.method, search.best.streams_result), (3, false));
}

/// The worst case: no choice is slower than another, and a round between the ranks takes as long as a call.
#[test]
fn waiting_for_the_other_ranks_costs_under_2_percent() {
    let mut search = Search::new(search(Mode::Adaptive, None).space, 32, Mode::Adaptive, None);
    let rounds = |_| {
        let (waits, is_over) = (search.next_call().1 as u64, search.record(100_000).is_some());
        is_over.then(|| search.conclude(0));
        waits + u64::from(is_over)
    };
    assert!((0..200_000).map(rounds).sum::<u64>() < 200_000 / 50);
}

#[test]
fn searches_again_soon_after_the_times_change() {
    let (before, after) = (
        Choice { method: 1, segment: 17, depth: 0, streams_result: false },
        Choice { method: 2, segment: 19, depth: 0, streams_result: false },
    );
    let mut search = search(Mode::Adaptive, None);
    drive(&mut search, 300, convex_cost(before, 100_000));
    drive(&mut search, 250, convex_cost(after, 5_000_000));
    assert_eq!(search.best, after);
}

#[test]
fn searches_again_soon_after_the_latency_changes() {
    let mut search = search(Mode::Adaptive, None);
    drive_with_latency(&mut search, 300, 1600, |choice| if choice.method == 0 { 400_000 } else { 600_000 });
    drive_with_latency(&mut search, 150, 500, |choice| if choice.method == 2 { 200_000 } else { 400_000 });
    assert_eq!(search.best.method, 2);
}

#[test]
fn finds_a_method_that_became_faster_while_unused() {
    let mut search = search(Mode::Adaptive, None);
    drive(&mut search, 300, |choice| if choice.method == 0 { 1000 } else { 1400 });
    drive(&mut search, 20_000, |choice| [1000, 1400, 500, 1400][usize::from(choice.method)]);
    assert_eq!(search.best.method, 2);
}

#[rstest]
fn a_slow_call_now_and_then_decides_nothing(#[values(0, 1, 2, 3)] phase: u64) {
    let (optimum, mut search) =
        (Choice { method: 2, segment: 18, depth: 0, streams_result: false }, search(Mode::Adaptive, None));
    let mut calls = phase;
    drive(&mut search, 200, |choice| {
        calls += 1;
        convex_cost(optimum, 100_000)(choice) * if calls.is_multiple_of(4) { 50 } else { 1 }
    });
    assert_eq!(search.best, optimum);
}

#[test]
fn a_known_choice_is_used_from_the_first_call() {
    let known = Choice { method: 3, segment: 15, depth: 0, streams_result: true };
    assert_eq!(drive(&mut search(Mode::Adaptive, Some(known)), 500, convex_cost(known, 100_000)), 100_000);
}

#[test]
fn a_restless_search_keeps_changing_and_a_fixed_one_never_does() {
    let changes = |mode| {
        let (mut search, mut choices) = (search(mode, None), Vec::new());
        drive(&mut search, 200, |choice| (choices.push(choice), choices.len() as u64).1);
        assert!(choices.iter().all(|&choice| search.space.contains(choice)));
        choices.windows(2).filter(|pair| pair[0] != pair[1]).count()
    };
    assert!(changes(Mode::Restless) > 150);
    assert_eq!(changes(Mode::Fixed), 0);
}
