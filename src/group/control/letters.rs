//! What the control thread does with the parcels, questions and answers of a group.

use super::Control;
use super::node::ContextLookup;
use super::thread::Thread;
use crate::group::failure::{Member, Message, Post, Status};
use crate::platform::sync::lock;

impl Thread<'_> {
    pub fn post(&mut self, from: u64, to: Member, post: Post) {
        self.node.monitor.run(|machine| machine.write(from, to, Message::Post(post)));
    }

    pub fn ask(&mut self, control: &Control, peer: Member) {
        if self.asked.insert((control.context_id(), peer)) {
            let _ = lock(&control.mailroom.mail)
                .statuses
                .extract_if(|&member, status| member == peer && status.is_none())
                .next();
            self.post(control.context_id(), peer, Post::Ask { calls: control.health.history.recent() });
        }
    }

    pub fn deliver(&mut self, from: Member, context_id: u64, post: Post) {
        let status = match (self.node.context_id(context_id), post) {
            (ContextLookup::Live(control), post) => return self.read(&control, from, post),
            (ContextLookup::Departed(control), Post::Ask { .. }) => control.status(),
            (ContextLookup::Empty, Post::Ask { .. }) => {
                Status { last_collective: None, doing: self.node.distraction(), is_flowing: false }
            }
            _ => return,
        };
        self.post(context_id, from, Post::Status(status));
    }

    fn read(&mut self, control: &Control, from: Member, post: Post) {
        match (post, control.rank_of(from)) {
            (Post::Ask { calls }, peer) => {
                let compare = |peer| control.health.history.compare(control.health.rank, peer, &calls);
                peer.and_then(compare).into_iter().for_each(|mismatch| control.health.raise(mismatch));
                self.post(control.context_id(), from, Post::Status(control.status()));
            }
            (Post::Status(status), _) => {
                self.asked.remove(&(control.context_id(), from));
                let mut mail = lock(&control.mailroom.mail);
                if let Some(None) = mail.statuses.get(&from) {
                    drop(mail);
                    return self.ask(control, from);
                }
                mail.statuses.insert(from, Some(status));
            }
            (Post::Parcel { serial, items }, Some(peer)) => {
                lock(&control.mailroom.mail).parcels.insert((peer, serial), items);
            }
            (Post::Protocol(bytes), Some(peer)) => self.step_protocol(control, Some((peer, &bytes))),
            (Post::Parcel { .. } | Post::Protocol(_), None) => {}
        }
    }

    pub fn step_protocol(&mut self, control: &Control, received: Option<(usize, &[u8])>) {
        let Some(protocol) = control.mailroom.protocol.get() else { return };
        let messages = protocol.step(received).map_err(|error| control.health.raise(error));
        for (peer, bytes) in messages.into_iter().flatten() {
            self.post(control.context_id(), control.member(peer), Post::Protocol(bytes));
        }
    }
}
