//! Reading another process's memory through the kernel.

use std::io;

/// Fills `into` from `address` in process `pid`. A wrong address is an error, not a fault.
#[cfg(target_os = "linux")]
pub(crate) fn read(pid: u32, address: u64, into: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < into.len() {
        let rest = &mut into[done..];
        let local = libc::iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() };
        let remote = libc::iovec { iov_base: address.wrapping_add(done as u64) as *mut _, iov_len: rest.len() };
        // SAFETY: the kernel writes only to `rest`, and checks the remote range itself.
        match unsafe { libc::process_vm_readv(pid as libc::pid_t, &local, 1, &remote, 1, 0) } {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count @ 1.. => done += count as usize,
            _ => return Err(io::Error::last_os_error()),
        }
    }
    Ok(())
}

/// Always fails. Outside Linux this needs a debugger's call, which macOS forbids and Windows' virus scanners object to.
#[cfg(not(target_os = "linux"))]
pub(crate) fn read(_: u32, _: u64, _: &mut [u8]) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux has that"))
}
