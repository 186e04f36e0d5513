//! A backend written outside anyccl, with the public API only. `docs/writing-a-backend.md` walks through it.
//!
//! It is named `spool`, and passes each message as a file in a folder that all ranks can see.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{env, fs};

use anyccl::{
    Backend, Call, Channel, Communicator, Config, DType, Error, ErrorKind, Fallback, Group, Io, ReduceOp, Result,
    Transfer, Waiter, Worker,
};
use tempfile::{NamedTempFile, TempDir};

pub struct SpoolBackend;

impl Backend for SpoolBackend {
    fn name(&self) -> &str {
        "spool"
    }

    fn settings(&self) -> &[&str] {
        &["folder", "sync"]
    }

    fn probe(&self, config: &Config) -> Result<String> {
        create_inbox(config).map(|inbox| format!("can create {}", inbox.path().display()))
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let sync = config.backend_setting("spool.sync")?.unwrap_or(false);
        let inbox = create_inbox(config)?;
        let addresses = group.exchange(inbox.path().to_string_lossy().as_bytes())?;
        let peers = addresses.iter().map(|address| Peer::new(&String::from_utf8_lossy(address))).collect();
        let spool = Spool { rank: group.rank(), inbox, peers, sync, unexpected: VecDeque::new() };
        let fallback = Fallback::new(&group, config);
        Ok(Box::new(SpoolCommunicator { group, fallback, spool: Arc::new(Mutex::new(spool)) }))
    }
}

/// Creates the folder in which this rank receives its messages.
fn create_inbox(config: &Config) -> Result<TempDir> {
    let folder: PathBuf = config.backend_setting("spool.folder")?.unwrap_or_else(env::temp_dir);
    TempDir::with_prefix_in("spool-", &folder).map_err(|cause| {
        Error::new(ErrorKind::Unavailable, format!("cannot write to {}: {cause}; set spool.folder", folder.display()))
    })
}

struct SpoolCommunicator {
    group: Group,
    fallback: Fallback,
    spool: Arc<Mutex<Spool>>,
}

impl Communicator for SpoolCommunicator {
    fn group(&self) -> &Group {
        &self.group
    }

    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        let Self { group, fallback, spool } = self;
        // SAFETY: the call and the group are those of this `execute`.
        unsafe { fallback.execute(group, call, |transfers, waiter| run_batch(spool, transfers, waiter)) }
    }

    fn channel(&mut self) -> Result<Box<dyn Channel>> {
        Ok(Box::new(SpoolChannel { spool: Arc::clone(&self.spool), posted: Vec::new() }))
    }
}

