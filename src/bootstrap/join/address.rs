//! Chooses the addresses and ports on which a rank listens while the job forms.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use super::WaitWarning;
use crate::bootstrap::config::{Config, Key};
use crate::bootstrap::net::{self, Authenticator, Interface, Listener};
use crate::bootstrap::store;
use crate::platform::os::socket;
use crate::types::error::{Result, error};

/// Whether a bind has failed because of its port. Windows denies the ports that it has reserved, as for Hyper-V.
fn is_port_taken(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied)
}

/// Whether an address refers to whichever host uses it, so that it is of no use to other hosts.
pub(super) fn is_host_local(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified()
}

/// This host's address on the `interface` setting's network.
pub(super) fn on_interface(config: &Config, interface: &Interface, prefers_v6: bool) -> Result<IpAddr> {
    interface.address(prefers_v6).map_err(|error| config.origins.name_file(&[Key::Interface], error))
}

/// Listens on a port that the settings allow.
pub(super) fn open_listener(config: &Config, ip: IpAddr, auth: &Authenticator) -> Result<Listener> {
    let ports = config.port_range.clone().unwrap_or(0..=0);
    // Ranks on one host would otherwise all try the same ports first.
    let mut turn = ports.clone().cycle().skip(net::nonce()? as usize % ports.len()).take(ports.len());
    let is_taken = |opened: &io::Result<Listener>| opened.as_ref().is_err_and(is_port_taken);
    let opened = turn.find_map(|port| {
        Some(Listener::open(SocketAddr::new(ip, port), auth.clone())).filter(|listener| !is_taken(listener))
    });
    let (first, last) = ports.into_inner();
    let opened = opened.ok_or_else(|| {
        let full = error!(Unavailable, "port_range = {first}-{last} has no free port on {ip}; widen it");
        config.origins.name_file(&[Key::PortRange], full)
    })?;
    opened
        .map_err(|cause| config.origins.name_file(&[Key::Interface], error!(Backend, "cannot listen on {ip}: {cause}")))
}

/// Resolves `host`, retrying until `deadline`. A Kubernetes pod's name appears only some time after it has started.
fn resolve_with_retries(config: &Config, host: &str, deadline: Instant) -> Result<Vec<IpAddr>> {
    let mut warning = WaitWarning::after(Duration::ZERO);
    loop {
        match store::resolve(host, 0) {
            Err(error) if Instant::now() < deadline => warning.warn_if_due(|| error.to_string()),
            resolved => return Ok(resolved?.iter().map(SocketAddr::ip).collect()),
        }
        thread::sleep(Duration::from_millis(200));
        config.interrupt.check(config.rank)?;
    }
}

/// `0.0.0.0` or `::`, for a root that does not know by which of its addresses the clients will reach it.
fn wildcard_address(master: &str) -> Result<IpAddr> {
    let is_v6 = master.parse::<Ipv6Addr>().is_ok() || net::outward_address()?.is_ipv6();
    Ok(if is_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() })
}

/// Listens on `address`. Returns `None` if the address is not this host's.
fn try_to_listen(address: SocketAddr, auth: &Authenticator) -> Option<Result<Listener>> {
    match Listener::open(address, auth.clone()) {
        Ok(listener) => Some(Ok(listener)),
        Err(cause) if is_port_taken(&cause) => {
            Some(Err(error!(Unavailable, "cannot listen on {address}: {cause}; choose another MASTER_PORT")))
        }
        Err(cause) if socket::is_exhaustion(&cause) => {
            Some(Err(error!(Backend, "cannot listen on {address}: {cause}")))
        }
        Err(cause) => {
            tracing::debug!("cannot listen on {address}: {cause}");
            None
        }
    }
}

/// Listens on the master port. The last listener is the one for other hosts.
pub(super) fn open_master(
    config: &Config,
    (host, port): (&str, u16),
    auth: &Authenticator,
    deadline: Instant,
) -> Result<Vec<Listener>> {
    let foreign =
        || error!(Unavailable, "cannot listen on {host} port {port}: MASTER_ADDR must be an address of rank 0's host");
    let open = |ips: &[IpAddr]| ips.iter().find_map(|&ip| try_to_listen(SocketAddr::new(ip, port), auth));
    let ips = resolve_with_retries(config, host, deadline)?;
    // Some launchers give `localhost` to the master's host only, and Debian resolves a host's own name to 127.0.1.1. In
    // both cases the other hosts connect to a different address.
    let has_other_name = host.parse::<IpAddr>().is_err() && ips.iter().any(IpAddr::is_loopback) && !config.is_one_host;
    let open_outward = || {
        let ip = config
            .interface
            .as_ref()
            .map_or_else(|| wildcard_address(host), |interface| on_interface(config, interface, false))?;
        open(&[ip]).ok_or_else(foreign)?
    };
    match &config.interface {
        None if has_other_name => Ok(vec![open_outward()?]),
        Some(interface) if has_other_name && !on_interface(config, interface, false)?.is_loopback() => {
            Ok(vec![open(&ips).ok_or_else(foreign)??, open_outward()?])
        }
        _ => match open(&ips) {
            None if !config.other_hosts.is_empty() => Ok(vec![open(&[wildcard_address(host)?]).ok_or_else(foreign)??]),
            opened => Ok(vec![opened.ok_or_else(foreign)??]),
        },
    }
}

/// The address on which the root accepts clients, which may be the wildcard. `served_at` is where the built-in store
/// listens, if it is in use.
pub(super) fn of_rank_0(config: &Config, served_at: Option<IpAddr>, deadline: Instant) -> Result<IpAddr> {
    let Config { interface, master_addr, is_one_host, .. } = config;
    let host = match (interface, served_at, master_addr) {
        (Some(interface), ..) => return on_interface(config, interface, served_at.is_some_and(|ip| ip.is_ipv6())),
        (_, Some(ip), _) if ip.is_loopback() || !is_one_host => return Ok(ip),
        _ if *is_one_host => return Ok(Ipv4Addr::LOCALHOST.into()),
        (.., None) => return net::outward_address(),
        (.., Some(host)) => host,
    };
    let ips = resolve_with_retries(config, host, deadline)?;
    if ips.iter().copied().any(is_host_local) {
        return wildcard_address(host);
    }
    // With any other store, the root may be on any host. The clients reach it over the network that `MASTER_ADDR` is
    // on.
    let own =
        ips.iter().find_map(|&ip| try_to_listen(SocketAddr::new(ip, 0), &Authenticator::default())).transpose()?;
    (own.map(|listener| listener.address().ip()).or_else(|| ips.into_iter().find_map(net::address_towards)))
        .ok_or_else(|| error!(Unavailable, "this host has no route to MASTER_ADDR, which is {host}"))
}
