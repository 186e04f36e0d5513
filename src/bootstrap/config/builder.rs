//! Gathers settings from their sources and applies them in order of precedence.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use strum::VariantArray;

use super::backend_settings::{BackendKey, BackendSettings, is_built_in_variable};
use super::keys::{FILE_VARIABLE, Key, VARIABLE_PREFIX, clean};
use super::launcher::{self, Launch};
use super::origins::{Origin, Origins, RawValue};
use super::{Config, Interrupt, StoreKind, file, values};
use crate::bootstrap::store::Store;
use crate::platform::os::{files, process};
use crate::types::device_kind::DeviceKind;
use crate::types::error::{Result, error, require};

type Environment = HashMap<OsString, OsString>;

/// Builds a [`Config`]. Values are checked by [`build`](Self::build).
///
/// ```
/// # use std::time::Duration;
/// let config = anyccl::Config::builder().backend("tcp").timeout(Duration::from_secs(30)).build()?;
/// # Ok::<(), anyccl::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ConfigBuilder {
    settings: Vec<(String, String)>,
    file: Option<PathBuf>,
    store_kind: Option<StoreKind>,
    interrupt: Interrupt,
    ignores_launcher: bool,
}

impl ConfigBuilder {
    /// Sets any setting by its key, in the form that it has in the environment.
    ///
    /// The key of a [backend's own setting](crate::Backend::settings) is `BACKEND.NAME`. Such a setting is checked
    /// when connecting, and not by [`build`](Self::build).
    pub fn set(mut self, key: &str, value: impl fmt::Display) -> Self {
        self.settings.push((key.into(), value.to_string()));
        self
    }

    /// This process's rank in the job.
    pub fn rank(self, rank: usize) -> Self {
        self.set(Key::Rank.name(), rank)
    }

    /// The number of ranks in the job.
    pub fn world_size(self, ranks: usize) -> Self {
        self.set(Key::WorldSize.name(), ranks)
    }

    /// Where rank 0 listens and the other ranks find it.
    pub fn master(self, host: &str, port: u16) -> Self {
        self.set(Key::MasterAddr.name(), host).set(Key::MasterPort.name(), port)
    }

    /// The name of a backend, or `auto`.
    pub fn backend(self, name: &str) -> Self {
        self.set(Key::Backend.name(), name)
    }