/// Completes all the transfers. A send never waits for its receiver, so making the sends first cannot deadlock.
fn run_batch(spool: &Mutex<Spool>, transfers: &mut [Transfer<'_>], waiter: &mut Waiter<'_>) -> Result<()> {
    let (sends, receives): (Vec<_>, Vec<_>) = transfers.iter_mut().partition(|transfer| transfer.outgoing().is_some());
    for transfer in sends.into_iter().chain(receives) {
        waiter.until(transfer.peer(), || {
            let mut spool = spool.lock().unwrap();
            spool.progress().and_then(|()| spool.try_complete(transfer)).transpose()
        })??;
    }
    Ok(())
}

struct SpoolChannel {
    spool: Arc<Mutex<Spool>>,
    /// The unfinished transfers and their ids, in the order in which they were posted.
    posted: Vec<(usize, Transfer<'static>)>,
}

// SAFETY: a buffer is touched only while its transfer is in `posted`, which it leaves when it is done or cancelled.
unsafe impl Channel for SpoolChannel {
    unsafe fn post(&mut self, _: &mut Waiter<'_>, id: usize, transfer: Transfer<'static>) -> Result<()> {
        self.posted.push((id, transfer));
        Ok(())
    }

    fn poll(&mut self, _: &mut Waiter<'_>, done: &mut dyn FnMut(usize, usize)) -> Result<bool> {
        let mut spool = self.spool.lock().unwrap();
        spool.progress()?;
        let count = self.posted.len();
        for (id, mut transfer) in std::mem::take(&mut self.posted) {
            match spool.try_complete(&mut transfer)? {
                Some(peer) => done(id, peer),
                None => self.posted.push((id, transfer)),
            }
        }
        Ok(self.posted.len() < count)
    }

    fn cancel(&mut self, id: usize) -> bool {
        let position = self.posted.iter().position(|(other, transfer)| *other == id && transfer.outgoing().is_none());
        position.map(|position| self.posted.remove(position)).is_some()
    }
}

/// The transport. A message is a file in its receiver's inbox, named after its sender and its sequence number.
struct Spool {
    rank: usize,
    inbox: TempDir,
    peers: Vec<Peer>,
    /// Whether each file is flushed to disk before its receiver can see it.
    sync: bool,
    /// The messages that have arrived and that no receive has matched yet, oldest first.
    unexpected: VecDeque<Message>,
}

struct Peer {
    inbox: PathBuf,
    sent: u64,
    received: u64,
}

impl Peer {
    fn new(inbox: &str) -> Self {
        Self { inbox: inbox.into(), sent: 0, received: 0 }
    }
}

struct Message {
    from: usize,
    key: u64,
    dtype: DType,
    data: Vec<u8>,
}

impl Spool {
    /// Sends, or receives if a matching message has arrived. Returns the peer if the transfer is complete.
    fn try_complete(&mut self, transfer: &mut Transfer<'_>) -> Result<Option<usize>> {
        let (peer, key) = (transfer.peer(), transfer.key());
        if let (Some(buf), Some(to)) = (transfer.outgoing(), peer) {
            return self.send(to, key, buf.dtype(), buf.as_bytes().expect("host memory")).map(|()| Some(to));
        }
        let is_sender = |from| peer.map_or(from != self.rank, |peer| from == peer);
        let position = self.unexpected.iter().position(|message| message.key == key && is_sender(message.from));
        let Some(message) = position.and_then(|position| self.unexpected.remove(position)) else { return Ok(None) };
        let buf = transfer.incoming().expect("a receive");
        let (sent, expected) = ((message.dtype, message.data.len() / message.dtype.size()), (buf.dtype(), buf.len()));
        if sent != expected {
            let text = format!("sent {}, count {}; expected {}, count {}", sent.0, sent.1, expected.0, expected.1);
            return Err(Error::new(ErrorKind::Mismatch, text).with_peer(message.from));
        }
        buf.into_bytes().expect("host memory").copy_from_slice(&message.data);
        transfer.set_source(message.from);
        Ok(Some(message.from))
    }

    /// Writes the message under a temporary name and then renames it, so that its receiver never sees a part of it.
    fn send(&mut self, to: usize, key: u64, dtype: DType, data: &[u8]) -> Result<()> {
        let peer = self.peers.get_mut(to).ok_or_else(|| Error::new(ErrorKind::Backend, "there is no such rank"))?;
        let path = peer.inbox.join(format!("{}-{}", self.rank, peer.sent));
        peer.sent += 1;
        let write = || {
            let mut file = NamedTempFile::new_in(&peer.inbox)?;
            writeln!(file, "{key} {dtype}")?;
            file.write_all(data)?;
            if self.sync {
                file.as_file().sync_data()?;
            }
            Ok(file.into_temp_path().persist(&path)?)
        };
        write().map_err(|cause| file_error(&path, cause).with_peer(to))
    }

    /// Moves the messages that have arrived from the inbox to `unexpected`, each sender's in the order they were sent.
    fn progress(&mut self) -> Result<()> {
        for (from, peer) in self.peers.iter_mut().enumerate() {
            loop {
                let path = self.inbox.path().join(format!("{from}-{}", peer.received));
                match take_message(&path, from) {
                    Ok(message) => self.unexpected.push_back(message),
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => break,
                    Err(cause) => return Err(file_error(&path, cause)),
                }
                peer.received += 1;
            }
        }
        Ok(())
    }
}

/// Reads and deletes a message's file, which has a line with the key and the type, and then the data.
fn take_message(path: &Path, from: usize) -> io::Result<Message> {
    let bytes = fs::read(path)?;
    fs::remove_file(path)?;
    let parse = || {
        let end = bytes.iter().position(|&byte| byte == b'\n')?;
        let (key, dtype) = str::from_utf8(&bytes[..end]).ok()?.split_once(' ')?;
        Some(Message { from, key: key.parse().ok()?, dtype: dtype.parse().ok()?, data: bytes[end + 1..].to_vec() })
    };
    parse().ok_or(io::ErrorKind::InvalidData.into())
}

fn file_error(path: &Path, cause: io::Error) -> Error {
    Error::new(ErrorKind::Backend, format!("cannot use {}: {cause}", path.display()))
}

/// Makes a collective, and then passes each rank's number to the next rank with posted transfers.
pub fn exercise(mut comm: Box<dyn Communicator>) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let mut count = [1u64];
    comm.all_reduce(Io::in_place(&mut count), ReduceOp::Sum)?;
    assert_eq!(count, [size as u64]);

    let worker = Worker::new(comm)?;
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (receive, send) = (worker.recv(vec![0u64], previous, 0), worker.send(vec![rank as u64], next, 0));
    assert_eq!(receive.wait()?, [previous as u64]);
    send.wait()?;
    Ok(())
}

fn main() -> Result<()> {
    anyccl::register(SpoolBackend)?;
    let comm = anyccl::connect(&Config::builder().backend("spool").build()?)?;
    println!("rank {} of {} is on {}", comm.rank(), comm.size(), comm.group().backend());
    exercise(comm)
}
