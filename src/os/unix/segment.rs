//! Anonymous shared memory. It has no name anywhere, so it is gone when the last process that holds it is.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType,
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

    /// Leaves the segment in the named letterbox, without waiting for its owner, who has to be this user.
    pub fn post(&self, name: u128, password: u128) -> io::Result<()> {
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

/// Where a process receives a segment. Any local user can see the name, so a password tells ours from theirs.
pub(crate) struct Letterbox(UnixListener);

impl Letterbox {
    pub fn open(name: u128) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(socket_name(name))?)?;
        listener.set_nonblocking(true).map(|()| Self(listener))
    }

    /// Takes the segment that was already posted with this password.
    pub fn collect(&self, password: u128) -> io::Result<Segment> {
        loop {
            let (mut given, (caller, _)) = ([0; 16], self.0.accept()?);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut attachment = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            if is_own_user(&caller)
                && rustix::net::recvmsg(&caller, &mut [IoSliceMut::new(&mut given)], &mut attachment, flags).is_ok()
                && given == password.to_le_bytes()
                && let Some(RecvAncillaryMessage::ScmRights(mut files)) = attachment.drain().next()
                && let Some(file) = files.next()
            {
                return Ok(Segment(file));
            }
        }
    }
}

fn is_own_user(socket: &impl AsRawFd) -> bool {
    super::process::peer_of(socket.as_raw_fd()).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

fn socket_name(name: u128) -> String {
    format!("anyccl-{name:032x}")
}

/// Takes the page faults of a range at once. Linux before 5.14 leaves them for later.
pub(crate) fn fault_in(memory: &memmap2::MmapRaw, offset: usize, bytes: usize, writes: bool) {
    let advice = if writes { memmap2::Advice::PopulateWrite } else { memmap2::Advice::PopulateRead };
    let _ = memory.advise_range(advice, offset, bytes);
}
