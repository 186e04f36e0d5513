//! Makes the vendor's communicator, within the deadline.

use std::ffi::c_int;
use std::sync::{Arc, mpsc};

use super::Vendor;
use super::library::Loaded;
use super::watchdog::Watch;
use crate::backends::sys::nccl::{Code, Comm, CommConfig, UniqueId};
use crate::config::Config;
use crate::device::Device;
use crate::error::{OrFail, Result, error};
use crate::group::Group;
use crate::os::process;

/// Finds the library and the device. It is `Unavailable` on all ranks if it is on any.
pub(super) fn prepare(vendor: &Vendor, group: &Group, config: &Config) -> Result<(Loaded, Arc<Device>)> {
    let found = Loaded::find(vendor, config).and_then(|library| Ok((library, Device::open(config)?)));
    let (mut library, device) = group.agree_on(found)?;

    // Ranks may have different releases, and a native call does not match another rank's sends and receives.
    let api = &mut library.api;
    let natives = [api.all_to_all.is_some(), api.gather.is_some(), api.scatter.is_some()];
    // With this variable, NCCL takes two ranks for different hosts, and lets them share a device.
    let pretended_host = std::env::var("NCCL_HOSTID").ok();
    let own = device.bus_id().map(|bus| ((group.host_of(group.rank()), pretended_host, bus), library.version, natives));
    let ranks = group.agree(own)?;
    let all_have = |native: usize| ranks.iter().all(|(.., natives)| natives[native]);
    api.all_to_all = api.all_to_all.filter(|_| all_have(0));
    api.gather = api.gather.filter(|_| all_have(1));
    api.scatter = api.scatter.filter(|_| all_have(2));
    library.version = ranks.iter().map(|&(_, version, _)| version).min().unwrap_or(library.version);

    let mut users = std::collections::HashMap::new();
    for (rank, (place, ..)) in ranks.iter().enumerate() {
        if let Some(other) = users.insert(place, rank) {
            let title = library.title;
            return Err(
                error!(Unavailable by rank, "ranks {other} and {rank} share a device, which {title} does not allow"),
            );
        }
    }
    Ok((library, device))
}

pub(super) fn initialise(watch: &Watch, group: &Group) -> Result<()> {
    let (library, api, _current) = (&watch.library, watch.library.api, watch.device.enter()?);
    let mut id = UniqueId([0; _]);
    // SAFETY: it writes one id.
    let code = if group.rank() == 0 { unsafe { (api.unique_id)(&mut id) } } else { Code::SUCCESS };
    let own = if code == Code::SUCCESS {
        Ok(id.0[..if group.rank() == 0 { id.0.len() } else { 0 }].to_vec())
    } else {
        Err(library.failure(code))
    };
    id.0 =
        group.agree(own)?.swap_remove(0).try_into().map_err(|_| error!(Backend by 0, "rank 0 sent a malformed id"))?;

    let (rank, ranks, mut session) = (group.rank() as c_int, group.size() as c_int, watch.session(group)?);
    if let Some(init) = api.init_with.filter(|_| library.is_non_blocking) {
        let mut config = CommConfig::NON_BLOCKING;
        // SAFETY: the device is current. Whatever communicator it makes, even one that fails, is aborted in the end.
        let code = unsafe { init(&mut session.comm, ranks, id, rank, &mut config) };
        return session.finish(library, code, group);
    }

    // This call blocks, so it is made on a thread that can be left behind.
    let (device, (sender, outcome)) = (Arc::clone(&watch.device), mpsc::channel());
    let init = move || {
        let (_current, mut comm) = match device.enter() {
            Ok(current) => (current, Comm::default()),
            Err(error) => return drop(sender.send(Err(error))),
        };
        // SAFETY: the device is current. If nobody waits for the communicator any more, nobody else has it.
        unsafe {
            let code = (api.init)(&mut comm, ranks, id, rank);
            if sender.send(Ok((code, comm))).is_err() && code == Code::SUCCESS {
                (api.abort)(comm);
            }
        }
    };
    process::spawn_quiet("anyccl-init", init).or_fail("start a thread")?;
    group.waiter().until_device(|| match outcome.try_recv() {
        Ok(Ok((Code::SUCCESS, comm))) => {
            session.comm = comm;
            Ok(true)
        }
        Ok(Ok((code, _))) => Err(group.blame_symptom(library.failure(code))),
        Ok(Err(error)) => Err(error),
        Err(_) => Ok(false),
    })
}
