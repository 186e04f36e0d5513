//! The loops that touch every byte. The best instruction set is picked at run time, so a default build is fast.

mod copy;
mod isa;
mod number;
mod reduce;

pub(crate) use self::copy::{Stores, copy};
pub(crate) use self::reduce::{Reduction, Sources};

#[cfg(test)]
mod tests;
