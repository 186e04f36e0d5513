//! The built-in store: rank 0 serves it on the master port, one request to a connection. Only rank 0 writes.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{MemoryStore, Store};
use crate::error::{OrFail, Result, error};
use crate::net::{Channel, Door, Guard};
use crate::os::poll::{PollSet, Waker};
use crate::os::{process, socket};
use crate::sync::lock;

/// How long a listener may accept our requests without answering one before it is taken for another program.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

pub(crate) enum TcpStore {
    Server { served: Arc<Served>, thread: Option<JoinHandle<()>> },
    Client { host: String, port: u16, guard: Guard, deadline: Instant, ignored_since: Mutex<Option<Instant>> },
}

pub(crate) struct Served {
    values: MemoryStore,
    stop: AtomicBool,
    waker: Waker,
}

pub(crate) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let addresses = (host, port).to_socket_addrs();
    Ok(addresses.map_err(|cause| error!(Unavailable, "cannot resolve MASTER_ADDR {host:?}: {cause}"))?.collect())
}

impl TcpStore {
    pub fn serve(doors: Vec<Door>) -> Result<Self> {
        let waker = Waker::new().or_fail("start the store")?;
        let served = Arc::new(Served { values: MemoryStore::default(), stop: AtomicBool::new(false), waker });
        let shared = Arc::clone(&served);
        let thread = process::spawn_quiet("anyccl-store", move || shared.answer(doors)).or_fail("start the store")?;
        Ok(Self::Server { served, thread: Some(thread) })
    }

    pub fn client((host, port): (&str, u16), guard: Guard, deadline: Instant) -> Self {
        Self::Client { host: host.into(), port, guard, deadline, ignored_since: Mutex::new(None) }
    }
}

impl Served {
    fn answer(&self, mut doors: Vec<Door>) {
        let mut poll = PollSet::default();
        while !self.stop.load(Ordering::Acquire) {
            match doors.iter_mut().map(Door::admit::<String>).collect::<io::Result<Vec<_>>>() {
                Ok(requests) => {
                    for (key, mut channel) in requests.into_iter().flatten() {
                        channel.send(&self.values.get(&key).unwrap_or_default());
                    }
                }
                // Out of descriptors. The rendezvous beside us reports that; until then, do not spin.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
            poll.clear();
            self.waker.watch(&mut poll);
            let due = doors.iter().filter_map(|door| door.watch(&mut poll)).min();
            poll.wait(due);
        }
    }
}

enum Reply {
    Value(Option<Vec<u8>>),
    NobodyListens,
    Ignored,
    Junk,
    Denied(io::Error),
}

fn request(address: SocketAddr, guard: &Guard, key: &str, deadline: Instant) -> io::Result<Reply> {
    let mut channel = match Channel::dial(address, guard) {
        Ok(channel) => channel,
        Err(error) if socket::is_exhaustion(&error) => return Err(error),
        Err(_) => return Ok(Reply::NobodyListens),
    };
    channel.send(&key);
    // A moment past the deadline, so that the last attempt is a real one.
    let limit = deadline.clamp(Instant::now() + Duration::from_millis(50), Instant::now() + ANSWER_WITHIN);
    let connected_at_once = socket::is_connected(channel.stream());
    Ok(match channel.receive_by(Channel::STRANGER_LIMIT, limit) {
        Ok(Some(value)) => Reply::Value(value),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Reply::Denied(error),
        Err(error) if error.kind() == ErrorKind::InvalidData => Reply::Junk,
        Err(error) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof) => Reply::Ignored,
        _ if connected_at_once || socket::is_connected(channel.stream()) => Reply::Ignored,
        _ => Reply::NobodyListens,
    })
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        match self {
            Self::Server { served, .. } => served.values.set(key, value),
            Self::Client { .. } => Err(error!(Unsupported, "only rank 0 writes to the built-in store")),
        }
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let (host, port, guard, deadline, ignored_since) = match self {
            Self::Server { served, .. } => return served.values.get(key),
            Self::Client { host, port, guard, deadline, ignored_since } => {
                (host, *port, guard, *deadline, ignored_since)
            }
        };
        let mut ignored_since = lock(ignored_since);
        let since = ignored_since.take().unwrap_or_else(Instant::now);
        // The name may appear only once rank 0 has started.
        for address in resolve(host, port).unwrap_or_default() {
            match request(address, guard, key, deadline).or_fail(format_args!("connect to {address}"))? {
                Reply::Value(value) => return Ok(value),
                Reply::Denied(cause) => {
                    return Err(
                        error!(Mismatch by 0, "connect: rank 0 at {address} and this rank do not admit each other: {cause}"),
                    );
                }
                Reply::NobodyListens => {}
                // The store of a job that has just formed also hangs up like this, but only once.
                Reply::Ignored if since.elapsed() < ANSWER_WITHIN => *ignored_since = Some(since),
                Reply::Ignored | Reply::Junk => {
                    return Err(error!(
                        Unavailable,
                        "something listens on {address} but does not answer as rank 0 would; choose another MASTER_PORT"
                    ));
                }
            }
        }
        Ok(None)
    }
}

impl Drop for TcpStore {
    fn drop(&mut self) {
        if let Self::Server { served, thread } = self {
            served.stop.store(true, Ordering::Release);
            served.waker.wake();
            drop(thread.take().map(JoinHandle::join));
        }
    }
}
