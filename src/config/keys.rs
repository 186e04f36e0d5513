//! The settings by name, and what each makes of its text.

use super::{Config, MAX_RANKS, Secret, meeting, values};
use crate::error::{Result, require};
use crate::named::named_enum;

named_enum! {
    #[allow(clippy::enum_variant_names, reason = "each is the name of its setting")]
    pub(super) enum Key {
        Rank = "rank",
        WorldSize = "world_size",
        LocalRank = "local_rank",
        MasterAddr = "master_addr",
        MasterPort = "master_port",
        Rendezvous = "rendezvous",
        Interface = "interface",
        PortRange = "port_range",
        Secret = "secret",
        TrustNetwork = "trust_network",
        TlsCert = "tls_cert",
        TlsKey = "tls_key",
        TlsCa = "tls_ca",
        Backend = "backend",
        Network = "network",
        Device = "device",
        HostId = "host_id",
        Timeout = "timeout",
        HostTimeout = "host_timeout",
        ExactOrder = "exact_order",
        Tune = "tune",
        Algorithm = "algorithm",
        Radix = "radix",
        ShmMethod = "shm_method",
        CompareCalls = "compare_calls",
        TraceDir = "trace_dir",
        ProfileDir = "profile_dir",
        NcclLibrary = "nccl_library",
        RcclLibrary = "rccl_library",
        UcxLibrary = "ucx_library",
        CudaLibrary = "cuda_library",
        HipLibrary = "hip_library",
        NvrtcLibrary = "nvrtc_library",
    }
}

impl Key {
    pub fn apply(self, text: &str, config: &mut Config) -> Result<()> {
        let path = || values::path(text, config.home.as_deref());
        match self {
            Self::Rank => config.rank = values::number(text, 0..=MAX_RANKS - 1)?,
            Self::WorldSize => config.world_size = values::number(text, 1..=MAX_RANKS)?,
            Self::LocalRank => config.local_rank = Some(values::number(text, 0..=MAX_RANKS - 1)?),
            Self::MasterAddr => config.master_addr = Some(values::host(text)?),
            Self::MasterPort => config.master_port = Some(values::port(text)?),
            Self::Rendezvous => meeting::apply_url(text, config)?,
            Self::Interface => config.interface = Some(text.parse()?),
            Self::PortRange => config.port_range = Some(values::ports(text)?),
            Self::Secret => {
                require!(
                    (16..=1024).contains(&text.len()),
                    "expected 16 to 1024 bytes, as from `openssl rand -hex 32`"
                );
                config.secret = Some(Secret(text.into()));
            }
            Self::TrustNetwork => config.trust_network = values::switch(text)?,
            Self::TlsCert => config.tls[0] = Some(path()?),
            Self::TlsKey => config.tls[1] = Some(path()?),
            Self::TlsCa => config.tls[2] = Some(path()?),
            Self::Network => config.network = text.parse()?,
            Self::Radix => config.radix = values::number(text, 2..=64)?,
            Self::Backend => config.backend = values::name(text)?.to_ascii_lowercase(),
            Self::Device => config.device = text.parse()?,
            Self::HostId => config.host_id = Some(values::name(text)?),
            Self::Timeout => config.timeout = values::duration(text)?,
            Self::HostTimeout => config.host_timeout = values::duration(text)?,
            Self::ExactOrder => config.exact_order = values::switch(text)?,
            Self::Tune => config.tune = text.parse()?,
            Self::Algorithm => config.algorithm = text.parse()?,
            Self::ShmMethod => config.shm_method = text.parse()?,
            Self::CompareCalls => config.compare_calls = values::switch(text)?,
            Self::TraceDir => config.trace_dir = Some(path()?),
            Self::ProfileDir => config.profile_dir = Some(path()?),
            Self::NcclLibrary
            | Self::RcclLibrary
            | Self::UcxLibrary
            | Self::CudaLibrary
            | Self::HipLibrary
            | Self::NvrtcLibrary => drop(config.libraries.insert(self.name(), path()?)),
        }
        Ok(())
    }

    /// A value as a message may show it.
    pub fn show(self, text: &str) -> String {
        let is_hidden = self == Self::Secret
            || (self == Self::Rendezvous && (text.contains('@') || text.to_ascii_lowercase().contains("redis")));
        if is_hidden { format!("{:?}", Secret(String::new())) } else { format!("{text:?}") }
    }

    pub fn named(name: &str) -> Result<Self> {
        clean(name).parse::<Self>().map_err(|expected| expected.during(format_args!("unknown setting {name:?}")))
    }
}

pub(super) fn clean(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}
