//! Makes new communicators from the ranks of an old one, by [`split()`] or [`shrink()`]. Each is connected afresh by
//! [`connect`], as the first was, but over the control links that are already there.

mod shrink;
mod split;
mod vote;

use std::sync::Arc;

pub(crate) use self::shrink::shrink;
pub(crate) use self::split::split;
pub(crate) use self::vote::confirm_growth;
use crate::comm::communicator::Communicator;
use crate::comm::device_calls::Inherited;
use crate::comm::group::Group;
use crate::comm::tuning;
use crate::group::control::{Member, Members, Membership, Reservation};
use crate::platform::os::resources;
use crate::types::error::{Result, error};

/// Connects a backend for a group, whose ranks all call this together. A failure reaches all of them.
pub(crate) fn connect(group: &Group) -> Result<Box<dyn Communicator>> {
    let connected = resources::require_address_space().and_then(|()| group.connector().connect(group));
    let connected = connected.and_then(|comm| tuning::open(group.tuning_cache(), &comm.group().context).map(|()| comm));
    let communicator = connected.inspect_err(|error| group.context.announce(error))?;
    group.context.control().backend.get_or_init(|| communicator.group().backend().into());
    tracing::debug!("connected as {:?}", communicator.group());
    Ok(communicator)
}

/// Connects the group of `members`, which are ranks of `parent` with their new context ids. An error names the rank at
/// fault by its rank in `parent`.
fn connect_child(
    parent: &Group,
    reservation: Reservation,
    (name, generation): (String, u32),
    members: &[(usize, u64)],
    inherited: Option<Inherited>,
) -> Result<Box<dyn Communicator>> {
    let control = parent.context.control();
    let own = (parent.rank(), reservation.context_id);
    let Some(rank) = members.iter().position(|&member| member == own) else {
        return Err(error!(Backend, "the ranks have agreed on a group without this one's context id"));
    };
    let in_child = |&(former, context_id): &(usize, u64)| Member { node: control.member(former).node, context_id };
    let membership = Membership {
        name,
        members: Arc::new(Members::new(members.iter().map(in_child).collect())),
        former_ranks: members.iter().map(|member| member.0).collect(),
        generation,
        first_vote: 0,
    };
    let aborts = control.aborts();
    let child = Group::new(parent.context.child(reservation, membership, rank), Arc::clone(parent.connector()));
    child.device().set_inherited(inherited);
    control.set_connecting_child(Arc::downgrade(child.context.control()));
    if control.aborts() != aborts {
        child.context.abort_handle().abort();
    }
    let linked = child
        .exchange(&[])
        .and_then(|_| child.context.await_links())
        .inspect_err(|error| child.context.announce(error));
    let connected = linked.and_then(|()| connect(&child));
    control.set_connecting_child(Default::default());
    connected.map_err(|error| control.import(child.context.control().export(error)))
}
