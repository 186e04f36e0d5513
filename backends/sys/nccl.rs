//! The parts of `nccl.h` that we use. RCCL has the same interface.

use std::ffi::{c_char, c_int, c_void};

use crate::device::StreamHandle;
use crate::platform::library::table::{codes, function_table, handles};

handles!(Comm);

codes!(Code(c_int) {
    SUCCESS = 0, ["ncclSuccess"];
    IN_PROGRESS = 7, ["ncclInProgress"];
});
codes!(DataType(c_int) {
    I8 = 0, ["ncclInt8"];
    U8 = 1, ["ncclUint8"];
    I32 = 2, ["ncclInt32"];
    U32 = 3, ["ncclUint32"];
    I64 = 4, ["ncclInt64"];
    U64 = 5, ["ncclUint64"];
    F16 = 6, ["ncclFloat16"];
    F32 = 7, ["ncclFloat32"];
    F64 = 8, ["ncclFloat64"];
    BF16 = 9, ["ncclBfloat16"];
    F8E4M3 = 10, ["ncclFloat8e4m3"];
    F8E5M2 = 11, ["ncclFloat8e5m2"];
});
codes!(RedOp(c_int) {
    SUM = 0, ["ncclSum"];
    PROD = 1, ["ncclProd"];
    MAX = 2, ["ncclMax"];
    MIN = 3, ["ncclMin"];
    AVG = 4, ["ncclAvg"];
});

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub [u8; 128]);

codes!(Residence(c_int) {
    DEVICE = 0, ["ncclScalarDevice"];
    HOST = 1, ["ncclScalarHostImmediate"];
});
pub(crate) const NO_COLOR: c_int = -1;

/// `ncclConfig_t`, for which only null is ever passed.
pub(crate) enum CommConfig {}

function_table! {
    struct Version {
        get: ["ncclGetVersion"] fn(*mut c_int) -> Code;
    }
}

function_table! {
    struct Nccl {
        unique_id: ["ncclGetUniqueId"] fn(*mut UniqueId) -> Code;
        init: ["ncclCommInitRank"] fn(*mut Comm, c_int, UniqueId, c_int) -> Code;
        abort: ["ncclCommAbort"] fn(Comm) -> Code;
        destroy: ["ncclCommDestroy"] fn(Comm) -> Code;
        state: ["ncclCommGetAsyncError"] fn(Comm, *mut Code) -> Code;
        count: ["ncclCommCount"] fn(Comm, *mut c_int) -> Code;
        describe: ["ncclGetErrorString"] fn(Code) -> *const c_char;
        group_start: ["ncclGroupStart"] fn() -> Code;
        group_end: ["ncclGroupEnd"] fn() -> Code;
        send: ["ncclSend"] fn(*const c_void, usize, DataType, c_int, Comm, StreamHandle) -> Code;
        recv: ["ncclRecv"] fn(*mut c_void, usize, DataType, c_int, Comm, StreamHandle) -> Code;
        broadcast: ["ncclBroadcast"] fn(*const c_void, *mut c_void, usize, DataType, c_int, Comm, StreamHandle) -> Code;
        reduce: ["ncclReduce"] fn(*const c_void, *mut c_void, usize, DataType, RedOp, c_int, Comm, StreamHandle) -> Code;
        all_reduce: ["ncclAllReduce"] fn(*const c_void, *mut c_void, usize, DataType, RedOp, Comm, StreamHandle) -> Code;
        reduce_scatter: ["ncclReduceScatter"] fn(*const c_void, *mut c_void, usize, DataType, RedOp, Comm, StreamHandle) -> Code;
        all_gather: ["ncclAllGather"] fn(*const c_void, *mut c_void, usize, DataType, Comm, StreamHandle) -> Code;
    }
    optional {
        last_error: ["ncclGetLastError"] fn(Comm) -> *const c_char;
        revoke: ["ncclCommRevoke"] fn(Comm, c_int) -> Code;
        split: ["ncclCommSplit"] fn(Comm, c_int, c_int, *mut Comm, *mut CommConfig) -> Code;
        create_premultiplied_sum: ["ncclRedOpCreatePreMulSum"] fn(*mut RedOp, *mut c_void, DataType, Residence, Comm) -> Code;
        destroy_op: ["ncclRedOpDestroy"] fn(RedOp, Comm) -> Code;
        finalize: ["ncclCommFinalize"] fn(Comm) -> Code;
        all_to_all: ["ncclAlltoAll", "ncclAllToAll"] fn(*const c_void, *mut c_void, usize, DataType, Comm, StreamHandle) -> Code;
        gather: ["ncclGather"] fn(*const c_void, *mut c_void, usize, DataType, c_int, Comm, StreamHandle) -> Code;
        scatter: ["ncclScatter"] fn(*const c_void, *mut c_void, usize, DataType, c_int, Comm, StreamHandle) -> Code;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::library::header_check::HeaderCheck;

    #[test]
    #[ignore = "needs g++ and prepare_third_party.sh"]
    fn matches_the_nccl_header() {
        let mut check = HeaderCheck::new("#include <nccl.h>", &["nccl"]);
        check.alias::<Comm>("ncclComm_t");
        check.alias::<StreamHandle>("cudaStream_t");
        check.alias::<Code>("ncclResult_t");
        check.alias::<DataType>("ncclDataType_t");
        check.alias::<RedOp>("ncclRedOp_t");
        check.alias::<UniqueId>("ncclUniqueId");
        check.alias::<Residence>("ncclScalarResidence_t");
        check.assert(format_args!("NCCL_SPLIT_NOCOLOR == {NO_COLOR} && NCCL_REVOKE_DEFAULT == 0"));
        check.prefix::<CommConfig>("ncclConfig_t", Vec::new());
        [Code::VALUES, DataType::VALUES, RedOp::VALUES, Residence::VALUES]
            .iter()
            .for_each(|values| check.values(values));
        check.functions(Version::DECLARATIONS);
        check.functions(Nccl::DECLARATIONS);
        check.run(&["third_party/nccl/nvidia/nccl/include", "tests/stand_ins/include"], &["ncclGroupStart"]);
    }
}
