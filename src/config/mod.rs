//! Settings: the builder, then the environment, then a TOML file, then defaults.

mod builder;
mod file;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::builder::ConfigBuilder;
pub(crate) use self::values::{Algorithm, Device, ShmMethod, Tune};
use crate::error::Result;
use crate::store::Store;

/// The most ranks in one job.
pub(crate) const MAX_RANKS: usize = 8192;

/// How to join a job. `docs/settings.md` lists the settings.
///
/// The default is a job of one rank, and ignores the environment.
#[derive(Clone)]
pub struct Config {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) local_rank: Option<usize>,
    pub(crate) master_addr: String,
    pub(crate) master_port: Option<u16>,
    pub(crate) backend: String,
    pub(crate) device: Device,
    pub(crate) host_id: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) exact_order: bool,
    pub(crate) tune: Tune,
    pub(crate) algorithm: Algorithm,
    pub(crate) shm_method: ShmMethod,
    pub(crate) compare_calls: bool,
    pub(crate) trace_dir: Option<PathBuf>,
    /// Files or folders, by setting.
    pub(crate) libraries: BTreeMap<&'static str, PathBuf>,
    pub(crate) store: Option<Arc<dyn Store>>,
}

impl Config {
    /// Reads the environment, and the file that `ANYCCL_CONFIG` names.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts a configuration whose settings take precedence over the environment and the file.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }

    /// This process's rank in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// This process's rank among those on its host. Without the setting, its rank in the job.
    pub fn local_rank(&self) -> usize {
        self.local_rank.unwrap_or(self.rank)
    }

    /// The limit for connecting and for each call.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Whether a device is set, or follows from the backend.
    pub fn has_device(&self) -> bool {
        self.device != Device::None
    }

    /// The settings that must be the same on every rank.
    pub(crate) fn shared_settings(&self) -> Vec<(String, String)> {
        let settings: [(&str, &dyn fmt::Display); _] = [
            ("world_size", &self.world_size),
            ("backend", &self.backend),
            ("device", &self.device.vendor()),
            ("exact_order", &self.exact_order),
            ("tune", &self.tune),
            ("algorithm", &self.algorithm),
            ("shm_method", &self.shm_method),
            ("compare_calls", &self.compare_calls),
        ];
        settings.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rank: 0,
            world_size: 1,
            local_rank: None,
            master_addr: "127.0.0.1".into(),
            master_port: None,
            backend: "auto".into(),
            device: Device::None,
            host_id: None,
            timeout: Duration::from_secs(600),
            exact_order: false,
            tune: Tune::Safe,
            algorithm: Algorithm::Auto,
            shm_method: ShmMethod::Auto,
            compare_calls: false,
            trace_dir: None,
            libraries: BTreeMap::new(),
            store: None,
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("rank", &self.rank)
            .field("world_size", &self.world_size)
            .field("local_rank", &self.local_rank)
            .field("master_addr", &self.master_addr)
            .field("master_port", &self.master_port)
            .field("backend", &self.backend)
            .field("device", &self.device)
            .field("host_id", &self.host_id)
            .field("timeout", &self.timeout)
            .field("exact_order", &self.exact_order)
            .field("tune", &self.tune)
            .field("algorithm", &self.algorithm)
            .field("shm_method", &self.shm_method)
            .field("compare_calls", &self.compare_calls)
            .field("trace_dir", &self.trace_dir)
            .field("libraries", &self.libraries)
            .finish_non_exhaustive()
    }
}
