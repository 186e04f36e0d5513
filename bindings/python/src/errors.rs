use std::time::Duration;

use anyccl::{Error, ErrorKind};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

/// The class in `anyccl._errors` that has the kind's name.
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

/// Why an argument is no good.
pub enum Unfit {
    Because(String),
    /// Such as `KeyboardInterrupt`, which is no fault of the argument.
    Raised(PyErr),
}

impl Unfit {
    pub fn from_python(py: Python<'_>, name: &str, raised: PyErr) -> Self {
        if raised.is_instance_of::<PyException>(py) {
            Self::Because(format!("{name} cannot be used: {}", raised.value(py)))
        } else {
            Self::Raised(raised)
        }
    }

    pub fn reason(&self) -> &str {
        if let Self::Because(reason) = self { reason } else { "it was interrupted" }
    }

    /// For a call that has no sequence number to use up.
    pub fn into_exception(self, py: Python<'_>) -> PyErr {
        match self {
            Self::Because(reason) => exception(py, &invalid(reason)),
            Self::Raised(raised) => raised,
        }
    }
}

/// Converts an argument here and not in a signature, so that a refusal still reaches the communicator.
pub fn argument<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> Result<T, Unfit> {
    value.extract::<T>().map_err(|raised| Unfit::from_python(value.py(), name, raised.into()))
}

pub fn seconds(value: &Bound<'_, PyAny>) -> Result<Option<Duration>, Unfit> {
    match argument::<Option<f64>>("the timeout", value)? {
        None => Ok(None),
        Some(seconds) if seconds > 0.0 => Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))),
        Some(seconds) => Err(Unfit::Because(format!("the timeout is {seconds}; expected seconds above zero"))),
    }
}
