//! Rings of the last calls. One thread writes each with no lock, and any thread reads.
//!
//! Reading the clock twice would cost a small call a third of its time, so small calls are timed only now and then. A
//! call that is large, or that has to wait, is always timed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::group::status::CallReport;
use crate::platform::sync::lock;
use crate::types::buffer::Contents;
use crate::types::logical_type::TypeCode;
use crate::types::operation::Operation;
use crate::types::signature::Signature;
use crate::types::transfer::Transfer;

/// How many calls a ring holds.
const LENGTH: u64 = 256;
/// A call of at least this many bytes is always timed.
const ALWAYS_TIMED_FROM: usize = 64 << 10;
/// Small calls are timed about once in this many nanoseconds of calls, so that timing costs about 0.2%.
const SAMPLE_EVERY_NS: u64 = 50_000;
/// At least one call in this many is timed.
const LONGEST_STRIDE: u64 = 128;

const RUNNING: u64 = 1;
const DONE: u64 = 2;
const FAILED: u64 = 3;

/// A call's operation and arguments, packed into three words. For a collective they are its signature. Other calls use
/// a similar layout, with the sequence number 0.
#[derive(Clone, Copy)]
pub(crate) struct CallSummary([u64; 3]);

impl From<Signature> for CallSummary {
    #[inline]
    fn from(signature: Signature) -> Self {
        Self(signature.0)
    }
}

impl CallSummary {
    pub const SYNCHRONIZE: Self = Self([1 << 63, 0, 0]);

    /// Packs a batch of transfers. Only the first transfer and the size of the batch are kept.
    #[inline]
    pub fn of(transfers: &[Transfer<'_>]) -> Self {
        let Some(first) = transfers.first() else { return Self([0; 3]) };
        let (kind, dtype) = (u64::from(first.is_send), u64::from(first.region.declared.0));
        let (count, peer) = (transfers.len().min(1023) as u64, first.peer.map_or(0, |peer| peer as u64 + 1));
        let address = dtype << 56 | peer << 32 | first.key & u64::from(u32::MAX);
        Self([(count << 5 | kind) << 48, first.region.len as u64, address])
    }

    pub(super) fn collective(self) -> Option<Signature> {
        Some(Signature(self.0)).filter(|signature| signature.sequence() != 0)
    }

    /// Returns the name of the operation, and its arguments as text.
    pub(super) fn describe(self) -> (&'static str, Option<String>) {
        if let Some(signature) = self.collective() {
            return (signature.operation().map_or("refused", Operation::name), signature.arguments());
        }
        let (kind, [_, len, address]) = (self.0[0] >> 48, self.0);
        let (is_send, contents) =
            (kind % 2 == 1, Contents { declared: TypeCode((address >> 56) as u8), elements: len });
        let peer = (address << 8 >> 40).checked_sub(1).map_or("any rank".into(), |peer| format!("rank {peer}"));
        let (way, tag) = (if is_send { "to" } else { "from" }, address as u32);
        let first = format!("{contents}, {way} {peer}, tag {tag}");
        match kind >> 5 {
            0 => ("batch", None),
            1 => (if is_send { "send" } else { "recv" }, Some(first)),
            1024.. => ("synchronize", None),
            count => {
                ("batch", Some(format!("{count}{} transfers, first {first}", if count == 1023 { "+" } else { "" })))
            }
        }
    }
}

/// Returns `time` in nanoseconds since the first stamp that the process took. The result is never 0.
pub(super) fn stamp(time: Instant) -> u64 {
    static EPOCH: OnceLock<Instant> = OnceLock::new();
    time.saturating_duration_since(*EPOCH.get_or_init(|| time)).as_nanos() as u64 + 1
}

#[cold]
#[inline(never)]
fn now() -> u64 {
    stamp(Instant::now())
}

#[derive(Default)]
#[repr(align(64))]
struct Entry {
    /// The call's number times four, plus its state; 0 while the entry is being written.
    version: AtomicU64,
    subject: [AtomicU64; 3],
    /// The [`stamp`] of the call's start, or 0 if the call is not timed.
    start: AtomicU64,
    end: AtomicU64,
    /// The call's longest stall, in nanoseconds.
    waited: AtomicU64,
    /// The rank of the job that the longest stall was for, plus one.
    waited_for: AtomicU64,
}

/// A consistent copy of one call in a ring. Its times are in nanoseconds.
pub(crate) struct Record {
    pub(super) subject: CallSummary,
    pub(super) is_posted: bool,
    pub(super) state: &'static str,
    pub(super) start: Option<u64>,
    pub(super) duration: Option<u64>,
    pub(super) waited: Option<(u64, usize)>,
}

struct Ring {
    entries: Box<[Entry; LENGTH as usize]>,
    begun: AtomicU64,
    /// The bytes of all calls so far.
    bytes: AtomicU64,
}

impl Default for Ring {
    fn default() -> Self {
        Self {
            entries: Box::new(std::array::from_fn(|_| Entry::default())),
            begun: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
        }
    }
}

impl Ring {
    #[inline]
    fn entry(&self, number: u64) -> &Entry {
        &self.entries[(number % LENGTH) as usize]
    }

