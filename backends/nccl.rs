use super::xccl::Vendor;
use crate::buffer::Memory;
use crate::device::runtime::CUDA_HOMES;
use crate::library::Wanted;

pub(crate) const NCCL: Vendor = Vendor {
    name: "nccl",
    memory: Memory::Cuda,
    library: Wanted {
        title: "NCCL",
        setting: "nccl_library",
        files: &["libnccl.so.2", "libnccl.so"],
        pip_folders: &["nvidia/nccl/lib"],
        homes: CUDA_HOMES,
        remedy: "pip install nvidia-nccl-cu12",
    },
};
