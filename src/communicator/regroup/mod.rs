//! Makes new communicators from the ranks of an old one. Each is connected afresh, as the first was, but over the
//! control links that are already there.

mod shrink;
mod split;

use std::sync::Arc;

pub(crate) use self::shrink::shrink;
pub(crate) use self::split::split;
use crate::communicator::Communicator;
use crate::control::{Charter, Member, Members, Reservation};
use crate::error::{Result, error};
use crate::group::{Group, Inherited};
use crate::os::resources;
use crate::tune::{Identity, Offer};

/// Connects a backend for a group whose ranks all call it together. Every group of a job carries the same one.
pub(crate) struct Connector(pub Box<Connect>);

type Connect = dyn Fn(&Group) -> Result<Box<dyn Communicator>> + Send + Sync;

impl Connector {
    /// A failure reaches all of the group's ranks.
    pub fn connect(group: &Group) -> Result<Box<dyn Communicator>> {
        let connector = group.connector::<Self>().ok_or_else(|| error!(Backend, "the group has no way to connect"))?;
        let connected = resources::require_address_space().and_then(|()| connector.0(group));
        let connected = connected.and_then(|comm| open_book(comm.group()).map(|()| comm));
        let communicator = connected.inspect_err(|error| group.announce(error))?;
        tracing::debug!("connected as {:?}", communicator.group());
        Ok(communicator)
    }
}

/// The last exchange of connecting.
fn open_book(group: &Group) -> Result<()> {
    let control = group.control();
    let identity = Identity::new(group.backend(), &control.hosts);
    let folder = control.node.profile_dir.as_deref().filter(|_| group.rank() == 0);
    let offers = group.agree(Ok(Offer::new(&identity, folder)))?;
    control.book.open(identity, offers, folder);
    Ok(())
}

/// Connects the group of `members`, which are ranks of `parent` with their new seats. An error is in the parent's terms.
fn found(
    parent: &Group,
    reservation: Reservation,
    (name, generation): (String, u32),
    members: &[(usize, u64)],
    inherited: Option<Inherited>,
) -> Result<Box<dyn Communicator>> {
    let control = parent.control();
    let own = (parent.rank(), reservation.seat);
    let Some(rank) = members.iter().position(|&member| member == own) else {
        return Err(error!(Backend, "the ranks have agreed on a group without this one's seat"));
    };
    let seated = |&(former, seat): &(usize, u64)| Member { node: control.member(former).node, seat };
    let charter = Charter {
        name,
        members: Arc::new(Members::new(members.iter().map(seated).collect())),
        former_ranks: members.iter().map(|member| member.0).collect(),
        generation,
    };
    let (aborts, child) = (control.aborts(), parent.child(reservation, charter, rank));
    child.set_inherited(inherited);
    control.set_offspring(Arc::downgrade(child.control()));
    if control.aborts() != aborts {
        child.abort_handle().abort();
    }
    let linked = child.exchange(&[]).and_then(|_| child.await_links()).inspect_err(|error| child.announce(error));
    let connected = linked.and_then(|()| Connector::connect(&child));
    control.set_offspring(Default::default());
    connected.map_err(|error| control.import(child.control().export(error)))
}