    #[inline]
    fn begin(&self, number: u64, subject: CallSummary, start: u64) {
        let entry = self.entry(number);
        entry.version.store(0, Relaxed);
        fence(Release);
        entry.subject.iter().zip(subject.0).for_each(|(word, value)| word.store(value, Relaxed));
        entry.start.store(start, Relaxed);
        entry.waited.store(0, Relaxed);
        entry.version.store(4 * number + RUNNING, Release);
        self.begun.store(number, Relaxed);
    }

    /// Only one thread writes, so this needs no atomic addition.
    #[inline]
    fn count(&self, bytes: usize) {
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
    }

    /// Returns the call's duration, if it was timed.
    #[inline]
    fn end(&self, number: u64, is_ok: bool) -> Option<u64> {
        let entry = Some(self.entry(number)).filter(|entry| entry.version.load(Relaxed) == 4 * number + RUNNING)?;
        let duration = Some(entry.start.load(Relaxed)).filter(|&start| start != 0).map(|start| {
            let end = now();
            entry.end.store(end, Relaxed);
            end.saturating_sub(start)
        });
        entry.version.store(4 * number + if is_ok { DONE } else { FAILED }, Release);
        duration
    }

    fn read(&self, number: u64, is_posted: bool) -> Option<Record> {
        let entry = self.entry(number);
        let version = entry.version.load(Acquire);
        let subject = CallSummary([0, 1, 2].map(|word| entry.subject[word].load(Acquire)));
        let [start, end, waited, waited_for] =
            [&entry.start, &entry.end, &entry.waited, &entry.waited_for].map(|word| word.load(Acquire));
        (version / 4 == number && entry.version.load(Relaxed) / 4 == number).then(|| Record {
            subject,
            is_posted,
            state: ["", "running", "done", "failed"][version as usize % 4],
            start: (start != 0).then_some(start),
            duration: (start != 0 && version % 4 != RUNNING).then(|| end.saturating_sub(start)),
            waited: waited_for.checked_sub(1).filter(|_| waited != 0).map(|node| (waited, node as usize)),
        })
    }

    fn recent(&self, is_posted: bool) -> impl Iterator<Item = Record> {
        (1..=self.begun.load(Relaxed))
            .rev()
            .take(LENGTH as usize)
            .filter_map(move |number| self.read(number, is_posted))
    }
}

/// The last calls and posted transfers of one group.
#[derive(Default)]
pub(crate) struct Recorder {
    calls: Ring,
    /// The number of the next call to be timed, whatever its size.
    next_timed: AtomicU64,
    posted: OnceLock<Ring>,
    /// The oldest call that has returned and that the device has yet to finish, and since when it has been the oldest.
    on_device: Mutex<Option<(CallSummary, Instant)>>,
}

impl Recorder {
    /// How many calls have begun.
    pub fn calls(&self) -> u64 {
        self.calls.begun.load(Relaxed)
    }

    #[inline]
    pub fn begin(&self, subject: CallSummary, bytes: usize) {
        let number = self.calls() + 1;
        let is_timed = number >= self.next_timed.load(Relaxed) || bytes >= ALWAYS_TIMED_FROM;
        self.calls.begin(number, subject, if is_timed { now() } else { 0 });
        self.calls.count(bytes);
    }

