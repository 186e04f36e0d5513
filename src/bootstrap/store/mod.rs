//! The key-value stores in which the ranks of a new job find rank 0's address.
//!
//! [`Store`] is the interface. The built-in store is a [`TcpServer`] on rank 0, and the other files each adapt a
//! service that the user already has.

mod broadcast;
mod file;
#[cfg(feature = "redis")]
mod redis;
mod tcp;
mod torch;

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

pub(crate) use self::broadcast::{Broadcast, BroadcastStore};
pub(crate) use self::file::FileStore;
#[cfg(feature = "redis")]
pub(crate) use self::redis::RedisStore;
pub(crate) use self::tcp::{TcpClient, TcpServer, resolve};
pub(crate) use self::torch::TorchStore;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result};

/// The most bytes that are read for a value. anyccl's own values are far shorter.
const MAX_VALUE: u64 = 4096;

/// A key-value store that all ranks of a job can reach. Implement it to rendezvous through a service that you already
/// have.
///
/// It is used while connecting, and by a job that [grows](crate::Communicator::grow). Rank 0 sets one small value and the others poll for it. A value left by an
/// earlier job does no harm, but two jobs that connect at the same time need separate stores or key prefixes.
///
/// Unless the setting `secret` is given, whoever can read the value while the job forms can join the job. Rank 0 then
/// replaces it with an empty one.
pub trait Store: Send + Sync {
    /// Stores `value` under `key`, replacing what was there.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value under `key`, or `None` if there is none yet. It must not wait for one.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;
}

/// A store in memory. It serves ranks that are threads of one process, and holds the built-in store's values.
#[derive(Default)]
pub(crate) struct MemoryStore {
    values: Mutex<HashMap<String, Vec<u8>>>,
    /// Once this is set, reading fails with it, which ends the wait of the ranks that are still joining.
    pub failure: OnceLock<Error>,
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        lock(&self.values).insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.failure.get().cloned().map_or_else(|| Ok(lock(&self.values).get(key).cloned()), Err)
    }
}
