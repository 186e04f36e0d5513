//! The vendor's communicator, which only one thread may be in at a time.
//!
//! It is a blocking one, since the other kind starts a thread for every call. So the caller may be stuck inside when the
//! job fails, and ending that is the watchdog's work.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use super::library::Loaded;
use crate::backends::sys::nccl::{Code, Comm};
use crate::group::context::Context;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result, error};

/// A caller that stays inside for longer than this is blocked.
const LEAVES_WITHIN: Duration = Duration::from_millis(100);

pub(super) struct Handle {
    pub library: Loaded,
    /// Null before it is made and after it has ended.
    comm: AtomicPtr<c_void>,
    turn: Mutex<()>,
}

/// The right to call the vendor's library.
pub(super) struct Turn<'a> {
    handle: &'a Handle,
    pub comm: Comm,
    _guard: MutexGuard<'a, ()>,
}

impl Handle {
    pub fn new(library: Loaded) -> Self {
        Self { library, comm: AtomicPtr::default(), turn: Mutex::default() }
    }

    /// Takes over a live communicator, unless the job has failed and the watchdog may have come by already.
    pub fn adopt(&self, made: Unowned, context: &Context) -> Result<()> {
        let _guard = lock(&self.turn);
        context.own_failure().map_or(Ok(()), Err)?;
        self.comm.store(made.into_comm().0, Ordering::Release);
        Ok(())
    }

    fn turn_with<'a>(&'a self, guard: MutexGuard<'a, ()>) -> Option<Turn<'a>> {
        let comm = Comm(self.comm.load(Ordering::Acquire));
        (!comm.0.is_null()).then_some(Turn { handle: self, comm, _guard: guard })
    }

    #[inline]
    pub fn turn(&self, context: &Context) -> Result<Turn<'_>> {
        self.turn_with(lock(&self.turn)).filter(|_| context.own_failure().is_none()).ok_or_else(|| ended(context))
    }

    fn lock_within(&self, limit: Duration) -> Option<MutexGuard<'_, ()>> {
        let start = Instant::now();
        loop {
            match self.turn.try_lock() {
                Ok(guard) => return Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(_) if start.elapsed() >= limit => return None,
                Err(_) => std::thread::sleep(Duration::from_micros(200)),
            }
        }
    }

    /// Fails if the vendor has found an error. A caller that is inside does not hold this up, and looks itself on leaving.
    pub fn check(&self, context: &Context) -> Result<()> {
        let turn = self.lock_within(Duration::ZERO).and_then(|guard| self.turn_with(guard));
        turn.map_or(Ok(()), |turn| turn.is_ready(context).map(drop))
    }

    /// Gets a blocked caller out if it can, and takes the communicator. Only the watchdog may call this.
    pub fn take(&self, has_graphs: bool) -> Option<Comm> {
        let _guard = self.lock_within(LEAVES_WITHIN).or_else(|| {
            // Without it, the abort has to come while the caller is inside, as PyTorch's does. The vendor first raises
            // the flag on which the caller leaves, and frees the communicator only once the device and its own threads
            // have stopped and its graphs are gone. After a revoke, it would not wait for the graphs.
            let revoke = self.library.api.revoke.filter(|_| !has_graphs)?;
            // SAFETY: only this thread ends the communicator. This does the first part of an abort, and keeps it.
            unsafe { revoke(Comm(self.comm.load(Ordering::Acquire)), 0) };
            Some(lock(&self.turn))
        });
        Some(Comm(self.comm.swap(null_mut(), Ordering::AcqRel))).filter(|comm| !comm.0.is_null())
    }
}

#[cold]
fn ended(context: &Context) -> Error {
    context.own_failure().unwrap_or_else(|| error!(Aborted by context.rank(), "the process is exiting"))
}

impl Turn<'_> {
    /// False while a non-blocking communicator is still working on a call.
    #[inline]
    fn is_ready(&self, context: &Context) -> Result<bool> {
        if self.handle.comm.load(Ordering::Acquire).is_null() {
            return Err(ended(context));
        }
        let (library, mut state) = (&self.handle.library, Code::SUCCESS);
        // SAFETY: the communicator is live, and it is our turn.
        match (unsafe { (library.api.state)(self.comm, &mut state) }, state) {
            (Code::SUCCESS, Code::SUCCESS) => Ok(true),
            (Code::SUCCESS, Code::IN_PROGRESS) => Ok(false),
            (Code::SUCCESS, code) | (code, _) => Err(context.blame_vendor_error(library.failure(code))),
        }
    }

    /// Sees a call through that returned `code`, until it is on its stream. `NCCL_COMM_BLOCKING=0` makes that take longer
    /// than the call, and some releases then return success all the same.
    #[inline]
    pub fn finish(&self, code: Code, context: &Context) -> Result<()> {
        let library = &self.handle.library;
        if !matches!(code, Code::SUCCESS | Code::IN_PROGRESS) {
            return Err(context.blame_vendor_error(library.failure(code)));
        }
        // The watchdog keeps the time, since it knows whom the call is waiting for.
        if !self.is_ready(context)? {
            context.waiter().until_watched(|| self.is_ready(context))?;
        }
        if library.is_non_blocking() {
            // From 2.19 to 2.25 the communicator points into this thread's storage until its next call, which may come
            // from another thread after this one has ended. So make one now.
            // SAFETY: the communicator is live, it is our turn, and this writes one integer.
            unsafe { (library.api.count)(self.comm, &mut 0) };
        }
        Ok(())
    }
}

/// A communicator that no watchdog has yet. Dropping it aborts it.
pub(super) struct Unowned {
    pub comm: Comm,
    pub abort: unsafe extern "C" fn(Comm) -> Code,
}

impl Unowned {
    fn into_comm(mut self) -> Comm {
        std::mem::take(&mut self.comm)
    }
}

impl Drop for Unowned {
    fn drop(&mut self) {
        let (comm, abort) = (self.comm, self.abort);
        if comm != Comm::default() {
            // SAFETY: nobody else has it. An abort may wait for other processes, so it gets a thread of its own.
            drop(crate::platform::os::process::spawn_quiet("anyccl-abort", move || unsafe { abort(comm) }));
        }
    }
}
