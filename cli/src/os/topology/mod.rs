//! The cores, caches and NUMA nodes of a Linux machine, and which of them each pinned rank gets.
//!
//! `sysfs` describes each [`Cpu`], and `placement` shares them out among the ranks.

mod placement;
mod sysfs;
#[cfg(test)]
mod tests;

pub use self::placement::place;
pub use self::sysfs::read;

/// A hardware thread. Its core, cache and package are each named by their lowest CPU, because the kernel's ids for them
/// depend on the platform: those of cores repeat in every package, and those of packages may all be -1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cpu {
    number: usize,
    core: usize,
    last_level_cache: Option<usize>,
    package: Option<usize>,
    node: Option<usize>,
}
