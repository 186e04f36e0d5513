//! Opens the store that the settings name, and publishes or fetches the root's handle in it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::{BootstrapHandle, address};
use crate::bootstrap::config::{Config, StoreKind};
use crate::bootstrap::net::{self, Authenticator};
use crate::bootstrap::store::{self, BroadcastStore, FileStore, MemoryStore, Store, TcpClient, TcpServer, TorchStore};
use crate::platform::os::files;
use crate::platform::os::resources;
use crate::types::error::{Result, error};

/// The handles that a job may have in its store.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Root,
    WaitList,
}

/// The place of one handle in a store.
pub(super) struct StoreEntry {
    store: Arc<dyn Store>,
    key: String,
}

impl StoreEntry {
    pub fn fetch(&self) -> Result<Option<BootstrapHandle>> {
        Ok(self.store.get(&self.key)?.and_then(|bytes| net::decode(&bytes)))
    }

    pub fn publish(&self, handle: &BootstrapHandle) -> Result<()> {
        self.store.set(&self.key, &net::encode(handle))
    }

    /// Empties the store's entry, unless another root has replaced it. A failure is harmless, since a stale handle
    /// admits nobody.
    pub fn withdraw(&self, handle: &BootstrapHandle) {
        if self.fetch().is_ok_and(|published| published.as_ref() == Some(handle)) {
            let _ = self.store.set(&self.key, &[]);
        }
    }
}

/// One rank's access to the store while the job forms.
pub(super) struct Rendezvous<'a> {
    pub config: &'a Config,
    /// Authenticates connections with the `secret` setting, if there is one.
    pub auth: Authenticator,
    pub deadline: Instant,
    pub entry: StoreEntry,
    /// The address on which the built-in store listens, if this rank serves it.
    pub served_at: Option<IpAddr>,
    /// The store of `entry`, if this rank is a client of the built-in store.
    store_client: Option<Arc<TcpClient>>,
}

fn master(config: &Config) -> Result<(&str, u16)> {
    let port = config.master_port.ok_or_else(|| {
        let because =
            if config.world_size > 1 { format!("WORLD_SIZE is {}, but ", config.world_size) } else { "".into() };
        error!(InvalidArgument, "{because}MASTER_PORT is not set; set it, or start with `anyccl run`")
    })?;
    Ok((config.master_addr.as_deref().unwrap_or("127.0.0.1"), port))
}

impl<'a> Rendezvous<'a> {
    pub fn open(config: &'a Config, entry: Entry, deadline: Instant) -> Result<Self> {
        // This comes first, so that this rank takes part in the broadcast whatever else fails.
        let own: Option<Arc<dyn Store>> = match &config.store_kind {
            StoreKind::Store(store) => Some(Arc::clone(store)),
            StoreKind::Broadcast(broadcast) => Some(Arc::new(BroadcastStore::new(Arc::clone(broadcast)))),
            _ => None,
        };
        // Without a free descriptor, a host's name would only seem not to resolve.
        resources::require_descriptors(1).map_err(|error| error.with_peer(config.rank).during("connect"))?;
        let (auth, mut served_at, mut store_client) = (config.auth()?, None, None);
        let store: Arc<dyn Store> = match (own, &config.store_kind) {
            (Some(store), _) => store,
            (_, StoreKind::Master) if config.rank == 0 => {
                let listeners = address::open_master(config, master(config)?, &auth, deadline)?;
                served_at = listeners.last().map(|listener| listener.address().ip());
                Arc::new(TcpServer::start(listeners)?)
            }
            (_, StoreKind::Master) => {
                let store =
                    TcpClient::new(master(config)?, &config.other_hosts, auth.clone(), deadline, config.world_size);
                store_client.insert(Arc::new(store)).clone()
            }
            (_, StoreKind::Torchrun) => {
                master(config).and_then(|(host, port)| TorchStore::open(host, port)).map(Arc::new)?
            }
            (_, StoreKind::Folder(folder)) => Arc::new(FileStore::new(folder.clone())),
            (_, StoreKind::Private) => {
                let unusable = |cause| error!(Unavailable, "cannot rendezvous on this host: {cause}; set MASTER_PORT");
                Arc::new(FileStore::new(files::private_folder().map_err(unusable)?))
            }
            #[cfg(feature = "redis")]
            (_, StoreKind::Redis(url)) => Arc::new(store::RedisStore::open(&url.0, config.timeout)?),
            #[cfg(not(feature = "redis"))]
            (_, StoreKind::Redis(_)) => {
                return Err(error!(
                    Unavailable,
                    "redis:// is not compiled in; build anyccl with the Cargo feature `redis`"
                ));
            }
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "the job has several hosts, and its launcher gives no address; set MASTER_ADDR to rank 0's host and \
                     MASTER_PORT, or set ANYCCL_RENDEZVOUS"
                ));
            }
        };
        // The key in the built-in store has no job name, so that a rank of another job reaches the root and is told of
        // the mix-up. Keys are spelt the same in every release, so that a difference in version can be reported.
        let name = config.job.as_key();
        let has_name = !name.is_empty() && !matches!(config.store_kind, StoreKind::Master);
        let last = match entry {
            Entry::Root => "invitation",
            Entry::WaitList => "wait-list",
        };
        let key = if has_name { format!("anyccl/{name}/{last}") } else { format!("anyccl/{last}") };
        Ok(Self { config, auth, deadline, entry: StoreEntry { store, key }, served_at, store_client })
    }

    /// For ranks that get the root's handle from each other.
    pub fn without_store(config: &'a Config, deadline: Instant) -> Result<Self> {
        let entry = StoreEntry { store: Arc::new(MemoryStore::default()), key: String::new() };
        Ok(Self { config, auth: config.auth()?, deadline, entry, served_at: None, store_client: None })
    }

    pub fn check_interrupt(&self) -> Result<()> {
        self.config.interrupt.check(self.config.rank).map_err(|error| error.during("connect"))
    }

    /// Says where a client has looked for the root, as the end of a sentence.
    pub fn describe_location(&self) -> String {
        match (&self.config.store_kind, master(self.config)) {
            (StoreKind::Master, Ok((host, port))) if store::resolve(host, port).is_err() => {
                format!("at {host}, which does not resolve")
            }
            (StoreKind::Master, Ok((host, port))) if self.config.other_hosts.is_empty() => {
                format!("at {host} port {port}")
            }
            (StoreKind::Master, Ok((host, port))) => format!("at {host} or another host of the step, on port {port}"),
            (store_kind, _) if self.config.job.name.is_empty() => format!("{store_kind:?}"),
            (store_kind, _) => format!("{store_kind:?}, for {}", self.config.job),
        }
    }

    /// The addresses of the master's host that are usable from other hosts.
    pub fn master_addresses(&self) -> Vec<IpAddr> {
        let mut ips = match (&self.store_client, &self.config.master_addr) {
            (Some(store_client), _) => Vec::from_iter(store_client.answered_at()),
            (_, Some(host)) => store::resolve(host, 0).unwrap_or_default().iter().map(SocketAddr::ip).collect(),
            _ => Vec::new(),
        };
        ips.retain(|&ip| !address::is_host_local(ip));
        ips
    }
}
