//! Gets one segment mapped by every rank. Each step is agreed, so it works on all ranks or fails on all.

use std::io;

use super::map::Map;
use crate::error::{Result, error};
use crate::group::Group;
use crate::net;
use crate::os::segment::{Letterbox, Segment};

fn or_unavailable<T>(result: io::Result<T>, attempt: &str) -> Result<T> {
    result.map_err(|cause| {
        error!(Unavailable, "cannot {attempt}: {cause}; allow it in this sandbox, or use the tcp backend")
    })
}

fn create(ranks: usize) -> Result<Segment> {
    or_unavailable(Segment::create(Map::bytes(ranks)), "create shared memory (memfd_create)")
}

fn open_letterbox() -> Result<(Letterbox, u128, u128)> {
    let name = net::nonce()?;
    Ok((or_unavailable(Letterbox::open(name), "open a Unix socket")?, name, net::nonce()?))
}

const PASS: &str = "pass shared memory over a Unix socket";
const MAP: &str = "map shared memory";

/// Each host gets a segment of its own. It has a region for every rank, but those of other hosts' are never touched.
pub(super) fn share(group: &Group) -> Result<Map> {
    let (ranks, here) = (group.size(), group.host_of(group.rank()));
    if ranks == 1 {
        return or_unavailable(Map::new(&create(1)?, 1), MAP);
    }
    let letterbox = open_letterbox();
    let addresses =
        group.agree(letterbox.as_ref().map(|&(_, name, password)| (name, password)).map_err(Clone::clone))?;
    let (letterbox, _, password) = letterbox?;
    let post_to_all = || {
        let segment = create(ranks)?;
        let mut locals = addresses.iter().enumerate().filter(|(rank, _)| group.host_of(*rank) == here);
        locals.try_for_each(|(_, &(name, password))| or_unavailable(segment.post(name, password), PASS))
    };
    group.agree(if Some(group.rank()) == here { post_to_all() } else { Ok(()) })?;
    let segment = or_unavailable(letterbox.collect(password), PASS);
    group.agree_on(segment.and_then(|segment| or_unavailable(Map::new(&segment, ranks), MAP)))
}

pub(super) fn probe() -> Result<String> {
    let (letterbox, name, password) = open_letterbox()?;
    or_unavailable(create(1)?.post(name, password), PASS)?;
    or_unavailable(Map::new(&or_unavailable(letterbox.collect(password), PASS)?, 1), MAP)?;
    Ok("can create, pass and map anonymous shared memory".into())
}
