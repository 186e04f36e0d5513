//! Which ranks share a host. Hosts may have different numbers of them, in any order.

#[derive(Debug)]
pub(crate) struct Hosts {
    /// Each host's ranks, ascending.
    members: Vec<Vec<usize>>,
    /// Each rank's host, and its position there.
    places: Vec<(usize, usize)>,
    largest: usize,
}

impl Hosts {
    /// `lowest` has, for each rank, the lowest rank on its host. `None` unless there are two levels to speak of.
    pub fn new(lowest: &[usize]) -> Option<Self> {
        let (mut members, mut places) = (Vec::<Vec<usize>>::new(), Vec::<(usize, usize)>::new());
        for (rank, &first) in lowest.iter().enumerate() {
            let host = places.get(first).map_or(members.len(), |place| place.0);
            members.resize_with(members.len().max(host + 1), Vec::new);
            places.push((host, members[host].len()));
            members[host].push(rank);
        }
        let largest = members.iter().map(Vec::len).max()?;
        (members.len() > 1 && largest > 1).then_some(Self { members, places, largest })
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The most ranks on any one.
    pub fn largest(&self) -> usize {
        self.largest
    }

    /// `host` counts round and round.
    pub fn members(&self, host: usize) -> &[usize] {
        &self.members[host % self.count()]
    }

    pub fn of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    pub fn position(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// The rank on `host` that looks after the block of `rank`. On its own host that is itself.
    pub fn deputy(&self, rank: usize, host: usize) -> usize {
        let members = self.members(host);
        members[self.position(rank) % members.len()]
    }
}
