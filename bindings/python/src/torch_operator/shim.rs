//! The part of PyTorch's stable C interface that an operator needs, from `torch/csrc/stable/c/shim.h` and
//! `torch/csrc/inductor/aoti_torch/c/shim.h`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::{mem, ptr, slice};

use anyccl::{BufMut, DType, Place};
use libloading::Library;

/// The release whose encoding of arguments is used: 2.10, the first that passes strings.
const ABI_VERSION: u64 = 2 << 56 | 10 << 48;

/// An argument of an operator. A tensor or a string is a pointer that the callee owns.
pub type Value = u64;
pub type Kernel = unsafe extern "C-unwind" fn(stack: *mut Value, arguments: u64, results: u64);

type Opaque = *mut c_void;
type Text = *const c_char;
/// A function that reads one property of a tensor or a string, and returns 0 on success.
type Getter<T> = unsafe extern "C" fn(Opaque, *mut T) -> i32;
type Deleter = unsafe extern "C" fn(Opaque) -> i32;

/// The types that the kernel reduces by itself, by torch's names. Any other is redispatched.
const DTYPES: [(&str, DType); 8] = [
    ("float32", DType::F32),
    ("bfloat16", DType::BF16),
    ("float16", DType::F16),
    ("float64", DType::F64),
    ("int64", DType::I64),
    ("int32", DType::I32),
    ("int8", DType::I8),
    ("uint8", DType::U8),
];

/// The functions of torch's C interface that the kernel calls.
pub struct Shim {
    new_library: unsafe extern "C" fn(namespace: Text, key: Text, file: Text, line: u32, *mut Opaque) -> i32,
    implement: unsafe extern "C" fn(library: Opaque, name: Text, Kernel, version: u64) -> i32,
    dispatch: unsafe extern "C" fn(name: Text, overload: Text, stack: *mut Value, version: u64) -> i32,
    check: unsafe extern "C-unwind" fn(condition: bool, function: Text, file: Text, line: u32, message: Text),
    data: Getter<*mut c_void>,
    count: Getter<i64>,
    dtype: Getter<i32>,
    is_contiguous: Getter<bool>,
    delete_tensor: Deleter,
    string_length: Getter<usize>,
    string_bytes: Getter<Text>,
    delete_string: Deleter,
    /// Torch's number for each type.
    dtypes: Vec<(i32, DType)>,
}

/// The arguments of `all_reduce_`, which have to end in [`release`](Self::release) or [`redispatch`](Self::redispatch).
pub struct KernelArguments<'a> {
    shim: &'a Shim,
    stack: &'a mut [Value; 2],
}

impl Shim {
    /// Finds the functions in the `torch_cpu` library at `path`, which the process has already loaded.
    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: loading it again runs no code, and it is never unloaded. Each type is the one in torch's header.
        unsafe {
            let library = mem::ManuallyDrop::new(Library::new(path)?);
            let dtypes = DTYPES.iter().map(|&(name, dtype)| {
                let number = library.get::<unsafe extern "C" fn() -> i32>(format!("aoti_torch_dtype_{name}"))?;
                Ok((number(), dtype))
            });
            Ok(Self {
                new_library: *library.get("aoti_torch_library_init_impl")?,
                implement: *library.get("torch_library_impl")?,
                dispatch: *library.get("torch_call_dispatcher")?,
                check: *library.get("aoti_torch_check")?,
                data: *library.get("torch_get_mutable_data_ptr")?,
                count: *library.get("aoti_torch_get_numel")?,
                dtype: *library.get("aoti_torch_get_dtype")?,
                is_contiguous: *library.get("aoti_torch_is_contiguous")?,
                delete_tensor: *library.get("aoti_torch_delete_tensor_object")?,
                string_length: *library.get("torch_string_length")?,
                string_bytes: *library.get("torch_string_c_str")?,
                delete_string: *library.get("torch_delete_string")?,
                dtypes: dtypes.collect::<Result<_, _>>()?,
            })
        }
    }

    /// Makes `kernel` serve dense CPU tensors for the rest of the process's life. Returns whether torch took it.
    pub fn register(&self, namespace: &'static CStr, name: &CStr, kernel: Kernel) -> bool {
        let mut library = ptr::null_mut();
        // SAFETY: the strings that torch keeps are static, and the library is used only if it was made.
        unsafe {
            (self.new_library)(namespace.as_ptr(), c"CPU".as_ptr(), namespace.as_ptr(), 0, &mut library) == 0
                && (self.implement)(library, name.as_ptr(), kernel, ABI_VERSION) == 0
        }
    }

    /// Throws a C++ exception, which is the only way for a kernel to fail.
    pub fn throw(&self, message: &str) {
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        // SAFETY: torch copies the message, and both this function's type and the kernel's allow unwinding.
        unsafe { (self.check)(false, c"all_reduce_".as_ptr(), c"anyccl".as_ptr(), 0, message.as_ptr()) };
    }
}

impl<'a> KernelArguments<'a> {
    /// # Safety
    /// `stack` is what torch has given to a [`Kernel`] that takes a dense CPU tensor and a string.
    pub unsafe fn new(shim: &'a Shim, stack: *mut Value) -> Self {
        // SAFETY: such a stack has two values.
        Self { shim, stack: unsafe { &mut *stack.cast() } }
    }

    fn object(&self, index: usize) -> Opaque {
        ptr::with_exposed_provenance_mut(self.stack[index] as usize)
    }

    fn get<T: Default>(&self, getter: Getter<T>, index: usize) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the callers pair a tensor's getters with the first argument and a string's with the second.
        (unsafe { getter(self.object(index), &mut value) } == 0).then_some(value)
    }

    pub fn group(&self) -> Option<&[u8]> {
        let (bytes, length) = (self.get(self.shim.string_bytes, 1)?, self.get(self.shim.string_length, 1)?);
        // SAFETY: the string lives until the arguments are released.
        Some(unsafe { slice::from_raw_parts(bytes.cast(), length) })
    }

    /// The tensor's memory, or `None` unless it is contiguous and of a common type.
    pub fn buffer(&mut self) -> Option<BufMut<'_>> {
        let shim = self.shim;
        self.get(shim.is_contiguous, 0)?.then_some(())?;
        let number = self.get(shim.dtype, 0)?;
        let &(_, dtype) = shim.dtypes.iter().find(|(theirs, _)| *theirs == number)?;
        let (address, count) = (self.get(shim.data, 0)?, self.get(shim.count, 0)?.try_into().ok()?);
        // SAFETY: the tensor has this memory until it is released. The program has to keep other threads off it.
        Some(unsafe { BufMut::from_raw(address, count, dtype, Place::host()) })
    }

    pub fn release(self) {
        // SAFETY: the kernel owns the tensor and the string, and nothing borrows from them any more.
        unsafe { ((self.shim.delete_tensor)(self.object(0)), (self.shim.delete_string)(self.object(1))) };
    }

    /// Calls another operator with the same schema. Returns whether that succeeded.
    pub fn redispatch(self, operator: &CStr) -> bool {
        // SAFETY: the dispatcher takes over the arguments, and the operator has no results to write.
        unsafe { (self.shim.dispatch)(operator.as_ptr(), c"".as_ptr(), self.stack.as_mut_ptr(), ABI_VERSION) == 0 }
    }
}
