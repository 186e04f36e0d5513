//! The handle, and what is done to a communicator as a whole.

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use anyccl::{AbortHandle, Call, Communicator, Error, ErrorKind, Operation, Result};

use crate::arguments::{array, pointer, rank};
use crate::status::{anyccl_status, invalid, report};
use crate::types::{ANYCCL_NO_COLOR, ANYCCL_NO_RANK};

/// One rank's end of a job.
pub struct anyccl_comm {
    state: Mutex<State>,
    abort: AbortHandle,
    rank: usize,
    backend: CString,
    former_ranks: Vec<usize>,
}

pub(crate) struct State {
    pub communicator: Box<dyn Communicator>,
    timeout: Option<Duration>,
}

impl State {
    /// What is wrong with the arguments is the call's refusal.
    pub fn run(&mut self, operation: Operation, call: Result<Call<'_, '_>>) -> Result<()> {
        match (call, self.timeout) {
            (Ok(call), None) => self.communicator.run(call),
            (Ok(call), Some(timeout)) => self.communicator.run(call.timeout(timeout)),
            (Err(wrong), _) => Err(self.communicator.refuse(operation, &wrong.to_string())),
        }
    }
}

pub(crate) fn handle(communicator: Box<dyn Communicator>) -> *mut anyccl_comm {
    let group = communicator.group();
    Box::into_raw(Box::new(anyccl_comm {
        abort: communicator.abort_handle(),
        rank: group.rank(),
        backend: CString::new(group.backend()).unwrap_or_default(),
        former_ranks: (0..).map_while(|rank| group.former_rank(rank)).collect(),
        state: Mutex::new(State { communicator, timeout: None }),
    }))
}

/// Checks where a new handle is to go, and leaves null there until it is made.
///
/// # Safety
/// The contract, for `'a`.
pub(crate) unsafe fn slot<'a, T>(name: &str, place: *mut *mut T) -> Result<&'a mut *mut T> {
    // SAFETY: the contract, and the write makes it initialised.
    pointer(name, place).map(|place| unsafe {
        place.write(ptr::null_mut());
        &mut *place
    })
}

/// # Safety
/// The contract, for `'a`.
unsafe fn shared<'a>(comm: *const anyccl_comm) -> Result<&'a anyccl_comm> {
    // SAFETY: the contract.
    pointer("the communicator", comm).map(|comm| unsafe { &*comm })
}

/// # Safety
/// The contract.
pub(crate) unsafe fn with_state(comm: *mut anyccl_comm, body: impl FnOnce(&mut State) -> Result<()>) -> anyccl_status {
    // SAFETY: the contract.
    report(|| match unsafe { shared(comm) }?.state.try_lock() {
        Ok(mut state) => body(&mut state),
        Err(TryLockError::WouldBlock) => {
            Err(invalid("the communicator is in another call; expected one at a time, or a split for each thread"))
        }
        Err(TryLockError::Poisoned(_)) => Err(Error::new(ErrorKind::Backend, "an earlier call has panicked")),
    })
}

/// # Safety
/// The contract.
pub(crate) unsafe fn run<'a>(
    comm: *mut anyccl_comm,
    operation: Operation,
    call: impl FnOnce() -> Result<Call<'a, 'a>>,
) -> anyccl_status {
    // SAFETY: the contract.
    unsafe { with_state(comm, |state| state.run(operation, call())) }
}

/// # Safety
/// The contract.
unsafe fn look<T>(comm: *const anyccl_comm, part: impl FnOnce(&anyccl_comm) -> Result<T>) -> Option<T> {
    let mut found = None;
    // SAFETY: the contract.
    report(|| unsafe { shared(comm) }.and_then(part).map(|value| found = Some(value)));
    found
}

/// This rank, from 0, or ANYCCL_NO_RANK for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_rank(comm: *const anyccl_comm) -> c_int {
    // SAFETY: the contract.
    unsafe { look(comm, |comm| Ok(comm.rank as c_int)) }.unwrap_or(ANYCCL_NO_RANK)
}

/// The number of ranks, or 0 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_size(comm: *const anyccl_comm) -> c_int {
    // SAFETY: the contract.
    unsafe { look(comm, |comm| Ok(comm.former_ranks.len() as c_int)) }.unwrap_or(0)
}

