//! The backends that there are, by name. Only this module imports the built-in ones.

use std::sync::{Arc, Mutex};

use crate::backends as built_in;
use crate::bootstrap::config::{Config, Device};
use crate::comm::backend::Backend;
use crate::platform::sync::lock;
use crate::types::error::{Result, error, require};

/// Each is also the name of its Cargo feature, but `hybrid`, which comes with the first two.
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
/// lower-case letters, digits, `_` and `-`.
pub fn register(backend: impl Backend + 'static) -> Result<()> {
    let name = backend.name();
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-'));
    require!(is_plain && !name.is_empty(), "a backend is named {name:?}; expected lower-case letters, digits, _ and -");
    let mut registered = lock(&REGISTERED);
    let is_taken = BUILT_IN_NAMES.iter().chain(&["auto"]).any(|&other| other == name)
        || registered.iter().any(|other| other.name() == name);
    require!(!is_taken, "the backend name {name:?} is taken");
    registered.push(Arc::new(backend));
    Ok(())
}

/// The backends that the settings allow, best first.
pub(crate) fn candidates(config: &Config) -> Result<Vec<Arc<dyn Backend>>> {
    let (all, name) = (backends(), config.backend.as_str());
    let wanted: &[&str] = match (name, config.device) {
        ("auto", Device::Cuda(_)) if !config.exact_order => &["nccl", "shm", "hybrid", "tcp"],
        ("auto", Device::Rocm(_)) if !config.exact_order => &["rccl", "shm", "hybrid", "tcp"],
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
    Err(error!(InvalidArgument, "backend (ANYCCL_BACKEND) = {name:?}: expected one of auto, {}", choices.join(", ")))
}
