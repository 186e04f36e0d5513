//! The NCCL communicator, which only one thread may use at a time.
//!
//! It is a blocking communicator, since a non-blocking one starts a thread for every call. So the caller may be stuck
//! inside NCCL when the job fails, and the watchdog has to get it out.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use super::library::NcclLibrary;
use crate::backends::sys::nccl::{Code, Comm};
use crate::group::context::Context;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result, error};

/// A caller that stays inside NCCL for longer than this is taken to be blocked.
const LEAVES_WITHIN: Duration = Duration::from_millis(100);

/// An `ncclComm_t` with its lock, and the library that it belongs to.
pub(super) struct Handle {
    pub library: NcclLibrary,
    /// This is null before the communicator is made and after it has ended.
    comm: AtomicPtr<c_void>,
    mutex: Mutex<()>,
}

/// A lock guard on the communicator, which gives its holder the right to call NCCL with it.
pub(super) struct LockedComm<'a> {
    handle: &'a Handle,
    pub comm: Comm,
    _guard: MutexGuard<'a, ()>,
}

impl Handle {
    pub fn new(library: NcclLibrary) -> Self {
        Self { library, comm: AtomicPtr::default(), mutex: Mutex::default() }
    }

    /// Takes over a live communicator. If the job has failed, the watchdog may have finished already, so this aborts
    /// the communicator instead.
    pub fn adopt(&self, made: AbortOnDrop, context: &Context) -> Result<()> {
        let _guard = lock(&self.mutex);
        context.own_failure().map_or(Ok(()), Err)?;
        self.comm.store(made.into_comm().0, Ordering::Release);
        Ok(())
    }

    fn with_guard<'a>(&'a self, guard: MutexGuard<'a, ()>) -> Option<LockedComm<'a>> {
        let comm = Comm(self.comm.load(Ordering::Acquire));
        (!comm.0.is_null()).then_some(LockedComm { handle: self, comm, _guard: guard })
    }

    /// Locks the communicator. Fails if this rank has failed or the communicator has ended.
    #[inline]
    pub fn lock(&self, context: &Context) -> Result<LockedComm<'_>> {
        self.with_guard(lock(&self.mutex)).filter(|_| context.own_failure().is_none()).ok_or_else(|| ended(context))
    }

    fn lock_within(&self, limit: Duration) -> Option<MutexGuard<'_, ()>> {
        let start = Instant::now();
        loop {
            match self.mutex.try_lock() {
                Ok(guard) => return Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(_) if start.elapsed() >= limit => return None,
                Err(_) => std::thread::sleep(Duration::from_micros(200)),
            }
        }
    }

    /// Fails if NCCL has an asynchronous error. If a caller is inside NCCL this does not wait, since that caller checks
    /// for itself when it comes out.
    pub fn check(&self, context: &Context) -> Result<()> {
        let turn = self.lock_within(Duration::ZERO).and_then(|guard| self.with_guard(guard));
        turn.map_or(Ok(()), |turn| turn.is_ready(context).map(drop))
    }

    /// Gets a blocked caller out of NCCL if it can, and takes the communicator out of the handle. Only the watchdog may
    /// call this.
    pub fn take(&self, has_graphs: bool) -> Option<Comm> {
        let _guard = self.lock_within(LEAVES_WITHIN).or_else(|| {
            // Without `ncclCommRevoke`, the abort has to come while the caller is inside, as PyTorch's does. NCCL first
            // raises the flag on which the caller leaves, and frees the communicator only once the device and its own
            // threads have stopped and its graphs are gone. After a revoke it would not wait for the graphs, so a
            // communicator that has any is not revoked.
            let revoke = self.library.api.revoke.filter(|_| !has_graphs)?;
            // SAFETY: only this thread ends the communicator. A revoke does the first part of an abort, and frees
            // nothing.
            unsafe { revoke(Comm(self.comm.load(Ordering::Acquire)), 0) };
            Some(lock(&self.mutex))
        });
        Some(Comm(self.comm.swap(null_mut(), Ordering::AcqRel))).filter(|comm| !comm.0.is_null())
    }
}

#[cold]
fn ended(context: &Context) -> Error {
    context.own_failure().unwrap_or_else(|| error!(Aborted by context.rank(), "the process is exiting"))
}

impl LockedComm<'_> {
    /// Checks NCCL's asynchronous error. Returns false while a non-blocking communicator is still working on a call.
    #[inline]
    fn is_ready(&self, context: &Context) -> Result<bool> {
        if self.handle.comm.load(Ordering::Acquire).is_null() {
            return Err(ended(context));
        }
        let (library, mut state) = (&self.handle.library, Code::SUCCESS);
        // SAFETY: the communicator is live, and we hold its lock.
        match (unsafe { (library.api.state)(self.comm, &mut state) }, state) {
            (Code::SUCCESS, Code::SUCCESS) => Ok(true),
            (Code::SUCCESS, Code::IN_PROGRESS) => Ok(false),
            (Code::SUCCESS, code) | (code, _) => Err(context.blame_vendor_error(library.failure(code))),
        }
    }

    /// Checks the `code` that an NCCL call returned, and waits until the call is on its stream. With
    /// `NCCL_COMM_BLOCKING=0` that may be after it has returned, and some releases return success all the same.
    #[inline]
    pub fn finish(&self, code: Code, context: &Context) -> Result<()> {
        let library = &self.handle.library;
        if !matches!(code, Code::SUCCESS | Code::IN_PROGRESS) {
            return Err(context.blame_vendor_error(library.failure(code)));
        }
        // This wait has no deadline. The watchdog times the call, since it knows which rank the call is waiting for.
        if !self.is_ready(context)? {
            context.waiter().until_watched(|| self.is_ready(context))?;
        }
        if library.is_non_blocking() {
            // From 2.19 to 2.25 the communicator points into this thread's storage until its next call, which may come
            // from another thread after this one has ended. So make a harmless call now.
            // SAFETY: the communicator is live, we hold its lock, and the call writes one integer.
            unsafe { (library.api.count)(self.comm, &mut 0) };
        }
        Ok(())
    }
}

/// An NCCL communicator that no [`Handle`] has adopted yet. Dropping it aborts it.
pub(super) struct AbortOnDrop {
    pub comm: Comm,
    pub abort: unsafe extern "C" fn(Comm) -> Code,
}

impl AbortOnDrop {
    fn into_comm(mut self) -> Comm {
        std::mem::take(&mut self.comm)
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        let (comm, abort) = (self.comm, self.abort);
        if comm != Comm::default() {
            // SAFETY: nothing else has this communicator. An abort may wait for other processes, so it gets a thread of
            // its own.
            drop(crate::platform::os::process::spawn_without_signals("anyccl-abort", move || unsafe { abort(comm) }));
        }
    }
}