    /// Ends the latest call, if it is still running.
    #[inline]
    pub fn end(&self, is_ok: bool) {
        let number = self.calls();
        if let Some(duration) = self.calls.end(number, is_ok) {
            self.next_timed.store(number + (SAMPLE_EVERY_NS / duration.max(1)).clamp(1, LONGEST_STRIDE), Relaxed);
        }
    }

    /// Replaces what the latest call is recorded as.
    pub fn amend(&self, subject: CallSummary) {
        self.calls.begin(self.calls(), subject, now());
    }

    /// Notes that the running call has made no progress since `since`. `node` is the rank of the job that it waits for,
    /// if it waits for a particular one.
    pub fn note_stall(&self, since: Instant, stalled: Duration, node: Option<usize>) {
        let (entry, stalled) = (self.calls.entry(self.calls()), stalled.as_nanos() as u64);
        if entry.version.load(Relaxed) % 4 == RUNNING {
            if entry.start.load(Relaxed) == 0 {
                entry.start.store(stamp(since), Relaxed);
            }
            if let Some(node) = node.filter(|_| stalled > entry.waited.load(Relaxed)) {
                entry.waited_for.store(node as u64 + 1, Relaxed);
                entry.waited.store(stalled, Release);
            }
        }
    }

    /// Records a posted transfer, and returns the number to pass to [`end_posted`](Self::end_posted). Posted transfers
    /// end in any order.
    pub fn begin_posted(&self, transfer: &Transfer<'_>) -> u64 {
        let ring = self.posted.get_or_init(Ring::default);
        let number = ring.begun.load(Relaxed) + 1;
        let is_timed = number % LONGEST_STRIDE == 1 || transfer.region.bytes() >= ALWAYS_TIMED_FROM;
        ring.begin(number, CallSummary::of(std::slice::from_ref(transfer)), if is_timed { now() } else { 0 });
        ring.count(transfer.region.bytes());
        number
    }

    pub fn end_posted(&self, number: u64, is_ok: bool) {
        self.posted.get().and_then(|ring| ring.end(number, is_ok));
    }

    /// Notes which call the device is working on, and since when. `None` in the pair stands for a batch.
    pub fn note_device_call(&self, call: Option<(Option<Signature>, Instant)>) {
        *lock(&self.on_device) = call.map(|(call, since)| (call.map_or(CallSummary([0; 3]), Into::into), since));
    }

    pub fn has_device_call(&self) -> bool {
        lock(&self.on_device).is_some()
    }

    pub fn bytes(&self) -> u64 {
        self.posted.get().into_iter().chain([&self.calls]).map(|ring| ring.bytes.load(Relaxed)).sum()
    }

    /// The call that the device is working on, or else the running call, or else the oldest running posted transfer.
    pub fn unfinished(&self) -> Option<CallReport> {
        let report = |subject: CallSummary, start: Option<u64>, is_posted, is_on_device| {
            let ((operation, arguments), sequence) =
                (subject.describe(), subject.collective().map(Signature::sequence));
            let seconds = start.map_or(0.0, |start| Duration::from_nanos(now().saturating_sub(start)).as_secs_f64());
            CallReport {
                operation: operation.into(),
                sequence,
                arguments,
                is_posted,
                is_on_device,
                seconds,
                waiting_for: None,
            }
        };
        let is_running = |record: &Record| record.state == "running";
        let posted = || self.posted.get()?.recent(true).filter(is_running).last();
        let running = self.calls.read(self.calls(), false).filter(is_running).or_else(posted);
        let on_device = lock(&self.on_device).map(|(subject, since)| report(subject, Some(stamp(since)), false, true));
        on_device.or(running.map(|record| report(record.subject, record.start, record.is_posted, false)))
    }

    /// Notes that a posted transfer has been waiting since `start`, in case it has not been timed.
    pub fn time_posted(&self, number: u64, start: Instant) {
        let Some(entry) = self.posted.get().map(|ring| ring.entry(number)) else { return };
        if entry.version.load(Relaxed) == 4 * number + RUNNING && entry.start.load(Relaxed) == 0 {
            entry.start.store(stamp(start), Relaxed);
        }
    }

    /// Returns the calls and then the posted transfers, each newest first.
    pub fn recent(&self) -> Vec<Record> {
        self.calls.recent(false).chain(self.posted.get().into_iter().flat_map(|ring| ring.recent(true))).collect()
    }
}
