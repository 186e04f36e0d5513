//! The notices by which a rank, or a process that waits to become one, can be found on its host.

use std::net::SocketAddr;
use std::path::{self, PathBuf};

use serde::{Deserialize, Serialize};

use crate::bootstrap::config::Config;
use crate::bootstrap::join::{PROTOCOL_VERSION, Roster};
use crate::bootstrap::net::{self, Authenticator};
use crate::platform::os::machine;
use crate::platform::os::record::Record;

/// All that is needed to call the ranks of a job.
#[derive(Serialize, Deserialize)]
pub(crate) struct RankNotice {
    pub job: u128,
    pub rank: usize,
    pub pid: u32,
    pub addresses: Vec<SocketAddr>,
    /// The secret of the job's connections. It admits no newcomer, and is of no use once the job has ended.
    pub secret: Vec<u8>,
    pub tls: Option<[PathBuf; 3]>,
}

/// A process that waits for its job to form, or for a running job to admit it.
#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub pid: u32,
    pub master_port: Option<u16>,
    /// `None` for a newcomer.
    pub world_size: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    Rank(RankNotice),
    Waiting(Waiting),
}

/// Keeps a notice published.
pub(crate) struct Published(#[expect(dead_code, reason = "it is held, not read")] Option<Record>);

impl Notice {
    pub fn of_rank(config: &Config, roster: &Roster, auth: &Authenticator) -> Self {
        let tls = config.tls_files().map(|files| files.map(|file| path::absolute(file).unwrap_or_default()));
        Self::Rank(RankNotice {
            job: roster.job,
            rank: config.rank,
            pid: std::process::id(),
            addresses: roster.addresses.clone(),
            secret: auth.secret().into(),
            tls,
        })
    }

    pub fn of_waiting_process(config: &Config) -> Self {
        let world_size = (!config.join).then_some(config.world_size);
        Self::Waiting(Waiting { pid: std::process::id(), master_port: config.master_port, world_size })
    }

    /// A failure is only logged, since the job runs just as well unseen.
    pub fn publish(&self) -> Published {
        let record = Record::publish(&net::encode(&(PROTOCOL_VERSION, machine::fingerprint(), self)));
        Published(record.inspect_err(|cause| tracing::info!("`anyccl status` will not see this rank: {cause}")).ok())
    }

    /// The notices on this host, and the number of those that another release has made.
    pub fn list() -> (Vec<Self>, usize) {
        let is_foreign = |bytes: &Vec<u8>| net::decode::<u32>(bytes).is_some_and(|version| version != PROTOCOL_VERSION);
        let (foreign, own): (Vec<_>, Vec<_>) = Record::list().into_iter().partition(is_foreign);
        // The addresses of a container with a network of its own mean nothing here.
        let (here, notices) = (machine::fingerprint(), own.iter().filter_map(|bytes| net::decode(bytes)));
        let of_this_host = |(_, host, notice): (u32, String, Self)| (host == here).then_some(notice);
        (notices.filter_map(of_this_host).collect(), foreign.len())
    }
}

/// This user's processes on this host that wait to become ranks.
pub fn waiting_processes() -> Vec<Waiting> {
    let waiting = |notice| if let Notice::Waiting(waiting) = notice { Some(waiting) } else { None };
    Notice::list().0.into_iter().filter_map(waiting).collect()
}
