//! The state that collectives and transfers both need.

use super::cma::Cma;
use super::map::Map;
use super::method::Methods;
use crate::bootstrap::config::Config;
use crate::coll::tune::Tuner;
use crate::comm::group::Group;
use crate::types::error::Result;

/// Collectives and transfers each have a clone of this. The clones share the segment, but each has its own tuner.
#[derive(Clone)]
pub(super) struct ShmState {
    pub map: Map,
    /// This is `None` if the ranks do not use single copy.
    pub cma: Option<Cma>,
    pub methods: Methods,
    pub tuner: Tuner,
}

impl ShmState {
    pub fn connect(group: &Group, config: &Config) -> Result<Self> {
        let (map, cma) = (Map::share(group)?, Cma::agree(&group.context, config.shm_method)?);
        let (methods, tuner) = (
            Methods::new(config, cma.is_some(), group.size()),
            Tuner::new(config.tune, group.tuning_cache()).with_latency_probe(),
        );
        Ok(Self { map, cma, methods, tuner })
    }

    /// Stops using single copy, once the kernel no longer lets the ranks read each other's memory.
    #[cold]
    pub fn disable_single_copy(&mut self) {
        (self.cma, self.methods) = (None, self.methods.without_single_copy());
        self.tuner.reset_searches();
    }
}
