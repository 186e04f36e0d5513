//! Reading a peer's own buffer through the kernel, which saves a copy. Nothing is ever written to one.

use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use super::map::Map;
use crate::bootstrap::config::ShmMethod;
use crate::bootstrap::net;
use crate::group::context::Context;
use crate::platform::os::peer_memory;
use crate::types::error::{ErrorKind, Result, error};

/// Where the ranks of a host note that the kernel has refused a read, as it does once one has dropped privileges.
#[repr(C)]
pub(super) struct Denials {
    has_any: AtomicU32,
    /// The first round of a collective that had one, with its bits flipped, so that 0 means none.
    first_round: AtomicU64,
}

impl Denials {
    #[inline]
    pub fn of(map: &Map) -> &Self {
        &map.of(0).denials.0
    }

    /// Ranks may see this at different times, so only a transfer can go by it.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed) != 0
    }

    /// To be called before finishing that round.
    pub fn note_round(&self, round: u64) {
        self.first_round.fetch_max(!round, Ordering::Relaxed);
    }

    /// The first of the rounds before `end` that had one. It is the same on all ranks once all have finished those.
    #[inline]
    pub fn first_before(&self, end: u64) -> Option<u64> {
        Some(!self.first_round.load(Ordering::Relaxed)).filter(|&round| round < end)
    }
}

/// Proof that every rank could read every other on its host when they connected.
#[derive(Clone)]
pub(super) struct Lending {
    processes: Vec<u32>,
}

impl Lending {
    /// Tries it between every pair. It is then used by all ranks or by none.
    pub fn agree(context: &Context, method: ShmMethod) -> Result<Option<Self>> {
        if !matches!(method, ShmMethod::Auto | ShmMethod::Read) {
            return Ok(None);
        }
        // The value shows that a process id means the same process here, which across pid namespaces it need not.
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

    /// Copies from `address` in `peer`, and then makes sure that it was still in its call. Returns false if the kernel
    /// no longer allows it.
    pub fn fetch(&self, map: &Map, context: &Context, peer: usize, address: u64, into: &mut [u8]) -> Result<bool> {
        use io::ErrorKind::{OutOfMemory, PermissionDenied, Unsupported};
        let read = peer_memory::read(self.processes[peer], address, into);
        confirm(map, context, [peer].into_iter())?;
        match read {
            Ok(()) => Ok(true),
            Err(cause) if matches!(cause.kind(), PermissionDenied | Unsupported | OutOfMemory) => {
                if Denials::of(map).has_any.swap(1, Ordering::Relaxed) == 0 {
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

/// To be called after reading from the buffers of `peers`. Makes sure that they were still in the call.
pub(super) fn confirm(map: &Map, context: &Context, mut peers: impl Iterator<Item = usize>) -> Result<()> {
    fence(Ordering::SeqCst);
    let gone = peers.find(|&peer| map.of(peer).withdrawn.0.load(Ordering::Relaxed) != 0);
    gone.map_or(Ok(()), |peer| Err(context.blame_link(peer, "it gave up the call")))
}

/// To be called before a failed call returns its buffers to the program.
#[cold]
pub(super) fn withdraw(map: &Map, rank: usize) {
    map.of(rank).withdrawn.0.store(1, Ordering::Relaxed);
    fence(Ordering::SeqCst);
}
