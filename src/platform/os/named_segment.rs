//! Where segments have names, a process opens one by itself, and there is nothing to post.

use std::io;

pub(crate) use super::system::segment::Segment;

/// The steps, as an error names them.
pub(crate) const CREATE: &str = "create shared memory";
pub(crate) const PASS: &str = "open another rank's shared memory";

impl Segment {
    pub fn post(&self, _descriptor_socket: u128, _password: u128) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct DescriptorSocket;

impl DescriptorSocket {
    pub fn open(_name: u128) -> io::Result<Self> {
        Ok(Self)
    }

    /// The segment's maker must still hold it.
    pub fn collect(&self, _password: u128, segment_name: u128) -> io::Result<Segment> {
        Segment::open(segment_name)
    }
}
