//! The kinds of accelerator, and the one table that says how they differ.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub(crate) enum DeviceKind {
    Cuda,
    Rocm,
}

pub(crate) struct DeviceProperties {
    /// The value of the `device` setting, which is also the name of the Cargo feature.
    pub name: &'static str,
    /// What messages call it.
    pub title: &'static str,
    pub is_compiled_in: bool,
    /// The backend that wraps the vendor's own collective library.
    pub backend: &'static str,
    /// Whether that library numbers its algorithms as our tuner plugin does.
    pub has_tuner_plugin: bool,
    /// Whether the runtime reads an event's stream whenever it is asked about the event. A stream then has to outlive
    /// its events, and to mean the same on every thread.
    pub events_read_their_stream: bool,
}

impl DeviceKind {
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
