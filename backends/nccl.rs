//! Where to find NCCL. The rest of its backend is in `nccl_common`.

use super::nccl_common::Vendor;
use crate::device::runtime::CUDA_HOMES;
use crate::platform::library::LibrarySpec;
use crate::types::device_kind::DeviceKind;

pub(crate) const NCCL: Vendor = Vendor {
    device: DeviceKind::Cuda,
    library: LibrarySpec {
        title: "NCCL",
        setting: "nccl_library",
        files: &["libnccl.so.2", "libnccl.so", "nccl.dll", "libnccl.dll"],
        pip_folders: &["nvidia/nccl/lib", "nvidia/nccl/bin"],
        homes: CUDA_HOMES,
        remedy: "on Linux, pip install nvidia-nccl-cu12",
    },
};
