//! A backend as another crate would write it, with the public API only. Its ranks are threads that share queues.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, Once, Weak};

use anyccl::{Backend, Call, Communicator, Config, DType, Error, ErrorKind, Fallback, Group, Result, Transfer, Waiter};

/// The messages in flight, with a queue for each sender, receiver and key.
type Queues = Mutex<HashMap<(usize, usize, u64), VecDeque<(DType, Vec<u8>)>>>;

/// Every rank puts its queues here, and all ranks of a group then use those of their rank 0.
static JOBS: Mutex<Vec<Weak<Queues>>> = Mutex::new(Vec::new());

pub fn register() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| anyccl::register(Outside).unwrap());
}

pub struct Outside;

impl Backend for Outside {
    fn name(&self) -> &str {
        "outside"
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let own = Arc::<Queues>::default();
        let index = {
            let mut jobs = JOBS.lock().unwrap();
            jobs.push(Arc::downgrade(&own));
            jobs.len() - 1
        };
        let first = group.exchange(&index.to_le_bytes())?.swap_remove(0);
        let queues = JOBS.lock().unwrap()[usize::from_le_bytes(first.try_into().unwrap())].upgrade().unwrap();
        Ok(Box::new(Comm { fallback: Fallback::new(&group, config), group, queues }))
    }
}

struct Comm {
    group: Group,
    fallback: Fallback,
    queues: Arc<Queues>,
}

impl Communicator for Comm {
    fn group(&self) -> &Group {
        &self.group
    }

    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        let Self { group, fallback, queues } = self;
        // SAFETY: the call and the group are those of this `execute`.
        unsafe { fallback.execute(group, call, |transfers, waiter| batch(queues, group, transfers, waiter)) }
    }
}

fn batch(queues: &Queues, group: &Group, transfers: &mut [Transfer<'_>], waiter: &mut Waiter<'_>) -> Result<()> {
    for transfer in transfers.iter() {
        if let (Some(buf), Some(to)) = (transfer.outgoing(), transfer.peer()) {
            let message = (buf.dtype(), buf.as_bytes().unwrap().to_vec());
            queues.lock().unwrap().entry((group.rank(), to, transfer.key())).or_default().push_back(message);
        }
    }
    for transfer in transfers {
        let (peer, key) = (transfer.peer(), transfer.key());
        if transfer.outgoing().is_some() {
            continue;
        }
        let take = |from| Some((from, queues.lock().unwrap().get_mut(&(from, group.rank(), key))?.pop_front()?));
        let senders = (0..group.size()).filter(|&from| peer.map_or(from != group.rank(), |peer| from == peer));
        let (from, (dtype, bytes)) = waiter.until(peer, || senders.clone().find_map(take))?;
        transfer.fit_to(bytes.len() / dtype.size());
        let buf = transfer.incoming().unwrap();
        let (sent, expected) = ((dtype, bytes.len() / dtype.size()), (buf.dtype(), buf.len()));
        if sent != expected {
            let message = format!("sent {}, count {}; expected {}, count {}", sent.0, sent.1, expected.0, expected.1);
            return Err(Error::new(ErrorKind::Mismatch, message).with_peer(from));
        }
        buf.into_bytes().unwrap().copy_from_slice(&bytes);
        transfer.set_source(from);
    }
    Ok(())
}
