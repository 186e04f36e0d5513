use rstest::rstest;

use super::*;
use crate::coll::tune::Method;
use crate::comm::tuning::{Case, Kind};
use crate::types::operation::Operation;

const BYTES: usize = 1 << 20;

fn search(temper: Temper, known: Option<Choice>) -> Search {
    let methods = (0..4).map(|number| Method::new(number, "", true)).collect();
    let case = Case::new(Operation::AllReduce, Kind::Plain, BYTES);
    Search::new(Space { depths: 0..=2, ..Space::new(case, methods, 14..=20, 17, 4 << 20) }, BYTES, temper, known)
}

/// Costs that rise with the distance from a planted choice.
fn valley(floor: Choice, nanos: u64) -> impl Fn(Choice) -> u64 + Copy {
    move |choice| {
        let percent = 40 * u64::from(choice.method != floor.method)
            + 12 * u64::from(choice.segment.abs_diff(floor.segment))
            + 8 * u64::from(choice.depth.abs_diff(floor.depth))
            + 10 * u64::from(choice.streams_result != floor.streams_result);
        nanos * (100 + percent) / 100
    }
}

/// Returns the mean cost of the calls.
fn drive(search: &mut Search, calls: u64, cost: impl FnMut(Choice) -> u64) -> u64 {
    drive_with_latency(search, calls, 0, cost)
}

fn drive_with_latency(search: &mut Search, calls: u64, latency: u64, mut cost: impl FnMut(Choice) -> u64) -> u64 {
    let call = |_| {
        let nanos = cost(search.turn().0);
        if search.record(nanos).is_some() {
            search.conclude(latency);
        }
        nanos
    };
    (0..calls).map(call).sum::<u64>() / calls
}

#[rstest]
fn finds_a_planted_choice_in_200_calls_and_then_costs_under_2_percent(
    #[values(0, 3)] method: u8,
    #[values(14, 17, 20)] segment: u8,
    #[values(0, 1)] depth: u8,
    #[values(false, true)] streams_result: bool,
) {
    let (floor, mut search) = (Choice { method, segment, depth, streams_result }, search(Temper::Thrifty, None));
    drive(&mut search, 200, valley(floor, 100_000));
    assert_eq!(search.best, floor);
    assert!(drive(&mut search, 100_000, valley(floor, 100_000)) < 102_000);
}

#[test]
fn a_large_result_is_stored_the_faster_way_within_20_calls() {
    let mut search = search(Temper::Thrifty, None);
    drive(&mut search, 20, |choice| if choice.streams_result { 1_000_000 } else { 1_500_000 });
    assert!(search.turn().0.streams_result);
}

#[test]
fn a_method_that_is_slow_to_warm_up_is_found() {
    let (mut search, mut run) = (search(Temper::Thrifty, None), 0);
    drive(&mut search, 200, |choice| {
        run = if choice.method == 3 { run + 1 } else { 0 };
        [1000, 1400, 1400, if run > 8 { 850 } else { 1100 }][usize::from(choice.method)]
    });
    assert_eq!(search.best.method, 3);
}

#[test]
fn a_method_that_caches_its_result_is_tried_without_streaming() {
    let mut search = search(Temper::Thrifty, None);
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
    let mut search = Search::new(search(Temper::Thrifty, None).space, 32, Temper::Thrifty, None);
    let rounds = |_| {
        let (waits, is_over) = (search.turn().1 as u64, search.record(100_000).is_some());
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
    let mut search = search(Temper::Thrifty, None);
    drive(&mut search, 300, valley(before, 100_000));
    drive(&mut search, 250, valley(after, 5_000_000));
    assert_eq!(search.best, after);
}

#[test]
fn searches_again_soon_after_the_latency_changes() {
    let mut search = search(Temper::Thrifty, None);
    drive_with_latency(&mut search, 300, 1600, |choice| if choice.method == 0 { 400_000 } else { 600_000 });
    drive_with_latency(&mut search, 150, 500, |choice| if choice.method == 2 { 200_000 } else { 400_000 });
    assert_eq!(search.best.method, 2);
}

#[test]
fn finds_a_method_that_became_faster_while_unused() {
    let mut search = search(Temper::Thrifty, None);
    drive(&mut search, 300, |choice| if choice.method == 0 { 1000 } else { 1400 });
    drive(&mut search, 20_000, |choice| [1000, 1400, 500, 1400][usize::from(choice.method)]);
    assert_eq!(search.best.method, 2);
}

#[rstest]
fn a_slow_call_now_and_then_decides_nothing(#[values(0, 1, 2, 3)] phase: u64) {
    let (floor, mut search) =
        (Choice { method: 2, segment: 18, depth: 0, streams_result: false }, search(Temper::Thrifty, None));
    let mut calls = phase;
    drive(&mut search, 200, |choice| {
        calls += 1;
        valley(floor, 100_000)(choice) * if calls.is_multiple_of(4) { 50 } else { 1 }
    });
    assert_eq!(search.best, floor);
}

#[test]
fn a_known_choice_is_used_from_the_first_call() {
    let known = Choice { method: 3, segment: 15, depth: 0, streams_result: true };
    assert_eq!(drive(&mut search(Temper::Thrifty, Some(known)), 500, valley(known, 100_000)), 100_000);
}

#[test]
fn a_restless_search_keeps_changing_and_a_fixed_one_never_does() {
    let changes = |temper| {
        let (mut search, mut choices) = (search(temper, None), Vec::new());
        drive(&mut search, 200, |choice| (choices.push(choice), choices.len() as u64).1);
        assert!(choices.iter().all(|&choice| search.space.contains(choice)));
        choices.windows(2).filter(|pair| pair[0] != pair[1]).count()
    };
    assert!(changes(Temper::Restless) > 150);
    assert_eq!(changes(Temper::Fixed), 0);
}
