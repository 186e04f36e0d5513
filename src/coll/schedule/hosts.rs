//! Which ranks share a host. Hosts may have different numbers of them, in any order.

#[derive(Debug)]
pub(crate) struct Hosts {
    /// Each host's ranks, ascending.
    members: Vec<Vec<usize>>,
    /// Each rank's host, and its position there.
    locations: Vec<(usize, usize)>,
    largest: usize,
}

impl Hosts {
    /// `lowest` has, for each rank, the lowest rank on its host. Returns `None` if there is only one host, or only one
    /// rank on each.
    pub fn new(lowest: &[usize]) -> Option<Self> {
        Some(Self::of_any_shape(lowest)).filter(|hosts| hosts.count() > 1 && hosts.largest > 1)
    }

    /// As [`new`](Self::new), but for any placement of the ranks.
    pub fn of_any_shape(lowest: &[usize]) -> Self {
        let (mut members, mut locations) = (Vec::<Vec<usize>>::new(), Vec::<(usize, usize)>::new());
        for (rank, &first) in lowest.iter().enumerate() {
            let host = locations.get(first).map_or(members.len(), |location| location.0);
            members.resize_with(members.len().max(host + 1), Vec::new);
            locations.push((host, members[host].len()));
            members[host].push(rank);
        }
        let largest = members.iter().map(Vec::len).max().unwrap_or(0);
        Self { members, locations, largest }
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The most ranks on any one host.
    pub fn largest(&self) -> usize {
        self.largest
    }

    /// The ranks on a host, ascending. `host` is taken modulo the number of hosts.
    pub fn members(&self, host: usize) -> &[usize] {
        &self.members[host % self.count()]
    }

    /// The host that `rank` is on.
    pub fn of(&self, rank: usize) -> usize {
        self.locations[rank].0
    }

    /// The local rank of `rank`, which is its index among the ranks of its host.
    pub fn position(&self, rank: usize) -> usize {
        self.locations[rank].1
    }

    /// The rank on `host` that reduces or forwards the block of `rank`. On the host of `rank`, that is `rank` itself.
    pub fn handler(&self, rank: usize, host: usize) -> usize {
        let members = self.members(host);
        members[self.position(rank) % members.len()]
    }
}
