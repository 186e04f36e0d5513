//! The parts of `ucp.h` that we use. UCX reads only the fields that a struct's mask names, so each struct stops at the
//! last field that we use.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::platform::library::table::{codes, function_table, handles};

handles!(Settings, Context, Worker, Endpoint, Outcome, WorkerAddress, VaList);

codes!(Status(i8) {
    OK = 0, ["UCS_OK"];
    IN_PROGRESS = 1, ["UCS_INPROGRESS"];
    NO_MEMORY = -4, ["UCS_ERR_NO_MEMORY"];
    LAST = -100, ["UCS_ERR_LAST"];
});
codes!(Bit(u64) {
    CONTEXT_FEATURES = 1, ["UCP_PARAM_FIELD_FEATURES"];
    CONTEXT_ENDPOINTS = 64, ["UCP_PARAM_FIELD_ESTIMATED_NUM_EPS"];
    CONTEXT_PROCESSES_ON_HOST = 128, ["UCP_PARAM_FIELD_ESTIMATED_NUM_PPN"];
    FEATURE_TAG = 1, ["UCP_FEATURE_TAG"];
    FEATURE_WAKEUP = 16, ["UCP_FEATURE_WAKEUP"];
    CONTEXT_MEMORY_TYPES = 4, ["UCP_ATTR_FIELD_MEMORY_TYPES"];
    WORKER_THREAD_MODE = 1, ["UCP_WORKER_PARAM_FIELD_THREAD_MODE"];
    WORKER_ADDRESS = 2, ["UCP_WORKER_ATTR_FIELD_ADDRESS"];
    ENDPOINT_ADDRESS = 1, ["UCP_EP_PARAM_FIELD_REMOTE_ADDRESS"];
    ENDPOINT_ERROR_MODE = 2, ["UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE"];
    ENDPOINT_ERROR_HANDLER = 4, ["UCP_EP_PARAM_FIELD_ERR_HANDLER"];
    ENDPOINT_TRANSPORTS = 8, ["UCP_EP_ATTR_FIELD_TRANSPORTS"];
    REQUEST_FLAGS = 16, ["UCP_OP_ATTR_FIELD_FLAGS"];
    REQUEST_MEMORY_TYPE = 64, ["UCP_OP_ATTR_FIELD_MEMORY_TYPE"];
    REQUEST_NEVER_IMMEDIATE = 1 << 16, ["UCP_OP_ATTR_FLAG_NO_IMM_CMPL"];
    CLOSE_FORCE = 1, ["UCP_EP_CLOSE_FLAG_FORCE"];
});
codes!(Choice(c_int) {
    HOST_MEMORY = 0, ["UCS_MEMORY_TYPE_HOST"];
    CUDA_MEMORY = 1, ["UCS_MEMORY_TYPE_CUDA"];
    ONE_THREAD_AT_A_TIME = 1, ["UCS_THREAD_MODE_SERIALIZED"];
    HANDLE_PEER_ERRORS = 1, ["UCP_ERR_HANDLING_MODE_PEER"];
    LOG_FATAL = 0, ["UCS_LOG_LEVEL_FATAL"];
    LOG_ERROR = 1, ["UCS_LOG_LEVEL_ERROR"];
    LOG_WARNING = 2, ["UCS_LOG_LEVEL_WARN"];
    LOG_HANDLED = 0, ["UCS_LOG_FUNC_RC_STOP"];
});

