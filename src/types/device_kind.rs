//! The kinds of accelerator, and the one table that says how they differ.

use strum::VariantArray;

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub(crate) enum DeviceKind {
    Cuda,
    Rocm,
}

/// What differs between CUDA and ROCm, outside of their runtimes' functions.
pub(crate) struct DeviceProperties {
    /// The value of the `device` setting, which is also the name of the Cargo feature.
    pub name: &'static str,
    /// The name that messages use for this kind of device.
    pub title: &'static str,
    pub is_compiled_in: bool,
    /// The name of the backend that wraps the vendor's collective library, NCCL or RCCL.
    pub backend: &'static str,
    /// Whether the vendor's collective library numbers its algorithms as our tuner plugin does.
    pub has_tuner_plugin: bool,
    /// Whether the runtime reads an event's stream whenever the event is queried. A stream then has to outlive its
    /// events, and its handle has to name the same stream on every thread.
    pub events_read_their_stream: bool,
}

impl DeviceKind {
    /// The kind whose own collective library is behind the backend with this name.
    pub fn of_backend(name: &str) -> Option<Self> {
        Self::VARIANTS.iter().copied().find(|kind| kind.properties().backend == name)
    }

    pub const fn properties(self) -> DeviceProperties {
        match self {
            Self::Cuda => DeviceProperties {
                name: "cuda",
                title: "CUDA",
                is_compiled_in: cfg!(feature = "cuda"),
                backend: "nccl",
                has_tuner_plugin: true,
                events_read_their_stream: false,
            },
            Self::Rocm => DeviceProperties {
                name: "rocm",
                title: "ROCm",
                is_compiled_in: cfg!(feature = "rocm"),
                backend: "rccl",
                has_tuner_plugin: false,
                events_read_their_stream: true,
            },
        }
    }
}
