//! The passing of segments on systems where they have names. A process opens a segment by its name, so no descriptor is
//! sent.

use std::io;

pub(crate) use super::system::segment::Segment;

/// What was being attempted, for error messages.
pub(crate) const CREATE: &str = "create shared memory";
pub(crate) const PASS: &str = "open another rank's shared memory";

impl Segment {
    pub fn send_to(&self, _descriptor_socket: u128, _password: u128) -> io::Result<()> {
        Ok(())
    }
}

/// Stands in for the socket over which Linux passes a segment's descriptor.
pub(crate) struct DescriptorSocket;

impl DescriptorSocket {
    pub fn open(_name: u128) -> io::Result<Self> {
        Ok(Self)
    }

    /// Opens the segment by its name. The process that created it must still hold it.
    pub fn receive(&self, _password: u128, segment_name: u128) -> io::Result<Segment> {
        Segment::open(segment_name)
    }
}
