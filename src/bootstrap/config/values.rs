//! The values that settings take, and how each is read from text. An error here says only what was expected.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf, is_separator};
use std::str::FromStr;
use std::time::Duration;

use strum::VariantArray;

use crate::platform::os::files::HOME_VARIABLE;
use crate::types::device_kind::{DeviceKind, DeviceProperties};
use crate::types::error::{Error, Result, error, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Tune {
    Off,
    Safe,
    Full,
    /// Like `Safe`, but makes a different choice for every call. It is meant for tests.
    Restless,
}

/// A family of schedules. An operation that lacks the one asked for picks as under `Auto`.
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
pub(crate) enum Algorithm {
    Auto,
    Direct,
    TwoStep,
    RecursiveDoubling,
    HalvingDoubling,
    Bcube,
    Ring,
    ChunkedRing,
    Tree,
    Chain,
    Bruck,
    Pairwise,
}

/// What `hybrid` uses between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Network {
    Tcp,
    Ucx,
}

/// How `shm` moves large messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum ShmMethod {
    Auto,
    /// Copies through shared slots, with ordinary stores.
    Copy,
    /// Copies through shared slots, with stores that bypass the cache.
    Stream,
    /// Copies through pair buffers, which two ranks take turns to write.
    Swap,
    /// The receiver reads the sender's own buffer through the kernel.
    Read,
}

/// The accelerator that a rank uses, if any, with its index if one was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceSetting {
    pub kind: Option<DeviceKind>,
    pub index: Option<usize>,
}

impl DeviceSetting {
    pub const NONE: Self = Self { kind: None, index: None };

    pub fn require_feature(self) -> Result<()> {
        match self.kind.map(DeviceKind::properties).filter(|properties| !properties.is_compiled_in) {
            Some(DeviceProperties { name, .. }) => Err(error!(
                Unavailable,
                "device = {name} is not compiled in; build anyccl with the Cargo feature `{name}`"
            )),
            None => Ok(()),
        }
    }

    /// The setting's value without the index.
    pub fn name(self) -> &'static str {
        self.kind.map_or("none", |kind| kind.properties().name)
    }
}

impl FromStr for DeviceSetting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, index) = text.split_once(':').map_or((text, None), |(name, index)| (name, Some(index)));
        let (name, kinds) = (name.trim().to_ascii_lowercase(), DeviceKind::VARIANTS.iter().copied());
        let kind = kinds.clone().find(|kind| kind.properties().name == name);
        match (kind, index.map(|index| index.trim().parse()).transpose()) {
            (None, Ok(None)) if name == "none" => Ok(Self::NONE),
            (Some(_), Ok(index)) => Ok(Self { kind, index }),
            _ => {
                let forms: Vec<_> = kinds.map(|kind| format!("{0}, {0}:N", kind.properties().name)).collect();
                Err(error!(InvalidArgument, "expected one of none, {}", forms.join(", ")))
            }
        }
    }
}

pub(super) fn number(text: &str, range: RangeInclusive<usize>) -> Result<usize> {
    let found = text.parse().ok().filter(|number| range.contains(number));
    found.ok_or_else(|| error!(InvalidArgument, "expected a whole number from {} to {}", range.start(), range.end()))
}

pub(super) fn switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" | "on" | "yes" => Ok(true),
        "false" | "0" | "off" | "no" => Ok(false),
        _ => Err(error!(InvalidArgument, "expected one of true, false, 1, 0, on, off, yes, no")),
    }
}

pub(super) fn duration(text: &str) -> Result<Duration> {
    let found = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // The text is put in lower case, since humantime reads `10M` as ten months.
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    };
    let found = found.filter(|duration| !duration.is_zero());
    found.ok_or_else(|| error!(InvalidArgument, "expected a time above zero, such as 30 (seconds), 2.5s, 500ms or 10m"))
}

pub(super) fn name(text: &str) -> Result<String> {
    require!((1..=255).contains(&text.len()), "expected a name of 1 to 255 bytes");
    Ok(text.into())
}

pub(super) fn host(text: &str) -> Result<String> {
    name(text.trim_matches(['[', ']']))
}

pub(super) fn port(text: &str) -> Result<u16> {
    number(text, 1..=u16::MAX.into()).map(|port| port as u16)
}

pub(super) fn ports(text: &str) -> Result<RangeInclusive<u16>> {
    let ends = text.split_once('-').and_then(|(first, last)| Some(port(first.trim()).ok()?..=port(last.trim()).ok()?));
    ends.filter(|ports| !ports.is_empty())
        .ok_or_else(|| error!(InvalidArgument, "expected a first and a last port, such as 50000-50100"))
}

/// Reads a path, and expands a leading `~` or its equivalent. No shell expands what is in a file or in quotes, and a
/// folder that is named `~` is never what was meant.
pub(super) fn path(text: &str, home: Option<&Path>) -> Result<PathBuf> {
    require!(!text.is_empty(), "expected a path");
    let (first, rest) = text.split_once(is_separator).unwrap_or((text, ""));
    if ["~", "$HOME", "${HOME}", "%USERPROFILE%"].contains(&first) {
        let unknown =
            || error!(InvalidArgument, "the home folder is not known; set {HOME_VARIABLE}, or give a full path");
        return Ok(home.ok_or_else(unknown)?.join(rest.trim_start_matches(is_separator)));
    }
    require!(!first.starts_with(['~', '$', '%']), "expected a full path or ~/..., since {first} is not expanded");
    Ok(text.into())
}
