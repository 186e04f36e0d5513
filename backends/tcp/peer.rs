//! A stream of bytes to and from one peer. It has one connection, and more where one cannot fill a long path.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::time::Duration;

use super::stripes::{Position, Stripe};
use crate::bootstrap::net::Connection;
use crate::group::control::LINKS_PER_LANE;
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket::{self, SendState};

/// A connection cannot have more under way than its send buffer holds, which Linux limits to 4 MiB by default.
const SEND_BUFFER: f64 = (4 << 20) as f64;
/// A stream gets connections for this many times the bytes that it has under way, so that its rate can keep growing.
const HEADROOM: f64 = 3.0;
/// With a shorter round trip, one connection is limited by its core and not by its buffer.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(1);
const SHORTEST_STRIPE: usize = 32 << 10;
const LONGEST_STRIPE: usize = 512 << 10;

enum Link {
    Unopened,
    /// The control thread is dialling. The peer may have accepted the link, written and left, all before we hear so.
    Opening,
    Open(Connection),
    Closed(ErrorKind),
}

impl Link {
    fn connection(&self) -> Option<&Connection> {
        if let Self::Open(connection) = self { Some(connection) } else { None }
    }
}

/// A peer's connections. The first carries the start of the stream, and a peer may refuse the others.
struct Links {
    first: Link,
    /// This is empty until one of them is used.
    others: Vec<Link>,
}

impl Links {
    #[inline]
    fn get(&self, index: usize) -> &Link {
        index.checked_sub(1).map_or(&self.first, |other| self.others.get(other).unwrap_or(&Link::Unopened))
    }

    #[inline]
    fn get_mut(&mut self, index: usize) -> &mut Link {
        let Some(other) = index.checked_sub(1) else { return &mut self.first };
        self.others.resize_with(usize::from(LINKS_PER_LANE) - 1, || Link::Unopened);
        &mut self.others[other]
    }

    fn open(&self) -> impl Iterator<Item = (usize, &Connection)> {
        (0..=self.others.len()).filter_map(|index| Some((index, self.get(index).connection()?)))
    }

    /// Has the control thread open a link through `dial`, unless that has been done.
    fn request(&mut self, index: usize, dial: impl Fn(u8)) {
        if let link @ Link::Unopened = self.get_mut(index) {
            dial(index as u8);
            *link = Link::Opening;
        }
    }
}

pub(super) struct Peer {
    links: Links,
    outgoing: Position,
    incoming: Position,
    /// How many connections the outgoing stream has ever needed at once.
    width: usize,
}

