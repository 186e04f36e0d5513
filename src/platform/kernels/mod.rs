//! The loops on the host that touch every byte: [`copy()`], [`Reduction`], and for compressed calls [`Codec`].
//! [`Stores`] says how the first two write their result.
//!
//! The best instruction set is picked at run time, in `isa`, so a default build is fast. The choices that depend on the
//! processor's family are in `processor`.

mod codec;
mod copy;
mod isa;
mod number;
mod packed;
mod processor;
#[cfg(test)]
pub(crate) mod reads;
mod reduce;

pub(crate) use self::codec::{Codec, Strided, Sum, Target};
pub(crate) use self::copy::{Stores, copy};
#[cfg(feature = "shm")]
pub(crate) use self::isa::prefetch_for_write;
#[cfg(feature = "shm")]
pub(crate) use self::processor::Preferences;
pub(crate) use self::reduce::{Reduction, Sources, Terms};

#[cfg(test)]
mod tests;
