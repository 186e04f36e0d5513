//! Authenticates connections by challenge and response. `docs/security.md` has the protocol, and says what it protects.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::Connection;
use crate::platform::os::socket::ConnectedSocket;
use crate::types::error::Result;

/// The secret that both sides of a connection have to prove.
struct HmacKey {
    bytes: Box<[u8]>,
    /// Whether the other side of any connection has sent a wrong proof of this key.
    saw_bad_proof: AtomicBool,
}

fn shared(bytes: &[u8]) -> Arc<HmacKey> {
    Arc::new(HmacKey { bytes: bytes.into(), saw_bad_proof: AtomicBool::new(false) })
}

#[expect(clippy::expect_used, reason = "it cannot fail")]
fn keyed(key: &[u8], label: &str) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length").chain_update(label)
}

/// Derives a key for one purpose and one nonce. The result reveals nothing about `key`.
pub(crate) fn derive_key(key: &[u8], purpose: &str, nonce: u128) -> [u8; 32] {
    keyed(key, purpose).chain_update(nonce.to_le_bytes()).finalize().into_bytes().into()
}

/// The credentials with which connections are authenticated: a secret, TLS certificates, both or neither.
#[derive(Clone, Default)]
pub(crate) struct Authenticator {
    secret: Option<Arc<HmacKey>>,
    #[cfg(feature = "tls")]
    tls: Option<Arc<super::tls::Tls>>,
}

impl Authenticator {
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

    /// A copy with the same TLS settings and another secret.
    pub fn with_secret(&self, secret: &[u8]) -> Self {
        let mut auth = self.clone();
        auth.secret = Some(shared(secret));
        auth
    }

    /// A copy for the connections of a job that has formed. Its secret also depends on `job`, which only the job's
    /// ranks know, so the secret that admitted them is no longer enough.
    pub fn for_job(&self, job: u128) -> Self {
        self.with_secret(&derive_key(self.secret(), "anyccl job", job))
    }

    /// The secret, which is empty if there is none.
    pub fn secret(&self) -> &[u8] {
        self.secret.as_ref().map_or(&[], |secret| &secret.bytes)
    }

    /// A number that only those who have the secret can work out from `nonce`.
    pub fn derive(&self, purpose: &str, nonce: u128) -> u128 {
        u128::from_le(bytemuck::cast::<_, [u128; 2]>(derive_key(self.secret(), purpose, nonce))[0])
    }

    /// Whether any connection has been refused for a wrong proof.
    pub fn has_refused(&self) -> bool {
        self.secret.as_ref().is_some_and(|secret| secret.saw_bad_proof.load(Ordering::Relaxed))
    }

    /// Starts TLS and the handshake on a new socket. The caller passes the `callee`'s address, and the callee `None`.
    pub(super) fn wrap(&self, socket: ConnectedSocket, callee: Option<IpAddr>) -> io::Result<(Connection, Handshake)> {
        #[cfg_attr(not(feature = "tls"), expect(unused_mut))]
        let mut connection = Connection::plain(socket);
        #[cfg(feature = "tls")]
        {
            connection.tls = self.tls.as_ref().map(|tls| tls.start(callee)).transpose()?;
        }
        let Some(secret) = self.secret.clone() else { return Ok((connection, Handshake::Done)) };
        let (own, is_caller) = (super::nonce().map_err(io::Error::other)?, callee.is_some());
        Ok((connection, Handshake::Pending(ProofExchange { secret, is_caller, own, theirs: None })))
    }
}

/// The messages of the handshake. They must stay readable across protocol versions, so that a difference in version can
/// be reported.
#[derive(Serialize, Deserialize)]
pub(super) enum AuthMessage {
    Hello(u128),
    Challenge(u128),
    Proof([u8; 32]),
    Refusal,
}

/// How far one connection has come in proving the secret. With no secret, it is done from the start.
pub(super) enum Handshake {
    Done,
    Pending(ProofExchange),
}

/// An unfinished handshake. `own` and `theirs` are the two sides' nonces.
pub(super) struct ProofExchange {
    secret: Arc<HmacKey>,
    is_caller: bool,
    own: u128,
    theirs: Option<u128>,
}

pub(super) fn auth_error() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "the two differ in their secret (ANYCCL_SECRET), or in using TLS")
}

impl ProofExchange {
    /// The MAC that one side has to send. It covers which side that is, so that a proof cannot be reflected back.
    fn mac(&self, by_caller: bool) -> io::Result<Hmac<Sha256>> {
        let theirs = self.theirs.ok_or_else(auth_error)?;
        let nonces = if self.is_caller { [self.own, theirs] } else { [theirs, self.own] };
        let label = if by_caller { "anyccl caller" } else { "anyccl callee" };
        Ok(keyed(&self.secret.bytes, label).chain_update(nonces.map(u128::to_le_bytes).as_flattened()))
    }

    fn proof(&self) -> io::Result<AuthMessage> {
        Ok(AuthMessage::Proof(self.mac(self.is_caller)?.finalize().into_bytes().into()))
    }
}

impl Handshake {
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Done)
    }

    pub fn first_message(&self) -> Option<AuthMessage> {
        if let Self::Pending(ProofExchange { is_caller: true, own, .. }) = self {
            Some(AuthMessage::Hello(*own))
        } else {
            None
        }
    }

    /// Handles a message and returns the answer. The caller proves itself first, so an attacker who connects gets
    /// nothing to guess the secret from.
    pub fn handle(&mut self, message: AuthMessage) -> io::Result<Option<AuthMessage>> {
        let Self::Pending(exchange) = self else { return Err(auth_error()) };
        match (message, exchange.is_caller, exchange.theirs) {
            (AuthMessage::Hello(theirs), false, None) => {
                exchange.theirs = Some(theirs);
                Ok(Some(AuthMessage::Challenge(exchange.own)))
            }
            (AuthMessage::Challenge(theirs), true, None) => {
                exchange.theirs = Some(theirs);
                exchange.proof().map(Some)
            }
            (AuthMessage::Proof(proof), is_caller, Some(_)) => {
                if exchange.mac(!is_caller)?.verify_slice(&proof).is_err() {
                    exchange.secret.saw_bad_proof.store(true, Ordering::Relaxed);
                    return Err(auth_error());
                }
                let answer = (!is_caller).then(|| exchange.proof()).transpose();
                *self = Self::Done;
                answer
            }
            _ => Err(auth_error()),
        }
    }
}
