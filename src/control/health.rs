//! What a rank knows about failures, its own and the others'.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::history::History;
use crate::error::{Error, ErrorKind, error};
use crate::signature::Signature;
use crate::sync::lock;

/// A failure, as it spreads from rank to rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub origin: usize,
    #[serde(with = "crate::error::wire")]
    pub error: Error,
    pub reach: Reach,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reach {
    Everyone,
    /// The origin has stopped in good order, or needed a rank that had. That fails only the calls which in turn need
    /// the origin, and the collectives that it has not done its part in.
    Dependants {
        first_missed: u64,
    },
}

/// How we know that a rank is no longer in the group.
pub(crate) enum Departure {
    /// It said so, with its last calls if it still knew them.
    Announced(Option<Vec<Signature>>),
    Unannounced,
}

impl Departure {
    fn calls(&self) -> Option<&[Signature]> {
        if let Self::Announced(calls) = self { calls.as_deref() } else { None }
    }
}

#[derive(Default)]
struct State {
    /// Why this rank's communicator is poisoned.
    own: Option<Error>,
    /// Whether that is by its own choice, between calls.
    has_withdrawn: bool,
    /// What the others have to be told about that, if it is not `fatal`.
    own_notice: Option<Notice>,
    fatal: Option<Notice>,
    /// The first collective that cannot complete.
    doomed: Option<(u64, Error)>,
    left: HashMap<usize, Departure>,
    /// Ranks that make no more calls, why not, and the first collective that they miss.
    stranded: HashMap<usize, (Error, u64)>,
}

pub(crate) struct Health {
    pub rank: usize,
    size: usize,
    pub history: History,
    /// Whether `state` holds anything. The data path reads only this.
    troubled: AtomicBool,
    state: Mutex<State>,
}

/// The rank that a waiting call needs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Awaited {
    Any,
    Rank(usize),
    /// Over a link that will itself tell when the rank has no more to send, which may be well after it has left.
    Link(usize),
    /// Any rank, while some such link is open.
    AnyLink,
    /// Its own device, or a vendor's library, which may in turn be waiting for any rank.
    Device,
}

impl Awaited {
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Any | Self::AnyLink | Self::Device => None,
            Self::Rank(rank) | Self::Link(rank) => Some(rank),
        }
    }
}

