//! The settings. Each comes from the builder, or else the environment, a TOML file, or its default.
//!
//! [`ConfigBuilder`] gathers and checks them, and makes a [`Config`]. [`Key`] lists the built-in settings, and
//! [`BackendSettings`] holds those of backends from other crates.

mod backend_settings;
mod builder;
mod file;
mod identity;
mod interrupt;
mod keys;
mod launcher;
mod origins;
mod rendezvous;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

pub(crate) use self::backend_settings::BackendKey;
use self::backend_settings::BackendSettings;
pub use self::builder::ConfigBuilder;
pub(crate) use self::identity::JobIdentity;
pub(crate) use self::interrupt::Interrupt;
pub(crate) use self::keys::Key;
pub(crate) use self::origins::Origins;
pub(crate) use self::rendezvous::{Secret, StoreKind};
pub(crate) use self::values::{Algorithm, DeviceSetting, Network, ShmMethod, Tune};
use crate::bootstrap::net::{Authenticator, Interface};
use crate::types::error::{Error, Result, error};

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
    /// Whether this process asks a running job to admit it.
    pub(crate) join: bool,
    pub(crate) master_addr: Option<String>,
    pub(crate) master_port: Option<u16>,
    pub(crate) backend: String,
    pub(crate) device: DeviceSetting,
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
    /// The file or folder that the user has named for a vendor's library, by the name of its setting.
    pub(crate) libraries: BTreeMap<&'static str, PathBuf>,
    pub(crate) store_kind: StoreKind,
    pub(crate) job: JobIdentity,
    /// Other hosts on which rank 0 may be, if it is not on `master_addr`'s.
    pub(crate) other_hosts: Vec<String>,
    pub(crate) home: Option<PathBuf>,
    /// Whether the launcher says that all ranks are on this host.
    pub(crate) is_one_host: bool,
    pub(crate) interface: Option<Interface>,
    pub(crate) port_range: Option<RangeInclusive<u16>>,
    pub(crate) secret: Option<Secret>,
    pub(crate) trust_network: bool,
    /// The files of the certificate, the key and the authority. Either all or none are set.
    pub(crate) tls: [Option<PathBuf>; 3],
    pub(crate) network: Network,
    pub(crate) radix: usize,
    pub(crate) interrupt: Interrupt,
    pub(crate) backend_settings: BackendSettings,
    pub(crate) origins: Origins,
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

    /// This process's rank in the job. With the setting `join`, only the communicator knows it, and the size.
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
        self.device.kind.is_some()
    }

    /// The index of the device that a rank with this local rank uses, if there is a device.
    pub fn device_index(&self, local_rank: usize) -> Option<usize> {
        self.device.kind.map(|_| self.device.index.unwrap_or(local_rank))
    }

    /// Where tuning profiles are kept, if anywhere.
    pub fn profile_dir(&self) -> Option<&Path> {
        self.profile_dir.as_deref()
    }

    /// For backends: the value of one of a backend's own [settings](crate::Backend::settings), or `None` if it is not
    /// set. `key` has the form `BACKEND.NAME`.
    ///
    /// Text that does not parse as a `T` is an `InvalidArgument` that names the setting and the variable or file that
    /// has it. The message leaves the text out, since it may be a secret.
    ///
    /// ```
    /// let config = anyccl::Config::builder().set("fabric.rails", 4).build()?;
    /// assert_eq!(config.backend_setting::<u8>("fabric.rails")?, Some(4));
    /// assert_eq!(config.backend_setting::<String>("fabric.token")?, None);
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    pub fn backend_setting<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Option<T>> {
        let key = BackendKey::parse(key)?;
        let Some(value) = self.backend_settings.get(&key) else { return Ok(None) };
        let invalid = |cause| error!(InvalidArgument, "{}: not a valid value for {key}: {cause}", value.origin);
        keys::clean(&value.text).parse().map(Some).map_err(invalid)
    }

    /// Adds the config file's path to the error with which `backend` has refused to connect, if the file has a setting
    /// that backends act on.
    pub(crate) fn name_file_for_backend(&self, backend: &str, error: Error) -> Error {
        let suspects = self.origins.of(&Key::FOR_BACKENDS).chain(self.backend_settings.origins_for(backend));
        origins::name_file(suspects, error)
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls[0].is_some()
    }

    /// The files of the certificate, the key and the authority.
    pub(crate) fn tls_files(&self) -> Option<[&Path; 3]> {
        if let [Some(cert), Some(key), Some(ca)] = &self.tls { Some([cert, key, ca]) } else { None }
    }

    /// Loads the credentials that the `secret` and TLS settings give.
    pub(crate) fn auth(&self) -> Result<Authenticator> {
        Authenticator::new(self.secret.as_ref().map(|secret| secret.0.as_str()), self.tls_files())
            .map_err(|error| self.origins.name_file(&Key::TLS, error))
    }

    /// The settings that must be the same on every rank.
    pub(crate) fn shared_settings(&self) -> Vec<(String, String)> {
        let settings: [(&str, &dyn fmt::Display); _] = [
            ("world_size", &self.world_size),
            ("backend", &self.backend),
            ("device", &self.device.name()),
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
            join: false,
            master_addr: None,
            master_port: None,
            backend: "auto".into(),
            device: DeviceSetting::NONE,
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
            store_kind: StoreKind::Master,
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
            backend_settings: BackendSettings::default(),
            origins: Origins::default(),
        }
    }
}
