//! Shared memory on Windows: named sections that the paging file backs. A section is freed when the last process that
//! holds it ends.

use std::io;
use std::ops::Range;
use std::os::windows::io::OwnedHandle;

use windows_sys::Win32::Foundation::{ERROR_ALREADY_EXISTS, GetLastError, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Memory::{CreateFileMappingW, FILE_MAP_WRITE, OpenFileMappingW, PAGE_READWRITE};

use super::mapping::Mapping;
use super::win32::{own_handle, wide};

/// Zeroed memory that processes of the same logon can open. The default access list keeps other users out.
pub(crate) struct Segment(OwnedHandle);

fn path(name: u128) -> [u16; 64] {
    wide(format_args!(r"Local\anyccl-{name:032x}"))
}

impl Segment {
    pub fn create(bytes: usize, name: u128) -> io::Result<Self> {
        let (path, high, low) = (path(name), (bytes as u64 >> 32) as u32, bytes as u32);
        // SAFETY: the name ends in a zero, and the handle is new.
        let (handle, remark) = unsafe {
            let handle =
                CreateFileMappingW(INVALID_HANDLE_VALUE, std::ptr::null(), PAGE_READWRITE, high, low, path.as_ptr());
            (own_handle(handle)?, GetLastError())
        };
        if remark == ERROR_ALREADY_EXISTS { Err(io::ErrorKind::AlreadyExists.into()) } else { Ok(Self(handle)) }
    }

    pub fn open(name: u128) -> io::Result<Self> {
        let path = path(name);
        // SAFETY: the name ends in a zero, and the handle is new.
        unsafe { own_handle(OpenFileMappingW(FILE_MAP_WRITE, 0, path.as_ptr())) }.map(Self)
    }

    pub fn map(&self, bytes: usize, _inherited: Range<usize>) -> io::Result<Mapping> {
        Mapping::new(&self.0, bytes)
    }
}