    /// The limit for connecting and for each call.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(Key::Timeout.name(), humantime::format_duration(timeout))
    }

    /// Makes every host backend fold ranks in order, so that a result does not depend on the size of the message.
    pub fn exact_order(self, exact: bool) -> Self {
        self.set(Key::ExactOrder.name(), exact)
    }

    /// Reads this TOML file, instead of the one that `ANYCCL_CONFIG` names.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// Finds the other ranks through this store, instead of the built-in one on the master port.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { store_kind: Some(StoreKind::Store(store)), ..self }
    }

    /// Finds the other ranks through a broadcast that the program already has, such as MPI's.
    ///
    /// [`connect`](crate::connect) calls it once on every rank of a job of several, with a buffer of the same small
    /// length. It has to copy rank 0's buffer to all the others. No timeout applies while it runs.
    pub fn broadcast(self, broadcast: impl Fn(&mut [u8]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { store_kind: Some(StoreKind::Broadcast(Arc::new(broadcast))), ..self }
    }

    /// Lets the program end a long wait, say on Ctrl-C, in [`connect`](crate::connect) or in any later call.
    ///
    /// A thread that is waiting, which may be one of the library's, calls `is_wanted` several times a second. If that
    /// returns true or panics, the call fails with `Aborted`, on the other ranks too. It must not use a communicator.
    pub fn interrupt(self, is_wanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt: Interrupt::new(is_wanted), ..self }
    }

    /// Takes no setting from a launcher's variables, such as `RANK` and `MASTER_PORT`. This is for a framework that has
    /// its own rank, size and store, and so may run where those variables are stale or mean something else.
    pub fn ignore_launcher(self) -> Self {
        Self { ignores_launcher: true, ..self }
    }

    /// The text that [`build`](Self::build) would take for a setting, and the name of the variable or file that has it.
    /// `None` if the setting is left to its default. The text is not checked.
    ///
    /// ```
    /// let builder = anyccl::Config::builder().backend("tcp");
    /// assert_eq!(builder.lookup("backend")?.unwrap().0, "tcp");
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    pub fn lookup(&self, key: &str) -> Result<Option<(String, String)>> {
        let (given, _) = self.gather(&process::environment().collect())?;
        Ok(given.get(key)?.map(|RawValue { text, origin }| (clean(text).into(), origin.to_string())))
    }

    /// Fills in what was not set from the environment, the file and the defaults, and checks every value.
    pub fn build(self) -> Result<Config> {
        self.build_with(&process::environment().collect())
    }

    /// Collects the text of every setting that is given anywhere, from the source with the highest precedence.
    fn gather(&self, environment: &Environment) -> Result<(RawSettings, Launch)> {
        let mut given = RawSettings::default();
        if let Some(path) = self.file.clone().or_else(|| variable(environment, FILE_VARIABLE).map(PathBuf::from)) {
            let shown = path.display().to_string();
            given.read_file(path, environment).map_err(|error| error.during(format_args!("config file {shown}")))?;
        }
        let from_variable = |name: String, text| RawValue { text, origin: Origin::Variable(name) };
        let launcher_variable = |name: &str| variable(environment, name).filter(|_| !self.ignores_launcher);
        let mut launch = Launch::detect(&launcher_variable);
        let launcher_keys = [Key::Rank, Key::WorldSize, Key::LocalRank, Key::MasterAddr, Key::MasterPort];
        let launcher_names = launch.variables.into_iter().chain(["MASTER_ADDR", "MASTER_PORT"]);
        for (key, name) in launcher_keys.into_iter().zip(launcher_names) {
            given.built_in.extend(launcher_variable(name).map(|text| (key, from_variable(name.into(), text))));
        }
        let mut explicit = RawSettings::default();
        for &key in Key::VARIANTS {
            let name = format!("{VARIABLE_PREFIX}{}", key.name().to_ascii_uppercase());
            explicit.built_in.extend(variable(environment, &name).map(|text| (key, from_variable(name, text))));
        }
        for (key, text) in self.settings.iter().cloned() {
            explicit.insert(&key, RawValue { text, origin: Origin::Builder { key: key.clone() } })?;
        }
        if explicit.built_in.contains_key(&Key::Rank) && explicit.built_in.contains_key(&Key::WorldSize) {
            launch.conflict = None;
        }
        given.built_in.extend(explicit.built_in);
        given.backends.keyed.extend(explicit.backends.keyed);
        for name in other_variables(environment) {
            let value = variable(environment, name).map(|text| (name.into(), from_variable(name.into(), text)));
            given.backends.variables.extend(value);
        }
        Ok((given, launch))
    }

    fn build_with(self, environment: &Environment) -> Result<Config> {
        // Unknown variables are reported at connect, once the backends are known. If building fails there is no
        // connect, and a misspelt variable may be the cause.
        self.resolve(environment).inspect_err(|_| {
            other_variables(environment).for_each(|name| tracing::warn!("{name} is not a built-in setting"))
        })
    }

    /// Parses the gathered settings, fills in what follows from the launcher, and checks them against each other.
    fn resolve(self, environment: &Environment) -> Result<Config> {
        let (RawSettings { built_in: given, backends }, mut launch) = self.gather(environment)?;
        let mut config = Config {
            home: home(environment),
            interrupt: self.interrupt,
            backend_settings: backends,
            origins: Origins(given.iter().map(|(&key, value)| (key, value.origin.clone())).collect()),
            ..Config::default()
        };
        config.profile_dir = files::cache_folder(|name| variable(environment, name)).map(|cache| cache.join("anyccl"));
        for key in Key::VARIANTS {
            if let Some(RawValue { text, origin }) = given.get(key) {
                key.apply(clean(text), &mut config)
                    .map_err(|error| error.during(format!("{origin} = {}", key.show(text))))?;
            }
        }
        if let Some(conflict) = launch.conflict.take() {
            return Err(conflict);
        }
        if let Some(missing) =
            launch.missing_size.take().filter(|_| !given.contains_key(&Key::WorldSize) && !config.join)
        {
            return Err(missing);
        }
        let is_from =
            |key, name: &str| given.get(&key).is_some_and(|value| value.origin == Origin::Variable(name.into()));
        let is_whole_job = launch.size.is_none() || is_from(Key::WorldSize, launch.variables[1]);
        config.is_one_host = is_whole_job && launch.local_size == Some(config.world_size);
        let is_port_inherited = is_from(Key::MasterPort, "MASTER_PORT");
        match self.store_kind {
            Some(store_kind) => config.store_kind = store_kind,
            None if given.contains_key(&Key::Rendezvous) => {}
            None if launch.serves_store && is_port_inherited => config.store_kind = StoreKind::Torchrun,
            None => fill_in_address(&mut config, &launch, is_port_inherited),
        }
        identify_job(&mut config, launch, environment);
        config.device.kind = config.device.kind.or(DeviceKind::of_backend(&config.backend));
        check_combinations(&config, given.contains_key(&Key::Rank)).map(|()| config)
    }
}

