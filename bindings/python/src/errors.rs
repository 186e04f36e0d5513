//! Turns the library's errors into Python exceptions, and Python's bad arguments into refusals.

use std::time::Duration;

use anyccl::{Error, ErrorKind};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

/// Makes an exception of the class in `anyccl._errors` that is named after the error's kind.
pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let made = py.import("anyccl._errors").and_then(|classes| {
        let class = classes.getattr(format!("{:?}", error.kind())).or_else(|_| classes.getattr("Error"))?;
        class.call1((error.to_string(), error.peer(), error.job_peer()))
    });
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// Why an argument could not be converted.
pub enum ArgumentError {
    /// The argument is wrong, for this reason.
    Invalid(String),
    /// Converting it raised something that is no fault of the argument, such as `KeyboardInterrupt`.
    Raised(PyErr),
}

impl ArgumentError {
    pub fn from_python(py: Python<'_>, name: &str, raised: PyErr) -> Self {
        if raised.is_instance_of::<PyException>(py) {
            Self::Invalid(format!("{name} cannot be used: {}", raised.value(py)))
        } else {
            Self::Raised(raised)
        }
    }

    pub fn reason(&self) -> &str {
        if let Self::Invalid(reason) = self { reason } else { "it was interrupted" }
    }

    /// Makes the exception without telling the communicator. A collective must not do so, since even a refused one has
    /// to use up its sequence number.
    pub fn into_exception(self, py: Python<'_>) -> PyErr {
        match self {
            Self::Invalid(reason) => exception(py, &invalid(reason)),
            Self::Raised(raised) => raised,
        }
    }
}

/// Converts an argument. If PyO3 did that for a method's signature, a refusal would never reach the communicator.
pub fn argument<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> Result<T, ArgumentError> {
    value.extract::<T>().map_err(|raised| ArgumentError::from_python(value.py(), name, raised.into()))
}

/// Converts a timeout, which is a number of seconds or `None`.
pub fn seconds(value: &Bound<'_, PyAny>) -> Result<Option<Duration>, ArgumentError> {
    match argument::<Option<f64>>("the timeout", value)? {
        None => Ok(None),
        Some(seconds) if seconds > 0.0 => Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))),
        Some(seconds) => Err(ArgumentError::Invalid(format!("the timeout is {seconds}; expected seconds above zero"))),
    }
}

/// Converts how long `grow` may wait.
pub fn wait_seconds(value: &Bound<'_, PyAny>) -> Result<Duration, ArgumentError> {
    match argument::<f64>("wait", value)? {
        seconds if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        seconds => Err(ArgumentError::Invalid(format!("wait is {seconds}; expected seconds from zero"))),
    }
}
