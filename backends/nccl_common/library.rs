//! A loaded NCCL or RCCL, and what its result codes mean.

use std::sync::OnceLock;

use super::Vendor;
use crate::backends::sys::nccl::{Code, Comm, Nccl, Version};
use crate::bootstrap::config::Config;
use crate::platform::library::{self, Library};
use crate::types::error::{Error, Result, error};

pub(super) struct NcclLibrary {
    pub api: Nccl,
    pub title: &'static str,
    /// The major and minor version.
    pub version: (i32, i32),
    /// The full version, such as `2.32.7`.
    pub release: String,
    /// The name, version and path, for `anyccl doctor`.
    pub description: String,
    is_non_blocking: OnceLock<bool>,
}

impl NcclLibrary {
    pub fn find(vendor: &Vendor, config: &Config) -> Result<Self> {
        let title = vendor.library.title;
        let accept = |library: &Library| {
            let mut code = 0;
            // SAFETY: the call writes one integer.
            unsafe { (Version::load(library)?.get)(&mut code) };
            // The minor version had one digit until 2.9.
            let version =
                if code < 10_000 { (code / 1000, code / 100 % 10) } else { (code / 10_000, code / 100 % 100) };
            let release = format!("{}.{}.{}", version.0, version.1, code % 100);
            let api = Nccl::load(library).map_err(|lack| format!("is version {release} and {lack}"))?;
            let description = format!("{title} {release} at {}", library.path.display());
            Ok(Self { api, title, version, release, description, is_non_blocking: OnceLock::new() })
        };
        vendor.library.load(&config.libraries, accept).map(|(_, loaded)| loaded)
    }

    /// Turns a result code into an error, with NCCL's own text for it.
    #[cold]
    pub fn failure(&self, code: Code) -> Error {
        // SAFETY: both functions return a C string, and `ncclGetLastError` ignores its argument.
        let (name, detail) = unsafe {
            (
                library::text((self.api.describe)(code)),
                self.api.last_error.map(|last| library::text(last(Comm::default()))),
            )
        };
        let detail = detail.filter(|detail| !detail.is_empty()).map_or(String::new(), |detail| format!(": {detail}"));
        error!(Backend, "{} failed with code {}, {name}{detail}", self.title, code.0)
    }

    /// Whether the user has set `NCCL_COMM_BLOCKING=0`, so that NCCL launches calls from a thread of its own. Ask only
    /// once a communicator exists, since by then NCCL has copied `nccl.conf` into the environment.
    #[inline]
    pub fn is_non_blocking(&self) -> bool {
        *self.is_non_blocking.get_or_init(|| std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim() == "0"))
    }
}
