//! The [`Communicator`] trait, and the steps that every call goes through before and after its backend.

use std::time::Duration;

use crate::comm::call::Call;
use crate::comm::channel::Channel;
use crate::comm::group::Group;
use crate::comm::pattern::Pattern;
use crate::comm::regroup;
use crate::comm::validate::validate;
use crate::group::context::AbortHandle;
use crate::group::trace::CallSummary;
use crate::types::buffer::{Buf, BufMut, Io};
use crate::types::dtype::ReduceOp;
use crate::types::error::panic::{self, backend_panicked};
use crate::types::error::{Error, Result, error};
use crate::types::layout::Layout;
use crate::types::operation::{Flow, Operation};
use crate::types::signature::Signature;
use crate::types::transfer::Transfer;

/// One rank's end of a job. Get one from [`connect`](crate::connect).
///
/// All ranks must make the same collectives in the same order. Counts are in elements. A call on host memory is
/// complete when it returns. Where a buffer is needed only on the root, other ranks may pass an empty one.
///
/// The examples here are for two ranks. `examples/` has a whole program for each operation.
///
/// A backend implements [`group`](Self::group) and [`execute`](Self::execute), and can leave the rest as provided.
pub trait Communicator: Send {
    /// The ranks of this communicator.
    fn group(&self) -> &Group;

    /// Carries out a call. Programs use [`run`](Self::run) or the methods built on it.
    ///
    /// It may return `InvalidArgument` or `Unsupported` only before anything is sent.
    ///
    /// # Safety
    /// `call` must come from the provided `run`, of this communicator or of one that wraps it and has its group. `run`
    /// validates the call, and passes none on after a failure.
    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()>;

    /// For backends: called when [`execute`](Self::execute) has panicked, before the program gets its buffers back. If
    /// peers or hardware may still be using those buffers, the backend has to stop them here.
    fn abandon(&mut self, _cause: &Error) {}

    /// Validates a call, carries it out, and poisons the communicator if it fails. A panic in the backend is such a
    /// failure, of the kind `Backend`.
    #[inline(always)]
    fn run(&mut self, mut call: Call<'_, '_>) -> Result<()> {
        // SAFETY: `run_with` passes on only a call that it has validated, on a communicator that is not poisoned.
        run_with(self, &mut call, |this, call| unsafe { this.execute(call.reborrow()) })
    }

    /// Makes calls in their order, and stops at the first that fails. None may use another's result.
    ///
    /// NCCL and RCCL launch collectives that are on one stream as one group, which for many small buffers is much
    /// faster. All ranks must put the same calls together.
    ///
    /// ```
    /// # use anyccl::{Call, Config, Io, ReduceOp};
    /// # let mut comm = anyccl::connect(&Config::default())?;
    /// let (mut loss, mut tokens) = ([0.5f32], [512u64]);
    /// comm.run_together(vec![
    ///     Call::all_reduce(Io::in_place(&mut loss), ReduceOp::Avg),
    ///     Call::all_reduce(Io::in_place(&mut tokens), ReduceOp::Sum),
    /// ])?;
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    fn run_together(&mut self, calls: Vec<Call<'_, '_>>) -> Result<()> {
        calls.into_iter().try_for_each(|call| self.run(call))
    }

    /// Reports a call whose arguments the program, or a binding, has found wrong before it could build a [`Call`].
    ///
    /// A collective uses up its sequence number, as if [`run`](Self::run) had refused it, so ranks that did make it get
    /// a `Mismatch` instead of this rank's next call. Returns the `InvalidArgument` to report, or an earlier failure.
    fn refuse(&mut self, operation: Operation, reason: &str) -> Error {
        let refused = || refuse(self.group(), &Call::bare(operation), error!(InvalidArgument, "{reason}"));
        self.group().context.check_usable().err().unwrap_or_else(refused)
    }

    /// This rank, from 0.
    fn rank(&self) -> usize {
        self.group().rank()
    }

    /// The number of ranks.
    fn size(&self) -> usize {
        self.group().size()
    }

    /// Sends `buf` to rank `to`. It may block until that rank receives it.
    fn send(&mut self, buf: Buf<'_>, to: usize) -> Result<()> {
        self.batch(&mut [Transfer::send(buf, to)])
    }

    /// Fills `buf` from rank `from`, which must send just as many elements of the same type.
    fn recv(&mut self, buf: BufMut<'_>, from: usize) -> Result<()> {
        self.batch(&mut [Transfer::recv(buf, from)])
    }

