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

/// Returns a new segment and its random name.
fn create(bytes: usize) -> Result<(Segment, u128)> {
    let name = net::nonce()?;
    Ok((or_unavailable(Segment::create(bytes, name), CREATE)?, name))
}

/// Returns a socket on which to receive a segment, with its random address and password.
fn open_descriptor_socket() -> Result<(DescriptorSocket, u128, u128)> {
    let address = net::nonce()?;
    Ok((or_unavailable(DescriptorSocket::open(address), "open a Unix socket")?, address, net::nonce()?))
}

const MAP: &str = "map shared memory";

/// Maps a new segment on every rank. The lowest rank of each host creates one for that host. A forked child can use the
/// whole pages in `inherited`.
pub(crate) fn share(group: &Group, bytes: usize, inherited: Range<usize>) -> Result<Mapping> {
    let leader = group.host_of(group.rank());
    if group.size() == 1 {
        return or_unavailable(create(bytes)?.0.map(bytes, inherited), MAP);
    }
    let socket = open_descriptor_socket();
    let addresses = group
        .context
        .agree(socket.as_ref().map(|&(_, address, password)| (address, password)).map_err(Clone::clone))?;
    let (socket, _, password) = socket?;
    let create_and_send = || {
        let (segment, name) = create(bytes)?;
        let mut locals = addresses.iter().enumerate().filter(|(rank, _)| group.host_of(*rank) == leader);
        locals.try_for_each(|(_, &(address, password))| or_unavailable(segment.send_to(address, password), PASS))?;
        Ok((segment, name))
    };
    // The creator keeps the segment open until all ranks have received it.
    let created: Result<_> = (Some(group.rank()) == leader).then(create_and_send).transpose();
    let names = group
        .context
        .agree(created.as_ref().map(|created| created.as_ref().map(|created| created.1)).map_err(Clone::clone))?;
    let name = leader.and_then(|creator| names[creator]).unwrap_or_default();
    let segment = or_unavailable(socket.receive(password, name), PASS);
    group.context.agree_on(segment.and_then(|segment| or_unavailable(segment.map(bytes, inherited), MAP)))
}

/// Checks that this process can create a segment, pass it to itself and map it.
pub(crate) fn probe() -> Result<String> {
    const BYTES: usize = 4096;
    let ((socket, address, password), (segment, name)) = (open_descriptor_socket()?, create(BYTES)?);
    or_unavailable(segment.send_to(address, password), PASS)?;
    or_unavailable(or_unavailable(socket.receive(password, name), PASS)?.map(BYTES, 0..0), MAP)?;
    Ok("can create, pass and map shared memory".into())
}
