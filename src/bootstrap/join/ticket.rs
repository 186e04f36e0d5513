//! How rank 0 hands out the secret that admits a rank, when the user has set none. `docs/security.md` has the rules.

use serde::{Deserialize, Serialize};

use super::keys::Keys;
use crate::bootstrap::config::{Config, Meeting};
use crate::bootstrap::net::{self, Guard};
use crate::platform::os::resources;
use crate::types::error::{Result, error};

pub(super) const CURES: &str = "give all ranks the same `secret` (ANYCCL_SECRET), or, if nobody else can reach their \
                                network, set `trust_network` (ANYCCL_TRUST_NETWORK=1) on all";

#[derive(Default, Serialize, Deserialize, PartialEq)]
pub(super) enum Ticket {
    /// The user has set a secret.
    #[default]
    Withheld,
    Plain(u128),
    /// For each of rank 0's keys: a number that shows whether a key is that one, and the secret under a mask.
    Sealed(Vec<[u128; 2]>),
}

/// Anyone may read the built-in store, or pose as it, unless TLS guards it.
fn is_store_trusted(config: &Config) -> bool {
    !matches!(config.meeting, Meeting::Master) || config.trust_network || config.has_tls()
}

/// The number that stands for a key in one invitation, and the mask.
fn seal_of(key: &[u8], invitation: u128) -> [u128; 2] {
    bytemuck::cast::<_, [u128; 2]>(net::derive_key(key, "anyccl ticket", invitation)).map(u128::from_le)
}

impl Ticket {
    /// Also returns `guard` with the secret that the ticket holds.
    pub fn issue(config: &Config, guard: &Guard, invitation: u128) -> Result<(Self, Guard)> {
        if config.secret.is_some() {
            return Ok((Self::Withheld, guard.clone()));
        }
        let secret = net::nonce()?;
        let guard = guard.with_secret(&secret.to_le_bytes());
        if is_store_trusted(config) {
            return Ok((Self::Plain(secret), guard));
        }
        let Keys { found, home_state } = Keys::load(config);
        if found.is_empty() {
            resources::require_descriptors(2).map_err(|error| error.with_peer(0).during("connect"))?;
            return Err(error!(Unavailable, "connect: there is no place for a key file, and {home_state}; {CURES}"));
        }
        let seals = found.iter().map(|key| seal_of(key, invitation)).map(|[check, mask]| [check, secret ^ mask]);
        Ok((Self::Sealed(seals.collect()), guard))
    }

    /// `guard` with the secret that the ticket holds, or else why this rank cannot have that.
    pub fn redeem(&self, config: &Config, guard: &Guard, invitation: u128) -> std::result::Result<Guard, String> {
        let secret = match self {
            _ if config.secret.is_some() => return Ok(guard.clone()),
            Self::Withheld => return Err("rank 0 has a secret (ANYCCL_SECRET), and this rank has none".into()),
            Self::Plain(secret) if is_store_trusted(config) => *secret,
            Self::Plain(_) => return Err(format!("only rank 0 trusts the network; {CURES}")),
            Self::Sealed(seals) => {
                let Keys { found, home_state } = Keys::load(config);
                let open =
                    |[check, mask]: [u128; 2]| seals.iter().find(|seal| seal[0] == check).map(|seal| seal[1] ^ mask);
                (found.iter().find_map(|key| open(seal_of(key, invitation))))
                    .ok_or_else(|| format!("they share no key file ({home_state}); {CURES}"))?
            }
        };
        Ok(guard.with_secret(&secret.to_le_bytes()))
    }
}
