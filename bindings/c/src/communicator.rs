//! The communicator's handle, and the functions that query, split, shrink, grow, abort and close it.

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use anyccl::{AbortHandle, Call, Communicator, Error, ErrorKind, Operation, Result};

use crate::arguments::{array, pointer, rank};
use crate::status::{anyccl_status, invalid, to_status};
use crate::types::{ANYCCL_NO_COLOR, ANYCCL_NO_RANK};

/// One rank's end of a job.
pub struct anyccl_comm {
    state: Mutex<State>,
    abort: AbortHandle,
    rank: usize,
    size: usize,
    backend: CString,
    former_ranks: Vec<usize>,
}

/// The part of a handle that only one call may use at a time.
pub(crate) struct State {
    pub communicator: Box<dyn Communicator>,
    timeout: Option<Duration>,
}

impl State {
    /// Runs a call with the handle's timeout. If its arguments could not be converted, the communicator refuses it, so
    /// that a collective still uses up its sequence number.
    pub fn run(&mut self, operation: Operation, call: Result<Call<'_, '_>>) -> Result<()> {
        match (call, self.timeout) {
            (Ok(call), None) => self.communicator.run(call),
            (Ok(call), Some(timeout)) => self.communicator.run(call.timeout(timeout)),
            (Err(error), _) => Err(self.communicator.refuse(operation, &error.to_string())),
        }
    }
}

pub(crate) fn into_handle(communicator: Box<dyn Communicator>) -> *mut anyccl_comm {
    let group = communicator.group();
    Box::into_raw(Box::new(anyccl_comm {
        abort: communicator.abort_handle(),
        rank: group.rank(),
        size: group.size(),
        backend: CString::new(group.backend()).unwrap_or_default(),
        former_ranks: (0..).map_while(|rank| group.former_rank(rank)).collect(),
        state: Mutex::new(State { communicator, timeout: None }),
    }))
}

/// Checks where a new handle is to go, and leaves null there until it is made.
///
/// # Safety
/// `place` is null, or can be written for `'a`.
pub(crate) unsafe fn out_pointer<'a, T>(name: &str, place: *mut *mut T) -> Result<&'a mut *mut T> {
    // SAFETY: the caller promises that the place is writable, and the write initialises it.
    pointer(name, place).map(|place| unsafe {
        place.write(ptr::null_mut());
        &mut *place
    })
}

/// # Safety
/// `comm` is null, or a handle that stays open for `'a`.
unsafe fn borrow_comm<'a>(comm: *const anyccl_comm) -> Result<&'a anyccl_comm> {
    // SAFETY: the caller promises that `comm` is null or an open handle.
    pointer("the communicator", comm).map(|comm| unsafe { &*comm })
}

/// Runs `body` with the communicator locked. A call from a second thread is refused, and does not wait.
///
/// # Safety
/// `comm` is null or an open handle.
pub(crate) unsafe fn with_state(comm: *mut anyccl_comm, body: impl FnOnce(&mut State) -> Result<()>) -> anyccl_status {
    // SAFETY: the caller promises that `comm` is null or an open handle.
    to_status(|| match unsafe { borrow_comm(comm) }?.state.try_lock() {
        Ok(mut state) => body(&mut state),
        Err(TryLockError::WouldBlock) => {
            Err(invalid("the communicator is in another call; expected one at a time, or a split for each thread"))
        }
        // The core catches a backend's panic. One from elsewhere, such as a split, leaves the state unknown.
        Err(TryLockError::Poisoned(_)) => Err(Error::new(ErrorKind::Backend, "an earlier call has panicked")),
    })
}

/// # Safety
/// `comm` is null or an open handle.
pub(crate) unsafe fn run<'a>(
    comm: *mut anyccl_comm,
    operation: Operation,
    call: impl FnOnce() -> Result<Call<'a, 'a>>,
) -> anyccl_status {
    // SAFETY: the caller promises that `comm` is null or an open handle.
    unsafe { with_state(comm, |state| state.run(operation, call())) }
}

/// Reads a part of the handle that needs no lock. A bad handle gives `None`, and becomes the thread's last failure.
///
/// # Safety
/// `comm` is null or an open handle.
unsafe fn query<T>(comm: *const anyccl_comm, part: impl FnOnce(&anyccl_comm) -> Result<T>) -> Option<T> {
    let mut found = None;
    // SAFETY: the caller promises that `comm` is null or an open handle.
    to_status(|| unsafe { borrow_comm(comm) }.and_then(part).map(|value| found = Some(value)));
    found
}

/// This rank, from 0, or ANYCCL_NO_RANK for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_rank(comm: *const anyccl_comm) -> c_int {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { query(comm, |comm| Ok(comm.rank as c_int)) }.unwrap_or(ANYCCL_NO_RANK)
}

/// The number of ranks, or 0 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_size(comm: *const anyccl_comm) -> c_int {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { query(comm, |comm| Ok(comm.size as c_int)) }.unwrap_or(0)
}