    /// As [`recv`](Self::recv), but the message may be shorter than `buf`. Returns its number of elements.
    fn recv_up_to(&mut self, buf: BufMut<'_>, from: usize) -> Result<usize> {
        let mut transfers = [Transfer::recv(buf, from).or_shorter()];
        self.batch(&mut transfers).map(|()| transfers[0].count())
    }

    /// Makes up to 65,536 sends and receives progress together, so their order cannot cause a deadlock.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let (other, own, mut got) = (1 - comm.rank(), [comm.rank() as u32], [9]);
    /// comm.batch(&mut [Transfer::recv(BufMut::new(&mut got), other), Transfer::send(Buf::new(&own), other)])?;
    /// assert_eq!(got, [other as u32]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn batch(&mut self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        self.run(Call::batch(transfers))
    }

    /// Copies the root's `buf` to every other rank's.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let mut seed = [if comm.rank() == 0 { 42u64 } else { 0 }];
    /// comm.broadcast(BufMut::new(&mut seed), 0)?;
    /// assert_eq!(seed, [42]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn broadcast(&mut self, buf: BufMut<'_>, root: usize) -> Result<()> {
        self.run(Call::broadcast(buf, root))
    }

    /// Combines all ranks' inputs, element by element, and gives every rank the same result.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let mut values = [comm.rank() as f32, 4.0];
    /// comm.all_reduce(Io::in_place(&mut values), ReduceOp::Avg)?;
    /// assert_eq!(values, [0.5, 4.0]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn all_reduce(&mut self, io: Io<'_>, op: ReduceOp) -> Result<()> {
        self.run(Call::all_reduce(io, op))
    }

    /// As [`all_reduce`](Self::all_reduce), but only the root gets the result.
    fn reduce(&mut self, io: Io<'_>, op: ReduceOp, root: usize) -> Result<()> {
        self.run(Call::reduce(io, op, root))
    }

    /// Gives rank `r` the inputs of ranks 0 to `r` combined, element by element, like `MPI_Scan`. `Avg` divides by
    /// `r + 1`.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let mut values = [[3, 4][comm.rank()]];
    /// comm.scan(Io::in_place(&mut values), ReduceOp::Sum)?;
    /// assert_eq!(values[0], [3, 7][comm.rank()]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn scan(&mut self, io: Io<'_>, op: ReduceOp) -> Result<()> {
        self.run(Call::scan(io, op))
    }

    /// As [`scan`](Self::scan), but without the rank's own input, like `MPI_Exscan`. Rank 0 has no result: its output is
    /// left as it is, and may be empty.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let (rows, mut first_row) = ([[3, 4][comm.rank()]], [0]);
    /// comm.exclusive_scan(Io::new(&rows, &mut first_row), ReduceOp::Sum)?;
    /// assert_eq!(first_row[0], [0, 3][comm.rank()]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn exclusive_scan(&mut self, io: Io<'_>, op: ReduceOp) -> Result<()> {
        self.run(Call::exclusive_scan(io, op))
    }

    /// Combines all ranks' inputs and gives rank `r` block `r` of the result. The input is `size()` times the output.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let mut own = [0];
    /// comm.reduce_scatter(Io::new(&[1, 10], &mut own), ReduceOp::Sum)?;
    /// assert_eq!(own[0], [2, 20][comm.rank()]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn reduce_scatter(&mut self, io: Io<'_>, op: ReduceOp) -> Result<()> {
        self.run(Call::reduce_scatter(io, op))
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), with the input cut by `layout`. All ranks give the same counts.
    fn reduce_scatter_v(&mut self, io: Io<'_>, layout: Layout<'_>, op: ReduceOp) -> Result<()> {
        self.run(Call::reduce_scatter_v(io, layout, op))
    }

    /// Puts rank `r`'s input in block `r` of every rank's output. The output is `size()` times the input.
    fn all_gather(&mut self, io: Io<'_>) -> Result<()> {
        self.run(Call::all_gather(io))
    }

    /// As [`all_gather`](Self::all_gather), with the output cut by `layout`. All ranks give the same counts.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let (own, mut all) = (vec![comm.rank() as u8; 1 + comm.rank()], [9; 3]);
    /// comm.all_gather_v(Io::new(&own, &mut all), Layout::counts(&[1, 2]))?;
    /// assert_eq!(all, [0, 1, 1]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn all_gather_v(&mut self, io: Io<'_>, layout: Layout<'_>) -> Result<()> {
        self.run(Call::all_gather_v(io, layout))
    }

    /// Puts rank `r`'s input in block `r` of the root's output.
    fn gather(&mut self, io: Io<'_>, root: usize) -> Result<()> {
        self.run(Call::gather(io, root))
    }

    /// As [`gather`](Self::gather), with the output cut by `layout`. Out of place, other ranks may give no counts.
    fn gather_v(&mut self, io: Io<'_>, layout: Layout<'_>, root: usize) -> Result<()> {
        self.run(Call::gather_v(io, layout, root))
    }

    /// Gives rank `r` block `r` of the root's input.
    fn scatter(&mut self, io: Io<'_>, root: usize) -> Result<()> {
        self.run(Call::scatter(io, root))
    }

    /// As [`scatter`](Self::scatter), with the input cut by `layout`. Out of place, other ranks may give no counts.
    fn scatter_v(&mut self, io: Io<'_>, layout: Layout<'_>, root: usize) -> Result<()> {
        self.run(Call::scatter_v(io, layout, root))
    }

    /// Puts block `j` of rank `i`'s input in block `i` of rank `j`'s output.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let mut blocks = [[0, 1], [10, 11]][comm.rank()];
    /// comm.all_to_all(Io::in_place(&mut blocks))?;
    /// assert_eq!(blocks, [[0, 10], [1, 11]][comm.rank()]);
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn all_to_all(&mut self, io: Io<'_>) -> Result<()> {
        self.run(Call::all_to_all(io))
    }

    /// As [`all_to_all`](Self::all_to_all), with the input cut by `send` and the output by `recv`. In place, the two
    /// must be equal.
    fn all_to_all_v(&mut self, io: Io<'_>, send: Layout<'_>, recv: Layout<'_>) -> Result<()> {
        self.run(Call::all_to_all_v(io, send, recv))
    }

    /// Returns once every rank has called it.
    fn barrier(&mut self) -> Result<()> {
        self.run(Call::barrier())
    }

    /// Waits for this communicator's device work, and reports any failure of the job that is known by then.
    fn synchronize(&mut self) -> Result<()> {
        self.run(Call::synchronize())
    }

    /// A handle with which another thread can end this communicator's calls.
    fn abort_handle(&self) -> AbortHandle {
        self.group().context.abort_handle()
    }

    /// Makes a new communicator for each `color`, of the ranks that give it, ordered by `key` and then by rank. All
    /// ranks call it, as they would a collective; one that gives no color gets `None`.
    ///
    /// The new communicator is independent of this one. It may outlive it, be used by another thread, and be split again.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// let reversed = comm.split(Some(0), -(comm.rank() as i64))?.unwrap();
    /// assert_eq!(reversed.rank(), 1 - comm.rank());
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn split(&mut self, color: Option<u32>, key: i64) -> Result<Option<Box<dyn Communicator>>> {
        regroup::split(self.group(), color, key)
    }

    /// Makes a communicator of the ranks that are left, after a failure or without one. This communicator takes no more
    /// calls afterwards.
    ///
    /// All survivors call it, and get the same ranks in the same order, which [`Group::former_rank`] lists. Left out
    /// are the ranks that are dead or have dropped this communicator, those in any survivor's `exclude`, and those that
    /// do not call in time. A rank that is left out gets `Aborted`. Only a majority can leave out ranks that may be
    /// alive, so a network partition never leaves two jobs running; the other side gets `Timeout`.
    ///
    /// ```
    /// # use anyccl::*;
    /// # let ranks = connect_local(&Config::default(), 2)?;
    /// # let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || -> Result<()> {
    /// if comm.rank() == 0 {
    ///     return Ok(());
    /// }
    /// assert_eq!(comm.barrier().unwrap_err().peer(), Some(0));
    /// let rest = comm.shrink(&[])?;
    /// assert_eq!((rest.size(), rest.group().former_rank(0)), (1, Some(1)));
    /// # Ok(()) })).collect();
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    fn shrink(&mut self, exclude: &[usize]) -> Result<Box<dyn Communicator>> {
        regroup::shrink(self, exclude)
    }

    /// Makes a communicator of these ranks and of the processes that are waiting in [`connect`](crate::connect) with the
    /// setting `join`. If none is, it waits up to `wait` for one, and then gives `None`. All ranks call it, as they would a
    /// collective.
    ///
    /// The ranks keep their numbers, and the newcomers come last. Either all get the new communicator, or none does. This
    /// one stays usable, also when a newcomer is turned away or dies.
    ///
    /// ```
    /// # use anyccl::*;
    /// # use std::time::Duration;
    /// # let mut comm = connect_local(&Config::default(), 1)?.remove(0);
    /// if let Some(grown) = comm.grow(Duration::ZERO)? {
    ///     comm = grown;
    /// }
    /// # assert_eq!(comm.size(), 1);
    /// # Ok::<(), Error>(())
    /// ```
    fn grow(&mut self, wait: Duration) -> Result<Option<Box<dyn Communicator>>> {
        self.group().connector().grow(self.group(), wait)
    }

    /// For backends: hands out the channel through which a [`Worker`](crate::Worker) posts transfers. Until the channel
    /// is dropped, the communicator may refuse batches.
    fn channel(&mut self) -> Result<Box<dyn Channel>> {
        Err(error!(Unsupported, "{} cannot post transfers; use batch", self.group().backend()))
    }
}

