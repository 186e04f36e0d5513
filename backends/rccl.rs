use super::xccl::Vendor;
use crate::buffer::Memory;
use crate::device::runtime::ROCM_HOMES;
use crate::library::Wanted;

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
