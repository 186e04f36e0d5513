//! What a connection has to prove. `docs/security.md` has the protocol, and says what it protects.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::Connection;
use crate::platform::os::socket::Stream;
use crate::types::error::Result;

struct Secret {
    bytes: Box<[u8]>,
    /// Whether the other side of any connection has failed to prove it.
    was_missed: AtomicBool,
}

fn shared(bytes: &[u8]) -> Arc<Secret> {
    Arc::new(Secret { bytes: bytes.into(), was_missed: AtomicBool::new(false) })
}

#[expect(clippy::expect_used, reason = "it cannot fail")]
fn keyed(key: &[u8], label: &str) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length").chain_update(label)
}

/// A key for one purpose and one occasion, which tells nothing of `key`.
pub(crate) fn derive_key(key: &[u8], purpose: &str, occasion: u128) -> [u8; 32] {
    keyed(key, purpose).chain_update(occasion.to_le_bytes()).finalize().into_bytes().into()
}

#[derive(Clone, Default)]
pub(crate) struct Guard {
    secret: Option<Arc<Secret>>,
    #[cfg(feature = "tls")]
    tls: Option<Arc<super::tls::Tls>>,
}

impl Guard {
    /// `tls` has the files of this rank's certificate, its key, and the authority.
    pub fn new(secret: Option<&str>, tls: Option<[&Path; 3]>) -> Result<Self> {
        #[cfg(not(feature = "tls"))]
        if tls.is_some() {
            return Err(crate::types::error::error!(
                Unavailable,
                "TLS is not compiled in; build anyccl with the Cargo feature `tls`"
            ));
        }
        Ok(Self {
            secret: secret.map(str::as_bytes).map(shared),
            #[cfg(feature = "tls")]
            tls: tls.map(super::tls::Tls::load).transpose()?.map(Arc::new),
        })
    }

    /// The same TLS, with another secret.
    pub fn with_secret(&self, secret: &[u8]) -> Self {
        let mut guard = self.clone();
        guard.secret = Some(shared(secret));
        guard
    }

    /// For the connections of a job that has formed. Only its ranks know `job`, so the secret that admitted them is of
    /// no more use.
    pub fn for_job(&self, job: u128) -> Self {
        self.with_secret(&derive_key(self.secret.as_ref().map_or(&[], |secret| &secret.bytes), "anyccl job", job))
    }

    pub fn has_refused(&self) -> bool {
        self.secret.as_ref().is_some_and(|secret| secret.was_missed.load(Ordering::Relaxed))
    }

    /// `callee` is given by the side that dials.
    pub(super) fn wrap(&self, socket: Stream, callee: Option<IpAddr>) -> io::Result<(Connection, Gate)> {
        #[cfg_attr(not(feature = "tls"), expect(unused_mut))]
        let mut connection = Connection::plain(socket);
        #[cfg(feature = "tls")]
        {
            connection.tls = self.tls.as_ref().map(|tls| tls.start(callee)).transpose()?;
        }
        let Some(secret) = self.secret.clone() else { return Ok((connection, Gate::Open)) };
        let (own, is_caller) = (super::nonce().map_err(io::Error::other)?, callee.is_some());
        Ok((connection, Gate::Shut(Exam { secret, is_caller, own, theirs: None })))
    }
}

/// These must stay readable across protocol versions, so that a difference in version can be reported.
#[derive(Serialize, Deserialize)]
pub(super) enum Word {
    Knock(u128),
    Challenge(u128),
    Proof([u8; 32]),
    Refusal,
}

pub(super) enum Gate {
    Open,
    Shut(Exam),
}

pub(super) struct Exam {
    secret: Arc<Secret>,
    is_caller: bool,
    own: u128,
    theirs: Option<u128>,
}

pub(super) fn denial() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "the two differ in their secret (ANYCCL_SECRET), or in using TLS")
}

impl Exam {
    /// Covers the side that makes it, so that neither's proof is of use as the other's.
    fn mac(&self, by_caller: bool) -> io::Result<Hmac<Sha256>> {
        let theirs = self.theirs.ok_or_else(denial)?;
        let nonces = if self.is_caller { [self.own, theirs] } else { [theirs, self.own] };
        let label = if by_caller { "anyccl caller" } else { "anyccl callee" };
        Ok(keyed(&self.secret.bytes, label).chain_update(nonces.map(u128::to_le_bytes).as_flattened()))
    }

    fn proof(&self) -> io::Result<Word> {
        Ok(Word::Proof(self.mac(self.is_caller)?.finalize().into_bytes().into()))
    }
}

impl Gate {
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open)
    }

    pub fn first_word(&self) -> Option<Word> {
        if let Self::Shut(Exam { is_caller: true, own, .. }) = self { Some(Word::Knock(*own)) } else { None }
    }

    /// Returns the answer. The caller proves itself first, so a stranger who calls gets nothing to guess the secret from.
    pub fn hear(&mut self, word: Word) -> io::Result<Option<Word>> {
        let Self::Shut(exam) = self else { return Err(denial()) };
        match (word, exam.is_caller, exam.theirs) {
            (Word::Knock(theirs), false, None) => {
                exam.theirs = Some(theirs);
                Ok(Some(Word::Challenge(exam.own)))
            }
            (Word::Challenge(theirs), true, None) => {
                exam.theirs = Some(theirs);
                exam.proof().map(Some)
            }
            (Word::Proof(proof), is_caller, Some(_)) => {
                if exam.mac(!is_caller)?.verify_slice(&proof).is_err() {
                    exam.secret.was_missed.store(true, Ordering::Relaxed);
                    return Err(denial());
                }
                let answer = (!is_caller).then(|| exam.proof()).transpose();
                *self = Self::Open;
                answer
            }
            _ => Err(denial()),
        }
    }
}