/// The unchecked text of settings.
#[derive(Default)]
struct RawSettings {
    built_in: HashMap<Key, RawValue>,
    backends: BackendSettings,
}

impl RawSettings {
    /// Returns the value that `key` had before. A key with a dot in it is a backend's.
    fn insert(&mut self, key: &str, value: RawValue) -> Result<Option<RawValue>> {
        Ok(match key.contains('.') {
            true => self.backends.keyed.insert(BackendKey::parse(key)?, value),
            false => self.built_in.insert(Key::named(key)?, value),
        })
    }

    fn get(&self, key: &str) -> Result<Option<&RawValue>> {
        Ok(match key.contains('.') {
            true => self.backends.get(&BackendKey::parse(key)?),
            false => self.built_in.get(&Key::named(key)?),
        })
    }

    fn read_file(&mut self, path: PathBuf, environment: &Environment) -> Result<()> {
        let shown = path.display().to_string();
        let expanded = path.to_str().map(|text| values::path(text, home(environment).as_deref()));
        for (key, text) in file::read(&expanded.unwrap_or(Ok(path))?)? {
            let origin = Origin::File { path: shown.clone(), key: key.clone() };
            let earlier = self.insert(&key, RawValue { text, origin })?;
            require!(earlier.is_none(), "{} is set twice", key.to_ascii_lowercase());
        }
        Ok(())
    }
}

/// Refuses settings that are each valid, but do not fit together.
fn check_combinations(config: &Config, is_rank_given: bool) -> Result<()> {
    let &Config { rank, world_size, .. } = config;
    let (keys, message): (&[Key], String) = match DeviceKind::of_backend(&config.backend) {
        _ if !matches!(config.tls.iter().flatten().count(), 0 | 3) => {
            (&Key::TLS, "only some of tls_cert, tls_key and tls_ca are set; expected all three".into())
        }
        Some(needed) if config.device.kind != Some(needed) => {
            let (given, needed, backend) = (config.device.name(), needed.properties().name, &config.backend);
            (&[Key::Backend, Key::Device], format!("device is {given}; expected {needed} with backend {backend}"))
        }
        // A newcomer is given its rank by the job.
        _ if config.join => return Ok(()),
        _ if rank >= world_size => (
            &[Key::Rank, Key::WorldSize],
            format!("RANK is {rank}; expected a number below WORLD_SIZE, which is {world_size}"),
        ),
        _ if world_size > 1 && !is_rank_given => {
            (&[Key::WorldSize], format!("WORLD_SIZE is {world_size}, but RANK is not set"))
        }
        _ => return Ok(()),
    };
    Err(config.origins.name_file(keys, error!(InvalidArgument, "{message}")))
}

