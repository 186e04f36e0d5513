//! Gives the mailbox a damaged stream of frames, in pieces of any size.

use std::io;
use std::task::Waker;
use std::time::Duration;

use proptest::prelude::*;

use super::frame::{Frame, kind};
use super::{HostAccess, Mailbox, Peers, ProgressEngine, Wire};
use crate::bootstrap::net::fuzz::damaged;
use crate::group::context::Context;
use crate::group::control::Awaited;
use crate::types::error::Result;
use crate::{Buf, BufMut, Config, Transfer};

const LEN: usize = 24;
const GUARD: u8 = 0x5a;

/// A wire that gives out the bytes of `unread`, and reads or writes at most `piece` bytes at a time.
struct ScriptedWire {
    unread: Vec<u8>,
    piece: usize,
}

impl Wire for ScriptedWire {
    const EAGER_LIMIT: usize = 0;
    const POLL_COST: u32 = 1;

    fn write(&mut self, _: &Context, _: usize, head: &[u8], body: &[u8], _: usize) -> Result<usize> {
        assert!(!body.contains(&GUARD), "it read outside a buffer");
        Ok(self.piece.min(head.len() + body.len()))
    }

    fn senders(&mut self, _: &Context, _: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        found.push(1);
        Ok(())
    }

    fn read(&mut self, _: usize, into: &mut [u8], _: usize) -> io::Result<usize> {
        let count = self.piece.min(into.len()).min(self.unread.len());
        into[..count].copy_from_slice(self.unread.drain(..count).as_slice());
        Ok(count)
    }

    fn peek(&self, _: usize) -> &[u8] {
        &self.unread[..self.piece.min(self.unread.len())]
    }

    fn skip(&mut self, _: usize, count: usize) {
        self.unread.drain(..count);
    }

    fn awaited(&self, _: Option<usize>) -> Awaited {
        Awaited::Any
    }

    fn sleep(&mut self, _: impl Peers, _: impl Peers, _: Duration) {}

    fn waker(&mut self) -> Waker {
        Waker::noop().clone()
    }
}

/// Every kind of frame, for each of the four transfers.
fn frames() -> Vec<Vec<u8>> {
    let frame = |kind, index: u32| {
        let mut frame = Frame::describing(kind, &Transfer::send(Buf::new(&[0u8; LEN]), 0).tag(index % 2));
        (frame.send, frame.recv) = (index, index);
        [&bytemuck::bytes_of(&frame)[..frame.len()], &[7; LEN][..frame.body_len()]].concat()
    };
    (kind::EAGER..=kind::FIN).flat_map(|kind| (0..4).map(move |index| frame(kind, index))).collect()
}

proptest! {
    #[test]
    fn fuzz_only_unfinished_transfers_are_touched(
        stream in prop::collection::vec(prop_oneof![1 => damaged(frames()), 4 => prop::sample::select(frames())], 1..10),
        piece in 1..100usize,
        is_from_any: bool,
    ) {
        thread_local!(static CONTEXT: Context = {
            crate::connect(&Config { backend: "tcp".into(), ..Config::default() }).unwrap().group().context.clone_view()
        });
        let context = CONTEXT.with(Context::clone_view);
        let mut memory = [[GUARD; 3 * LEN]; 4];
        let [a, b, c, d] = memory.each_mut().map(|room| &mut room[LEN..2 * LEN]);
        [&mut *a, &mut *b].into_iter().for_each(|sent| sent.fill(1));
        let mut transfers = [
            Transfer::send(Buf::new(a), 1),
            Transfer::send(Buf::new(b), 1).tag(1),
            Transfer::recv(BufMut::new(c), 1),
            if is_from_any { Transfer::recv_any(BufMut::new(d)) } else { Transfer::recv(BufMut::new(d), 1) }.tag(1),
        ];
        let (mailbox, waiter) = (&mut Mailbox::new(ScriptedWire { unread: stream.concat(), piece }, 2), &mut context.waiter());
        let mut engine = ProgressEngine { mailbox, access: &mut HostAccess, waiter, transfers: &mut transfers };
        // SAFETY: the transfers are valid for two ranks, and their buffers outlive the mailbox.
        let mut is_busy = (0..4).all(|index| unsafe { engine.post(index) }.is_ok());
        while is_busy {
            is_busy = engine.advance().unwrap_or(false);
            let Mailbox { done, peers, .. } = &*engine.mailbox;
            let in_use = peers[1].outgoing.iter().map(|frame| frame.index).chain(peers[1].incoming.recv);
            prop_assert!(!is_busy || in_use.into_iter().all(|index| !done.contains(&index)), "a finished transfer is in use");
            prop_assert!((0..4).all(|index| done.iter().filter(|&&other| other == index).count() < 2));
        }
        prop_assert!(memory.iter().all(|room| room[..LEN] == [GUARD; LEN] && room[2 * LEN..] == [GUARD; LEN]));
        prop_assert!(memory[..2].iter().all(|room| room[LEN..2 * LEN] == [1; LEN]));
    }
}
