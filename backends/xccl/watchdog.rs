//! Times the calls that are on the device, and aborts the vendor's communicator when the job fails. Otherwise its
//! kernels would wait for a dead rank for ever, and the program with them.

use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use super::library::Loaded;
use super::session::{Pending, Session, abort};
use crate::backends::sys::nccl::{Code, Comm};
use crate::control::{Awaited, Track};
use crate::device::{Current, Device};
use crate::error::{Error, OrFail, Result, error};
use crate::group::Group;
use crate::os::process;
use crate::sync::lock;

const TICK: Duration = Duration::from_millis(20);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A call that is stuck this long has its neighbour compare calls, which finds a mismatch without waiting it out.
const ASK_EVERY: Duration = Duration::from_millis(500);
/// How long a drop waits for the device to finish, and then again for the abort.
const CLOSE_WITHIN: Duration = Duration::from_secs(1);

pub(super) struct Watch {
    pub library: Loaded,
    pub device: Arc<Device>,
    session: Mutex<Session>,
}

impl Watch {
    /// Fails once the job has, since the communicator may be gone by then.
    #[inline]
    pub fn session(&self, group: &Group) -> Result<MutexGuard<'_, Session>> {
        let session = lock(&self.session);
        group.own_failure().map_or(Ok(session), Err)
    }

    /// Who is at fault, if the oldest pending call has run out of time.
    pub fn blame_oldest(&self, group: &Group) -> Option<Error> {
        let (call, awaited) = lock(&self.session).pending.front().map(|oldest| (oldest.call, oldest.awaited))?;
        let (stuck, limit) = (group.sibling(), group.snapshot().timeout());
        stuck.recall(call.with_timeout(limit));
        Some(stuck.blame_device_timeout(awaited.rank()))
    }

    /// One look at the job, the vendor's communicator and the oldest call.
    fn inspect(&self, current: &Current<'_>, group: &Group, asked: &mut Instant) -> Result<()> {
        let control = group.control();
        // While the program is in a call, it watches for failures itself.
        let Ok(mut session) = self.session.try_lock() else { return Ok(()) };
        if let Some(failure) = group.own_failure() {
            return Err(failure);
        }
        if session.comm == Comm::default() {
            return Ok(());
        }
        // SAFETY: the communicator is live, and we hold the lock.
        unsafe { self.library.check_state(session.comm, group) }?;
        session.retire(current)?;
        if let Some(failure) = control.health.fatal().filter(|_| session.has_graphs || !session.pending.is_empty()) {
            return Err(failure);
        }
        let Some(&Pending { call, timeout, awaited, .. }) = session.pending.front() else {
            control.set_awaited(Track::Stream, None, false);
            return Ok(());
        };
        let waited = session.oldest_since.get_or_insert_with(Instant::now).elapsed();
        drop(session);
        control.set_awaited(Track::Stream, Some(awaited), waited >= TICK);

        group.recall(call);
        let left_before = |sequence| control.health.left_before(sequence);
        if let Some(cause) = group
            .sequence()
            .and_then(left_before)
            .or_else(|| control.health.obstacle(Awaited::Device, group.sequence()))
        {
            return Err(cause);
        }
        if waited >= timeout {
            return Err(group.blame_device_timeout(awaited.rank()));
        }
        if waited >= ASK_EVERY && asked.elapsed() >= ASK_EVERY && group.size() > 1 {
            control.ask(control.member((group.rank() + 1) % group.size()));
            *asked = Instant::now();
        }
        Ok(())
    }

    /// Gives pending work a moment to finish, and the vendor a moment to send what its kernels handed it.
    fn wind_down(&self, current: &Current<'_>, group: &Group) -> Result<()> {
        let (mut session, give_up) = (self.session(group)?, Instant::now() + CLOSE_WITHIN);
        let wait = |is_done: &mut dyn FnMut() -> Result<bool>| loop {
            match is_done()? {
                false if Instant::now() < give_up => std::thread::sleep(Duration::from_micros(200)),
                done => return Result::Ok(done),
            }
        };
        if !wait(&mut || session.retire(current))? {
            let rank = group.rank();
            return Err(error!(Aborted by rank, "rank {rank} dropped its communicator with device calls unfinished"));
        }
        let api = &self.library.api;
        if let Some(finalize) = api.finalize.filter(|_| self.library.is_non_blocking && session.comm != Comm::default())
        {
            let mut state = Code::IN_PROGRESS;
            // SAFETY: the communicator is live, and we hold the lock. It is non-blocking, so this returns at once.
            unsafe {
                finalize(session.comm);
                wait(&mut || Ok((api.state)(session.comm, &mut state) != Code::SUCCESS || state != Code::IN_PROGRESS))?;
            }
        }
        Ok(())
    }

    fn next_look(&self) -> Duration {
        let Ok(mut session) = self.session.try_lock() else { return TICK };
        session.is_dozing = session.pending.is_empty() && !session.has_graphs && !std::mem::take(&mut session.was_used);
        if session.is_dozing { IDLE_TICK } else { TICK }
    }

    fn run(&self, group: &Group, stop: &mpsc::Receiver<()>) {
        let watch = |current: &Current<'_>| {
            current.ignore_captures_on_this_thread()?;
            let mut asked = Instant::now();
            while stop.recv_timeout(self.next_look()) != Err(mpsc::RecvTimeoutError::Disconnected) {
                self.inspect(current, group, &mut asked)?;
            }
            self.wind_down(current, group)
        };
        let current = self.device.enter();
        if let Err(error) = current.as_ref().map_err(Clone::clone).and_then(watch) {
            // First, so that the program cannot see its stream drain without seeing this too.
            group.announce(&error);
        }
        // Also after a clean end, because destroying it would wait for the other ranks on this host.
        let comm = std::mem::take(&mut lock(&self.session).comm);
        abort(&self.library, comm, group);
        let byte = lock(&self.session).spare_byte.take();
        drop(byte);
    }
}

pub(super) struct Watchdog {
    watch: Arc<Watch>,
    /// A message on the first wakes the thread, and closing it stops the thread. The second closes when that has ended.
    stop: Option<mpsc::Sender<()>>,
    ended: mpsc::Receiver<()>,
    /// The thread may be left behind, and must not keep the job from hearing our goodbye.
    group: Group,
}

impl Watchdog {
    pub fn start(library: Loaded, device: Arc<Device>, group: &Group) -> Result<Self> {
        let watch = Arc::new(Watch { session: Mutex::new(Session::new(&device)?), library, device });
        let ((stop, stopped), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let (shared, own) = (Arc::clone(&watch), group.sibling());
        let body = move || {
            shared.run(&own, &stopped);
            drop((shared, own, alive));
        };
        process::spawn_quiet("anyccl-watchdog", body).or_fail("start the watchdog")?;
        Ok(Self { watch, stop: Some(stop), ended, group: group.sibling() })
    }

    #[inline]
    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// To be called when there is something new to watch.
    #[inline]
    pub fn rouse(&self, session: &mut Session) {
        session.was_used = true;
        if std::mem::take(&mut session.is_dozing) {
            self.stop.as_ref().map(|stop| stop.send(()));
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.stop = None;
        // An abort can block, for one while a graph that uses the communicator exists.
        if self.ended.recv_timeout(3 * CLOSE_WITHIN) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!(
                "{} has not let go of its communicator; destroy graphs before dropping it",
                self.watch.library.title
            );
            self.group.control().leave();
        }
    }
}
