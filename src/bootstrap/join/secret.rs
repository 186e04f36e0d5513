//! How the root passes the job's secret to its clients when the user has set none. `docs/security.md` has the rules.

use serde::{Deserialize, Serialize};

use super::key_files::KeyFiles;
use crate::bootstrap::config::{Config, StoreKind};
use crate::bootstrap::net::{self, Authenticator};
use crate::platform::os::resources;
use crate::types::error::{Result, error};

/// What the user can do when ranks cannot agree on a secret.
pub(super) const REMEDIES: &str = "give all ranks the same `secret` (ANYCCL_SECRET), or, if nobody else can reach their \
                                network, set `trust_network` (ANYCCL_TRUST_NETWORK=1) on all";

/// The secret that admits a rank, in the form that the root puts in its handle.
#[derive(Clone, Default, Serialize, Deserialize, PartialEq)]
pub(super) enum PublishedSecret {
    /// The user has set a secret, so the handle has none.
    #[default]
    Omitted,
    /// The secret itself, for a store that is trusted.
    Plain(u128),
    /// One pair for each of the root's key files: a check value that identifies the key, and the masked secret.
    Sealed(Vec<[u128; 2]>),
}

/// Whether the store may hold the secret in the clear. Anyone may read the built-in store, or pose as it, unless TLS
/// protects it.
fn is_store_trusted(config: &Config) -> bool {
    !matches!(config.store_kind, StoreKind::Master) || config.trust_network || config.has_tls()
}

/// Derives the check value and the mask from a key, for one handle. The label is part of the protocol.
fn seal_of(key: &[u8], handle_id: u128) -> [u128; 2] {
    bytemuck::cast::<_, [u128; 2]>(net::derive_key(key, "anyccl ticket", handle_id)).map(u128::from_le)
}

impl PublishedSecret {
    /// Makes the secret, unless the user has set one. Also returns a copy of `auth` that uses it.
    pub fn generate(config: &Config, auth: &Authenticator, handle_id: u128) -> Result<(Self, Authenticator)> {
        if config.secret.is_some() {
            return Ok((Self::Omitted, auth.clone()));
        }
        let secret = net::nonce()?;
        let auth = auth.with_secret(&secret.to_le_bytes());
        if is_store_trusted(config) {
            return Ok((Self::Plain(secret), auth));
        }
        let KeyFiles { found, home_state } = KeyFiles::load(config);
        if found.is_empty() {
            resources::require_descriptors(2).map_err(|error| error.with_peer(0).during("connect"))?;
            return Err(error!(Unavailable, "connect: there is no place for a key file, and {home_state}; {REMEDIES}"));
        }
        let seals = found.iter().map(|key| seal_of(key, handle_id)).map(|[check, mask]| [check, secret ^ mask]);
        Ok((Self::Sealed(seals.collect()), auth))
    }

    /// Returns a copy of `auth` that uses the root's secret, or else why this rank cannot get that secret.
    pub fn recover(
        &self,
        config: &Config,
        auth: &Authenticator,
        handle_id: u128,
    ) -> std::result::Result<Authenticator, String> {
        let secret = match self {
            _ if config.secret.is_some() => return Ok(auth.clone()),
            Self::Omitted => return Err("rank 0 has a secret (ANYCCL_SECRET), and this rank has none".into()),
            Self::Plain(secret) if is_store_trusted(config) => *secret,
            Self::Plain(_) => return Err(format!("only rank 0 trusts the network; {REMEDIES}")),
            Self::Sealed(seals) => {
                let KeyFiles { found, home_state } = KeyFiles::load(config);
                let open =
                    |[check, mask]: [u128; 2]| seals.iter().find(|seal| seal[0] == check).map(|seal| seal[1] ^ mask);
                (found.iter().find_map(|key| open(seal_of(key, handle_id))))
                    .ok_or_else(|| format!("they share no key file ({home_state}); {REMEDIES}"))?
            }
        };
        Ok(auth.with_secret(&secret.to_le_bytes()))
    }
}