impl Outcome {
    /// The request of an operation that is in progress, `None` if it is done already, or the status if it has failed.
    #[inline]
    pub fn request(self) -> Result<Option<Self>, Status> {
        match self.0.addr() as isize {
            0 => Ok(None),
            code if (Status::LAST.0.into()..0).contains(&code) => Err(Status(code as i8)),
            _ => Ok(Some(self)),
        }
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct ContextParams {
    pub field_mask: u64,
    pub features: u64,
    /// The size of a request and its two callbacks, the sender's mask, and whether workers share the context.
    pub unused: [usize; 5],
    pub estimated_num_eps: usize,
    pub estimated_num_ppn: usize,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct ContextAttributes {
    pub field_mask: u64,
    pub request_size: usize,
    pub thread_mode: Choice,
    pub memory_types: u64,
}

#[repr(C)]
pub(crate) struct WorkerParams {
    pub field_mask: u64,
    pub thread_mode: Choice,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct WorkerAttributes {
    pub field_mask: u64,
    pub thread_mode: Choice,
    pub address_flags: u32,
    pub address: WorkerAddress,
    pub address_length: usize,
}

#[repr(C)]
pub(crate) struct EndpointParams {
    pub field_mask: u64,
    pub address: WorkerAddress,
    pub err_mode: Choice,
    pub on_error: unsafe extern "C" fn(*mut c_void, Endpoint, Status),
    pub on_error_argument: *mut c_void,
}

#[repr(C)]
pub(crate) struct EndpointAttributes {
    pub field_mask: u64,
    /// The name, and two socket addresses.
    pub unused: [u64; 36],
    /// UCX takes the size of an entry from us, so an entry can stop after the transport's name.
    pub transports: *mut *const c_char,
    pub transport_count: c_uint,
    pub transport_size: usize,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct RequestParams {
    pub op_attr_mask: u32,
    pub flags: u32,
    /// The request, callback, datatype, user data and reply buffer. The default datatype is bytes.
    pub unused: [usize; 5],
    pub memory_type: Choice,
    pub also_unused: [usize; 2],
}

impl RequestParams {
    /// Parameters for a buffer in host or CUDA memory, with the bits of `more` added to the attribute mask.
    #[inline]
    pub fn for_memory(is_host: bool, more: u64) -> Self {
        let memory_type = if is_host { Choice::HOST_MEMORY } else { Choice::CUDA_MEMORY };
        Self { op_attr_mask: (Bit::REQUEST_MEMORY_TYPE.0 | more) as u32, memory_type, ..Default::default() }
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Received {
    pub sender_tag: u64,
    pub length: usize,
}

/// A struct with zeroed room after it, since UCX may copy the whole of its own, longer definition.
#[repr(C)]
pub(crate) struct Padded<T>(pub T, [u64; 48]);

impl<T> Padded<T> {
    pub fn new(fields: T) -> Self {
        Self(fields, [0; 48])
    }

    pub fn as_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}

pub(crate) type LogHandler =
    unsafe extern "C" fn(*const c_char, c_uint, *const c_char, Choice, *const c_void, *const c_char, VaList) -> Choice;

function_table! {
    struct Version {
        get: ["ucp_get_version"] fn(*mut c_uint, *mut c_uint, *mut c_uint) -> ();
    }
}

function_table! {
    struct Ucp {
        describe: ["ucs_status_string"] fn(Status) -> *const c_char;
        restore_signals: ["ucs_debug_disable_signals"] fn() -> ();
        push_log_handler: ["ucs_log_push_handler"] fn(LogHandler) -> ();
        read_settings: ["ucp_config_read"] fn(*const c_char, *const c_char, *mut Settings) -> Status;
        modify_settings: ["ucp_config_modify"] fn(Settings, *const c_char, *const c_char) -> Status;
        release_settings: ["ucp_config_release"] fn(Settings) -> ();
        init: ["ucp_init_version"] fn(c_uint, c_uint, *const ContextParams, Settings, *mut Context) -> Status;
        query_context: ["ucp_context_query"] fn(Context, *mut ContextAttributes) -> Status;
        cleanup: ["ucp_cleanup"] fn(Context) -> ();
        create_worker: ["ucp_worker_create"] fn(Context, *const WorkerParams, *mut Worker) -> Status;
        query_worker: ["ucp_worker_query"] fn(Worker, *mut WorkerAttributes) -> Status;
        release_address: ["ucp_worker_release_address"] fn(Worker, WorkerAddress) -> ();
        destroy_worker: ["ucp_worker_destroy"] fn(Worker) -> ();
        progress: ["ucp_worker_progress"] fn(Worker) -> c_uint;
        event_descriptor: ["ucp_worker_get_efd"] fn(Worker, *mut c_int) -> Status;
        arm: ["ucp_worker_arm"] fn(Worker) -> Status;
        flush: ["ucp_ep_flush_nbx"] fn(Endpoint, *const RequestParams) -> Outcome;
        create_endpoint: ["ucp_ep_create"] fn(Worker, *const EndpointParams, *mut Endpoint) -> Status;
        query_endpoint: ["ucp_ep_query"] fn(Endpoint, *mut EndpointAttributes) -> Status;
        close_endpoint: ["ucp_ep_close_nbx"] fn(Endpoint, *const RequestParams) -> Outcome;
        send: ["ucp_tag_send_nbx"] fn(Endpoint, *const c_void, usize, u64, *const RequestParams) -> Outcome;
        send_synchronously: ["ucp_tag_send_sync_nbx"] fn(Endpoint, *const c_void, usize, u64, *const RequestParams) -> Outcome;
        recv: ["ucp_tag_recv_nbx"] fn(Worker, *mut c_void, usize, u64, u64, *const RequestParams) -> Outcome;
        test: ["ucp_request_check_status"] fn(Outcome) -> Status;
        test_recv: ["ucp_tag_recv_request_test"] fn(Outcome, *mut Received) -> Status;
        cancel: ["ucp_request_cancel"] fn(Worker, Outcome) -> ();
        free: ["ucp_request_free"] fn(Outcome) -> ();
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::platform::library::header_check::{HeaderCheck, fields};

    #[rstest]
    #[case::current("third_party/ucx/libucx/include")]
    #[case::oldest("third_party/ucx-1.17/libucx/include")]
    #[ignore = "needs g++ and prepare_third_party.sh"]
    fn matches_the_ucp_header(#[case] folder: &str) {
        // The libraries export this function, but install no header for it.
        let includes = "#include <ucp/api/ucp.h>\n#include <ucs/debug/log_def.h>\nvoid ucs_debug_disable_signals();";
        let mut check = HeaderCheck::new(includes, &["uc", "UC"]);
        check.alias::<Settings>("ucp_config_t*");
        check.alias::<Context>("ucp_context_h");
        check.alias::<Worker>("ucp_worker_h");
        check.alias::<Endpoint>("ucp_ep_h");
        check.alias::<Outcome>("ucs_status_ptr_t");
        check.alias::<WorkerAddress>("ucp_address_t*");
        check.alias::<Status>("ucs_status_t");
        check.alias_as::<LogHandler>("LogHandler", "ucs_log_func_t");
        let handler = "ucs_log_func_rc_t(*)(const char*, unsigned, const char*, ucs_log_level_t, const ucs_log_component_config_t*, const char*, va_list)";
        check.assert(format_args!("std::is_same_v<LogHandler, {handler}> && sizeof(ucs_log_level_t) == 4"));
        check.assert("std::is_same_v<ucp_err_handler_cb_t, void(*)(void*, Endpoint, Status)>");
        let context = fields!(ContextParams: field_mask, features, estimated_num_eps, estimated_num_ppn);
        check.prefix::<ContextParams>("ucp_params_t", context);
        let attributes = fields!(
            EndpointAttributes: field_mask,
            transports as "transports.entries",
            transport_count as "transports.num_entries",
            transport_size as "transports.entry_size"
        );
        check.prefix::<EndpointAttributes>("ucp_ep_attr_t", attributes);
        check.assert("offsetof(ucp_transport_entry_t, transport_name) == 0");
        check.prefix::<ContextAttributes>("ucp_context_attr_t", fields!(ContextAttributes: field_mask, memory_types));
        check.prefix::<WorkerParams>("ucp_worker_params_t", fields!(WorkerParams: field_mask, thread_mode));
        check.prefix::<WorkerAttributes>(
            "ucp_worker_attr_t",
            fields!(WorkerAttributes: field_mask, address, address_length),
        );
        let endpoint = fields!(EndpointParams: field_mask, address, err_mode, on_error as "err_handler.cb", on_error_argument as "err_handler.arg");
        check.prefix::<EndpointParams>("ucp_ep_params_t", endpoint);
        check.prefix::<RequestParams>("ucp_request_param_t", fields!(RequestParams: op_attr_mask, flags, memory_type));
        check.prefix::<Received>("ucp_tag_recv_info_t", fields!(Received: sender_tag, length));
        check.assert(format_args!("sizeof(Received) == {}", size_of::<Received>()));
        for padded in
            "ContextParams ContextAttributes WorkerParams WorkerAttributes EndpointParams EndpointAttributes".split(' ')
        {
            check.assert(format_args!("sizeof({padded}) <= {}", size_of::<Padded<()>>()));
        }
        [Status::VALUES, Bit::VALUES, Choice::VALUES].iter().for_each(|values| check.values(values));
        check.functions(Version::DECLARATIONS);
        check.functions(Ucp::DECLARATIONS);
        check.run(&[folder], &["ucp_cleanup"]);
    }
}
