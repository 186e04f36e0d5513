//! Opens the store that the settings name, and chooses the addresses to listen on.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::Invitation;
use crate::config::{Config, Meeting};
use crate::error::{Result, error};
use crate::net::{self, Door, Guard};
use crate::os::{files, process};
use crate::store::{self, BroadcastStore, FileStore, Store, TcpStore, TorchStore};

pub(super) struct Venue<'a> {
    pub config: &'a Config,
    pub guard: Guard,
    pub deadline: Instant,
    pub store: Arc<dyn Store>,
    /// Of the invitation.
    pub key: String,
    /// For rank 0 with the built-in store: where that listens.
    served_at: Option<IpAddr>,
}

fn master(config: &Config) -> Result<(&str, u16)> {
    let ranks = config.world_size;
    let port = config.master_port.ok_or_else(|| {
        error!(InvalidArgument, "WORLD_SIZE is {ranks}, but MASTER_PORT is not set; set it, or start with `anyccl run`")
    })?;
    Ok((config.master_addr.as_deref().unwrap_or("127.0.0.1"), port))
}

/// Windows denies the ports that it has reserved, as for Hyper-V.
fn is_port_taken(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied)
}

impl<'a> Venue<'a> {
    pub fn open(config: &'a Config, deadline: Instant) -> Result<Self> {
        // First, so that whatever else fails, this rank takes part in the broadcast.
        let own: Option<Arc<dyn Store>> = match &config.meeting {
            Meeting::Store(store) => Some(Arc::clone(store)),
            Meeting::Broadcast(broadcast) => Some(Arc::new(BroadcastStore::new(Arc::clone(broadcast)))),
            _ => None,
        };
        let (guard, mut name, mut served_at) = (config.guard()?, config.job_name.clone(), None);
        let store: Arc<dyn Store> = match (own, &config.meeting) {
            (Some(store), _) => store,
            (_, Meeting::Master) if config.rank == 0 => {
                let doors = open_master(config, master(config)?, &guard, deadline)?;
                served_at = doors.last().map(|door| door.address().ip());
                Arc::new(TcpStore::serve(doors)?)
            }
            (_, Meeting::Master) => Arc::new(TcpStore::client(master(config)?, guard.clone(), deadline)),
            (_, Meeting::Torchrun) => {
                master(config).and_then(|(host, port)| TorchStore::open(host, port)).map(Arc::new)?
            }
            (_, Meeting::Folder(folder)) => Arc::new(FileStore::new(folder.clone())),
            (_, Meeting::Private) => {
                name = Some(name).filter(|name| !name.is_empty()).unwrap_or_else(|| process::launcher_id().to_string());
                let unusable = |cause| error!(Unavailable, "cannot meet on this host: {cause}; set MASTER_PORT");
                Arc::new(FileStore::new(files::private_folder().map_err(unusable)?))
            }
            #[cfg(feature = "redis")]
            (_, Meeting::Redis(url)) => Arc::new(store::RedisStore::open(&url.0, config.timeout)?),
            #[cfg(not(feature = "redis"))]
            (_, Meeting::Redis(_)) => {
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
        // The built-in store belongs to one job anyway.
        let has_name = !name.is_empty() && !matches!(config.meeting, Meeting::Master);
        let key = if has_name { format!("anyccl/{name}/invitation") } else { "anyccl/invitation".into() };
        Ok(Self { config, guard, deadline, store, key, served_at })
    }

    pub fn invitation(&self) -> Result<Option<Invitation>> {
        Ok(self.store.get(&self.key)?.and_then(|bytes| net::decode(&bytes)))
    }

    pub fn check_interrupt(&self) -> Result<()> {
        self.config.interrupt.check(self.config.rank).map_err(|error| error.during("connect"))
    }

    /// Where a guest has looked for rank 0.
    pub fn place(&self) -> String {
        match (&self.config.meeting, master(self.config)) {
            (Meeting::Master, Ok((host, port))) if store::resolve(host, port).is_err() => {
                format!("at {host}, which does not resolve")
            }
            (Meeting::Master, Ok((host, port))) => format!("at {host} port {port}"),
            (meeting, _) => format!("{meeting:?}"),
        }
    }

    /// The address at which rank 0 takes in the others.
    pub fn host_address(&self) -> Result<IpAddr> {
        let Config { interface, master_addr, is_one_host, .. } = self.config;
        match (interface, self.served_at, master_addr) {
            (Some(interface), ..) => interface.address(self.served_at.is_some_and(|ip| ip.is_ipv6())),
            (_, Some(ip), _) if ip.is_loopback() || !is_one_host => Ok(ip),
            _ if *is_one_host => Ok(Ipv4Addr::LOCALHOST.into()),
            (.., Some(host)) => match open_master(self.config, (host, 0), &self.guard, self.deadline) {
                Ok(doors) => Ok(doors.last().map_or(Ipv4Addr::LOCALHOST.into(), |door| door.address().ip())),
                // With a store of its own, rank 0 may be on any host. The others reach it as they reach the master.
                Err(error) if error.kind() == crate::error::ErrorKind::Unavailable => {
                    store::resolve(host, 0)?.iter().find_map(|master| net::address_towards(master.ip())).ok_or(error)
                }
                Err(error) => Err(error),
            },
            _ => net::outward_address(),
        }
    }

    /// Listens on a port that the settings allow.
    pub fn open_door(&self, ip: IpAddr) -> Result<Door> {
        let ports = self.config.port_range.clone().unwrap_or(0..=0);
        // Ranks on one host would otherwise all try the same ports first.
        let mut turn = ports.clone().cycle().skip(net::nonce()? as usize % ports.len()).take(ports.len());
        let is_taken = |opened: &io::Result<Door>| opened.as_ref().is_err_and(is_port_taken);
        let opened = turn.find_map(|port| {
            Some(Door::open(SocketAddr::new(ip, port), self.guard.clone())).filter(|door| !is_taken(door))
        });
        let (first, last) = ports.into_inner();
        let opened = opened
            .ok_or_else(|| error!(Unavailable, "port_range = {first}-{last} has no free port on {ip}; widen it"))?;
        opened.map_err(|cause| error!(Backend, "cannot listen on {ip}: {cause}"))
    }
}

/// Listens on the first of the master's addresses that belongs to this host. The last door is the one for other hosts.
fn open_master(config: &Config, (host, port): (&str, u16), guard: &Guard, deadline: Instant) -> Result<Vec<Door>> {
    // A pod's own name appears only some time after it has started.
    let addresses = loop {
        match store::resolve(host, port) {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(200)),
            resolved => break resolved?,
        }
        config.interrupt.check(config.rank)?;
    };
    let open = |address: SocketAddr| match Door::open(address, guard.clone()) {
        Err(cause) if is_port_taken(&cause) => {
            Some(Err(error!(Unavailable, "cannot listen on {address}: {cause}; choose another MASTER_PORT")))
        }
        opened => opened.inspect_err(|cause| tracing::debug!("cannot listen on {address}: {cause}")).ok().map(Ok),
    };
    let foreign =
        || error!(Unavailable, "cannot listen on {host} port {port}: MASTER_ADDR must be an address of rank 0's host");
    let mut doors = vec![addresses.into_iter().find_map(open).ok_or_else(foreign)??];
    // Debian makes a host's own name mean 127.0.1.1 to itself, which is not what the other hosts will call.
    let is_own_name = host.parse::<IpAddr>().is_err() && !host.contains("localhost");
    if is_own_name && doors[0].address().ip().is_loopback() && !config.is_one_host {
        let ip = config.interface.as_ref().map_or_else(net::outward_address, |interface| interface.address(false))?;
        doors.extend((!ip.is_loopback()).then(|| open(SocketAddr::new(ip, port))).flatten().transpose()?);
    }
    Ok(doors)
}
