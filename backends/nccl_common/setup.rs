//! Creates the NCCL communicator, within the deadline.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, mpsc};

use super::Vendor;
use super::handle::AbortOnDrop;
use super::library::NcclLibrary;
use super::state::CommState;
use crate::backends::sys::nccl::{Code, Comm, UniqueId};
use crate::bootstrap::config::Config;
use crate::comm::group::Group;
use crate::device::Device;
use crate::platform::os::process;
use crate::types::error::{OrFail, Result, error};

/// Finds the library and the device, and checks that the ranks' releases and devices go together. It is `Unavailable`
/// on all ranks if it is on any. It also returns whether the library can reduce 8-bit floats on every rank.
pub(super) fn prepare(vendor: &Vendor, group: &Group, config: &Config) -> Result<(NcclLibrary, Arc<Device>, bool)> {
    let found = NcclLibrary::find(vendor, config).and_then(|library| Ok((library, Device::open(config)?)));
    let (library, device) = group.context.agree_on(found)?;

    // NCCL takes ranks with different values of `NCCL_HOSTID` for different hosts, and lets them share a device.
    let host = (group.host_of(group.rank()), std::env::var("NCCL_HOSTID").ok());
    // From 2.30 NCCL tells the partitions of a card apart, and can be told to let ranks share a device.
    let knows_partitions = library.version >= (2, 30);
    let may_share =
        knows_partitions && std::env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|value| value.trim() == "1");
    let id = if knows_partitions { device.uuid() } else { device.bus_id() };
    let own = id.and_then(|id| {
        // RCCL's 8-bit floats have other encodings on some of AMD's devices, so they are never used.
        let has_float8 = library.version >= (2, 24) && device.compute_capability()? >= Some([9, 0]);
        Ok((library.release.clone(), (host, id), may_share, has_float8))
    });
    let ranks = group.context.agree(own)?;

    let (title, mut users) = (library.title, HashMap::new());
    for (rank, (release, place, may_share, _)) in ranks.iter().enumerate() {
        // NCCL's wire protocol changes from one release to the next, and from 2.23 it checks the releases itself.
        if *release != ranks[0].0 {
            let first = &ranks[0].0;
            return Err(
                error!(Unavailable by rank, "rank 0 has {title} {first} and rank {rank} has {release}; it needs the same on all"),
            );
        }
        if let Some(other) = users.insert(place, rank).filter(|&other| !(*may_share && ranks[other].2)) {
            return Err(
                error!(Unavailable by rank, "ranks {other} and {rank} share a device, which {title} {release} does not allow"),
            );
        }
    }
    Ok((library, device, ranks.iter().all(|rank| rank.3)))
}

/// Gives the handle its NCCL communicator: the one that a `split` has made, or else a new one.
pub(super) fn initialise(state: &CommState, group: &Group) -> Result<()> {
    let made = group.device().take_inherited().and_then(|inherited| inherited.downcast().ok());
    state.handle.adopt(made.map_or_else(|| create(state, group), |made| Ok(*made))?, &group.context)
}

fn create(state: &CommState, group: &Group) -> Result<AbortOnDrop> {
    let (library, _current) = (&state.handle.library, state.device.enter()?);
    let (api, mut id) = (library.api, UniqueId([0; _]));
    // SAFETY: the call writes one id.
    let code = if group.rank() == 0 { unsafe { (api.unique_id)(&mut id) } } else { Code::SUCCESS };
    let own = if code == Code::SUCCESS {
        Ok(id.0[..if group.rank() == 0 { id.0.len() } else { 0 }].to_vec())
    } else {
        Err(library.failure(code))
    };
    id.0 = group
        .context
        .agree(own)?
        .swap_remove(0)
        .try_into()
        .map_err(|_| error!(Backend by 0, "rank 0 sent a malformed id"))?;

    // `ncclCommInitRank` blocks, and NCCL has no safe way to end it. So it is called on a thread that can be left
    // behind.
    let (rank, ranks) = (group.rank() as c_int, group.size() as c_int);
    let (device, (sender, outcome)) = (Arc::clone(&state.device), mpsc::channel());
    let init = move || {
        let made = device.enter().map(|_current| {
            let mut comm = Comm::default();
            // SAFETY: the device is current, and the call writes one handle.
            match unsafe { (api.init)(&mut comm, ranks, id, rank) } {
                Code::SUCCESS => Ok(AbortOnDrop { comm, abort: api.abort }),
                code => Err(code),
            }
        });
        drop(device);
        drop(sender.send(made));
    };
    process::spawn_without_signals("anyccl-init", init).or_fail("start a thread")?;
    let mut made = Err(Code::IN_PROGRESS);
    group.waiter().until_device(|| Ok(outcome.try_recv().ok().transpose()?.map(|outcome| made = outcome).is_some()))?;
    made.map_err(|code| group.context.blame_vendor_error(library.failure(code)))
}
