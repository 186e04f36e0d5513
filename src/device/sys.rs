//! The CUDA driver API and HIP, which mostly differ only in spelling.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::platform::library::table::{codes, function_table, handles};

// An address is an integer in CUDA and a pointer in HIP; both are passed alike.
handles!(Address, StreamHandle, EventHandle, Context, Module, Function);

codes!(Status(c_int) {
    SUCCESS = 0, ["CUDA_SUCCESS", "hipSuccess"];
    NOT_READY = 600, ["CUDA_ERROR_NOT_READY", "hipErrorNotReady"];
    CAPTURE_UNSUPPORTED = 900, ["CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "hipErrorStreamCaptureUnsupported"];
    CAPTURED_EVENT = 907, ["CUDA_ERROR_CAPTURED_EVENT", "hipErrorCapturedEvent"];
});
codes!(CaptureStatus(c_int) { NONE = 0, ["CU_STREAM_CAPTURE_STATUS_NONE", "hipStreamCaptureStatusNone"]; });
codes!(CaptureMode(c_int) { RELAXED = 2, ["CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed"]; });
codes!(Flags(c_uint) {
    NON_BLOCKING_STREAM = 1, ["CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking"];
    TIMED_EVENT = 0, ["CU_EVENT_DEFAULT", "hipEventDefault"];
    UNTIMED_EVENT = 2, ["CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming"];
});
codes!(Attribute(c_int) {
    MAJOR = 75, ["CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR"];
    MINOR = 76, ["CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR"];
});

#[derive(Default)]
#[repr(C)]
pub(crate) struct Uuid(pub [u8; 16]);

function_table! {
    struct Driver {
        init: ["cuInit", "hipInit"] fn(c_uint) -> Status;
        version: ["cuDriverGetVersion", "hipRuntimeGetVersion"] fn(*mut c_int) -> Status;
        count: ["cuDeviceGetCount", "hipGetDeviceCount"] fn(*mut c_int) -> Status;
        get: ["cuDeviceGet", "hipDeviceGet"] fn(*mut c_int, c_int) -> Status;
        bus_id: ["cuDeviceGetPCIBusId", "hipDeviceGetPCIBusId"] fn(*mut c_char, c_int, c_int) -> Status;
        synchronize: ["cuCtxSynchronize", "hipDeviceSynchronize"] fn() -> Status;
        allocate: ["cuMemAlloc_v2", "hipMalloc"] fn(*mut Address, usize) -> Status;
        free: ["cuMemFree_v2", "hipFree"] fn(Address) -> Status;
        allocate_pinned: ["cuMemHostAlloc", "hipHostMalloc"] fn(*mut *mut c_void, usize, c_uint) -> Status;
        free_pinned: ["cuMemFreeHost", "hipHostFree"] fn(*mut c_void) -> Status;
        upload: ["cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"] fn(Address, *const c_void, usize, StreamHandle) -> Status;
        download: ["cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"] fn(*mut c_void, Address, usize, StreamHandle) -> Status;
        copy: ["cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"] fn(Address, Address, usize, StreamHandle) -> Status;
        fill: ["cuMemsetD8Async", "hipMemsetD8Async"] fn(Address, u8, usize, StreamHandle) -> Status;
        create_stream: ["cuStreamCreate", "hipStreamCreateWithFlags"] fn(*mut StreamHandle, Flags) -> Status;
        destroy_stream: ["cuStreamDestroy_v2", "hipStreamDestroy"] fn(StreamHandle) -> Status;
        synchronize_stream: ["cuStreamSynchronize", "hipStreamSynchronize"] fn(StreamHandle) -> Status;
        is_capturing: ["cuStreamIsCapturing", "hipStreamIsCapturing"] fn(StreamHandle, *mut CaptureStatus) -> Status;
        swap_capture_mode: ["cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"] fn(*mut CaptureMode) -> Status;
        create_event: ["cuEventCreate", "hipEventCreateWithFlags"] fn(*mut EventHandle, Flags) -> Status;
        destroy_event: ["cuEventDestroy_v2", "hipEventDestroy"] fn(EventHandle) -> Status;
        record: ["cuEventRecord", "hipEventRecord"] fn(EventHandle, StreamHandle) -> Status;
        query: ["cuEventQuery", "hipEventQuery"] fn(EventHandle) -> Status;
        elapsed: ["cuEventElapsedTime", "hipEventElapsedTime"] fn(*mut f32, EventHandle, EventHandle) -> Status;
    }
    optional {
        uuid: ["cuDeviceGetUuid_v2", "hipDeviceGetUuid"] fn(*mut Uuid, c_int) -> Status;
    }
}

function_table! {
    struct CudaOnly {
        error_name: ["cuGetErrorName"] fn(Status, *mut *const c_char) -> Status;
        retain: ["cuDevicePrimaryCtxRetain"] fn(*mut Context, c_int) -> Status;
        release: ["cuDevicePrimaryCtxRelease_v2"] fn(c_int) -> Status;
        current: ["cuCtxGetCurrent"] fn(*mut Context) -> Status;
        set_current: ["cuCtxSetCurrent"] fn(Context) -> Status;
        attribute: ["cuDeviceGetAttribute"] fn(*mut c_int, Attribute, c_int) -> Status;
        load_module: ["cuModuleLoadData"] fn(*mut Module, *const c_void) -> Status;
        unload_module: ["cuModuleUnload"] fn(Module) -> Status;
        function: ["cuModuleGetFunction"] fn(*mut Function, Module, *const c_char) -> Status;
        launch: ["cuLaunchKernel"] fn(
            Function, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, StreamHandle, *mut *mut c_void, *mut *mut c_void
        ) -> Status;
    }
}

function_table! {
    struct HipOnly {
        error_name: ["hipGetErrorName"] fn(Status) -> *const c_char;
        current: ["hipGetDevice"] fn(*mut c_int) -> Status;
        set_current: ["hipSetDevice"] fn(c_int) -> Status;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::library::header_check::HeaderCheck;

    fn check_driver(
        check: &mut HeaderCheck,
        [address, stream, event, status, capture_status, capture_mode, uuid]: [&str; 7],
    ) {
        check.alias::<Address>(address);
        check.alias::<StreamHandle>(stream);
        check.alias::<EventHandle>(event);
        check.alias::<Status>(status);
        check.alias::<CaptureStatus>(capture_status);
        check.alias::<CaptureMode>(capture_mode);
        check.alias::<Uuid>(uuid);
        check.alias::<Flags>("unsigned");
        [Status::VALUES, CaptureStatus::VALUES, CaptureMode::VALUES, Flags::VALUES]
            .iter()
            .for_each(|values| check.values(values));
        check.functions(Driver::DECLARATIONS);
    }

    #[test]
    #[ignore = "needs g++ and prepare_third_party.sh"]
    fn matches_the_cuda_header() {
        let mut check = HeaderCheck::new("#include <cuda.h>", &["cu", "CU"]);
        check_driver(
            &mut check,
            [
                "CUdeviceptr",
                "CUstream",
                "CUevent",
                "CUresult",
                "CUstreamCaptureStatus",
                "CUstreamCaptureMode",
                "CUuuid",
            ],
        );
        check.alias::<Context>("CUcontext");
        check.alias::<Module>("CUmodule");
        check.alias::<Function>("CUfunction");
        check.alias::<Attribute>("CUdevice_attribute");
        check.values(Attribute::VALUES);
        check.functions(CudaOnly::DECLARATIONS);
        check.run(&["third_party/cuda/nvidia/cuda_runtime/include"], &["cuInit"]);
    }

    #[test]
    #[ignore = "needs g++ and prepare_third_party.sh on Debian 12"]
    fn matches_the_debian_hip_header() {
        // The C++ overloads are turned off, so that each name is one function.
        let includes =
            "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n#include <hip/hip_runtime_api.h>";
        let mut check = HeaderCheck::new(includes, &["hip"]);
        let types = [
            "hipDeviceptr_t",
            "hipStream_t",
            "hipEvent_t",
            "hipError_t",
            "hipStreamCaptureStatus",
            "hipStreamCaptureMode",
            "hipUUID",
        ];
        check_driver(&mut check, types);
        check.functions(HipOnly::DECLARATIONS);
        check.run(&["third_party/hip/usr/include"], &["hipInit"]);
    }
}
