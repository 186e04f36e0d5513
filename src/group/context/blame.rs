//! Works out which rank is at fault. The one that a call was waiting for is often only waiting too.

use std::thread;
use std::time::{Duration, Instant};

use super::wait::GRACE;
use super::{CallProgress, Context, WARN_AFTER};
use crate::group::control::{self, Awaited, Member, Status, WaitState};
use crate::types::error::{Error, ErrorKind, Result, error};
use crate::types::signature::Signature;

/// How long a failure in a vendor's library waits for news of a death that would explain it.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(100);

/// Ranks are asked for their status in batches of this size, since each answer needs a connection.
const ASKED_AT_ONCE: usize = 64;

/// What an error message says of a rank that does not reply to a status request.
const SILENT: &str = "does not answer; it is stopped, or its host cannot be reached";

/// Tries until there is a value, or `limit` has passed since `start`.
fn poll<T>(start: Instant, limit: Duration, attempt: impl Fn() -> Option<T>) -> Option<T> {
    loop {
        match attempt() {
            None if start.elapsed() < limit => thread::sleep(Duration::from_micros(500)),
            outcome => return outcome,
        }
    }
}

fn describe_absence(status: &Status) -> String {
    match status.last_collective {
        Some(last) => format!("has not made the matching call; its last collective was {last}"),
        None => "has not made the matching call, nor any collective yet".into(),
    }
}

impl Context {
    fn describe_timeout(&self) -> String {
        let (call, rank) = (self.describe_call(), self.rank);
        match self.only_warns {
            true => format!("rank {} of the job has waited {WARN_AFTER:?} in {call}", self.control().node.rank),
            false => format!("{call} timed out on rank {rank} after {:?}", self.call.get().timeout),
        }
    }

    /// Logs what the current call's timeout would say if it came now, which `blame` finds out. A call that has no timeout
    /// may well be meant to wait.
    #[cold]
    pub(crate) fn warn_of_long_wait(&self, blame: impl FnOnce(&Self) -> Error) {
        let timeout = self.call.get().timeout;
        let finding = (timeout != Duration::MAX).then(|| blame(&Self { only_warns: true, ..self.clone_view() }));
        // In a large group, a finding with no rank at fault may only mean that this rank has not asked that one.
        let is_sound = |finding: &Error| finding.job_peer().is_some() || self.size <= ASKED_AT_ONCE + 1;
        if let Some(finding) = finding.filter(|finding| finding.kind() == ErrorKind::Timeout && is_sound(finding)) {
            tracing::warn!("{}; it goes on waiting for up to {timeout:?} in all", self.control().export(finding));
        }
    }

    /// Returns the status of every other rank that replies. Fails if a rank is silent, since that can hold up any
    /// device: one rank's kernel may finish a call that another's is stuck in.
    fn query_all_statuses(&self) -> Result<Vec<(usize, Status)>> {
        let (control, mut statuses) = (self.control(), Vec::new());
        let mut peers: Vec<_> = (0..self.size).filter(|&peer| peer != self.rank).collect();
        if self.only_warns {
            // The job goes on, and must not be left with a connection between every two ranks.
            peers.rotate_left(self.rank);
            peers.truncate(ASKED_AT_ONCE);
        }
        for some in peers.chunks(ASKED_AT_ONCE) {
            some.iter().for_each(|&peer| control.request_status(control.member(peer)));
            let start = Instant::now();
            for &peer in some {
                let answer = self.await_status(control.member(peer), start);
                self.known_failure().map_or(Ok(()), Err)?;
                if answer.is_none() && self.known_cause(peer).is_none() {
                    return Err(error!(Timeout by peer, "{}: rank {peer} {SILENT}", self.describe_timeout()));
                }
                statuses.extend(answer.map(|status| (peer, status)));
            }
        }
        Ok(statuses)
    }

