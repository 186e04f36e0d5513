//! Small exchanges over the control links, by which all ranks come to the same decision or the same error.

use super::Context;
use crate::types::dtype::DType;
use crate::types::error::wire::Sent;
use crate::types::error::{Error, Result, error, require};
use crate::types::operation::Operation;
use crate::types::signature::Signature;

/// The most that a rank may contribute to [`Context::exchange`].
const MAX_EXCHANGE_BYTES: usize = 16 << 10;

fn malformed(rank: usize) -> Error {
    error!(Backend by rank, "rank {rank} sent a malformed control message")
}

impl Context {
    /// Gives every rank the `bytes` of every rank, in rank order.
    pub(crate) fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        require!(bytes.len() <= MAX_EXCHANGE_BYTES, "exchange takes at most {MAX_EXCHANGE_BYTES} bytes a rank");
        let (control, mut waiter) = (self.control(), self.waiter());
        // Bruck's all-gather: item i is from the rank i places above us.
        let mut items = vec![bytes.to_vec()];
        while items.len() < self.size {
            let (distance, serial) = (items.len(), control.next_serial());
            let count = distance.min(self.size - distance);
            let (below, above) = ((self.rank + self.size - distance) % self.size, (self.rank + distance) % self.size);
            control.send_exchange(below, serial, items[..count].to_vec());
            let more = waiter.until(Some(above), || control.take_exchange(above, serial))?;
            if more.len() != count {
                return Err(malformed(above));
            }
            items.extend(more);
        }
        // Wait until our messages have been sent, or a rank that is killed right after it has connected could fail a
        // peer that has not yet.
        waiter.until_device(|| Ok(control.has_sent_all_exchanges()))?;
        items.rotate_right(self.rank);
        Ok(items)
    }

    /// Waits until the ranks that watch over this one would see it die. Call it after a new group's first exchange.
    pub(crate) fn await_links(&self) -> Result<()> {
        let (health, mut waiter) = (&self.control().health, self.waiter());
        while let Some(peer) = health.first_unlinked() {
            waiter.until(Some(peer), || (health.first_unlinked() != Some(peer)).then_some(()))?;
        }
        Ok(())
    }

    /// Gives every rank all the values, or else the same error: that of the lowest rank that failed.
    pub(crate) fn agree<T>(&self, own: Result<T>) -> Result<Vec<T>>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        let own = own.map_err(|error| Sent(error.shortened(MAX_EXCHANGE_BYTES - 64)));
        let all = self.exchange(&crate::bootstrap::net::encode(&own))?;
        let read = |(rank, bytes): (usize, Vec<u8>)| match crate::bootstrap::net::decode::<std::result::Result<T, Sent>>(
            &bytes,
        ) {
            Some(Ok(value)) => Ok(value),
            Some(Err(Sent(error))) if self.size == 1 => Err(error),
            Some(Err(Sent(error))) => Err(error.with_peer(rank).during(format_args!("on rank {rank}"))),
            None => Err(malformed(rank)),
        };
        all.into_iter().enumerate().map(read).collect()
    }

    /// Starts a collective that the library carries out itself, over the control links.
    pub(crate) fn begin_own_collective(&self, operation: Operation) -> Result<()> {
        self.check_usable()?;
        self.begin(operation.name(), Some(Signature::new(operation, DType::U8, None, 0, 0)), None);
        self.control.recorder.begin(self.signature().into(), 0);
        Ok(())
    }

    /// Gives every rank the `own` of every rank, as the first exchange after
    /// [`begin_own_collective`](Self::begin_own_collective). Fails if a rank is in a different collective.
    pub(crate) fn agree_in_collective<T>(&self, own: T) -> Result<Vec<T>>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        self.check_can_send(std::iter::empty())?;
        let all = self.agree(Ok((self.signature(), crate::bootstrap::net::encode(&own))))?;
        let read = |(rank, (theirs, bytes)): (usize, (Signature, Vec<u8>))| match crate::bootstrap::net::decode(&bytes)
        {
            _ if theirs != self.signature() => Err(self.blame_header(rank, theirs)),
            value => value.ok_or_else(|| malformed(rank)),
        };
        all.into_iter().enumerate().map(read).collect()
    }

    /// Keeps our value if every rank has one, and otherwise gives all ranks the same error.
    pub(crate) fn agree_on<T>(&self, own: Result<T>) -> Result<T> {
        self.agree(own.as_ref().map(drop).map_err(Clone::clone)).and(own)
    }
}
