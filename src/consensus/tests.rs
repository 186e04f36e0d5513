//! Runs the protocol over a simulated network, with delays, deaths and partitions.

use proptest::prelude::*;

use super::*;

const DEADLINE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(5);

#[derive(Clone, Debug, Default)]
struct Fate {
    /// The tick at which it dies.
    dies: Option<u32>,
    /// Which side of a partition it is on.
    side: bool,
    exclude: Vec<usize>,
}

/// Each rank's outcome and when it came, or `None` if the rank died first.
fn simulate(fates: &[Fate], delays: &[u32]) -> Vec<Option<(Outcome, Duration)>> {
    let (ranks, mut delays) = (fates.len(), delays.iter().cycle());
    let start = |(rank, fate): (usize, &Fate)| {
        let ballot = Ballot { exclude: fate.exclude.clone(), seat: 100 + rank as u64, is_ready: false };
        Consensus::new(rank, (0..ranks).collect(), ballot, DEADLINE)
    };
    let mut machines: Vec<_> = fates.iter().enumerate().map(start).collect();
    let mut outcomes: Vec<Option<(Outcome, Duration)>> = fates.iter().map(|_| None).collect();
    let mut wire: Vec<(u32, usize, usize, Motion)> = Vec::new();
    for tick in 0..20_000 {
        if outcomes.iter().zip(fates).all(|(end, fate)| end.is_some() || fate.dies.is_some()) {
            break;
        }
        let is_dead = |rank: usize, lag| fates[rank].dies.is_some_and(|at| at + lag <= tick);
        for rank in (0..ranks).filter(|&rank| !is_dead(rank, 0)) {
            let arrived = wire.extract_if(.., |(at, _, to, _)| *to == rank && *at <= tick);
            let inbox: Vec<_> = arrived.map(|(_, from, _, motion)| (from, motion)).collect();
            let is_near = |other: &usize| fates[*other].side == fates[rank].side;
            match &outcomes[rank] {
                None => {
                    let gone = (0..ranks).filter(|&other| is_near(&other) && is_dead(other, rank as u32)).collect();
                    outcomes[rank] = machines[rank].step(tick * TICK, &gone, inbox).map(|end| (end, tick * TICK));
                }
                // As the control thread does.
                Some((Outcome::Decided(decision), _)) => {
                    let askers = inbox.iter().filter(|(_, motion)| !motion.is_decision());
                    machines[rank].outbox.extend(askers.map(|(from, _)| (*from, Motion::Commit(decision.clone()))));
                }
                Some(_) => {}
            }
            // A dying rank gets only some of its last messages out.
            let sent = if fates[rank].dies == Some(tick + 1) { 1 } else { usize::MAX };
            for (to, motion) in machines[rank].outbox.drain(..).take(sent).filter(|(to, _)| is_near(to)) {
                wire.push((tick + 1 + delays.next().unwrap_or(&0), rank, to, motion));
            }
        }
    }
    outcomes
}

fn members(outcome: &Option<(Outcome, Duration)>) -> Option<Vec<usize>> {
    let Some((Outcome::Decided(decision), _)) = outcome else { return None };
    Some(decision.members.iter().map(|member| member.0).collect())
}

proptest! {
    #[test]
    fn survivors_decide_alike_and_at_once_whoever_dies(
        deaths in prop::collection::vec(prop::option::weighted(0.4, 0..25u32), 1..9),
        delays in prop::collection::vec(0..4u32, 1..20),
    ) {
        let fates: Vec<_> = deaths.iter().map(|&dies| Fate { dies, ..Fate::default() }).collect();
        let outcomes = simulate(&fates, &delays);
        let survivors: Vec<_> = (0..fates.len()).filter(|&rank| deaths[rank].is_none()).collect();
        for &rank in &survivors {
            let decided = members(&outcomes[rank]).unwrap_or_default();
            prop_assert!(survivors.iter().all(|survivor| decided.contains(survivor)));
            prop_assert!(decided.iter().all(|&member| deaths[member] != Some(0)));
            prop_assert_eq!(Some(decided), members(&outcomes[survivors[0]]));
            prop_assert!(outcomes[rank].as_ref().is_some_and(|(_, when)| *when < DEADLINE));
        }
    }

    #[test]
    fn only_the_larger_side_of_a_partition_goes_on(
        sides in prop::collection::vec(any::<bool>(), 2..9),
        blames in any::<bool>(),
        delays in prop::collection::vec(0..4u32, 1..20),
    ) {
        let side_of = |side| (0..sides.len()).filter(|&rank| sides[rank] == side).collect::<Vec<_>>();
        let fate = |&side: &bool| Fate { side, exclude: if blames { side_of(!side) } else { Vec::new() }, dies: None };
        let outcomes = simulate(&sides.iter().map(fate).collect::<Vec<_>>(), &delays);
        let winner = if 2 * side_of(sides[0]).len() >= sides.len() { sides[0] } else { !sides[0] };
        for (outcome, &side) in outcomes.iter().zip(&sides) {
            prop_assert!(outcome.is_some());
            prop_assert_eq!(members(outcome), (side == winner).then(|| side_of(side)));
        }
    }
}

#[test]
fn a_silent_rank_that_one_voter_excludes_is_not_waited_for() {
    let mut fates = vec![Fate::default(); 4];
    (fates[0].side, fates[3].exclude) = (true, vec![0]);
    for outcome in &simulate(&fates, &[1])[1..] {
        assert_eq!(members(outcome), Some(vec![1, 2, 3]));
        assert!(outcome.as_ref().is_some_and(|(_, when)| *when < PATIENCE));
    }
}

#[test]
fn a_majority_goes_on_when_all_of_the_first_leaders_are_silent() {
    let fates: Vec<_> = (0..32).map(|rank| Fate { side: rank < 15, ..Fate::default() }).collect();
    let outcomes = simulate(&fates, &[1]);
    assert!(outcomes[..15].iter().all(|outcome| members(outcome).is_none()));
    assert!(outcomes[15..].iter().all(|outcome| members(outcome) == Some((15..32).collect())));
}
