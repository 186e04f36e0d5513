//! The names of the built-in settings, and how each one's text is parsed and shown.

use super::{Config, MAX_RANKS, Secret, rendezvous, values};
use crate::types::error::{Result, require};
use crate::types::names;

pub(super) const VARIABLE_PREFIX: &str = "ANYCCL_";
pub(super) const FILE_VARIABLE: &str = "ANYCCL_CONFIG";
/// The `ANYCCL_` variables that are not settings. The Python package reads the second before it loads the library.
pub(super) const RESERVED_VARIABLES: [&str; 2] = [FILE_VARIABLE, "ANYCCL_REPLACE_GLOO"];

/// A built-in setting.
#[allow(clippy::enum_variant_names, reason = "each is the name of its setting")]
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    strum::Display,
    strum::VariantArray,
    strum::VariantNames,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Key {
    Rank,
    WorldSize,
    LocalRank,
    Join,
    MasterAddr,
    MasterPort,
    Rendezvous,
    Interface,
    PortRange,
    Secret,
    TrustNetwork,
    TlsCert,
    TlsKey,
    TlsCa,
    Backend,
    Network,
    Device,
    HostId,
    Timeout,
    HostTimeout,
    ExactOrder,
    Tune,
    Algorithm,
    Radix,
    ShmMethod,
    CompareCalls,
    TraceDir,
    ProfileDir,
    NcclLibrary,
    RcclLibrary,
    UcxLibrary,
    CudaLibrary,
    HipLibrary,
    NvrtcLibrary,
}

impl Key {
    pub const TLS: [Self; 3] = [Self::TlsCert, Self::TlsKey, Self::TlsCa];
    /// The settings that say where to find rank 0.
    pub const RENDEZVOUS: [Self; 3] = [Self::Rendezvous, Self::MasterAddr, Self::MasterPort];
    /// The settings that can make a backend refuse to connect.
    pub const FOR_BACKENDS: [Self; 13] = [
        Self::Backend,
        Self::Network,
        Self::Device,
        Self::LocalRank,
        Self::HostId,
        Self::ExactOrder,
        Self::ShmMethod,
        Self::NcclLibrary,
        Self::RcclLibrary,
        Self::UcxLibrary,
        Self::CudaLibrary,
        Self::HipLibrary,
        Self::NvrtcLibrary,
    ];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        <Self as strum::VariantNames>::VARIANTS.iter().copied()
    }

    /// Parses `text` as this setting's value, and stores it in `config`.
    pub fn apply(self, text: &str, config: &mut Config) -> Result<()> {
        let path = || values::path(text, config.home.as_deref());
        match self {
            Self::Rank => config.rank = values::number(text, 0..=MAX_RANKS - 1)?,
            Self::WorldSize => config.world_size = values::number(text, 1..=MAX_RANKS)?,
            Self::LocalRank => config.local_rank = Some(values::number(text, 0..=MAX_RANKS - 1)?),
            Self::Join => config.join = values::switch(text)?,
            Self::MasterAddr => config.master_addr = Some(values::host(text)?),
            Self::MasterPort => config.master_port = Some(values::port(text)?),
            Self::Rendezvous => rendezvous::apply_url(text, config)?,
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
            Self::Network => config.network = names::parse(text)?,
            Self::Radix => config.radix = values::number(text, 2..=64)?,
            Self::Backend => config.backend = values::name(text)?.to_ascii_lowercase(),
            Self::Device => config.device = text.parse()?,
            Self::HostId => config.host_id = Some(values::name(text)?),
            Self::Timeout => config.timeout = values::duration(text)?,
            Self::HostTimeout => config.host_timeout = values::duration(text)?,
            Self::ExactOrder => config.exact_order = values::switch(text)?,
            Self::Tune => config.tune = names::parse(text)?,
            Self::Algorithm => config.algorithm = names::parse(text)?,
            Self::ShmMethod => config.shm_method = names::parse(text)?,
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

    /// Quotes a value for a message, or hides it if it may hold a secret.
    pub fn show(self, text: &str) -> String {
        let is_hidden = self == Self::Secret
            || (self == Self::Rendezvous && (text.contains('@') || text.to_ascii_lowercase().contains("redis")));
        if is_hidden { format!("{:?}", Secret(String::new())) } else { format!("{text:?}") }
    }

    pub fn named(name: &str) -> Result<Self> {
        names::parse(clean(name)).map_err(|expected| {
            expected.during(format_args!("unknown setting {name:?}")).noting("or BACKEND.NAME, for a backend's own")
        })
    }
}

/// Trims spaces, and the byte order mark that a value may bring from a file.
pub(super) fn clean(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}
