//! The Windows counterparts of the types that guard against `fork`. Windows cannot fork, and child processes do not
//! inherit these sockets, so most do nothing. Sockets are tracked for another reason: a process that ends with one open
//! resets it, and the peer loses what it had not read.

use std::collections::BTreeSet;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::windows::io::{AsRawSocket, RawSocket};
use std::sync::Mutex;

use windows_sys::Win32::Networking::WinSock::{SD_SEND, shutdown};

use crate::platform::sync::lock;

static SOCKETS: Mutex<BTreeSet<RawSocket>> = Mutex::new(BTreeSet::new());

#[derive(Clone, Copy)]
pub(crate) struct OwnerProcess;

impl OwnerProcess {
    pub fn current() -> Self {
        Self
    }

    #[inline]
    pub fn is_current(self) -> bool {
        true
    }
}

pub(crate) struct NotInherited<T>(T);

impl<T> NotInherited<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for NotInherited<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for NotInherited<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// A socket that is shut down in good order when the process exits.
pub(crate) struct TrackedSocket<S: AsRawSocket>(S);

impl<S: AsRawSocket> TrackedSocket<S> {
    pub fn open(open: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        open().inspect(|socket| _ = lock(&SOCKETS).insert(socket.as_raw_socket())).map(Self)
    }
}

impl<S: AsRawSocket> Deref for TrackedSocket<S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsRawSocket> Drop for TrackedSocket<S> {
    fn drop(&mut self) {
        lock(&SOCKETS).remove(&self.0.as_raw_socket());
    }
}

pub(super) fn shut_down_sockets() {
    for &socket in lock(&SOCKETS).iter() {
        // SAFETY: a socket is open for as long as it is listed, and the list is locked.
        unsafe { shutdown(socket as _, SD_SEND) };
    }
}
