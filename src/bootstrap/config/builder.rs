//! Gathers settings from their sources and applies them in order of precedence.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use strum::VariantArray;

use super::keys::{Key, clean};
use super::launcher::{self, Launch};
use super::{Config, Device, Interrupt, Meeting, file, values};
use crate::bootstrap::store::Store;
use crate::platform::os::{files, process};
use crate::types::error::{Result, error, require};

const FILE_VARIABLE: &str = "ANYCCL_CONFIG";
/// The Python package reads this one itself, before it loads the library.
const REPLACE_GLOO_VARIABLE: &str = "ANYCCL_REPLACE_GLOO";

type Environment = HashMap<OsString, OsString>;

/// A value, and the name to show if it is wrong.
struct Found {
    text: String,
    origin: String,
}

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
    meeting: Option<Meeting>,
    interrupt: Interrupt,
    ignores_launcher: bool,
}

impl ConfigBuilder {
    /// Sets any setting by its key, in the form that it has in the environment.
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

    /// Meets the other ranks through this store, instead of the built-in one on the master port.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { meeting: Some(Meeting::Store(store)), ..self }
    }

    /// Meets the other ranks through a broadcast that the program already has, such as MPI's.
    ///
    /// [`connect`](crate::connect) calls it once on every rank of a job of several, with a buffer of the same small
    /// length. It has to copy rank 0's buffer to all the others. No timeout applies while it runs.
    pub fn broadcast(self, broadcast: impl Fn(&mut [u8]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { meeting: Some(Meeting::Broadcast(Arc::new(broadcast))), ..self }
    }

    /// Lets the program end a long wait, say on Ctrl-C, in [`connect`](crate::connect) or in any later call.
    ///
    /// A thread that is waiting, which may be one of the library's, calls `is_wanted` several times a second. If that
    /// returns true or panics, the call fails with `Aborted`, on the other ranks too. It must not use a communicator.
    pub fn interrupt(self, is_wanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt: Interrupt(Some(Arc::new(is_wanted))), ..self }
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
        let (mut found, _) = self.gather(&process::environment().collect())?;
        Ok(found.remove(&Key::named(key)?).map(|Found { text, origin }| (clean(&text).into(), origin)))
    }

    /// Fills in what was not set from the environment, the file and the defaults, and checks every value.
    pub fn build(self) -> Result<Config> {
        self.build_with(&process::environment().collect())
    }

    /// Each setting that is given anywhere, from the source with the highest precedence.
    fn gather(&self, environment: &Environment) -> Result<(HashMap<Key, Found>, Launch)> {
        let mut found = HashMap::new();
        if let Some(path) = self.file.clone().or_else(|| variable(environment, FILE_VARIABLE).map(PathBuf::from)) {
            let source = format!("config file {}", path.display());
            let expanded = path.to_str().map(|text| values::path(text, home(environment).as_deref()));
            let path = expanded.unwrap_or(Ok(path)).map_err(|error| error.during(&source))?;
            for (name, text) in file::read(&path).map_err(|error| error.during(&source))? {
                let key = Key::named(&name).map_err(|error| error.during(&source))?;
                let earlier = found.insert(key, Found { text, origin: format!("{source}: {name}") });
                require!(earlier.is_none(), "{source}: {key} is set twice");
            }
        }
        let launcher_variable = |name: &str| variable(environment, name).filter(|_| !self.ignores_launcher);
        let mut launch = Launch::detect(&launcher_variable);
        let launcher_keys = [Key::Rank, Key::WorldSize, Key::LocalRank, Key::MasterAddr, Key::MasterPort];
        let launcher_names = launch.variables.into_iter().chain(["MASTER_ADDR", "MASTER_PORT"]);
        for (key, name) in launcher_keys.into_iter().zip(launcher_names) {
            found.extend(launcher_variable(name).map(|text| (key, Found { text, origin: name.into() })));
        }
        let mut own = HashMap::new();
        for &key in Key::VARIANTS {
            let origin = format!("ANYCCL_{}", key.name().to_ascii_uppercase());
            own.extend(variable(environment, &origin).map(|text| (key, Found { text, origin })));
        }
        for (origin, text) in self.settings.iter().cloned() {
            own.insert(Key::named(&origin)?, Found { text, origin });
        }
        if own.contains_key(&Key::Rank) && own.contains_key(&Key::WorldSize) {
            launch.conflict = None;
        }
        found.extend(own);
        Ok((found, launch))
    }

    fn build_with(self, environment: &Environment) -> Result<Config> {
        warn_of_unknown_variables(environment);
        let (found, mut launch) = self.gather(environment)?;
        let mut config = Config { home: home(environment), interrupt: self.interrupt, ..Config::default() };
        config.profile_dir = files::cache_folder(|name| variable(environment, name)).map(|cache| cache.join("anyccl"));
        for key in Key::VARIANTS {
            if let Some(Found { text, origin }) = found.get(key) {
                key.apply(clean(text), &mut config)
                    .map_err(|error| error.during(format!("{origin} = {}", key.show(text))))?;
            }
        }
        let origin = |key| found.get(&key).map(|found| found.origin.as_str());
        if let Some(conflict) = launch.conflict.take() {
            return Err(conflict);
        }
        if let Some(missing) = launch.missing_size.take().filter(|_| origin(Key::WorldSize).is_none()) {
            return Err(missing);
        }
        let is_whole_job = launch.size.is_none() || origin(Key::WorldSize) == Some(launch.variables[1]);
        config.is_one_host = is_whole_job && launch.local_size == Some(config.world_size);
        match self.meeting {
            Some(meeting) => config.meeting = meeting,
            None if found.contains_key(&Key::Rendezvous) => {}
            None if launch.serves_store && origin(Key::MasterPort) == Some("MASTER_PORT") => {
                config.meeting = Meeting::Torchrun
            }
            None => fill_in_address(&mut config, &launch, origin(Key::MasterPort) == Some("MASTER_PORT")),
        }
        identify_job(&mut config, launch, environment);
        let tls_files = config.tls.iter().flatten().count();
        require!(matches!(tls_files, 0 | 3), "only some of tls_cert, tls_key and tls_ca are set; expected all three");
        config.device = match (config.backend.as_str(), config.device) {
            ("nccl", Device::None) => Device::Cuda(None),
            ("rccl", Device::None) => Device::Rocm(None),
            ("nccl", Device::Rocm(_)) => {
                return Err(error!(InvalidArgument, "device is rocm; expected cuda with backend nccl"));
            }
            ("rccl", Device::Cuda(_)) => {
                return Err(error!(InvalidArgument, "device is cuda; expected rocm with backend rccl"));
            }
            (_, device) => device,
        };
        let Config { rank, world_size, .. } = config;
        require!(rank < world_size, "RANK is {rank}; expected a number below WORLD_SIZE, which is {world_size}");
        if world_size > 1 && !found.contains_key(&Key::Rank) {
            return Err(error!(InvalidArgument, "WORLD_SIZE is {world_size}, but RANK is not set"));
        }
        Ok(config)
    }
}

