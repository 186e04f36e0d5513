//! Settings: the builder, then the environment, then a TOML file, then defaults.

mod builder;
mod file;
mod identity;
mod interrupt;
mod keys;
mod launcher;
mod meeting;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::builder::ConfigBuilder;
pub(crate) use self::identity::JobIdentity;
pub(crate) use self::interrupt::Interrupt;
pub(crate) use self::meeting::{Meeting, Secret};
pub(crate) use self::values::{Algorithm, Device, Network, ShmMethod, Tune};
use crate::bootstrap::net::{Guard, Interface};
use crate::types::error::Result;

/// The most ranks in one job.
pub(crate) const MAX_RANKS: usize = 8192;

/// How to join a job. `docs/settings.md` lists the settings.
///
/// The default is a job of one rank, and ignores the environment.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) local_rank: Option<usize>,
    pub(crate) master_addr: Option<String>,
    pub(crate) master_port: Option<u16>,
    pub(crate) backend: String,
    pub(crate) device: Device,
    pub(crate) host_id: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) host_timeout: Duration,
    pub(crate) exact_order: bool,
    pub(crate) tune: Tune,
    pub(crate) algorithm: Algorithm,
    pub(crate) shm_method: ShmMethod,
    pub(crate) compare_calls: bool,
    pub(crate) trace_dir: Option<PathBuf>,
    pub(crate) profile_dir: Option<PathBuf>,
    /// Files or folders, by setting.
    pub(crate) libraries: BTreeMap<&'static str, PathBuf>,
    pub(crate) meeting: Meeting,
    pub(crate) job: JobIdentity,
    /// Where rank 0 may be, if not on the master's host.
    pub(crate) other_hosts: Vec<String>,
    pub(crate) home: Option<PathBuf>,
    /// Whether the launcher says that all ranks are here.
    pub(crate) is_one_host: bool,
    pub(crate) interface: Option<Interface>,
    pub(crate) port_range: Option<RangeInclusive<u16>>,
    pub(crate) secret: Option<Secret>,
    pub(crate) trust_network: bool,
    /// The certificate, the key and the authority: all or none.
    pub(crate) tls: [Option<PathBuf>; 3],
    pub(crate) network: Network,
    pub(crate) radix: usize,
    pub(crate) interrupt: Interrupt,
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

    /// The index of the device that a rank with this local rank uses, if there is a device.
    pub fn device_index(&self, local_rank: usize) -> Option<usize> {
        match self.device {
            Device::None => None,
            Device::Cuda(index) | Device::Rocm(index) => Some(index.unwrap_or(local_rank)),
        }
    }

    /// Where tuning profiles are kept, if anywhere.
    pub fn profile_dir(&self) -> Option<&Path> {
        self.profile_dir.as_deref()
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls[0].is_some()
    }

    pub(crate) fn guard(&self) -> Result<Guard> {
        let tls = if let [Some(cert), Some(key), Some(ca)] = &self.tls { Some([&**cert, key, ca]) } else { None };
        Guard::new(self.secret.as_ref().map(|secret| secret.0.as_str()), tls)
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
            ("radix", &self.radix),
            ("network", &self.network),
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
            master_addr: None,
            master_port: None,
            backend: "auto".into(),
            device: Device::None,
            host_id: None,
            timeout: Duration::from_secs(600),
            host_timeout: Duration::from_secs(120),
            exact_order: false,
            tune: Tune::Safe,
            algorithm: Algorithm::Auto,
            shm_method: ShmMethod::Auto,
            compare_calls: false,
            trace_dir: None,
            profile_dir: None,
            libraries: BTreeMap::new(),
            meeting: Meeting::Master,
            job: JobIdentity::default(),
            other_hosts: Vec::new(),
            home: None,
            is_one_host: false,
            interface: None,
            port_range: None,
            secret: None,
            trust_network: false,
            tls: Default::default(),
            network: Network::Tcp,
            radix: 4,
            interrupt: Interrupt::default(),
        }
    }
}
