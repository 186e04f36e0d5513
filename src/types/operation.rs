use crate::types::names::publish_names;

/// Which method of [`Communicator`](crate::Communicator) a [`Call`](crate::Call) stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// Also `send` and `recv`, which are batches of one.
    Batch,
    /// [`barrier`](crate::Communicator::barrier).
    Barrier,
    /// [`broadcast`](crate::Communicator::broadcast).
    Broadcast,
    /// [`all_reduce`](crate::Communicator::all_reduce).
    AllReduce,
    /// [`reduce`](crate::Communicator::reduce).
    Reduce,
    /// [`reduce_scatter`](crate::Communicator::reduce_scatter).
    ReduceScatter,
    /// [`reduce_scatter_v`](crate::Communicator::reduce_scatter_v).
    ReduceScatterV,
    /// [`all_gather`](crate::Communicator::all_gather).
    AllGather,
    /// [`all_gather_v`](crate::Communicator::all_gather_v).
    AllGatherV,
    /// [`gather`](crate::Communicator::gather).
    Gather,
    /// [`gather_v`](crate::Communicator::gather_v).
    GatherV,
    /// [`scatter`](crate::Communicator::scatter).
    Scatter,
    /// [`scatter_v`](crate::Communicator::scatter_v).
    ScatterV,
    /// [`all_to_all`](crate::Communicator::all_to_all).
    AllToAll,
    /// [`all_to_all_v`](crate::Communicator::all_to_all_v).
    AllToAllV,
    /// [`synchronize`](crate::Communicator::synchronize).
    Synchronize,
    /// The library carries this out itself, so no backend sees it.
    Split,
    /// [`SharedBuffer::new`](crate::SharedBuffer::new), which no backend sees either.
    SharedBuffer,
}

publish_names!(Operation);

impl Operation {
    /// Whether every rank takes part, which gives the call a sequence number.
    #[inline]
    pub(crate) fn is_collective(self) -> bool {
        !matches!(self, Self::Batch | Self::Synchronize)
    }

    #[inline]
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterV)
    }

    /// Whether each rank knows only the lengths of its own messages, so that no signature can cover them.
    #[inline]
    pub(crate) fn is_irregular(self) -> bool {
        matches!(self, Self::GatherV | Self::ScatterV | Self::AllToAllV)
    }
}
