//! Which of this host's addresses to listen on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::str::FromStr;

use ipnet::IpNet;

use crate::types::error::{Error, OrFail, Result, error, require};

/// The value of the `interface` setting.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Interface {
    Named(String),
    Subnet(IpNet),
}

impl FromStr for Interface {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(subnet) = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)) {
            return Ok(Self::Subnet(subnet));
        }
        let is_name = (1..=255).contains(&text.len()) && !text.contains(['/', ',']);
        require!(is_name, "expected a name such as eth0, or a subnet such as 10.0.0.0/8 or fd00::/64");
        Ok(Self::Named(text.into()))
    }
}

/// This host's addresses with their interfaces' names. Link-local ones are left out, since they mean nothing to another
/// host without their scope.
fn addresses() -> Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs().or_fail("list the network interfaces")?.into_iter();
    Ok(all.filter(|found| !found.is_link_local()).map(|found| (found.name.clone(), found.ip())).collect())
}

impl Interface {
    /// This host's address on the interface. If it has both IPv4 and IPv6, `prefers_v6` chooses.
    pub fn address(&self, prefers_v6: bool) -> Result<IpAddr> {
        let (all, is_meant) = (addresses()?, |(name, ip): &&(String, IpAddr)| match self {
            Self::Named(wanted) => name == wanted,
            Self::Subnet(subnet) => subnet.contains(ip),
        });
        all.iter().filter(is_meant).map(|found| found.1).min_by_key(|ip| ip.is_ipv6() != prefers_v6).ok_or_else(|| {
            let choices: Vec<_> = all.iter().map(|(name, ip)| format!("{name} has {ip}")).collect();
            let wanted = match self {
                Self::Named(name) => name.clone(),
                Self::Subnet(subnet) => subnet.to_string(),
            };
            error!(Unavailable, "interface = {wanted} has no address on this host, where {}", choices.join(", "))
        })
    }
}

/// The address at which this host can connect to its own listener. Not every system can connect to the wildcard.
pub(crate) fn callable(listener: SocketAddr) -> SocketAddr {
    match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
        _ => listener,
    }
}

/// The address that packets for `far` would come from.
pub(crate) fn address_towards(far: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = if far.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a datagram socket only looks the route up.
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((far, 9)).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

/// The address of the default route, or else any that another host might reach.
pub(crate) fn outward_address() -> Result<IpAddr> {
    // These two addresses are reserved for documentation, so only the default route leads to them.
    let routed =
        address_towards([192, 0, 2, 1].into()).or_else(|| address_towards([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into()));
    let any = addresses()?.into_iter().map(|found| found.1).min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()));
    Ok(routed.or(any).unwrap_or(Ipv4Addr::LOCALHOST.into()))
}