/// The name of the backend in use, or "" for NULL. It lasts as long as the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_backend(comm: *const anyccl_comm) -> *const c_char {
    // SAFETY: the contract.
    unsafe { look(comm, |comm| Ok(comm.backend.as_ptr())) }.unwrap_or(c"".as_ptr())
}

/// What `rank` was in the communicator that this one was split or shrunk from, or ANYCCL_NO_RANK if there is none such.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_former_rank(comm: *const anyccl_comm, rank: c_int) -> c_int {
    let former = |comm: &anyccl_comm| Ok(comm.former_ranks.get(rank as usize).map(|&former| former as c_int));
    // SAFETY: the contract.
    unsafe { look(comm, former) }.flatten().unwrap_or(ANYCCL_NO_RANK)
}

/// Gives this communicator's later collectives and transfers another timeout than the one in its settings. That one
/// still holds for anyccl_split and anyccl_shrink, and for the communicators that they make.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_set_timeout(comm: *mut anyccl_comm, seconds: f64) -> anyccl_status {
    let set = |state: &mut State| {
        let timeout = (seconds > 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        state.timeout = Some(timeout.ok_or_else(|| invalid(format!("the timeout is {seconds}; expected above zero")))?);
        Ok(())
    };
    // SAFETY: the contract.
    unsafe { with_state(comm, set) }
}

/// Makes a new communicator for each `color`, from 0 to UINT32_MAX, of the ranks that give it, ordered by `key` and then
/// by rank. All ranks call it. One that gives ANYCCL_NO_COLOR gets NULL. The new communicator may outlive this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_split(
    comm: *mut anyccl_comm,
    color: i64,
    key: i64,
    group: *mut *mut anyccl_comm,
) -> anyccl_status {
    // SAFETY: the contract.
    let group = unsafe { slot("the place for the group", group) };
    let color = (color != ANYCCL_NO_COLOR).then(|| u32::try_from(color)).transpose();
    let color = color.map_err(|_| invalid("the color is out of range; expected 0 to UINT32_MAX, or ANYCCL_NO_COLOR"));
    let split = |State { communicator, .. }: &mut State| match (group, color) {
        (Ok(group), Ok(color)) => communicator.split(color, key).map(|made| *group = made.map_or(*group, handle)),
        (Err(wrong), _) | (_, Err(wrong)) => Err(communicator.refuse(Operation::Split, &wrong.to_string())),
    };
    // SAFETY: the contract.
    unsafe { with_state(comm, split) }
}

/// Makes a communicator of the ranks that are left, after a failure or without one, less the `count` ranks in `exclude`,
/// which may be NULL if there are none. All survivors call it. `comm` is then of no more use, but must still be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shrink(
    comm: *mut anyccl_comm,
    exclude: *const c_int,
    count: usize,
    survivors: *mut *mut anyccl_comm,
) -> anyccl_status {
    // SAFETY: the contract.
    unsafe {
        let survivors = slot("the place for the survivors", survivors);
        with_state(comm, |state| {
            let exclude = array("exclude", exclude, count)?.iter().map(|&number| rank("an excluded rank", number));
            let (survivors, exclude) = (survivors?, exclude.collect::<Result<Vec<_>>>()?);
            state.communicator.shrink(&exclude).map(|made| *survivors = handle(made))
        })
    }
}

/// Fails the blocked call, if any, and all later ones with ANYCCL_ERR_ABORTED, on the other ranks too. Any thread may call it
/// at any time before anyccl_close, but no signal handler. It returns at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_abort(comm: *const anyccl_comm) -> anyccl_status {
    // SAFETY: the contract.
    report(|| unsafe { shared(comm) }.map(|comm| comm.abort.abort()))
}

/// Leaves the job and frees the communicator, once what this rank has sent is delivered. It does nothing for NULL. No
/// other thread may be using the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_close(comm: *mut anyccl_comm) {
    if !comm.is_null() {
        // SAFETY: the contract, by which it came from `handle` and is not used again.
        report(|| pointer("the communicator", comm).map(|comm| drop(unsafe { Box::from_raw(comm) })));
    }
}