/// Chooses where the ranks find each other under a launcher that sets no `MASTER_ADDR` and `MASTER_PORT`.
fn fill_in_address(config: &mut Config, launch: &Launch, is_port_inherited: bool) {
    let has_port = config.master_port.is_some() && !(launch.has_outer_address && is_port_inherited);
    let (hosts, port) = launch.step.as_ref().map_or((&[][..], None), |(hosts, port)| (hosts, Some(*port)));
    match hosts.first() {
        _ if !launch.lacks_address => {}
        _ if config.is_one_host && !has_port => config.store_kind = StoreKind::Private,
        Some(host) => {
            config.master_addr.get_or_insert_with(|| host.clone());
            config.master_port = config.master_port.or(port);
        }
        None if config.master_addr.is_none() && !config.is_one_host => config.store_kind = StoreKind::Unknown,
        None => {}
    }
    // Rank 0 need not be on the first host, since Slurm may sort its list. That also holds when a script has set
    // `MASTER_ADDR` to the first host.
    if let Some((_, others)) = hosts.split_first().filter(|(first, _)| Some(*first) == config.master_addr.as_ref()) {
        config.other_hosts = others.to_vec();
    }
}

/// Names the job, so that its ranks can be told from another job's. This reads a launcher's variables even under
/// `ignore_launcher`, since a framework's ranks come from that launcher too.
fn identify_job(config: &mut Config, launch: Launch, environment: &Environment) {
    let variable = |name: &str| variable(environment, name);
    config.job.aliases = launcher::jobs_with(config.rank, config.world_size, &variable);
    if !config.job.name.is_empty() {
        return;
    }
    config.job.aliases.extend(launcher::allocations(&variable));
    // A program may join the ranks of several launches into one job.
    let own = launch.job.filter(|_| launch.size.is_none_or(|size| size >= config.world_size));
    config.job.name = own.unwrap_or_else(|| match config.store_kind {
        StoreKind::Private => process::launcher_id().to_string(),
        // Jobs that share a store need a key each.
        StoreKind::Folder(_) | StoreKind::Redis(_) | StoreKind::Store(_) => launch.allocation.unwrap_or_default(),
        _ => String::new(),
    });
}

fn home(environment: &Environment) -> Option<PathBuf> {
    variable(environment, files::HOME_VARIABLE).map(PathBuf::from).or_else(std::env::home_dir)
}

/// The trimmed text of a variable. An empty one counts as unset, as job scripts expect.
fn variable(environment: &Environment, name: &str) -> Option<String> {
    let text = environment.get(&OsString::from(name))?.to_string_lossy();
    Some(clean(&text).to_owned()).filter(|text| !text.is_empty())
}

/// The names of the `ANYCCL_` variables that are not built in. Each is a backend's setting or a mistake.
fn other_variables(environment: &Environment) -> impl Iterator<Item = &str> {
    let names = environment.keys().filter_map(|name| name.to_str());
    names.filter(|name| name.starts_with(VARIABLE_PREFIX) && !is_built_in_variable(name))
}

impl fmt::Debug for ConfigBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The value of any key that is not built in is hidden like the secret.
        let show =
            |(key, text): &(String, String)| format!("{key} = {}", Key::named(key).unwrap_or(Key::Secret).show(text));
        f.debug_struct("ConfigBuilder")
            .field("settings", &self.settings.iter().map(show).collect::<Vec<_>>())
            .field("file", &self.file)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod launcher_tests;
#[cfg(test)]
mod tests;
