//! Loads a vendor's runtime and opens one of its devices.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use super::sys::{Attribute, Context, CudaOnly, Driver, HipOnly, Status, Uuid};
use crate::bootstrap::config::Config;
use crate::platform::library::{self, Library, LibrarySpec};
use crate::types::device_kind::DeviceKind;
use crate::types::error::{Error, ErrorKind, Result, error};

pub(crate) const CUDA_HOMES: (&[&str], &str) = (&["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda");
pub(crate) const ROCM_HOMES: (&[&str], &str) = (&["ROCM_PATH", "ROCM_HOME", "HIP_PATH"], "/opt/rocm");

/// The driver's library belongs to the kernel module, so no environment has a copy that works.
const CUDA: LibrarySpec = LibrarySpec {
    title: "the CUDA driver",
    setting: "cuda_library",
    files: &["libcuda.so.1", "nvcuda.dll"],
    pip_folders: &[],
    homes: (&[], ""),
    remedy: "install NVIDIA's driver",
};
const HIP: LibrarySpec = LibrarySpec {
    title: "HIP",
    setting: "hip_library",
    files: &[
        "libamdhip64.so",
        "libamdhip64.so.7",
        "libamdhip64.so.6",
        "libamdhip64.so.5",
        "amdhip64_7.dll",
        "amdhip64_6.dll",
        "amdhip64.dll",
    ],
    pip_folders: &["torch/lib", "_rocm_sdk_core/lib", "_rocm_sdk_core/bin"],
    homes: ROCM_HOMES,
    remedy: "install ROCm",
};

pub(super) enum VendorApi {
    Cuda(CudaOnly),
    Hip(HipOnly),
}

pub(crate) struct Runtime {
    pub(super) api: Driver,
    pub(super) vendor_api: VendorApi,
    pub kind: DeviceKind,
    /// Its path and version.
    pub description: String,
    pub devices: usize,
}

impl Runtime {
    /// Fails unless there is a device.
    pub fn load(kind: DeviceKind, config: &Config) -> Result<Self> {
        let (wanted, extras): (_, fn(&Library) -> _) = match kind {
            DeviceKind::Cuda => (CUDA, |library| CudaOnly::load(library).map(VendorApi::Cuda)),
            DeviceKind::Rocm => (HIP, |library| HipOnly::load(library).map(VendorApi::Hip)),
        };
        let tables = |library: &Library| Ok((extras(library)?, Driver::load(library)?));
        let (library, (vendor_api, api)) = wanted.load(&config.libraries, tables)?;
        let (mut version, mut count) = (0, 0);
        // SAFETY: each call writes one integer, and the count is asked for only after initialising.
        let status = unsafe {
            (api.version)(&mut version);
            match (api.init)(0) {
                Status::SUCCESS => (api.count)(&mut count),
                failure => failure,
            }
        };
        let path = library.path.display();
        let description = match kind {
            DeviceKind::Cuda => format!("CUDA driver {}.{} at {path}", version / 1000, version % 1000 / 10),
            DeviceKind::Rocm => format!("HIP {}.{} at {path}", version / 10_000_000, version / 100_000 % 100),
        };
        let runtime = Self { api, vendor_api, kind, description, devices: count as usize };
        if status != Status::SUCCESS || count < 1 {
            let (found, reason) = (&runtime.description, runtime.name_of(status));
            return Err(error!(
                Unavailable,
                "{found} finds no device ({reason}); check the driver and the devices' permissions"
            ));
        }
        Ok(runtime)
    }

    fn name_of(&self, status: Status) -> String {
        let mut name: *const c_char = std::ptr::null();
        // SAFETY: both give null or a static string, for any code.
        unsafe {
            match &self.vendor_api {
                VendorApi::Cuda(cuda) => _ = (cuda.error_name)(status, &mut name),
                VendorApi::Hip(hip) => name = (hip.error_name)(status),
            }
            format!("{}, code {}", library::text(name), status.0)
        }
    }

    #[inline]
    pub(super) fn check(&self, status: Status, attempt: &str) -> Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.failure(status, attempt)) }
    }

    #[cold]
    fn failure(&self, status: Status, attempt: &str) -> Error {
        error!(Backend, "cannot {attempt}: {}", self.name_of(status))
    }
}

/// One GPU. With CUDA this holds its primary context, which is the one that the runtime API and frameworks use.
pub(crate) struct Device {
    pub runtime: Runtime,
    pub index: usize,
    pub(super) handle: c_int,
    pub(super) context: Context,
}

impl Device {
    /// The device that the settings name.
    pub fn open(config: &Config) -> Result<Arc<Self>> {
        let chosen = config.device.kind.zip(config.device_index(config.local_rank()));
        let (kind, index) = chosen.ok_or_else(|| error!(InvalidArgument, "device is none; expected cuda or rocm"))?;
        config.device.require_feature()?;
        let runtime = Runtime::load(kind, config)?;
        if index >= runtime.devices {
            let (vendor, count) = (config.device.name(), runtime.devices);
            return Err(error!(
                Unavailable,
                "there is no device {vendor}:{index}, only {count}; set device = {vendor}:N"
            ));
        }
        let (mut handle, mut context) = (0, Context::default());
        // SAFETY: the runtime is initialised, and each call writes one value.
        let status = unsafe {
            match ((runtime.api.get)(&mut handle, index as c_int), &runtime.vendor_api) {
                (Status::SUCCESS, VendorApi::Cuda(cuda)) => (cuda.retain)(&mut context, handle),
                (status, _) => status,
            }
        };
        runtime
            .check(status, "open the device")
            .map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))?;
        Ok(Arc::new(Self { runtime, index, handle, context }))
    }

    /// CUDA's compute capability, as its major and minor number. A device of another vendor has none.
    pub fn compute_capability(&self) -> Result<Option<[c_int; 2]>> {
        let (VendorApi::Cuda(api), mut version) = (&self.runtime.vendor_api, [0; 2]) else { return Ok(None) };
        for (part, attribute) in version.iter_mut().zip([Attribute::MAJOR, Attribute::MINOR]) {
            // SAFETY: the call writes one integer.
            let status = unsafe { (api.attribute)(part, attribute, self.handle) };
            self.runtime.check(status, "get the device's architecture")?;
        }
        Ok(Some(version))
    }

    /// Tells this device from all others, even from another partition of its card. A driver that is too old for
    /// partitions gives the [`bus_id`](Self::bus_id).
    pub fn uuid(&self) -> Result<String> {
        let (Some(get), mut id) = (self.runtime.api.uuid, Uuid::default()) else { return self.bus_id() };
        // SAFETY: it writes one id.
        self.runtime.check(unsafe { get(&mut id, self.handle) }, "identify the device")?;
        Ok(u128::from_be_bytes(id.0).to_string())
    }

    /// Tells this device's card from the host's others, however a process numbers them.
    pub fn bus_id(&self) -> Result<String> {
        let mut id = [0; 64];
        // SAFETY: the call writes less than the length given, and the last byte stays zero.
        unsafe {
            self.runtime.check((self.runtime.api.bus_id)(id.as_mut_ptr(), 63, self.handle), "identify the device")?;
            Ok(library::text(id.as_ptr()))
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let VendorApi::Cuda(cuda) = &self.runtime.vendor_api {
            // SAFETY: this undoes our one `retain`, and everything made in the context holds the device.
            unsafe { (cuda.release)(self.handle) };
        }
    }
}