impl std::fmt::Debug for dyn Communicator + '_ {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Communicator({:?})", self.group())
    }
}

/// The body of [`Communicator::run`]. The built-in backends give it an `execute` that takes the call by reference,
/// because copying the `Call` makes a small collective on `shm` 13% slower.
#[inline(always)]
pub(crate) fn run_with<C: Communicator + ?Sized>(
    comm: &mut C,
    call: &mut Call<'_, '_>,
    execute: impl FnOnce(&mut C, &mut Call<'_, '_>) -> Result<()>,
) -> Result<()> {
    admit(comm.group(), call)?;
    let result = guarded(comm, |comm| execute(comm, call));
    comm.group().context.end(result)
}

/// Runs a backend's code, and turns its panic into an error. Unwinding through a call would leave the other ranks
/// waiting, and still using the caller's buffers.
#[inline(always)]
pub(crate) fn guarded<C: Communicator + ?Sized>(comm: &mut C, body: impl FnOnce(&mut C) -> Result<()>) -> Result<()> {
    panic::catch(|| body(comm)).unwrap_or_else(|message| Err(abandon_after_panic(comm, &message)))
}

#[cold]
fn abandon_after_panic(comm: &mut (impl Communicator + ?Sized), message: &str) -> Error {
    let error = backend_panicked(comm.group().backend(), comm.rank(), message);
    // The other ranks have to hear the reason before they see this rank's links close.
    comm.group().context.announce(&error);
    comm.abandon(&error);
    error
}

