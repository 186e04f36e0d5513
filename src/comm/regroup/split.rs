//! Carries out `split`: the ranks exchange their colors and keys, and each color connects a group of its own.

use super::connect_child;
use crate::comm::communicator::Communicator;
use crate::comm::device_calls::Inherited;
use crate::comm::group::Group;
use crate::types::error::panic::catch_panic;
use crate::types::error::{Result, error};
use crate::types::operation::Operation;

pub(crate) fn split(group: &Group, color: Option<u32>, key: i64) -> Result<Option<Box<dyn Communicator>>> {
    group.context.begin_own_collective(Operation::Split)?;
    // The context id is given up only after a failure has been announced, or its absence would be taken for the cause.
    let reservation = group.context.reserve_context_id();
    let (members, inherited) =
        exchange_colors(group, (color, key), reservation.context_id).map_err(|error| group.context.fail(error))?;
    let child = color.map(|color| {
        let name =
            format!("{}/{}:{color}", group.context.control().membership.name, group.context.signature().sequence());
        let child = connect_child(
            group,
            reservation,
            (name, group.context.control().membership.generation),
            &members,
            inherited,
        );
        child.map_err(|error| match group.context.prefer_known_cause(error) {
            refusal if refusal.is_refusal() => error!(Backend, "{refusal}"),
            error => error,
        })
    });
    group.context.end(child.transpose())
}

/// The ranks that gave the same color, with their context ids, in their new order.
type ChildMembers = Vec<(usize, u64)>;

/// Finds the ranks that gave the same color. It also splits the vendor's communicator, if there is one and all ranks
/// can.
fn exchange_colors(
    group: &Group,
    (color, key): (Option<u32>, i64),
    context_id: u64,
) -> Result<(ChildMembers, Option<Inherited>)> {
    let vendor_calls = group.device().calls().filter(|calls| calls.can_split());
    let all = group.context.agree_in_collective((color, key, context_id, vendor_calls.is_some()))?;
    let same_color = all.iter().enumerate().filter(|(_, theirs)| theirs.0 == color);
    let mut members: Vec<_> = same_color.map(|(rank, &(_, key, context_id, _))| (key, rank, context_id)).collect();
    members.sort_unstable();
    let members: ChildMembers = members.into_iter().map(|(_, rank, context_id)| (rank, context_id)).collect();
    // The vendor's colors and keys are narrower than ours, so it gets the first member as the color and the new rank as
    // the key.
    let place = members.iter().position(|member| member.0 == group.rank()).map(|rank| (members[0].0, rank));
    let vendor_calls = vendor_calls.filter(|_| all.iter().all(|&(.., can_split)| can_split));
    Ok((members, vendor_calls.map(|calls| catch_panic(|| calls.split(&group.context, color.and(place)))?).transpose()?))
}
