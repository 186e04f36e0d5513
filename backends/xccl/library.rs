//! A loaded NCCL or RCCL, and what its result codes mean.

use super::Vendor;
use crate::backends::sys::nccl::{Code, Comm, Nccl, Version};
use crate::config::Config;
use crate::error::{Error, Result, error};
use crate::group::Group;
use crate::library::{self, Library};

pub(super) struct Loaded {
    pub api: Nccl,
    pub title: &'static str,
    /// Major and minor. Once connected, the oldest of any rank.
    pub version: (i32, i32),
    pub description: String,
    /// Whether its calls return at once, which is what lets one be ended while it waits to connect to a peer.
    pub is_non_blocking: bool,
}

impl Loaded {
    pub fn find(vendor: &Vendor, config: &Config) -> Result<Self> {
        let title = vendor.library.title;
        let accept = |library: &Library| {
            let mut code = 0;
            // SAFETY: it writes one integer.
            unsafe { (Version::load(library)?.get)(&mut code) };
            // The minor version had one digit until 2.9.
            let version =
                if code < 10_000 { (code / 1000, code / 100 % 10) } else { (code / 10_000, code / 100 % 100) };
            let name = format!("{}.{}.{}", version.0, version.1, code % 100);
            let api = Nccl::load(library).map_err(|lack| format!("is version {name} and {lack}"))?;
            // The vendor lets this variable override what we ask for.
            let blocks = std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim() == "1");
            let is_non_blocking = api.init_with.is_some() && !blocks;
            Ok(Self {
                api,
                title,
                version,
                is_non_blocking,
                description: format!("{title} {name} at {}", library.path.display()),
            })
        };
        vendor.library.load(config, accept).map(|(_, loaded)| loaded)
    }

    #[cold]
    pub fn failure(&self, code: Code) -> Error {
        // SAFETY: both give a string, and the second ignores its argument.
        let (name, detail) = unsafe {
            (
                library::text((self.api.describe)(code)),
                self.api.last_error.map(|last| library::text(last(Comm::default()))),
            )
        };
        let detail = detail.filter(|detail| !detail.is_empty()).map_or(String::new(), |detail| format!(": {detail}"));
        error!(Backend, "{} failed with code {}, {name}{detail}", self.title, code.0)
    }

    /// Whether the communicator is ready for another call.
    ///
    /// # Safety
    /// `comm` must be live, and not in use on another thread.
    pub unsafe fn check_state(&self, comm: Comm, group: &Group) -> Result<bool> {
        let mut state = Code::SUCCESS;
        // SAFETY: the caller's promise.
        match (unsafe { (self.api.state)(comm, &mut state) }, state) {
            (Code::SUCCESS, Code::SUCCESS) => Ok(true),
            (Code::SUCCESS, Code::IN_PROGRESS) => Ok(false),
            (Code::SUCCESS, code) | (code, _) => Err(group.blame_symptom(self.failure(code))),
        }
    }

    /// Sees a call through that returned `code`. While it is in progress, it is not on its stream yet.
    ///
    /// # Safety
    /// As for [`check_state`](Self::check_state).
    #[inline]
    pub unsafe fn finish(&self, comm: Comm, code: Code, group: &Group) -> Result<()> {
        match code {
            Code::SUCCESS => Ok(()),
            // SAFETY: the caller's promise, and `count` writes one integer.
            Code::IN_PROGRESS => unsafe {
                group.waiter().until_device(|| self.check_state(comm, group))?;
                // From 2.19 to 2.25 the communicator points into this thread's storage until its next call, which may
                // come from another thread after this one has ended. So make one now.
                (self.api.count)(comm, &mut 0);
                Ok(())
            },
            code => Err(group.blame_symptom(self.failure(code))),
        }
    }
}
