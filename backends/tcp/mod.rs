//! TCP, polled on the caller's thread. Each pair of ranks has a connection for collectives and one for transfers,
//! opened when first used, so that neither kind of message can stand in the other's way.

mod lane;
mod rounds;
mod streams;

use self::lane::Lane;
use self::rounds::Rounds;
use self::streams::Streams;
use crate::backend::Backend;
use crate::call::Call;
use crate::communicator::Communicator;
use crate::config::Config;
use crate::engine::mailbox::Mailbox;
use crate::engine::{self, Executor};
use crate::error::{Result, error};
use crate::group::Group;
use crate::os::socket;
use crate::signature::Operation;

/// A poll is a system call; see [`Waiter::pause`](crate::group::Waiter::pause).
const POLL_COST: u32 = 2;

pub(crate) struct TcpBackend;

impl Backend for TcpBackend {
    fn name(&self) -> &str {
        "tcp"
    }

    fn probe(&self) -> Result<String> {
        match socket::listen(([127, 0, 0, 1], 0).into()) {
            Ok(_) => Ok("can listen on loopback".into()),
            Err(cause) => Err(error!(
                Unavailable,
                "cannot listen on 127.0.0.1: {cause}; allow sockets in this sandbox, or run `ip link set lo up`"
            )),
        }
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let ranks = group.size();
        Ok(Box::new(Tcp {
            executor: Executor::new(config, ranks),
            rounds: Rounds::new(Lane::new(0, ranks)),
            mailbox: Mailbox::new(ranks),
            streams: Streams::new(Lane::new(1, ranks)),
            group,
        }))
    }
}

struct Tcp {
    // First, so that the peers hear our goodbye before they see the links close.
    group: Group,
    executor: Executor,
    rounds: Rounds,
    mailbox: Mailbox,
    streams: Streams,
}

impl Communicator for Tcp {
    #[inline]
    fn group(&self) -> &Group {
        &self.group
    }

    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        engine::require_host(&call, "tcp")?;
        // SAFETY: the call is validated and in host memory, and none follows a failure.
        unsafe {
            match call.operation {
                Operation::Synchronize => Ok(()),
                Operation::Batch => self.mailbox.run(&mut self.streams, &self.group, call.transfers),
                _ => self.executor.run(&mut self.rounds, &self.group, &call),
            }
        }
    }
}
