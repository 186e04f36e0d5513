//! Windows cannot fork, and starts programs without our sockets, so there is nothing to guard against.

use std::io;
use std::ops::{Deref, DerefMut};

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

pub(crate) type Private<S> = NotInherited<S>;

impl<T> NotInherited<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }

    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        open().map(Self)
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
