use super::nccl_common::Vendor;
use crate::device::runtime::ROCM_HOMES;
use crate::platform::library::Wanted;
use crate::types::buffer::Memory;

pub(crate) const RCCL: Vendor = Vendor {
    name: "rccl",
    memory: Memory::Rocm,
    library: Wanted {
        title: "RCCL",
        setting: "rccl_library",
        files: &["librccl.so.1", "librccl.so", "rccl.dll"],
        pip_folders: &["torch/lib", "_rocm_sdk_libraries/lib"],
        homes: ROCM_HOMES,
        remedy: "install ROCm's rccl package",
    },
};