/// The name of the backend in use, or "" for NULL. It lasts as long as the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_backend(comm: *const anyccl_comm) -> *const c_char {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { query(comm, |comm| Ok(comm.backend.as_ptr())) }.unwrap_or(c"".as_ptr())
}

/// What `rank` was in the communicator that this one was split, shrunk or grown from. It is ANYCCL_NO_RANK for a
/// newcomer, or if it is out of range.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_former_rank(comm: *const anyccl_comm, rank: c_int) -> c_int {
    let former = |comm: &anyccl_comm| Ok(comm.former_ranks.get(rank as usize).map(|&former| former as c_int));
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { query(comm, former) }.flatten().unwrap_or(ANYCCL_NO_RANK)
}

/// Sets the timeout of this communicator's later collectives and transfers. The timeout in its settings still
/// holds for anyccl_split, anyccl_shrink and anyccl_grow, and for the communicators that they make.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_set_timeout(comm: *mut anyccl_comm, seconds: f64) -> anyccl_status {
    let set = |state: &mut State| {
        let timeout = (seconds > 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        state.timeout = Some(timeout.ok_or_else(|| invalid(format!("the timeout is {seconds}; expected above zero")))?);
        Ok(())
    };
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { with_state(comm, set) }
}

/// Makes a new communicator for each `color`, from 0 to UINT32_MAX, of the ranks that give it, ordered by `key` and
/// then by rank. All ranks call it. One that gives ANYCCL_NO_COLOR gets NULL. The new communicator may outlive this
/// one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_split(
    comm: *mut anyccl_comm,
    color: i64,
    key: i64,
    group: *mut *mut anyccl_comm,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    let group = unsafe { out_pointer("the place for the group", group) };
    let color = (color != ANYCCL_NO_COLOR).then(|| u32::try_from(color)).transpose();
    let color = color.map_err(|_| invalid("the color is out of range; expected 0 to UINT32_MAX, or ANYCCL_NO_COLOR"));
    let split = |State { communicator, .. }: &mut State| match (group, color) {
        (Ok(group), Ok(color)) => communicator.split(color, key).map(|made| *group = made.map_or(*group, into_handle)),
        (Err(error), _) | (_, Err(error)) => Err(communicator.refuse(Operation::Split, &error.to_string())),
    };
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { with_state(comm, split) }
}

/// Makes a communicator of the ranks that are left, after a failure or without one, less the `count` ranks in
/// `exclude`, which may be NULL if there are none. All survivors call it. `comm` is then of no more use, but must still
/// be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shrink(
    comm: *mut anyccl_comm,
    exclude: *const c_int,
    count: usize,
    survivors: *mut *mut anyccl_comm,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        let survivors = out_pointer("the place for the survivors", survivors);
        with_state(comm, |state| {
            let exclude = array("exclude", exclude, count)?.iter().map(|&number| rank("an excluded rank", number));
            let (survivors, exclude) = (survivors?, exclude.collect::<Result<Vec<_>>>()?);
            state.communicator.shrink(&exclude).map(|made| *survivors = into_handle(made))
        })
    }
}

/// Makes a communicator of these ranks and of the processes that are waiting in anyccl_connect with the setting `join`.
/// If none is, it waits up to `wait` seconds for one, and then gives NULL. All ranks call it. They keep their numbers,
/// and the newcomers come last. `comm` stays usable, and must still be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_grow(comm: *mut anyccl_comm, wait: f64, grown: *mut *mut anyccl_comm) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    let grown = unsafe { out_pointer("the place for the grown communicator", grown) };
    let limit = (wait >= 0.0).then(|| Duration::try_from_secs_f64(wait).unwrap_or(Duration::MAX));
    let limit = limit.ok_or_else(|| invalid(format!("the wait is {wait}; expected seconds from zero")));
    let grow = |State { communicator, .. }: &mut State| match (grown, limit) {
        (Ok(grown), Ok(limit)) => communicator.grow(limit).map(|made| *grown = made.map_or(*grown, into_handle)),
        (Err(error), _) | (_, Err(error)) => Err(communicator.refuse(Operation::Grow, &error.to_string())),
    };
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { with_state(comm, grow) }
}

/// Fails the blocked call, if any, and all later ones with ANYCCL_ERR_ABORTED, on the other ranks too. Any thread may
/// call it at any time before anyccl_close, but no signal handler. It returns at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_abort(comm: *const anyccl_comm) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    to_status(|| unsafe { borrow_comm(comm) }.map(|comm| comm.abort.abort()))
}

/// Leaves the job and frees the communicator, once what this rank has sent is delivered. It does nothing for NULL. No
/// other thread may be using the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_close(comm: *mut anyccl_comm) {
    if !comm.is_null() {
        // SAFETY: the C caller promises that the pointer came from `into_handle` and is not used again.
        to_status(|| pointer("the communicator", comm).map(|comm| drop(unsafe { Box::from_raw(comm) })));
    }
}
