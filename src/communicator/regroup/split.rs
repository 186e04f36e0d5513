use super::found;
use crate::communicator::Communicator;
use crate::error::{Result, error};
use crate::group::Group;
use crate::operation::Operation;

pub(crate) fn split(group: &Group, color: Option<u32>, key: i64) -> Result<Option<Box<dyn Communicator>>> {
    group.begin_own_collective(Operation::Split)?;
    // The seat is given up only after a failure has been announced, or its absence would be taken for the cause.
    let reservation = group.reserve_seat();
    let members = find_members(group, (color, key), reservation.seat).map_err(|error| group.fail(error))?;
    let child = color.map(|color| {
        let name = format!("{}/{}:{color}", group.control().charter.name, group.signature().sequence());
        let child = found(group, reservation, (name, group.control().charter.generation), &members);
        child.map_err(|error| match group.prefer_known_cause(error) {
            refusal if refusal.is_refusal() => error!(Backend, "{refusal}"),
            error => error,
        })
    });
    group.end(child.transpose())
}

/// The ranks that gave the same color, with their seats, in their new order.
fn find_members(group: &Group, (color, key): (Option<u32>, i64), seat: u64) -> Result<Vec<(usize, u64)>> {
    let all = group.agree_in_collective((color, key, seat))?.into_iter().enumerate();
    let mut members: Vec<_> =
        all.filter(|(_, theirs)| theirs.0 == color).map(|(rank, (_, key, seat))| (key, rank, seat)).collect();
    members.sort_unstable();
    Ok(members.into_iter().map(|(_, rank, seat)| (rank, seat)).collect())
}
