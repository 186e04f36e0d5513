//! The loops that touch every byte. The best instruction set is picked at run time, so a default build is fast.

mod copy;
mod isa;
mod number;
mod processor;
mod reduce;

pub(crate) use self::copy::{Stores, copy};
#[cfg(feature = "shm")]
pub(crate) use self::isa::prefetch_for_write;
#[cfg(feature = "shm")]
pub(crate) use self::processor::Preferences;
pub(crate) use self::reduce::{Reduction, Sources, Terms};

#[cfg(test)]
mod tests;