fn zero_if_not_ready(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

impl Peer {
    pub fn new() -> Self {
        let links = Links { first: Link::Unopened, others: Vec::new() };
        Self { links, outgoing: Position::default(), incoming: Position::default(), width: 1 }
    }

    /// Takes over a link that has opened, or with `None` notes that it never will.
    pub fn adopt(&mut self, index: u8, connection: Option<Connection>) {
        if let Some(stream) = connection.as_ref().map(Connection::socket) {
            socket::tune_for_data(stream);
            // The kernel would enlarge the buffer only as we read. While we wait for another connection, the sender
            // would find this one's window full, and its congestion control would take that for the path's limit.
            if socket::send_state(stream).round_trip >= LONG_ROUND_TRIP {
                socket::widen_receive_buffer(stream, 2 * SEND_BUFFER as usize);
            }
        }
        *self.links.get_mut(index.into()) = connection.map_or(Link::Closed(ErrorKind::ConnectionRefused), Link::Open);
    }

    /// Returns the bytes written, which may be none. `dial` has to start opening the link with the given index. `poll`
    /// is only working memory.
    #[inline]
    pub fn write(&mut self, pieces: &[IoSlice<'_>], poll: &mut PollSet, dial: impl Fn(u8)) -> io::Result<usize> {
        if self.outgoing.needs_stripe() {
            let Some(stripe) = self.next_stripe(poll, &dial) else {
                return Ok(0);
            };
            self.outgoing.choose(stripe);
        }
        self.outgoing.write(pieces, |index, pieces| match self.links.get_mut(index) {
            Link::Open(connection) => zero_if_not_ready(connection.write(pieces)),
            Link::Closed(kind) => Err((*kind).into()),
            Link::Unopened | Link::Opening => {
                self.links.request(index, &dial);
                Ok(0)
            }
        })
    }

    fn for_writing(&self) -> impl Iterator<Item = (usize, &Connection)> {
        self.links.open().take_while(|&(index, _)| index < self.width)
    }

    /// Chooses the connection and the length of the next stripe. Returns `None` while no connection has room.
    #[inline(never)]
    fn next_stripe(&mut self, poll: &mut PollSet, dial: impl Fn(u8)) -> Option<Stripe> {
        let mut states = [SendState::default(); LINKS_PER_LANE as usize];
        self.links.open().for_each(|(index, connection)| states[index] = socket::send_state(connection.socket()));
        if states[0].round_trip < LONG_ROUND_TRIP {
            return Some(Stripe { connection: 0, len: u32::MAX });
        }
        let busy = states.iter().filter(|state| state.queued > 0);
        let under_way = busy.map(|state| state.rate as f64).sum::<f64>() * states[0].round_trip.as_secs_f64();
        self.width = ((HEADROOM * under_way / SEND_BUFFER).ceil() as usize).clamp(self.width, states.len());
        (1..self.width).for_each(|index| self.links.request(index, &dial));
        if self.width == 1 {
            return Some(Stripe { connection: 0, len: LONGEST_STRIPE as u32 });
        }

        poll.clear();
        self.for_writing().for_each(|(_, connection)| _ = poll.add(connection.socket(), false, true));
        poll.wait(Some(Duration::ZERO));
        let ready = self.for_writing().enumerate().filter(|&(position, _)| poll.is_ready(position));
        // The reader takes the stripes in order, so it would stand still behind a long queue on a connection that has
        // just been opened or has lost packets. The stripe goes to the connection that will deliver it soonest.
        let window = |index: usize| states[index].window.max(SHORTEST_STRIPE);
        let round_trips = |index: &usize| states[*index].queued as f64 / window(*index) as f64;
        let index =
            ready.map(|(_, (index, _))| index).min_by(|one, other| round_trips(one).total_cmp(&round_trips(other)))?;
        let len = (window(index) / 2).clamp(SHORTEST_STRIPE, LONGEST_STRIPE);
        Some(Stripe { connection: index as u8, len: (len - len % SHORTEST_STRIPE) as u32 })
    }

    /// Returns the bytes read, which may be none. `pieces` must have room for some.
    #[inline]
    pub fn read(&mut self, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.incoming.read(pieces, |index, pieces| {
            let link = self.links.get_mut(index);
            let read = match link {
                Link::Open(connection) => connection.read(pieces),
                Link::Closed(kind) => return Err((*kind).into()),
                Link::Unopened | Link::Opening => return Ok(0),
            };
            let read =
                if matches!(read, Ok(0)) { Err(ErrorKind::UnexpectedEof.into()) } else { zero_if_not_ready(read) };
            read.inspect_err(|error| *link = Link::Closed(error.kind()))
        })
    }

    pub fn may_bring_more(&self) -> bool {
        match self.links.get(self.incoming.connection()) {
            Link::Open(_) | Link::Opening => true,
            // A marker names only a link that has opened at the other end, so the control thread is about to hand it over.
            Link::Unopened => self.incoming.connection() > 0,
            Link::Closed(_) => false,
        }
    }

    /// Adds the sockets that a write, or else a read, is waiting for. Returns false if it is waiting for a link to open.
    pub fn watch(&self, poll: &mut PollSet, writes: bool) -> bool {
        if writes && self.outgoing.needs_stripe() {
            return self.for_writing().map(|(_, connection)| connection.watch(poll, false, true)).count() > 0;
        }
        let position = if writes { &self.outgoing } else { &self.incoming };
        self.links.get(position.connection()).connection().map(|link| link.watch(poll, !writes, writes)).is_some()
    }
}