/// For launchers that set no `MASTER_ADDR` and `MASTER_PORT`.
fn fill_in_address(config: &mut Config, launch: &Launch, is_port_inherited: bool) {
    let has_port = config.master_port.is_some() && !(launch.has_outer_address && is_port_inherited);
    let (hosts, port) = launch.step.as_ref().map_or((&[][..], None), |(hosts, port)| (hosts, Some(*port)));
    match hosts.first() {
        _ if !launch.lacks_address => {}
        _ if config.is_one_host && !has_port => config.meeting = Meeting::Private,
        Some(host) => {
            config.master_addr.get_or_insert_with(|| host.clone());
            config.master_port = config.master_port.or(port);
        }
        None if config.master_addr.is_none() && !config.is_one_host => config.meeting = Meeting::Unknown,
        None => {}
    }
    // Slurm may sort its list, and scripts take the first host from it just as we do.
    if let Some((_, others)) = hosts.split_first().filter(|(first, _)| Some(*first) == config.master_addr.as_ref()) {
        config.other_hosts = others.to_vec();
    }
}

/// This also reads the variables of a launcher that is otherwise ignored, since the framework's ranks come from it.
fn identify_job(config: &mut Config, launch: Launch, environment: &Environment) {
    let variable = |name: &str| variable(environment, name);
    config.job.aliases = launcher::jobs_with(config.rank, config.world_size, &variable);
    if !config.job.name.is_empty() {
        return;
    }
    config.job.aliases.extend(launcher::allocations(&variable));
    // A program may join the ranks of several launches into one job.
    let own = launch.job.filter(|_| launch.size.is_none_or(|size| size >= config.world_size));
    config.job.name = own.unwrap_or_else(|| match config.meeting {
        Meeting::Private => process::launcher_id().to_string(),
        // Jobs that share a store need a key each.
        Meeting::Folder(_) | Meeting::Redis(_) | Meeting::Store(_) => launch.allocation.unwrap_or_default(),
        _ => String::new(),
    });
}

fn home(environment: &Environment) -> Option<PathBuf> {
    variable(environment, files::HOME_VARIABLE).map(PathBuf::from).or_else(std::env::home_dir)
}

/// An empty variable counts as unset, as job scripts expect.
fn variable(environment: &Environment, name: &str) -> Option<String> {
    let text = environment.get(&OsString::from(name))?.to_string_lossy();
    Some(clean(&text).to_owned()).filter(|text| !text.is_empty())
}

fn warn_of_unknown_variables(environment: &Environment) {
    let others = [FILE_VARIABLE, REPLACE_GLOO_VARIABLE];
    for name in environment.keys().filter_map(|name| name.to_str()).filter(|name| !others.contains(name)) {
        if let Some(Err(unknown)) = name.strip_prefix("ANYCCL_").map(Key::named) {
            tracing::warn!("{name} is ignored: {unknown}");
        }
    }
}

impl fmt::Debug for ConfigBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
