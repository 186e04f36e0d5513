//! The mailbox's wire on `tcp`. Lengths are not known ahead, so small reads go through a buffer to save system calls.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::task::Waker;
use std::time::Duration;

use super::lane::Lane;
use crate::group::context::Context;
use crate::group::control::Awaited;
use crate::p2p::mailbox::{Peers, Wire};
use crate::platform::os::socket::LONGEST_PIECE;
use crate::types::error::Result;

const BUFFER: usize = 2048;

struct ReadAhead {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

pub(crate) struct Streams {
    lane: Lane,
    ahead: Vec<ReadAhead>,
    /// A short frame and its body are copied together here, which is cheaper than a vectored write.
    joined: Vec<u8>,
}

impl Streams {
    pub(super) fn new(lane: Lane) -> Self {
        let ahead = (0..lane.ranks()).map(|_| ReadAhead { bytes: vec![0; BUFFER], unread: 0..0 }).collect();
        Self { lane, ahead, joined: Vec::with_capacity(BUFFER) }
    }
}

impl Wire for Streams {
    const EAGER_LIMIT: usize = 256 << 10;
    const POLL_COST: u32 = super::POLL_COST;

    fn write(&mut self, context: &Context, peer: usize, head: &[u8], body: &[u8], _: usize) -> Result<usize> {
        self.lane.refresh(context);
        if head.len() + body.len() > BUFFER {
            let body = &body[..body.len().min(LONGEST_PIECE)];
            return self.lane.write(context, peer, &[IoSlice::new(head), IoSlice::new(body)]);
        }
        self.joined.clear();
        self.joined.extend_from_slice(head);
        self.joined.extend_from_slice(body);
        self.lane.write(context, peer, &[IoSlice::new(&self.joined)])
    }

    fn senders(&mut self, context: &Context, expected: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        self.lane.refresh(context);
        found.extend(expected);
        Ok(())
    }

    fn read(&mut self, peer: usize, into: &mut [u8], _: usize) -> io::Result<usize> {
        let ReadAhead { bytes, unread } = &mut self.ahead[peer];
        if Range::is_empty(unread) {
            if into.len() >= BUFFER {
                let len = into.len().min(LONGEST_PIECE);
                return self.lane.read(peer, &mut [IoSliceMut::new(&mut into[..len])]);
            }
            *unread = 0..self.lane.read(peer, &mut [IoSliceMut::new(bytes)])?;
        }
        let count = into.len().min(unread.len());
        into[..count].copy_from_slice(&bytes[unread.start..][..count]);
        unread.start += count;
        Ok(count)
    }

    fn awaited(&self, peer: Option<usize>) -> Awaited {
        match peer {
            Some(peer) => self.lane.awaited(peer),
            None if (0..self.lane.ranks()).any(|peer| self.lane.may_bring_more(peer)) => Awaited::AnyLink,
            None => Awaited::Any,
        }
    }

    fn sleep(&mut self, reading: impl Peers, writing: impl Peers, limit: Duration) {
        self.lane.sleep(reading, writing, limit);
    }

    fn waker(&mut self) -> Waker {
        self.lane.waker()
    }
}
