//! Shared memory, for ranks on one host. Collectives go through each rank's ring of slots, and transfers through
//! each rank's inbox, so the memory grows with the number of ranks and not with its square.

mod bell;
mod collective;
mod inbox;
mod large;
mod lending;
mod map;
mod method;
mod pattern;
mod ring;
mod rounds;
mod setup;
mod small;
mod wire;

// The loom tests compile `ring` and `inbox` against their own.
use std::sync::atomic;

use self::collective::Collectives;
use self::lending::Lending;
use self::map::Map;
use self::method::Methods;
use self::wire::{Cursor, Inboxes};
use crate::backend::Backend;
use crate::call::Call;
use crate::communicator::Communicator;
use crate::config::Config;
use crate::engine;
use crate::engine::mailbox::Mailbox;
use crate::error::Result;
use crate::group::Group;
use crate::signature::Operation;
use crate::transfer::Transfer;

pub(crate) struct ShmBackend;

impl Backend for ShmBackend {
    fn name(&self) -> &str {
        "shm"
    }

    fn probe(&self) -> Result<String> {
        setup::probe()
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let map = setup::share(&group)?;
        let lending = Lending::agree(&group, config.shm_method)?;
        let (rank, ranks) = (group.rank(), group.size());
        let methods = Methods::new(config, lending.is_some());
        Ok(Box::new(Shm {
            collectives: Collectives::new(rank, ranks),
            mailbox: Mailbox::new(ranks),
            cursor: Cursor::new(rank, ranks),
            host: Host { map, lending, methods },
            group,
        }))
    }
}

/// What collectives and transfers share.
struct Host {
    map: Map,
    lending: Option<Lending>,
    methods: Methods,
}

struct Shm {
    group: Group,
    host: Host,
    collectives: Collectives,
    mailbox: Mailbox,
    cursor: Cursor,
}

impl Communicator for Shm {
    #[inline]
    fn group(&self) -> &Group {
        &self.group
    }

    #[inline]
    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        engine::require_host(&call, "shm")?;
        // SAFETY: the call is validated and in host memory, and none follows a failure.
        let result = unsafe {
            match call.operation {
                Operation::Synchronize => Ok(()),
                Operation::Batch => self.batch_validated(call.transfers),
                _ => self.collectives.run(&mut self.host, &self.group, &call),
            }
        };
        result.inspect_err(|_| lending::withdraw(&self.host.map, self.group.rank()))
    }
}

impl Shm {
    /// # Safety
    /// As for [`Mailbox::run`].
    unsafe fn batch_validated(&mut self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        let Self { group, host, mailbox, cursor, .. } = self;
        let longest = transfers.iter().filter(|transfer| transfer.is_send).map(|send| send.region.bytes()).max();
        let choice = host.methods.choose(Operation::Batch, false, longest.unwrap_or(0));
        // SAFETY: the caller's promise.
        unsafe { mailbox.run(&mut Inboxes { host, cursor, method: choice.method }, group, transfers) }?;
        // Each message says how it is sent, so a sender can choose alone.
        host.methods.record(choice, Ok)
    }
}
