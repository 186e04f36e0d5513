//! Anonymous shared memory. It has no name anywhere, so it is gone when the last process that holds it is.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    SocketAddrUnix,
};

/// Zeroed memory that can be handed to other processes.
pub(crate) struct Segment(OwnedFd);

impl Segment {
    pub fn create(bytes: usize) -> io::Result<Self> {
        let file = rustix::fs::memfd_create("anyccl", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, bytes as u64)?;
        // Nobody can then cut it short under a mapping, which would be a bus error.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    pub fn map(&self, bytes: usize) -> io::Result<MmapRaw> {
        if rustix::fs::fstat(&self.0)?.st_size as u64 != bytes as u64 {
            return Err(io::Error::other("the segment has the wrong size"));
        }
        let memory = MmapOptions::new().len(bytes).map_raw(&self.0)?;
        // A forked child would keep it alive after the job.
        memory.advise(Advice::DontFork)?;
        Ok(memory)
    }

    /// Leaves the segment in the named letterbox, without waiting for its owner.
    pub fn post(&self, name: u128, password: u128) -> io::Result<()> {
        // A socket for each, because uncollected datagrams count against their sender's buffer.
        let socket = UnixDatagram::unbound()?;
        let files = [self.0.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachment = SendAncillaryBuffer::new(&mut space);
        attachment.push(SendAncillaryMessage::ScmRights(&files));
        let address = SocketAddrUnix::new_abstract_name(socket_name(name).as_bytes())?;
        let password = password.to_le_bytes();
        rustix::net::sendmsg_addr(&socket, &address, &[IoSlice::new(&password)], &mut attachment, SendFlags::DONTWAIT)?;
        Ok(())
    }
}

/// Where a process receives a segment. Any local user can see the name, so a password tells ours from theirs.
pub(crate) struct Letterbox(UnixDatagram);

impl Letterbox {
    pub fn open(name: u128) -> io::Result<Self> {
        Ok(Self(UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(socket_name(name))?)?))
    }

    /// Takes the segment that was already posted with this password.
    pub fn collect(&self, password: u128) -> io::Result<Segment> {
        loop {
            let mut given = [0; 16];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut attachment = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut given)], &mut attachment, flags)?;
            if given == password.to_le_bytes()
                && let Some(RecvAncillaryMessage::ScmRights(mut files)) = attachment.drain().next()
                && let Some(file) = files.next()
            {
                return Ok(Segment(file));
            }
        }
    }
}

fn socket_name(name: u128) -> String {
    format!("anyccl-{name:032x}")
}
