//! The built-in store: rank 0 serves it on the master port, one request to a connection. Only rank 0 writes.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{MemoryStore, Store};
use crate::bootstrap::net::{self, Authenticator, FramedStream, Listener};
use crate::platform::os::poll::{PollSet, Waker};
use crate::platform::os::{process, socket};
use crate::platform::sync::lock;
use crate::types::error::{OrFail, Result, error};

/// How long one request waits for its answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// A listener that accepts requests and answers none is taken for another program after [`ANSWER_WITHIN`], plus this for
/// each rank. All ranks ask rank 0 at once, so in a large job on busy hosts it may take many seconds to get to one.
const PATIENCE_PER_RANK: Duration = Duration::from_millis(100);

/// The time limit for a host on which rank 0 may or may not be, so that one behind a firewall does not hold up the
/// search.
const GUESS_WITHIN: Duration = Duration::from_secs(1);

pub(crate) struct TcpServer {
    state: Arc<ServerState>,
    thread: Option<JoinHandle<()>>,
}

pub(crate) struct TcpClient {
    host: String,
    port: u16,
    auth: Authenticator,
    deadline: Instant,
    /// How long the master's address may ignore requests.
    patience: Duration,
    search: Mutex<Search>,
}

/// The state of a client's search for the host that serves the store.
struct Search {
    /// Since when something at the master's address has taken requests without answering.
    ignored_since: Option<Instant>,
    /// Other hosts at which rank 0 may be, each with its addresses once they are known. One is tried at each request.
    others: VecDeque<(String, Vec<SocketAddr>)>,
    answered_at: Option<IpAddr>,
}

struct ServerState {
    values: MemoryStore,
    stop: AtomicBool,
    waker: Waker,
}

pub(crate) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let addresses = (host, port).to_socket_addrs();
    Ok(addresses.map_err(|cause| error!(Unavailable, "cannot resolve MASTER_ADDR {host:?}: {cause}"))?.collect())
}

impl TcpServer {
    pub fn start(listeners: Vec<Listener>) -> Result<Self> {
        let waker = Waker::new().or_fail("start the store")?;
        let state = Arc::new(ServerState { values: MemoryStore::default(), stop: AtomicBool::new(false), waker });
        let shared = Arc::clone(&state);
        let thread = process::spawn_without_signals("anyccl-store", move || shared.answer(listeners))
            .or_fail("start the store")?;
        Ok(Self { state, thread: Some(thread) })
    }
}

impl Store for TcpServer {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.state.values.set(key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.state.values.get(key)
    }
}

impl Drop for TcpServer {
    fn drop(&mut self) {
        self.state.stop.store(true, Ordering::Release);
        self.state.waker.wake();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl ServerState {
    fn answer(&self, mut listeners: Vec<Listener>) {
        let mut poll = PollSet::default();
        while !self.stop.load(Ordering::Acquire) {
            match listeners.iter_mut().map(Listener::admit::<String>).collect::<io::Result<Vec<_>>>() {
                Ok(requests) => {
                    for (key, mut stream) in requests.into_iter().flatten() {
                        stream.send(&self.values.get(&key).unwrap_or_default());
                    }
                }
                // The process is out of descriptors. The root's own listener reports that; until then, do not spin.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
            poll.clear();
            self.waker.watch(&mut poll);
            let due = listeners.iter().filter_map(|listener| listener.watch(&mut poll)).min();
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

fn request(address: SocketAddr, auth: &Authenticator, key: &str, deadline: Instant) -> io::Result<Reply> {
    let mut stream = match FramedStream::dial(net::callable(address), auth) {
        Ok(stream) => stream,
        Err(error) if socket::is_exhaustion(&error) => return Err(error),
        Err(_) => return Ok(Reply::NobodyListens),
    };
    stream.send(&key);
    // The limit may be a moment past the deadline, so that the last attempt has time to succeed.
    let limit = deadline.clamp(Instant::now() + Duration::from_millis(50), Instant::now() + ANSWER_WITHIN);
    let connected_at_once = socket::is_connected(stream.stream());
    Ok(match stream.receive_by(FramedStream::UNTRUSTED_LIMIT, limit) {
        Ok(Some(value)) => Reply::Value(value),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Reply::Denied(error),
        Err(error) if error.kind() == ErrorKind::InvalidData => Reply::Junk,
        Err(error) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof) => Reply::Ignored,
        _ if connected_at_once || socket::is_connected(stream.stream()) => Reply::Ignored,
        _ => Reply::NobodyListens,
    })
}

impl TcpClient {
    pub fn new(
        (host, port): (&str, u16),
        other_hosts: &[String],
        auth: Authenticator,
        deadline: Instant,
        ranks: usize,
    ) -> Self {
        let others = other_hosts.iter().map(|host| (host.clone(), Vec::new())).collect();
        let search = Mutex::new(Search { ignored_since: None, others, answered_at: None });
        let patience = ANSWER_WITHIN + PATIENCE_PER_RANK * ranks as u32;
        Self { host: host.into(), port, auth, deadline, patience, search }
    }

    /// The address at which rank 0 last answered.
    pub fn answered_at(&self) -> Option<IpAddr> {
        lock(&self.search).answered_at
    }

    fn ask(&self, address: SocketAddr, key: &str, deadline: Instant) -> Result<Reply> {
        match request(address, &self.auth, key, deadline).or_fail(format_args!("connect to {address}"))? {
            Reply::Denied(cause) => Err(
                error!(Mismatch by 0, "connect: rank 0 at {address} and this rank do not admit each other: {cause}"),
            ),
            reply => Ok(reply),
        }
    }

    fn ask_master(&self, key: &str, search: &mut Search) -> Result<Option<RootReply>> {
        let since = search.ignored_since.take().unwrap_or_else(Instant::now);
        // The name may appear only once rank 0 has started.
        for address in resolve(&self.host, self.port).unwrap_or_default() {
            match self.ask(address, key, self.deadline)? {
                Reply::Value(value) => return Ok(Some((address.ip(), value))),
                // The store of a job that has just formed also hangs up without answering, but only once.
                Reply::Ignored if since.elapsed() < self.patience => search.ignored_since = Some(since),
                Reply::Ignored | Reply::Junk => {
                    return Err(error!(
                        Unavailable,
                        "something listens on {address} but does not answer as rank 0 would; choose another MASTER_PORT"
                    ));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Asks the next of the other hosts. A host that answers is asked again the next time.
    fn ask_another(&self, key: &str, search: &mut Search) -> Result<Option<RootReply>> {
        let Some((host, addresses)) = search.others.front_mut() else { return Ok(None) };
        if addresses.is_empty() {
            *addresses = resolve(host, self.port).unwrap_or_default();
        }
        for &address in &*addresses {
            if let Reply::Value(value) = self.ask(address, key, self.deadline.min(Instant::now() + GUESS_WITHIN))? {
                return Ok(Some((address.ip(), value)));
            }
        }
        search.others.rotate_left(1);
        Ok(None)
    }
}

/// The address at which rank 0 has answered, and the value that it gave.
type RootReply = (IpAddr, Option<Vec<u8>>);

impl Store for TcpClient {
    fn set(&self, _: &str, _: &[u8]) -> Result<()> {
        Err(error!(Unsupported, "only rank 0 writes to the built-in store"))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut search = lock(&self.search);
        let found = match self.ask_master(key, &mut search)? {
            None => self.ask_another(key, &mut search)?,
            found => found,
        };
        search.answered_at = found.as_ref().map(|(ip, _)| *ip);
        Ok(found.and_then(|(_, value)| value))
    }
}