    /// The error for a call on a device that has timed out. A device does not say which rank it waits for. `only_peer`
    /// is the other rank if the call is a transfer.
    #[cold]
    pub(crate) fn blame_device_timeout(&self, only_peer: Option<usize>) -> Error {
        let statuses = match self.query_all_statuses() {
            Ok(statuses) => statuses,
            Err(cause) => return cause,
        };
        if let Some(peer) = only_peer {
            return self.follow_waits(peer, ", or a device is stuck", CallProgress::Unknown);
        }
        // Start from the rank that is furthest behind, and prefer one that is not waiting. The others may only be held
        // up by it.
        let progress = |status: &Status| status.last_collective.map(Signature::sequence);
        let absent = statuses.iter().filter(|(_, status)| progress(status) < self.sequence());
        match absent.min_by_key(|(_, status)| (progress(status), !matches!(status.wait_state, WaitState::NotWaiting))) {
            Some(&(peer, _)) => self.follow_waits(peer, "", CallProgress::Unknown),
            None => (0..self.size)
                .filter(|&peer| peer != self.rank)
                .find_map(|peer| self.known_cause(peer))
                .unwrap_or_else(|| {
                    let what = self.describe_timeout();
                    error!(
                        Timeout,
                        "{what}: no rank is missing, so some rank's device has not finished its earlier work"
                    )
                }),
        }
    }

    /// Asks `peer` for its status. Gives up early once the answer can no longer matter.
    fn query_status(&self, peer: Member) -> Option<Status> {
        self.control().request_status(peer);
        self.await_status(peer, Instant::now())
    }

    fn await_status(&self, peer: Member, start: Instant) -> Option<Status> {
        let answer = || self.control().status_of(peer);
        poll(start, self.reply_timeout(), || answer().map(Some).or_else(|| self.known_cause_of(peer).map(|_| None)))
            .flatten()
    }

    /// A control thread that takes longer than this to answer belongs to a stopped process or a silent host.
    fn reply_timeout(&self) -> Duration {
        self.control().health.reply_timeout()
    }

    fn known_failure(&self) -> Option<Error> {
        self.own_failure().or_else(|| self.control().health.fatal())
    }

    /// As `known_cause`, for a `peer` that may be a member of another group.
    fn known_cause_of(&self, peer: Member) -> Option<Error> {
        self.control().rank_of(peer).map_or_else(|| self.known_failure(), |peer| self.known_cause(peer))
    }

    /// Returns why the current call cannot get what it needs from `peer`, if a reason is known.
    fn known_cause(&self, peer: usize) -> Option<Error> {
        let health = &self.control().health;
        health.own_failure().or_else(|| health.obstacle(Awaited::Rank(peer), self.sequence()))
    }

    /// The error for a call that has reached its deadline while waiting for `awaited`.
    #[cold]
    pub(crate) fn blame_timeout(&self, awaited: Awaited, progress: CallProgress) -> Error {
        match awaited.rank() {
            Some(peer) => self.follow_waits(peer, "", progress),
            None if awaited == Awaited::Device => self.blame_device_timeout(None),
            None => (self.control().health.fatal())
                .unwrap_or_else(|| error!(Timeout, "{}: no rank sent a matching message", self.describe_timeout())),
        }
    }

    /// The error for a call that has waited for `peer` while its host was out of reach, for the host timeout.
    #[cold]
    pub(crate) fn blame_host(&self, peer: usize) -> Error {
        let (node, rank) = (&self.control().node, self.rank);
        let (host, limit) = (node.roster.addresses[self.control().member(peer).node].ip(), node.host_timeout);
        error!(PeerLost by peer, "rank {rank} cannot reach rank {peer}: its host {host} has been out of reach for {limit:?} (host_timeout)")
    }