/// Does everything that comes before a backend sees a call: checks that the communicator is usable, validates the call,
/// numbers it and records it.
pub(crate) fn admit(group: &Group, call: &mut Call<'_, '_>) -> Result<()> {
    group.context.check_usable()?;
    let (rank, name) = (group.rank(), call.name());
    match validate(call, rank, group.size()) {
        // Only `nccl` and `rccl` look at a factor. Any other backend would ignore it, so it is refused here.
        Ok(_) if call.factor.is_some() && (call.place().is_host() || group.device().calls().is_none()) => {
            return Err(refuse(
                group,
                call,
                error!(Unsupported, "a factor is only for device memory on nccl and rccl"),
            ));
        }
        Ok(signature) => begin(group, call, name, signature),
        Err(refusal) => return Err(refuse(group, call, refusal)),
    }
    tracing::trace!(rank, sequence = group.context.signature().sequence(), "{name}");
    if !only_receives(call, rank, group.size()) {
        let receivers = call.transfers.iter().filter(|transfer| transfer.is_send).filter_map(Transfer::peer);
        group.context.check_can_send(receivers).map_err(|error| group.context.fail(error))?;
    }
    Ok(())
}

/// Whether this rank sends nothing in the call. Its peers may then have finished the call, and left, before it starts.
#[inline]
fn only_receives(call: &Call<'_, '_>, rank: usize, ranks: usize) -> bool {
    match call.operation.flow() {
        Flow::Alone => call.operation == Operation::Batch && call.transfers.iter().all(|transfer| !transfer.is_send),
        Flow::All => false,
        _ => ranks > 1 && !Pattern::of(call, rank, ranks).sends,
    }
}

/// Makes `call` the context's current call, and enters it in the flight recorder.
#[inline(always)]
fn begin(group: &Group, call: &Call<'_, '_>, name: &'static str, collective: Option<Signature>) {
    let (subject, bytes) = match (group.context.begin(name, collective, call.timeout), call.operation) {
        (Some(signature), _) => (signature.into(), call.input.bytes().max(call.output.bytes())),
        (_, Operation::Synchronize) => (CallSummary::SYNCHRONIZE, 0),
        _ => (CallSummary::of(call.transfers), call.transfers.iter().map(|transfer| transfer.region.bytes()).sum()),
    };
    group.context.control().recorder.begin(subject, bytes);
}

/// Records a refused call. A collective still uses up its sequence number.
#[cold]
fn refuse(group: &Group, call: &Call<'_, '_>, refusal: Error) -> Error {
    begin(group, call, call.name(), call.operation.is_collective().then(|| Signature::default().refused()));
    group.context.fail(refusal)
}
