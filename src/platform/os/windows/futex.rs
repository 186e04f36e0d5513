//! Sleeping and waking across processes. `WaitOnAddress` works only inside a process, so there is a named event for
//! each value of the word, which exists while someone sleeps on that value.

use std::os::windows::io::AsRawHandle;
use std::ptr::null;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use windows_sys::Win32::System::Threading::{
    CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, CreateEventW, CreateWaitableTimerExW, EVENT_MODIFY_STATE, OpenEventW,
    SetEvent, SetWaitableTimer, TIMER_ALL_ACCESS, WaitForMultipleObjects,
};

use super::win32::{own_handle, wide};
use crate::platform::os::poll::milliseconds;

/// A word to sleep on, in memory that several processes share. All zeros are a valid one.
#[repr(C)]
pub(crate) struct Futex {
    pub word: AtomicU32,
    /// A random number that tells this word's events from another's. The first process that needs it sets it.
    key: AtomicU64,
}

impl Futex {
    fn event_name(&self, value: u32) -> [u16; 64] {
        let draw = |key| (key == 0).then(|| getrandom::u64().unwrap_or(0) | 1);
        let _ = self.key.fetch_update(Ordering::SeqCst, Ordering::SeqCst, draw);
        wide(format_args!(r"Local\anyccl-{:016x}-{value}", self.key.load(Ordering::SeqCst)))
    }

    /// Sleeps while the word holds `expected`, for at most `limit`. May return early for any reason.
    pub fn wait(&self, expected: u32, limit: Duration) {
        let name = self.event_name(expected);
        // SAFETY: the name ends in a zero, and the handle is new.
        let Ok(event) = (unsafe { own_handle(CreateEventW(null(), 1, 0, name.as_ptr())) }) else {
            return std::thread::sleep(limit);
        };
        // A waker changes the word before it looks for the event. So if it found none, the load below sees the change.
        fence(Ordering::SeqCst);
        if self.word.load(Ordering::Relaxed) != expected {
            return;
        }
        // A precise timer ends the wait, whose own limit would last to the next clock tick, up to 16 ms away.
        let (precise, due) = (CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, -((limit.as_nanos() / 100) as i64));
        // SAFETY: the timer's handle is new, `due` is only read, and both handles are open throughout the wait.
        unsafe {
            let timer = own_handle(CreateWaitableTimerExW(null(), null(), precise, TIMER_ALL_ACCESS)).ok();
            let timer = timer.filter(|timer| SetWaitableTimer(timer.as_raw_handle(), &due, 0, None, null(), 0) != 0);
            let handles = [&event, timer.as_ref().unwrap_or(&event)].map(AsRawHandle::as_raw_handle);
            WaitForMultipleObjects(1 + u32::from(timer.is_some()), handles.as_ptr(), 0, milliseconds(limit) as u32);
        }
    }

    /// Wakes all that sleep on the value `former`. Call it after changing the word from that value.
    pub fn wake_all(&self, former: u32) {
        let name = self.event_name(former);
        fence(Ordering::SeqCst);
        // SAFETY: the name ends in a zero, and the handle is new.
        let _ = unsafe {
            own_handle(OpenEventW(EVENT_MODIFY_STATE, 0, name.as_ptr())).map(|event| SetEvent(event.as_raw_handle()))
        };
    }
}