    /// Follows the chain of who waits for whom from `first` to its end, and returns the error for the timeout. `caveat`
    /// is appended to a finding that may have another explanation.
    fn follow_waits(&self, first: usize, caveat: &str, progress: CallProgress) -> Error {
        let (control, what) = (self.control(), self.describe_timeout());
        let (mut chain, mut suspect) = (vec![control.member(self.rank).node], control.member(first));
        let blame_node = |node: usize, finding: String| {
            self.blame_node(node, error!(Timeout, "{what}: {} {finding}", self.name_of(node)))
        };
        // A rank that waits only for a posted transfer may be free to go on, so it is blamed unless following that wait
        // finds a failure.
        let mut first_with_posted = None;
        // Ranks that wait for each other are in no deadlock while data moves, or if all have made the same collective.
        let (mut is_flowing, mut is_same_call) = (control.is_flowing(self.track), caveat.is_empty());
        let slowness = |is_flowing: bool| {
            let symptom = if is_flowing { "data was still moving" } else { "data has stopped moving" };
            error!(Timeout by first, "{what}: rank {first} has made the matching call, and {symptom}{progress}")
        };
        loop {
            let (status, node) = (self.query_status(suspect), suspect.node);
            if let Some(cause) = self.known_cause_of(suspect) {
                return cause;
            }
            let Some(status) = status else { return blame_node(node, SILENT.into()) };
            chain.push(node);
            let is_here = control.rank_of(suspect).is_some();
            let has_made_call = is_here
                && self.sequence().is_some_and(|own| status.last_collective.is_some_and(|last| last.sequence() >= own));
            (is_flowing, is_same_call) = (is_flowing || status.is_flowing, is_same_call && has_made_call);
            let absence = || match (is_here, has_made_call) {
                (false, _) => {
                    format!("has not made a call that {} awaits in another group", self.name_of(chain[chain.len() - 2]))
                }
                (true, true) => format!("has made this call too, but is slow{progress}"),
                (true, false) => describe_absence(&status),
            };
            let is_cycle = matches!(status.wait_state, WaitState::WaitingFor(next) if chain.contains(&next.node));
            // UCX gives a rank one queue in shared memory, which a sender blocks for all if it stops while it writes.
            if self.backend == "ucx"
                && !is_flowing
                && (is_cycle || progress.is_in_message())
                && let Err(cause) = self.query_all_statuses()
            {
                return cause;
            }
            let verdict = match &status.wait_state {
                WaitState::GaveUp(cause) => {
                    let error = error!(Timeout, "{what}: {} has given up: {cause}", self.name_of(node));
                    return self.blame_node(cause.job_peer().unwrap_or(node), error);
                }
                _ if progress.is_in_message() => slowness(is_flowing),
                WaitState::WaitingFor(next) if chain.contains(&next.node) && is_same_call => slowness(is_flowing),
                WaitState::WaitingFor(next) if chain.contains(&next.node) && is_flowing => {
                    blame_node(node, format!("is in a call too, and data was still moving{progress}"))
                }
                WaitState::WaitingFor(next) if chain.contains(&next.node) => {
                    let cycle: Vec<_> = chain.iter().chain([&next.node]).map(|&node| self.name_of(node)).collect();
                    let culprit = if next.node == chain[0] { chain[1] } else { next.node };
                    self.blame_node(culprit, error!(Timeout, "{what}: deadlock: {}{caveat}", cycle.join(" waits for ")))
                }
                WaitState::WaitingFor(next) => {
                    suspect = *next;
                    continue;
                }
                WaitState::WaitingForPosted(next) if !chain.contains(&next.node) => {
                    first_with_posted.get_or_insert_with(|| blame_node(node, absence()));
                    suspect = *next;
                    continue;
                }
                WaitState::WaitingForDevice => match self.query_all_statuses() {
                    Ok(_) => blame_node(node, "is waiting for its device".into()),
                    Err(cause) => return cause,
                },
                WaitState::WaitingForAny => blame_node(node, "is waiting to receive from any rank".into()),
                WaitState::NotWaiting | WaitState::WaitingForPosted(_) => blame_node(node, absence() + caveat),
            };
            return first_with_posted.unwrap_or(verdict);
        }
    }

    /// Names a rank of the job in an error message, by its rank in this group if it has one.
    fn name_of(&self, node: usize) -> String {
        self.control()
            .rank_of_node(node)
            .map_or_else(|| format!("rank {node} of the job"), |rank| format!("rank {rank}"))
    }

