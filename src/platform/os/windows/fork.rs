//! Windows cannot fork, and starts programs without our sockets, so there is nothing to guard against. Sockets
//! are listed for another reason: a process that ends with one open resets it, and the peer loses what it had not read.

use std::collections::BTreeSet;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::windows::io::{AsRawSocket, RawSocket};
use std::sync::Mutex;

use windows_sys::Win32::Networking::WinSock::{SD_SEND, shutdown};

use crate::platform::sync::lock;

static SOCKETS: Mutex<BTreeSet<RawSocket>> = Mutex::new(BTreeSet::new());

#[derive(Clone, Copy)]
pub(crate) struct Birth;

impl Birth {
    pub fn here() -> Self {
        Self
    }

    #[inline]
    pub fn is_here(self) -> bool {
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

pub(crate) struct Private<S: AsRawSocket>(S);

impl<S: AsRawSocket> Private<S> {
    pub fn open(open: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        open().inspect(|socket| _ = lock(&SOCKETS).insert(socket.as_raw_socket())).map(Self)
    }
}

impl<S: AsRawSocket> Deref for Private<S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsRawSocket> Drop for Private<S> {
    fn drop(&mut self) {
        lock(&SOCKETS).remove(&self.0.as_raw_socket());
    }
}

pub(super) fn shut_down_sockets() {
    for &socket in lock(&SOCKETS).iter() {
        // SAFETY: it is ours, and open for as long as it is listed.
        unsafe { shutdown(socket as _, SD_SEND) };
    }
}
