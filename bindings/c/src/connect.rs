//! Building a config, and joining a job with it.

use std::ffi::{c_char, c_int, c_void};
use std::{mem, ptr};

use anyccl::{Config, ConfigBuilder, Error, ErrorKind, Result};

use crate::arguments::{pointer, text};
use crate::communicator::{anyccl_comm, into_handle, out_pointer};
use crate::status::{anyccl_status, invalid, to_status};

/// Settings that take precedence over those of the launcher, the environment and the config file.
pub struct anyccl_config(ConfigBuilder);

/// Copies rank 0's `length` bytes at `data` to all other ranks, as MPI_Bcast does. Returns 0 on success.
pub type anyccl_broadcast_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, data: *mut c_void, length: usize) -> c_int>;

/// Makes a config with no settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_config_new(config: *mut *mut anyccl_config) -> anyccl_status {
    let new = || Box::into_raw(Box::new(anyccl_config(Config::builder())));
    // SAFETY: the C caller promises that each pointer is null or valid.
    to_status(|| unsafe { out_pointer("the place for the config", config) }.map(|config| *config = new()))
}

/// # Safety
/// `config` is null, or came from `anyccl_config_new` and has not been freed.
unsafe fn update(config: *mut anyccl_config, change: impl FnOnce(ConfigBuilder) -> ConfigBuilder) -> Result<()> {
    // SAFETY: the pointer is not null, so the caller promises a live config.
    let builder = unsafe { &mut (*pointer("the config", config)?).0 };
    *builder = change(mem::take(builder));
    Ok(())
}

/// Sets any setting by its key, such as "backend" to "tcp" or "timeout" to "30s". Connecting checks key and value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_config_set(
    config: *mut anyccl_config,
    key: *const c_char,
    value: *const c_char,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    to_status(|| unsafe {
        let (key, value) = (text("the key", key)?, text("the value", value)?);
        update(config, |builder| builder.set(key, value))
    })
}

/// Makes the ranks meet through a broadcast that the program already has. anyccl_connect calls it once, on the calling
/// thread, with `context`, which may be NULL. Both have to stay valid for as long as the config is used. The function
/// must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_config_set_broadcast(
    config: *mut anyccl_config,
    broadcast: anyccl_broadcast_fn,
    context: *mut c_void,
) -> anyccl_status {
    to_status(|| {
        let broadcast = broadcast.ok_or_else(|| invalid("the broadcast is a null pointer"))?;
        let context = context.expose_provenance();
        let call = move |bytes: &mut [u8]| {
            // SAFETY: the program promises that the function has this type and stays valid, as does its context.
            match unsafe {
                broadcast(ptr::with_exposed_provenance_mut(context), bytes.as_mut_ptr().cast(), bytes.len())
            } {
                0 => Ok(()),
                code => Err(Error::new(ErrorKind::Backend, format!("the program's broadcast returned {code}"))),
            }
        };
        // SAFETY: the C caller promises that each pointer is null or valid.
        unsafe { update(config, |builder| builder.broadcast(call)) }
    })
}

/// Frees a config, which communicators made from it do not need. It does nothing for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_config_free(config: *mut anyccl_config) {
    if !config.is_null() {
        // SAFETY: the C caller promises that the pointer came from `anyccl_config_new` and is not used again.
        to_status(|| pointer("the config", config).map(|config| drop(unsafe { Box::from_raw(config) })));
    }
}

/// # Safety
/// `config` is null, or came from `anyccl_config_new` and has not been freed.
unsafe fn build(config: *const anyccl_config) -> Result<Config> {
    anyccl::log_to_stderr();
    if config.is_null() {
        return Config::from_env();
    }
    // SAFETY: the pointer is not null, so the caller promises a live config.
    unsafe { &*pointer("the config", config)? }.0.clone().build()
}

/// Joins a job, and returns once all its ranks have. `config` may be NULL. With no setting from anywhere, the job is
/// one rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_connect(config: *const anyccl_config, comm: *mut *mut anyccl_comm) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    to_status(|| unsafe {
        let comm = out_pointer("the place for the communicator", comm)?;
        anyccl::connect(&build(config)?).map(|made| *comm = into_handle(made))
    })
}

/// Makes a whole job inside this process, and on success fills `comms` with a communicator for each of `ranks` threads.
/// `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_connect_local(
    config: *const anyccl_config,
    ranks: usize,
    comms: *mut *mut anyccl_comm,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid, and that `comms` has room for all ranks.
    to_status(|| unsafe {
        let comms = pointer("the place for the communicators", comms)?;
        for (rank, made) in anyccl::connect_local(&build(config)?, ranks)?.into_iter().enumerate() {
            comms.add(rank).write(into_handle(made));
        }
        Ok(())
    })
}
