use crate::named::named_enum;

named_enum! {
    /// Which method of [`Communicator`](crate::Communicator) a [`Call`](crate::Call) stands for.
    pub enum Operation {
        /// Also `send` and `recv`, which are batches of one.
        Batch = "batch",
        /// [`barrier`](crate::Communicator::barrier).
        Barrier = "barrier",
        /// [`broadcast`](crate::Communicator::broadcast).
        Broadcast = "broadcast",
        /// [`all_reduce`](crate::Communicator::all_reduce).
        AllReduce = "all_reduce",
        /// [`reduce`](crate::Communicator::reduce).
        Reduce = "reduce",
        /// [`reduce_scatter`](crate::Communicator::reduce_scatter).
        ReduceScatter = "reduce_scatter",
        /// [`reduce_scatter_v`](crate::Communicator::reduce_scatter_v).
        ReduceScatterV = "reduce_scatter_v",
        /// [`all_gather`](crate::Communicator::all_gather).
        AllGather = "all_gather",
        /// [`all_gather_v`](crate::Communicator::all_gather_v).
        AllGatherV = "all_gather_v",
        /// [`gather`](crate::Communicator::gather).
        Gather = "gather",
        /// [`gather_v`](crate::Communicator::gather_v).
        GatherV = "gather_v",
        /// [`scatter`](crate::Communicator::scatter).
        Scatter = "scatter",
        /// [`scatter_v`](crate::Communicator::scatter_v).
        ScatterV = "scatter_v",
        /// [`all_to_all`](crate::Communicator::all_to_all).
        AllToAll = "all_to_all",
        /// [`all_to_all_v`](crate::Communicator::all_to_all_v).
        AllToAllV = "all_to_all_v",
        /// [`synchronize`](crate::Communicator::synchronize).
        Synchronize = "synchronize",
        /// The library carries this out itself, so no backend sees it.
        Split = "split",
        /// [`SharedBuffer::new`](crate::SharedBuffer::new), which no backend sees either.
        SharedBuffer = "shared_buffer",
    }
}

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
