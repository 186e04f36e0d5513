//! Gets one segment mapped by every rank of a host. Each step is agreed, so it works on all ranks or fails on all.

use std::io;

use memmap2::MmapRaw;

use crate::error::{Result, error};
use crate::group::Group;
use crate::net;
use crate::os::segment::{Letterbox, Segment};

fn or_unavailable<T>(result: io::Result<T>, attempt: &str) -> Result<T> {
    result.map_err(|cause| {
        error!(Unavailable, "cannot {attempt}: {cause}; allow it in this sandbox, or use the tcp backend")
    })
}

fn create(bytes: usize) -> Result<Segment> {
    or_unavailable(Segment::create(bytes), "create shared memory (memfd_create)")
}

fn open_letterbox() -> Result<(Letterbox, u128, u128)> {
    let name = net::nonce()?;
    Ok((or_unavailable(Letterbox::open(name), "open a Unix socket")?, name, net::nonce()?))
}

const PASS: &str = "pass shared memory over a Unix socket";
const MAP: &str = "map shared memory";

/// Each host gets a segment of its own.
pub(crate) fn share(group: &Group, bytes: usize) -> Result<MmapRaw> {
    let here = group.host_of(group.rank());
    if group.size() == 1 {
        return or_unavailable(create(bytes)?.map(bytes), MAP);
    }
    let letterbox = open_letterbox();
    let addresses =
        group.agree(letterbox.as_ref().map(|&(_, name, password)| (name, password)).map_err(Clone::clone))?;
    let (letterbox, _, password) = letterbox?;
    let post_to_all = || {
        let segment = create(bytes)?;
        let mut locals = addresses.iter().enumerate().filter(|(rank, _)| group.host_of(*rank) == here);
        locals.try_for_each(|(_, &(name, password))| or_unavailable(segment.post(name, password), PASS))
    };
    group.agree(if Some(group.rank()) == here { post_to_all() } else { Ok(()) })?;
    let segment = or_unavailable(letterbox.collect(password), PASS);
    group.agree_on(segment.and_then(|segment| or_unavailable(segment.map(bytes), MAP)))
}

pub(crate) fn probe() -> Result<String> {
    const BYTES: usize = 4096;
    let (letterbox, name, password) = open_letterbox()?;
    or_unavailable(create(BYTES)?.post(name, password), PASS)?;
    or_unavailable(or_unavailable(letterbox.collect(password), PASS)?.map(BYTES), MAP)?;
    Ok("can create, pass and map anonymous shared memory".into())
}
