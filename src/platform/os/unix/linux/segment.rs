//! Anonymous shared memory. It has no name anywhere, so it is gone when the last process that holds it is.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::platform::os::mapping::Mapping;

/// What was being attempted, for error messages.
pub(crate) const CREATE: &str = "create shared memory (memfd_create)";
pub(crate) const PASS: &str = "pass shared memory over a Unix socket";

/// Zeroed memory that can be handed to other processes.
pub(crate) struct Segment(OwnedFd);

impl Segment {
    pub fn create(bytes: usize, _name: u128) -> io::Result<Self> {
        let file = rustix::fs::memfd_create("anyccl", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, bytes as u64)?;
        // Nobody can then cut it short under a mapping, which would be a bus error.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    pub fn map(&self, bytes: usize, inherited: Range<usize>) -> io::Result<Mapping> {
        Mapping::new(&self.0, bytes, inherited)
    }

    /// Sends the segment's descriptor to the named socket, without waiting for it to be received. The socket's owner
    /// has to be this user.
    pub fn send_to(&self, name: u128, password: u128) -> io::Result<()> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(socket_name(name).as_bytes())?)?;
        if !is_own_user(&socket) {
            return Err(io::Error::other("a rank belongs to another user"));
        }
        let files = [self.0.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachment = SendAncillaryBuffer::new(&mut space);
        attachment.push(SendAncillaryMessage::ScmRights(&files));
        let password = password.to_le_bytes();
        rustix::net::sendmsg(&socket, &[IoSlice::new(&password)], &mut attachment, SendFlags::NOSIGNAL)?;
        Ok(())
    }
}

/// The Unix socket on which a process receives a segment's descriptor. Any local user can see its name, so a sender has
/// to give a password.
pub(crate) struct DescriptorSocket(UnixListener);

impl DescriptorSocket {
    pub fn open(name: u128) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(socket_name(name))?)?;
        listener.set_nonblocking(true).map(|()| Self(listener))
    }

    /// Receives the segment that has already been sent with this password. Other connections are dropped.
    pub fn receive(&self, password: u128, _segment_name: u128) -> io::Result<Segment> {
        loop {
            let (mut given, (caller, _)) = ([0; 16], self.0.accept()?);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut attachment = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            if is_own_user(&caller)
                && rustix::net::recvmsg(&caller, &mut [IoSliceMut::new(&mut given)], &mut attachment, flags).is_ok()
                && given == password.to_le_bytes()
            {
                let file = attachment.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                    _ => None,
                });
                // If this process has no free descriptor, the kernel drops the one that was sent and delivers the rest.
                return file.map(Segment).ok_or_else(|| rustix::io::Errno::MFILE.into());
            }
        }
    }
}

fn is_own_user(socket: &impl AsRawFd) -> bool {
    super::peer_of(socket.as_raw_fd()).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

fn socket_name(name: u128) -> String {
    format!("anyccl-{name:032x}")
}
