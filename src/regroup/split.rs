use super::found;
use crate::communicator::Communicator;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::group::Group;
use crate::signature::{Operation, Signature};

pub(crate) fn split(group: &Group, color: Option<u32>, key: i64) -> Result<Option<Box<dyn Communicator>>> {
    group.check_usable()?;
    let signature = Signature::new(Operation::Split, DType::U8, None, 0, 0);
    group.begin(Operation::Split.name(), Some(signature), None);
    group.control().recorder.begin(group.signature().into(), 0);
    // The seat is given up only after a failure has been announced, or its absence would be taken for the cause.
    let reservation = group.reserve_seat();
    let members = find_members(group, (color, key), reservation.seat).map_err(|error| group.fail(error))?;
    let child = color.map(|color| {
        let name = format!("{}:{color}", group.signature().sequence());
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
    group.check_can_send(std::iter::empty())?;
    let mut members = Vec::new();
    for (rank, theirs) in group.agree(Ok((group.signature(), color, key, seat)))?.into_iter().enumerate() {
        match theirs {
            (signature, ..) if signature != group.signature() => return Err(group.blame_header(rank, signature)),
            (_, their_color, key, seat) if their_color == color => members.push((key, rank, seat)),
            _ => {}
        }
    }
    members.sort_unstable();
    Ok(members.into_iter().map(|(_, rank, seat)| (rank, seat)).collect())
}
