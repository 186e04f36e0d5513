//! Reading a peer's own buffer through the kernel, which saves a copy. Nothing is ever written to one.

use std::sync::atomic::{Ordering, fence};

use super::map::Map;
use crate::config::ShmMethod;
use crate::error::{ErrorKind, Result, error};
use crate::group::Group;
use crate::net;
use crate::os::peer_memory;

/// Proof that every rank can read every other on its host.
#[derive(Clone)]
pub(super) struct Lending {
    processes: Vec<u32>,
}

impl Lending {
    /// Tries it between every pair. It is then used by all ranks or by none.
    pub fn agree(group: &Group, method: ShmMethod) -> Result<Option<Self>> {
        if !matches!(method, ShmMethod::Auto | ShmMethod::Read) {
            return Ok(None);
        }
        // The value shows that a process id means the same process here, which across pid namespaces it need not.
        let sample = Box::new(net::nonce()?.to_le_bytes());
        let peers = group.agree(Ok((std::process::id(), sample.as_ptr().expose_provenance() as u64, *sample)))?;
        let read_all = peers
            .iter()
            .enumerate()
            .filter(|(peer, _)| *peer != group.rank() && group.host_of(*peer) == group.host_of(group.rank()))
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
        let outcome = group.agree(read_all);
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

    /// Copies from `address` in `peer`, and then makes sure that it was still in its call.
    pub fn fetch(&self, map: &Map, group: &Group, peer: usize, address: u64, into: &mut [u8]) -> Result<()> {
        let read = peer_memory::read(self.processes[peer], address, into);
        confirm(map, group, [peer].into_iter())?;
        read.map_err(|cause| match cause.kind() {
            std::io::ErrorKind::PermissionDenied => error!(
                Backend by peer,
                "rank {peer}'s memory can no longer be read: {cause}; set shm_method = copy if it drops privileges"
            ),
            _ => group.blame_link(peer, cause),
        })
    }
}

/// To be called after reading from the buffers of `peers`. Makes sure that they were still in the call.
pub(super) fn confirm(map: &Map, group: &Group, mut peers: impl Iterator<Item = usize>) -> Result<()> {
    fence(Ordering::SeqCst);
    let gone = peers.find(|&peer| map.of(peer).withdrawn.0.load(Ordering::Relaxed) != 0);
    gone.map_or(Ok(()), |peer| Err(group.blame_link(peer, "it gave up the call")))
}

/// To be called before a failed call returns its buffers to the program.
#[cold]
pub(super) fn withdraw(map: &Map, rank: usize) {
    map.of(rank).withdrawn.0.store(1, Ordering::Relaxed);
    fence(Ordering::SeqCst);
}
