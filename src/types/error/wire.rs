//! For `#[serde(with)]`. The public types do not implement serde's traits, which would make the encoding a promise.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Arc, Details, Error, ErrorKind};

/// Trace files have these names.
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

/// An error where there is no field to put the attribute on.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sent(#[serde(with = "self")] pub Error);

pub(crate) fn serialize<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
    error.0.as_ref().serialize(serializer)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
    Details::deserialize(deserializer).map(|details| Error(Arc::new(details)))
}
