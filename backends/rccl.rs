//! Where to find RCCL. The rest of its backend is in `nccl_common`.

use super::nccl_common::Vendor;
use crate::device::runtime::ROCM_HOMES;
use crate::platform::library::LibrarySpec;
use crate::types::device_kind::DeviceKind;

pub(crate) const RCCL: Vendor = Vendor {
    device: DeviceKind::Rocm,
    library: LibrarySpec {
        title: "RCCL",
        setting: "rccl_library",
        files: &["librccl.so.1", "librccl.so", "rccl.dll"],
        pip_folders: &["torch/lib", "_rocm_sdk_libraries/lib"],
        homes: ROCM_HOMES,
        remedy: "install ROCm's rccl package",
    },
};
