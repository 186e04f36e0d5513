//! The state that collectives and transfers both need.

use super::lending::Lending;
use super::map::Map;
use super::method::Methods;
use crate::bootstrap::config::Config;
use crate::coll::tune::Tuner;
use crate::comm::group::Group;
use crate::types::error::Result;

/// What collectives and transfers both need.
#[derive(Clone)]
pub(super) struct Host {
    pub map: Map,
    pub lending: Option<Lending>,
    pub methods: Methods,
    pub tuner: Tuner,
}

impl Host {
    pub fn connect(group: &Group, config: &Config) -> Result<Self> {
        let (map, lending) = (Map::share(group)?, Lending::agree(&group.context, config.shm_method)?);
        let (methods, tuner) = (
            Methods::new(config, lending.is_some(), group.size()),
            Tuner::new(config.tune, group.tuning_cache()).sensing_latency(),
        );
        Ok(Self { map, lending, methods, tuner })
    }

    /// For when the kernel no longer lets the ranks read each other's memory.
    #[cold]
    pub fn stop_lending(&mut self) {
        (self.lending, self.methods) = (None, self.methods.without_lending());
        self.tuner.forget_spaces();
    }
}
