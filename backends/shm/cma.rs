//! Linux's cross-memory attach (CMA), the mechanism of single copy. A rank reads a peer's own buffer through the
//! kernel, which saves the copy into shared memory. No rank ever writes to a peer's buffer.

use std::io;

use super::abandon;
use super::map::Map;
use crate::bootstrap::config::ShmMethod;
use crate::bootstrap::net;
use crate::group::context::Context;
use crate::platform::os::peer_memory;
use crate::types::error::{ErrorKind, Result, error};

/// Access to the other ranks' memory. It exists only if, at connect, every rank could read every other on its host.
#[derive(Clone)]
pub(super) struct Cma {
    /// The process id of each rank.
    processes: Vec<u32>,
}

impl Cma {
    /// Tries a read between every pair of ranks on a host, so that single copy is used by all ranks or by none.
    pub fn agree(context: &Context, method: ShmMethod) -> Result<Option<Self>> {
        if !matches!(method, ShmMethod::Auto | ShmMethod::Read) {
            return Ok(None);
        }
        // Reading back a random value shows that a process id means the same process here, which across pid namespaces
        // it need not.
        let sample = Box::new(net::nonce()?.to_le_bytes());
        let peers = context.agree(Ok((std::process::id(), sample.as_ptr().expose_provenance() as u64, *sample)))?;
        let read_all = peers
            .iter()
            .enumerate()
            .filter(|(peer, _)| *peer != context.rank() && context.host_of(*peer) == context.host_of(context.rank()))
            .try_for_each(|(peer, entry)| {
                let (&(process, address, expected), mut found) = (entry, [0; 16]);
                let cause = match peer_memory::read(process, address, &mut found) {
                    Ok(()) if found == expected => return Ok(()),
                    Ok(()) => "its process id belongs to another process here".into(),
                    Err(cause) => cause.to_string(),
                };
                Err(error!(
                    Unavailable,
                    "shm_method = read cannot read the memory of rank {peer} (process_vm_readv): {cause}"
                ))
            });
        let outcome = context.agree(read_all);
        std::hint::black_box(sample);
        match outcome {
            Ok(_) => Ok(Some(Self { processes: peers.iter().map(|entry| entry.0).collect() })),
            Err(reason) if method == ShmMethod::Auto && reason.kind() == ErrorKind::Unavailable => {
                tracing::debug!("all ranks copy through shared slots: {reason}");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Copies from `address` in `peer`, and then checks that the peer had not abandoned its call. Returns false if the
    /// kernel no longer allows such reads.
    pub fn read(&self, map: &Map, context: &Context, peer: usize, address: u64, into: &mut [u8]) -> Result<bool> {
        use io::ErrorKind::{OutOfMemory, PermissionDenied, Unsupported};
        let outcome = peer_memory::read(self.processes[peer], address, into);
        abandon::check_peers(map, context, [peer].into_iter())?;
        match outcome {
            Ok(()) => Ok(true),
            Err(cause) if matches!(cause.kind(), PermissionDenied | Unsupported | OutOfMemory) => {
                if map.refused_reads().record() {
                    tracing::info!(
                        "all ranks now copy through shared slots: cannot read rank {peer}'s memory: {cause}"
                    );
                }
                Ok(false)
            }
            Err(cause) => Err(context.blame_link(peer, cause)),
        }
    }
}
