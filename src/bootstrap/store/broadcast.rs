//! Adapts a program's own broadcast into a store with one value. Each rank makes the broadcast exactly once.

use std::sync::{Arc, OnceLock};

use super::Store;
use crate::types::error::{Result, error};

pub(crate) type Broadcast = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;

/// The size of the broadcast's buffer, which holds one byte for the value's length and then the value.
const BYTES: usize = 128;

pub(crate) struct BroadcastStore {
    broadcast: Arc<Broadcast>,
    outcome: OnceLock<Result<[u8; BYTES]>>,
}

impl BroadcastStore {
    pub fn new(broadcast: Arc<Broadcast>) -> Self {
        Self { broadcast, outcome: OnceLock::new() }
    }

    fn run(&self, value: &[u8]) -> Result<Vec<u8>> {
        let outcome = self.outcome.get_or_init(|| {
            let mut buffer = [0; BYTES];
            buffer.iter_mut().zip([value.len() as u8].iter().chain(value)).for_each(|(to, from)| *to = *from);
            (self.broadcast)(&mut buffer).map(|()| buffer)
        });
        let [length, value @ ..] = outcome.clone()?;
        let value = value.get(..length.into()).filter(|value| !value.is_empty());
        value
            .map(Vec::from)
            .ok_or_else(|| error!(PeerLost by 0, "connect: rank 0 has failed, or the broadcast is not from it"))
    }
}

impl Store for BroadcastStore {
    fn set(&self, _: &str, value: &[u8]) -> Result<()> {
        self.run(value).map(drop)
    }

    fn get(&self, _: &str) -> Result<Option<Vec<u8>>> {
        self.run(&[]).map(Some)
    }
}

impl Drop for BroadcastStore {
    fn drop(&mut self) {
        // A rank that fails early must not leave the others in the broadcast.
        let _ = self.run(&[]);
    }
}
