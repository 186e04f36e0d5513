//! Gets one segment mapped by every rank of a host. Each step is agreed, so it works on all ranks or fails on all.

use std::io;
use std::ops::Range;

use crate::bootstrap::net;
use crate::comm::group::Group;
use crate::platform::os::mapping::Mapping;
use crate::platform::os::resources;
use crate::platform::os::segment::{CREATE, DescriptorSocket, PASS, Segment};
use crate::types::error::{Result, error};

fn or_unavailable<T>(result: io::Result<T>, attempt: &str) -> Result<T> {
    result.map_err(|cause| {
        let remedy = match cause.kind() {
            io::ErrorKind::OutOfMemory => "the process is out of address space; raise `ulimit -v`",
            _ if resources::is_out_of_descriptors(&cause) => "raise `ulimit -n`",
            _ => "allow it in this sandbox, or use the tcp backend",
        };
        error!(Unavailable, "cannot {attempt}: {cause}; {remedy}")
    })
}

fn create(bytes: usize) -> Result<(Segment, u128)> {
    let name = net::nonce()?;
    Ok((or_unavailable(Segment::create(bytes, name), CREATE)?, name))
}

fn open_descriptor_socket() -> Result<(DescriptorSocket, u128, u128)> {
    let name = net::nonce()?;
    Ok((or_unavailable(DescriptorSocket::open(name), "open a Unix socket")?, name, net::nonce()?))
}

const MAP: &str = "map shared memory";

/// Each host gets a segment of its own. A forked child can use the whole pages in `inherited`.
pub(crate) fn share(group: &Group, bytes: usize, inherited: Range<usize>) -> Result<Mapping> {
    let here = group.host_of(group.rank());
    if group.size() == 1 {
        return or_unavailable(create(bytes)?.0.map(bytes, inherited), MAP);
    }
    let descriptor_socket = open_descriptor_socket();
    let addresses = group
        .context
        .agree(descriptor_socket.as_ref().map(|&(_, name, password)| (name, password)).map_err(Clone::clone))?;
    let (descriptor_socket, _, password) = descriptor_socket?;
    let post_to_all = || {
        let (segment, name) = create(bytes)?;
        let mut locals = addresses.iter().enumerate().filter(|(rank, _)| group.host_of(*rank) == here);
        locals.try_for_each(|(_, &(descriptor_socket, password))| {
            or_unavailable(segment.post(descriptor_socket, password), PASS)
        })?;
        Ok((segment, name))
    };
    // Held until all have it.
    let made: Result<_> = (Some(group.rank()) == here).then(post_to_all).transpose();
    let names =
        group.context.agree(made.as_ref().map(|made| made.as_ref().map(|made| made.1)).map_err(Clone::clone))?;
    let name = here.and_then(|maker| names[maker]).unwrap_or_default();
    let segment = or_unavailable(descriptor_socket.collect(password, name), PASS);
    group.context.agree_on(segment.and_then(|segment| or_unavailable(segment.map(bytes, inherited), MAP)))
}

pub(crate) fn probe() -> Result<String> {
    const BYTES: usize = 4096;
    let ((descriptor_socket, address, password), (segment, name)) = (open_descriptor_socket()?, create(BYTES)?);
    or_unavailable(segment.post(address, password), PASS)?;
    or_unavailable(or_unavailable(descriptor_socket.collect(password, name), PASS)?.map(BYTES, 0..0), MAP)?;
    Ok("can create, pass and map shared memory".into())
}
