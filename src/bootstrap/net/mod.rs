//! Small framed messages over TCP, for everything off the data path.
//!
//! A [`Connection`] is a byte stream, with or without TLS, and a [`FramedStream`] carries messages over one. A
//! [`Listener`] accepts them, and a [`Authenticator`] authenticates them. The side that dials is the caller, and the other side
//! is the callee.

mod auth;
mod connection;
mod framed;
#[cfg(test)]
pub(crate) mod fuzz;
mod interface;
mod listener;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use self::auth::{Authenticator, derive_key};
pub(crate) use self::connection::{Closer, Connection};
pub(crate) use self::framed::FramedStream;
pub(crate) use self::interface::{Interface, address_towards, callable, outward_address};
pub(crate) use self::listener::Listener;
use crate::types::error::{OrFail, Result};

/// A random number that is unique and cannot be guessed.
pub(crate) fn nonce() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).or_fail("get random numbers")?;
    Ok(u128::from_le_bytes(bytes))
}

pub(crate) fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    // Only a sequence of unknown length fails to serialise, and no message has one.
    postcard::to_allocvec(value).unwrap_or_default()
}

pub(crate) fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
