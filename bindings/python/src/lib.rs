//! `anyccl._native`, which the Python code beside it wraps. `anyccl/_native.pyi` has the signatures.

mod array;
mod buffer;
mod column_major;
mod connect;
mod dlpack;
mod errors;
mod handle;
mod operation;
mod posted;
mod queue;
mod shared;
mod signals;
mod tensor_list;
mod torch_operator;
mod view;

use std::ffi::OsString;
use std::process::ExitCode;

// Linking this crate lets NCCL load the library as its tuner plugin.
use anyccl_nccl_tuner as _;
use pyo3::prelude::*;

/// Runs the `anyccl` command and returns its exit code. `own_command` is how it can start itself again, for its ranks.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>, own_command: Vec<OsString>) -> u8 {
    let code = py.detach(|| anyccl_cli::main(&arguments, Some(own_command)));
    (0..=u8::MAX).find(|&number| ExitCode::from(number) == code).unwrap_or(1)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    anyccl::log_to_stderr();
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<posted::Posted>()?;
    module.add_class::<queue::CallQueue>()?;
    module.add_class::<queue::DirectAllReduce>()?;
    module.add_class::<queue::Queued>()?;
    module.add_class::<tensor_list::TensorFinder>()?;
    module.add_class::<torch_operator::Reraising>()?;
    module.add_function(wrap_pyfunction!(queue::check_devices, module)?)?;
    module.add_function(wrap_pyfunction!(connect::connect, module)?)?;
    module.add_function(wrap_pyfunction!(connect::connect_group, module)?)?;
    module.add_function(wrap_pyfunction!(connect::user_setting, module)?)?;
    module.add_function(wrap_pyfunction!(torch_operator::register_operator, module)?)?;
    module.add_function(wrap_pyfunction!(torch_operator::bind_operator, module)?)?;
    module.add_function(wrap_pyfunction!(torch_operator::unbind_operator, module)?)?;
    module.add_function(wrap_pyfunction!(torch_operator::fail_operator, module)?)?;
    module.add_function(wrap_pyfunction!(connect::connect_local, module)?)?;
    module.add_function(wrap_pyfunction!(signals::after_fork, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