impl Health {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, history: History::default(), troubled: AtomicBool::new(false), state: Mutex::default() }
    }

    #[inline]
    pub fn is_troubled(&self) -> bool {
        self.troubled.load(Ordering::Acquire)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        self.troubled.store(true, Ordering::Release);
        change(&mut state)
    }

    pub fn own_failure(&self) -> Option<Error> {
        lock(&self.state).own.clone()
    }

    pub fn has_only_withdrawn(&self) -> bool {
        lock(&self.state).has_withdrawn
    }

    pub fn has_failed(&self) -> bool {
        let state = lock(&self.state);
        state.own.is_some() || state.fatal.is_some()
    }

    /// The failure that ends the group for everyone, as this rank should report it.
    pub fn fatal(&self) -> Option<Error> {
        let Notice { origin, error, .. } = lock(&self.state).fatal.clone()?;
        Some(match error.kind() {
            // From another rank's `connect`. Here it ends a call that is under way, so it is no refusal.
            _ if error.is_refusal() => error!(Backend by origin, "on rank {origin}: {error}"),
            _ if origin == self.rank => error,
            ErrorKind::Mismatch if error.peer() == Some(self.rank) => error.with_peer(origin),
            // We are not dead, so it is the link between the two that is.
            ErrorKind::PeerLost if error.peer() == Some(self.rank) && !error.has_job_peer() => {
                error!(PeerLost by origin, "rank {origin} lost its connection to rank {}", self.rank)
            }
            ErrorKind::Backend | ErrorKind::Unavailable if error.job_peer().is_none() => {
                error.with_peer(origin).during(format!("on rank {origin}"))
            }
            _ => error,
        })
    }

    /// Why a call that waits for `awaited`, in the given collective if any, cannot expect to finish.
    pub fn obstacle(&self, awaited: Awaited, collective: Option<u64>) -> Option<Error> {
        if let Some(fatal) = self.fatal() {
            return Some(fatal);
        }
        let state = lock(&self.state);
        let stranded = |peer: usize| {
            let (error, first_missed) = state.stranded.get(&peer)?;
            let is_needed = collective.is_none_or(|sequence| sequence >= *first_missed);
            is_needed.then(|| error.clone())
        };
        let absent = |peer: usize| {
            stranded(peer).or_else(|| {
                (self.history.compare(self.rank, peer, state.left.get(&peer)?.calls().unwrap_or_default()))
                    .or_else(|| state.stranded.get(&peer).map(|(error, _)| error.clone()))
                    .or_else(|| Some(error!(PeerLost by peer, "rank {peer} has left, but this call needs it")))
            })
        };
        let absence = match awaited {
            Awaited::Rank(peer) => absent(peer),
            Awaited::Link(peer) => stranded(peer),
            Awaited::AnyLink | Awaited::Device => None,
            Awaited::Any if self.first_present_in(&state).is_some() => None,
            Awaited::Any => absent(usize::from(self.rank == 0)),
        };
        let doomed = state.doomed.as_ref().filter(|(first, _)| collective >= Some(*first));
        absence.or(doomed.map(|(_, error)| error.clone()))
    }

    /// The lowest other rank that, for all we know, could still send.
    pub fn first_present(&self) -> Option<usize> {
        self.first_present_in(&lock(&self.state))
    }

    fn first_present_in(&self, state: &State) -> Option<usize> {
        (0..self.size)
            .find(|peer| *peer != self.rank && !state.left.contains_key(peer) && !state.stranded.contains_key(peer))
    }

    /// Why a collective cannot finish, if a rank has left before making it.
    pub fn left_before(&self, sequence: u64) -> Option<Error> {
        let is_behind = |calls: &[Signature]| calls.iter().all(|call| call.sequence() < sequence);
        let peer = lock(&self.state)
            .left
            .iter()
            .find(|(_, departure)| departure.calls().is_some_and(is_behind))
            .map(|entry| *entry.0)?;
        self.obstacle(Awaited::Rank(peer), None)
    }

    pub fn has_left(&self, peer: usize) -> bool {
        lock(&self.state).left.contains_key(&peer)
    }

    pub fn leavers(&self) -> BTreeSet<usize> {
        lock(&self.state).left.keys().copied().collect()
    }

    pub fn has_said_bye(&self, peer: usize) -> bool {
        matches!(lock(&self.state).left.get(&peer), Some(Departure::Announced(_)))
    }

    pub fn mark_left(&self, peer: usize, departure: Departure) {
        self.change(|state| {
            let known = state.left.entry(peer).or_insert(Departure::Unannounced);
            if known.calls().is_none() && matches!(departure, Departure::Announced(_)) {
                *known = departure;
            }
        });
    }

    /// Poisons this rank. Returns what the others have to be told, if they do not know already.
    pub fn fail(&self, error: Error, collective: Option<u64>) -> Option<Notice> {
        self.change(|state| {
            let is_alike = |other: &Error| (other.kind(), other.job_peer()) == (error.kind(), error.job_peer());
            // A rank that died is always `fatal`, so these go back to one that stopped in good order.
            let stems_from_leaving = state.stranded.values().any(|(theirs, _)| is_alike(theirs))
                || (error.kind() == ErrorKind::PeerLost
                    && error.peer().is_some_and(|peer| state.left.contains_key(&peer)));
            let reach = if stems_from_leaving { self.dependants(collective) } else { Reach::Everyone };
            self.poison(state, error, reach)
        })
    }

    /// As [`fail`](Self::fail), for a rank that is in no call and has done its part in all that it made.
    pub fn withdraw(&self, reason: Error) -> Option<Notice> {
        let fatal = self.fatal();
        self.change(|state| {
            state.has_withdrawn |= state.own.is_none() && fatal.is_none();
            self.poison(state, fatal.unwrap_or(reason), self.dependants(None))
        })
    }

    fn dependants(&self, collective: Option<u64>) -> Reach {
        let next = || self.history.recent().pop().map_or(0, Signature::sequence) + 1;
        Reach::Dependants { first_missed: collective.unwrap_or_else(next) }
    }

    fn poison(&self, state: &mut State, error: Error, reach: Reach) -> Option<Notice> {
        if state.own.is_some() {
            return None;
        }
        state.own = Some(error.clone());
        if state.fatal.is_some() {
            return None;
        }
        let slot = if reach == Reach::Everyone { &mut state.fatal } else { &mut state.own_notice };
        Some(slot.insert(Notice { origin: self.rank, error, reach }).clone())
    }

    /// Takes in a notice. Returns whether it was news, and so has to be passed on.
    pub fn learn(&self, notice: &Notice) -> bool {
        self.change(|state| match notice.reach {
            Reach::Everyone if state.fatal.is_some() => false,
            Reach::Everyone => state.fatal.replace(notice.clone()).is_none(),
            Reach::Dependants { .. } if notice.origin == self.rank => false,
            Reach::Dependants { first_missed } => {
                if state.doomed.as_ref().is_none_or(|(first, _)| first_missed < *first) {
                    state.doomed = Some((first_missed, notice.error.clone()));
                }
                state.stranded.insert(notice.origin, (notice.error.clone(), first_missed)).is_none()
            }
        })
    }

    /// What a rank that we have only just met must hear before anything else.
    pub fn standing_notices(&self) -> Vec<Notice> {
        let state = lock(&self.state);
        state.fatal.iter().chain(&state.own_notice).cloned().collect()
    }
}
