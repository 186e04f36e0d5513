//! Finds backends by name, whether built in or registered. Only this module imports the built-in ones.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use crate::backends as built_in;
use crate::bootstrap::config::{BackendKey, Config, Key};
use crate::comm::backend::Backend;
use crate::platform::sync::lock;
use crate::types::error::{Result, error, require};

/// The built-in backends' names. Each is also the name of a Cargo feature, except `hybrid`, which needs `shm` and
/// `tcp`.
const BUILT_IN_NAMES: [&str; 6] = ["shm", "tcp", "hybrid", "ucx", "nccl", "rccl"];

static REGISTERED: Mutex<Vec<Arc<dyn Backend>>> = Mutex::new(Vec::new());

/// The backends that need no library, best first.
fn own_backends() -> Vec<Arc<dyn Backend>> {
    vec![
        #[cfg(feature = "shm")]
        Arc::new(built_in::shm::ShmBackend),
        #[cfg(all(feature = "shm", feature = "tcp"))]
        Arc::new(built_in::hybrid::HybridBackend),
        #[cfg(feature = "tcp")]
        Arc::new(built_in::tcp::TcpBackend),
    ]
}

/// Every backend that this program can use: those compiled in, then those registered.
pub fn backends() -> Vec<Arc<dyn Backend>> {
    let vendors: Vec<Arc<dyn Backend>> = vec![
        #[cfg(ucx)]
        Arc::new(built_in::ucx::UcxBackend),
        #[cfg(feature = "nccl")]
        Arc::new(built_in::nccl_common::NcclBackend { vendor: &built_in::nccl::NCCL, hosts: own_backends() }),
        #[cfg(feature = "rccl")]
        Arc::new(built_in::nccl_common::NcclBackend { vendor: &built_in::rccl::RCCL, hosts: own_backends() }),
    ];
    [own_backends(), vendors, lock(&REGISTERED).clone()].concat()
}

/// Makes a backend available to the `backend` setting, for the rest of the process. Its name must be new, and made of
/// lower-case letters, digits, `_` and `-`. No two [settings](Backend::settings) may have the same variable.
///
/// Call it before [`connect`](crate::connect). The [`Config`] may be built before or after.
pub fn register(backend: impl Backend + 'static) -> Result<()> {
    let name = backend.name();
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-'));
    require!(is_plain && !name.is_empty(), "a backend is named {name:?}; expected lower-case letters, digits, _ and -");
    let mut registered = lock(&REGISTERED);
    let is_taken = BUILT_IN_NAMES.iter().chain(&["auto"]).any(|&other| other == name)
        || registered.iter().any(|other| other.name() == name);
    require!(!is_taken, "the backend name {name:?} is taken");
    check_declared_settings(&backend, &registered)?;
    registered.push(Arc::new(backend));
    Ok(())
}

/// The keys of the settings that `backend` declares.
fn declared_keys(backend: &dyn Backend) -> Result<Vec<BackendKey>> {
    backend.settings().iter().map(|setting| BackendKey::parse(&format!("{}.{setting}", backend.name()))).collect()
}

/// Refuses a new backend if the variable of one of its settings would also set something else.
fn check_declared_settings(backend: &dyn Backend, registered: &[Arc<dyn Backend>]) -> Result<()> {
    let others = registered.iter().map(|other| declared_keys(&**other)).collect::<Result<Vec<_>>>()?;
    let mut taken: HashSet<_> = others.iter().flatten().map(BackendKey::variable).collect();
    for key in declared_keys(backend)? {
        let is_free = !key.has_built_in_variable() && taken.insert(key.variable());
        require!(is_free, "the setting {key} needs another name, since the variable {} is taken", key.variable());
    }
    Ok(())
}

/// Checks the keys of backends' own settings, and returns the backends that the settings allow, best first.
pub(crate) fn candidates(config: &Config) -> Result<Vec<Arc<dyn Backend>>> {
    let all = backends();
    let found = find(&all, config).map_err(|error| config.origins.name_file(&[Key::Backend], error))?;
    let declarations = all.iter().map(|backend| Ok((backend.name(), declared_keys(&**backend)?)));
    config.backend_settings.check(&declarations.collect::<Result<Vec<_>>>()?).map(|()| found)
}

/// Looks the `backend` setting up in `all`. `auto` gives several, best first.
fn find(all: &[Arc<dyn Backend>], config: &Config) -> Result<Vec<Arc<dyn Backend>>> {
    let name = config.backend.as_str();
    let wanted: &[&str] = match (name, config.device.kind) {
        ("auto", Some(kind)) if !config.exact_order => &[kind.properties().backend, "shm", "hybrid", "tcp"],
        ("auto", _) => &["shm", "hybrid", "tcp"],
        _ => &[name],
    };
    let found: Vec<_> =
        wanted.iter().filter_map(|&name| all.iter().find(|backend| backend.name() == name)).cloned().collect();
    if !found.is_empty() {
        return Ok(found);
    }
    if name == "ucx" && cfg!(feature = "ucx") {
        return Err(error!(Unavailable, "backend = \"ucx\" exists only on Linux; use tcp or hybrid"));
    }
    if BUILT_IN_NAMES.contains(&wanted[0]) {
        let feature = if name == "hybrid" { "shm` and `tcp".into() } else { wanted.join("` or `") };
        return Err(error!(
            Unavailable,
            "backend = {name:?} is not compiled in; build anyccl with the Cargo feature `{feature}`"
        ));
    }
    let choices: Vec<_> = all.iter().map(|backend| backend.name()).collect();
    let origin = config.origins.describe(Key::Backend);
    Err(error!(InvalidArgument, "{origin} = {name:?}: expected one of auto, {}", choices.join(", ")))
}