    /// Marks `node`, a rank of the job, as the one at fault in `error`.
    fn blame_node(&self, node: usize, error: Error) -> Error {
        match self.control().rank_of_node(node) {
            Some(rank) => error.with_peer(rank),
            None => error.with_peers(None, node),
        }
    }

    /// Whether `peer` has answered the last status request, or has left, and so never will.
    fn has_answered(&self, peer: usize) -> bool {
        let control = self.control();
        control.status_of(control.member(peer)).is_some() || control.health.has_left(peer)
    }

    /// Replaces the error of a child group that failed to connect by this group's failure, if it has one. The child's
    /// ranks may have stayed away because of that failure.
    #[cold]
    pub(crate) fn prefer_known_cause(&self, error: Error) -> Error {
        if self.known_failure().is_none() && error.kind() == ErrorKind::PeerLost {
            thread::sleep(GRACE);
        }
        self.known_failure().unwrap_or(error)
    }

    /// The error for a header from `peer` that is not that of the current collective.
    #[cold]
    pub(crate) fn blame_header(&self, peer: usize, theirs: Signature) -> Error {
        let ours = self.signature();
        let health = &self.control().health;
        if let Some(mismatch) = health.history.compare(self.rank, peer, &[theirs])
            && !ours.same_arguments(theirs)
        {
            return mismatch;
        }
        // The two ranks diverged at some other call, which the peer's history will show.
        self.query_status(self.control().member(peer));
        let found = self.known_cause(peer).filter(|cause| cause.kind() == ErrorKind::Mismatch);
        found.unwrap_or_else(|| control::mismatch(self.rank, ours, peer, theirs))
    }

    /// The error for a block of the current collective whose sender and receiver disagree on its length.
    #[cold]
    pub(crate) fn blame_length(&self, peer: usize, sent: u64, expected: usize) -> Error {
        let (call, rank) = (self.describe_call(), self.rank);
        error!(Mismatch by peer, "ranks disagree in {call}: rank {peer} sends {sent} elements, but rank {rank} expects {expected}")
    }

    /// Waits a moment for the ranks nearest to this one to confirm that they have heard of the job's failure, if any.
    pub(crate) fn await_failure_delivery(&self) {
        let (control, start) = (self.control(), Instant::now());
        let Some(failure) = control.health.fatal() else { return };
        let is_culprit = |peer| failure.kind() == ErrorKind::PeerLost && failure.peer() == Some(peer);
        let peers =
            (1..self.size.min(64)).map(|distance| (self.rank + distance) % self.size).filter(|&peer| !is_culprit(peer));
        // The notice goes before the status request on every link, so a reply shows that the notice has arrived.
        peers.clone().for_each(|peer| control.request_status(control.member(peer)));
        poll(start, self.reply_timeout(), || peers.clone().all(|peer| self.has_answered(peer)).then_some(()));
    }

    /// The error for a failure in a vendor's library, which may only be how another rank's death shows there.
    #[cold]
    pub(crate) fn blame_vendor_error(&self, symptom: Error) -> Error {
        let cause = (self.size > 1).then(|| poll(Instant::now(), WAIT_FOR_CAUSE, || self.known_failure())).flatten();
        cause.unwrap_or_else(|| symptom.with_peer(self.rank).during(format_args!("on rank {}", self.rank)))
    }

    /// The error for a data link to `peer` that broke. The peer may have closed it over another rank's failure.
    #[cold]
    pub(crate) fn blame_link(&self, peer: usize, cause: impl std::fmt::Display) -> Error {
        let start = Instant::now();
        self.control().request_status(self.control().member(peer));
        poll(start, self.reply_timeout(), || self.known_cause(peer));
        // Checking a notice of a failure pings two ranks, one after the other.
        poll(start, 3 * self.reply_timeout(), || (!self.control().health.is_checking()).then_some(()));
        // If all we know is that the peer is gone, the notice with the reason may be one hop behind.
        if self.control().health.fatal().is_none() {
            thread::sleep(GRACE);
        }
        let rank = self.rank;
        self.known_cause(peer)
            .unwrap_or_else(|| error!(PeerLost by peer, "the link from rank {rank} to rank {peer} broke: {cause}"))
    }
}
