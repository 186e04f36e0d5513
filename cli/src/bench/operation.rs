use clap::ValueEnum;

/// What can be timed. The `_v` forms are given equal counts, and `send_recv` is a ring in one batch.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Op {
    All,
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    SendRecv,
    AllGatherV,
    ReduceScatterV,
    GatherV,
    ScatterV,
    AllToAllV,
    Barrier,
}

impl Op {
    /// Replaces `all` with what it stands for.
    pub fn expand(ops: &[Self]) -> &[Self] {
        if ops.contains(&Self::All) { &Self::value_variants()[1..] } else { ops }
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// The form without `_v`.
    pub fn regular(self) -> Self {
        match self {
            Self::AllGatherV => Self::AllGather,
            Self::ReduceScatterV => Self::ReduceScatter,
            Self::GatherV => Self::Gather,
            Self::ScatterV => Self::Scatter,
            Self::AllToAllV => Self::AllToAll,
            other => other,
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self.regular(), Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether the input, and the output, has a block for each rank.
    pub fn has_blocks(self) -> (bool, bool) {
        let op = self.regular();
        (
            matches!(op, Self::ReduceScatter | Self::Scatter | Self::AllToAll),
            matches!(op, Self::AllGather | Self::Gather | Self::AllToAll),
        )
    }

    /// Turns algorithm bandwidth into bus bandwidth, which compares with a link's speed at any number of ranks.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self.has_blocks() {
            _ if self == Self::AllReduce => 2.0 * others,
            (false, false) => 1.0,
            _ => others,
        }
    }
}
