use super::found;
use crate::communicator::Communicator;
use crate::error::{Result, error};
use crate::group::{Group, Inherited};
use crate::operation::Operation;

pub(crate) fn split(group: &Group, color: Option<u32>, key: i64) -> Result<Option<Box<dyn Communicator>>> {
    group.begin_own_collective(Operation::Split)?;
    // The seat is given up only after a failure has been announced, or its absence would be taken for the cause.
    let reservation = group.reserve_seat();
    let (members, inherited) = divide(group, (color, key), reservation.seat).map_err(|error| group.fail(error))?;
    let child = color.map(|color| {
        let name = format!("{}/{}:{color}", group.control().charter.name, group.signature().sequence());
        let child = found(group, reservation, (name, group.control().charter.generation), &members, inherited);
        child.map_err(|error| match group.prefer_known_cause(error) {
            refusal if refusal.is_refusal() => error!(Backend, "{refusal}"),
            error => error,
        })
    });
    group.end(child.transpose())
}

/// The ranks that gave the same color, with their seats, in their new order.
type Members = Vec<(usize, u64)>;

/// Also splits the vendor's communicator, if there is one and all ranks can.
fn divide(group: &Group, (color, key): (Option<u32>, i64), seat: u64) -> Result<(Members, Option<Inherited>)> {
    let vendors = group.device_calls().filter(|calls| calls.can_split());
    let all = group.agree_in_collective((color, key, seat, vendors.is_some()))?;
    let alike = all.iter().enumerate().filter(|(_, theirs)| theirs.0 == color);
    let mut members: Vec<_> = alike.map(|(rank, &(_, key, seat, _))| (key, rank, seat)).collect();
    members.sort_unstable();
    let members: Members = members.into_iter().map(|(_, rank, seat)| (rank, seat)).collect();
    // The vendor's colors and keys are smaller than ours, so it gets the first member and the new rank.
    let place = members.iter().position(|member| member.0 == group.rank()).map(|rank| (members[0].0, rank));
    let vendors = vendors.filter(|_| all.iter().all(|&(.., can_split)| can_split));
    Ok((members, vendors.map(|calls| calls.split(group, color.and(place))).transpose()?))
}
