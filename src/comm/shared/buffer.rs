//! [`SharedBuffer`], and the collective that allocates one.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
#[cfg(feature = "shm")]
use std::sync::Arc;
use std::{fmt, slice};

#[cfg(feature = "shm")]
use crate::comm::allocations::{AllocationTable, SharedAllocation};
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
#[cfg(feature = "shm")]
use crate::platform::os::fork::OwnerProcess;
use crate::types::dtype::Element;
use crate::types::error::{Result, error};
use crate::types::operation::Operation;

const MAX_BYTES: usize = 1 << 40;

enum Storage {
    Ordinary(Vec<u64>),
    #[cfg(feature = "shm")]
    Shared(Arc<SharedAllocation>, OwnerProcess),
}

/// A slice that the other ranks on the host can read where it is, so that a collective on it makes no staging copy.
///
/// ```
/// use anyccl::{Config, Io, ReduceOp, SharedBuffer};
///
/// let mut comm = anyccl::connect(&Config::from_env()?)?;
/// let mut gradients = SharedBuffer::<f32>::new(&mut *comm, 1 << 20)?;
/// gradients.fill(0.5);
/// comm.all_reduce(Io::in_place(&mut gradients), ReduceOp::Avg)?;
/// # Ok::<(), anyccl::Error>(())
/// ```
///
/// Use it, or any part of it, as any other slice. A collective reads directly when every rank's input is in a buffer of
/// that communicator's. No other rank ever writes to it. On any backend but `shm` it is ordinary memory.
///
/// It may outlive the communicator. A forked child finds a buffer in shared memory empty. Through a pointer from before
/// the fork it reads its parent's values, and keeps what it writes to itself.
pub struct SharedBuffer<T: Element> {
    start: NonNull<T>,
    len: usize,
    storage: Storage,
}

// SAFETY: the buffer owns its elements, as a vector would.
unsafe impl<T: Element> Send for SharedBuffer<T> {}
// SAFETY: a shared reference to the buffer only lets its elements be read, as with a vector.
unsafe impl<T: Element> Sync for SharedBuffer<T> {}

impl<T: Element> SharedBuffer<T> {
    /// Makes `len` zeros. All ranks call it, as they would a collective, and their lengths may differ.
    ///
    /// A buffer has at most 1 TiB, and a communicator at most 1,024 buffers that some rank has not dropped.
    pub fn new(communicator: &mut dyn Communicator, len: usize) -> Result<Self> {
        let Some(bytes) = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= MAX_BYTES) else {
            let reason = format!("there are {len} elements of {}; expected at most 1 TiB", T::DTYPE);
            return Err(communicator.refuse(Operation::SharedBuffer, &reason));
        };
        let group = communicator.group();
        group.context.begin_own_collective(Operation::SharedBuffer)?;
        group.context.start_clock();
        let mut storage = group.context.end(allocate(group, bytes))?;
        let start = match &mut storage {
            Storage::Ordinary(words) => words.as_mut_ptr().cast(),
            #[cfg(feature = "shm")]
            Storage::Shared(allocation, _) => allocation.start().cast(),
        };
        Ok(Self { start: NonNull::new(start).unwrap_or(NonNull::dangling()), len, storage })
    }

    /// Whether the buffer is in shared memory and this process is a forked child of the one that made it.
    fn is_inherited(&self) -> bool {
        match self.storage {
            Storage::Ordinary(_) => false,
            #[cfg(feature = "shm")]
            Storage::Shared(_, owner_process) => !owner_process.is_current(),
        }
    }

    /// The length as this process sees it, which is 0 for a buffer in shared memory in a forked child.
    fn len_here(&self) -> usize {
        if self.is_inherited() { 0 } else { self.len }
    }
}

fn allocate(group: &Group, bytes: usize) -> Result<Storage> {
    #[cfg(feature = "shm")]
    if group.backend() == "shm" {
        return share(group, bytes).map(|allocation| Storage::Shared(allocation, OwnerProcess::current()));
    }
    group.context.agree_in_collective(())?;
    let mut words = Vec::new();
    let reserved = words.try_reserve_exact(bytes.div_ceil(8));
    group
        .context
        .agree(reserved.map_err(|_| error!(InvalidArgument, "there is no memory for {bytes} bytes; ask for less")))?;
    words.resize(bytes.div_ceil(8), 0);
    Ok(Storage::Ordinary(words))
}

/// Maps a new segment with a part for each rank, of which ours holds `bytes`. It first unmaps the segments that all
/// ranks have released.
#[cfg(feature = "shm")]
fn share(group: &Group, bytes: usize) -> Result<Arc<SharedAllocation>> {
    /// This is the largest page size of any supported system.
    const PAGE: usize = 64 << 10;
    let allocations = group.allocations();
    let released = allocations.table().map(|table| table.released()).unwrap_or_default();
    let all = group.context.agree_in_collective((bytes, released))?;
    let is_released = |index| all.iter().all(|(_, released)| released.binary_search(&index).is_ok());
    let index = allocations.table().map_or(Some(0), |mut table| table.reclaim(is_released));
    let limit = AllocationTable::MAX_LIVE;
    let index =
        index.ok_or_else(|| error!(InvalidArgument, "the communicator has {limit} shared buffers; drop some first"))?;

    let part = |&(bytes, _): &(usize, _)| bytes.clamp(1, MAX_BYTES).next_multiple_of(PAGE);
    let (start, total) = (all[..group.rank()].iter().map(part).sum::<usize>(), all.iter().map(part).sum::<usize>());
    if total > SharedAllocation::MAX_BYTES {
        return Err(error!(InvalidArgument, "the ranks ask for {total} bytes; expected at most 64 TiB in all"));
    }
    let own = start..start + part(&all[group.rank()]);
    let allocation = Arc::new(SharedAllocation::new(super::segments::share(group, total, own.clone())?, own));
    allocations.insert(index, Arc::clone(&allocation));
    Ok(allocation)
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the storage has that many elements, zeroed at first, and only this buffer writes to them.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len_here()) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the storage has that many initialised elements, and `&mut self` excludes other uses in this process.
        // Peers read them only during a call, which borrows the buffer, or else discard what they have read.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len_here()) }
    }
}

impl<T: Element> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        #[cfg(feature = "shm")]
        if let Storage::Shared(allocation, _) = &self.storage
            && !self.is_inherited()
        {
            // SAFETY: in this process, only this buffer used this rank's part of the segment.
            unsafe { allocation.release() };
        }
    }
}

impl<T: Element> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuffer({} x {})", self.len, T::DTYPE)
    }
}
