//! The trait that every backend implements, and the choice among several candidates.

use std::sync::Arc;

use crate::bootstrap::config::Config;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::types::error::panic::{self, backend_panicked};
use crate::types::error::{Error, ErrorKind, Result, error};

/// A way to move data between ranks. Write one in your own crate and [`register`](crate::register) it.
///
/// The library forms the job, validates calls, and spreads failures. A backend has to carry out batches of transfers,
/// and can leave every collective to [`Fallback`](crate::Fallback). `docs/writing-a-backend.md` walks through one.
pub trait Backend: Send + Sync {
    /// The value of the `backend` setting that selects this one.
    fn name(&self) -> &str;

    /// The names of this backend's own settings, made of lower-case letters, digits and `_`. Read them with
    /// [`Config::backend_setting`].
    ///
    /// The setting `rails` of a backend named `fabric` has the key `fabric.rails` in the builder and the config file,
    /// and the variable `ANYCCL_FABRIC_RAILS`. [`connect`](crate::connect) refuses a key that is not declared here.
    fn settings(&self) -> &[&str] {
        &[]
    }

    /// Says whether this backend can work on this machine, without other ranks: what it found, or else why not and
    /// what to do about it.
    fn probe(&self, _config: &Config) -> Result<String> {
        Ok(String::new())
    }

    /// Does slow set-up that needs no other rank, such as loading a library. A newcomer calls it before it asks to join,
    /// so that the running job does not wait for that work. [`connect`](Self::connect) has to work without it, and is
    /// the one to report an error.
    fn preload(&self, _config: &Config) {}

    /// Makes this rank's communicator. All ranks call it together, and can swap addresses with [`Group::exchange`].
    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>>;
}

/// Connects the first of `candidates` that is not `Unavailable`. A built-in backend is unavailable on all ranks or on
/// none, so all ranks go on to the same candidate. `passed_over` is called with the first such error.
pub(crate) fn connect_first(
    candidates: &[Arc<dyn Backend>],
    config: &Config,
    group: impl Fn(&str) -> Group,
    passed_over: impl FnOnce(&Error),
) -> Result<Box<dyn Communicator>> {
    let mut outcome = Err(error!(Unavailable, "there is no backend"));
    let mut passed_over = Some(passed_over);
    for backend in candidates {
        let group = group(backend.name());
        let rank = group.rank();
        let connected = panic::catch(|| backend.connect(group, config));
        outcome = connected.map_err(|message| backend_panicked(backend.name(), rank, &message))?.map_err(|error| {
            let may_be_a_setting = error.is_refusal() || error.kind() == ErrorKind::Unavailable;
            if may_be_a_setting { config.name_file_for_backend(backend.name(), error) } else { error }
        });
        match &outcome {
            Err(reason) if reason.kind() == ErrorKind::Unavailable => {
                tracing::info!("no {}: {reason}", backend.name());
                passed_over.take().into_iter().for_each(|tell| tell(reason));
            }
            _ => break,
        }
    }
    outcome
}
