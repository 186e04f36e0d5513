//! Keeps a forked child from disturbing the job. The child has this process's memory and descriptors, but none of its
//! threads, and is not a rank.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use crate::platform::sync::lock;

static FORKS: AtomicU32 = AtomicU32::new(0);
/// The open sockets. The lock is held while one is opened or closed, and across a fork, so that the child's list is
/// exact.
static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, BTreeSet<RawFd>>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(lock(&SOCKETS))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Some(mut sockets) = HELD.take().map(ManuallyDrop::into_inner) {
        // The set is leaked, since the allocator may not be usable in the child yet.
        for &socket in ManuallyDrop::new(std::mem::take(&mut *sockets)).iter() {
            // SAFETY: the descriptor is one of ours, and its owner neither uses nor closes it in this process.
            unsafe { libc::close(socket) };
        }
    }
}

/// Identifies the process that created a value, so that a forked child can tell that it only inherited the value.
#[derive(Clone, Copy)]
pub(crate) struct OwnerProcess(u32);

impl OwnerProcess {
    pub fn current() -> Self {
        static HOOKS: Once = Once::new();
        // SAFETY: the C library forgets the hooks if this library is unloaded.
        HOOKS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is still the same process, and not a forked child of it.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A value that a forked child leaks, since dropping it there would wait for absent threads or disturb the parent.
pub(crate) struct NotInherited<T> {
    value: ManuallyDrop<T>,
    owner_process: OwnerProcess,
}

impl<T> NotInherited<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), owner_process: OwnerProcess::current() }
    }
}

impl<T> Deref for NotInherited<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for NotInherited<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for NotInherited<T> {
    fn drop(&mut self) {
        if self.owner_process.is_current() {
            // SAFETY: the field is dropped only here, and is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A socket that is closed in a forked child. Otherwise the child would hide its parent's death from the peers.
pub(crate) struct TrackedSocket<S: AsFd> {
    socket: ManuallyDrop<S>,
    owner_process: OwnerProcess,
}

impl<S: AsFd> TrackedSocket<S> {
    /// Opens a socket and lists it. `open` must not block, since a fork waits for it.
    pub fn open(open: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        let (owner_process, mut sockets) = (OwnerProcess::current(), lock(&SOCKETS));
        let socket = open()?;
        sockets.insert(socket.as_fd().as_raw_fd());
        Ok(Self { socket: ManuallyDrop::new(socket), owner_process })
    }
}

impl<S: AsFd> Deref for TrackedSocket<S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        &self.socket
    }
}

impl<S: AsFd> Drop for TrackedSocket<S> {
    fn drop(&mut self) {
        if self.owner_process.is_current() {
            let mut sockets = lock(&SOCKETS);
            sockets.remove(&self.socket.as_fd().as_raw_fd());
            // SAFETY: the field is dropped only here, and is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}
