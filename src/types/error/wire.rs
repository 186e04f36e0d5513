//! Serialises errors, for use with `#[serde(with)]`. The public types do not implement serde's traits, since that would
//! make the encoding part of the API.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Arc, Details, Error, ErrorKind};

/// The serialised form of [`ErrorKind`]. Trace files contain these names, so they must not change.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
pub(crate) enum Kind {
    InvalidArgument,
    Unsupported,
    Unavailable,
    Mismatch,
    Timeout,
    PeerLost,
    Aborted,
    Backend,
}

/// A serialisable wrapper of an error, for places that have no field to put `#[serde(with)]` on.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sent(#[serde(with = "self")] pub Error);

pub(crate) fn serialize<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
    error.0.as_ref().serialize(serializer)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
    Details::deserialize(deserializer).map(|details| Error(Arc::new(details)))
}
