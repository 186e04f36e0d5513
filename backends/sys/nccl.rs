//! `nccl.h`, which RCCL follows.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::device::StreamHandle;
use crate::library::table::{codes, function_table, handles};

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

/// The start of `ncclConfig_t`, as it was in 2.14. Later versions give the fields after `size` bytes their defaults.
#[repr(C)]
pub(crate) struct CommConfig {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Padding in 2.14. Since a later version copies it, it holds that version's "not set".
    cluster_size: c_int,
}

impl CommConfig {
    pub const NON_BLOCKING: Self =
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: 21400, blocking: 0, cluster_size: c_int::MIN };
}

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
        init_with: ["ncclCommInitRankConfig"] fn(*mut Comm, c_int, UniqueId, c_int, *mut CommConfig) -> Code;
        finalize: ["ncclCommFinalize"] fn(Comm) -> Code;
        all_to_all: ["ncclAlltoAll", "ncclAllToAll"] fn(*const c_void, *mut c_void, usize, DataType, Comm, StreamHandle) -> Code;
        gather: ["ncclGather"] fn(*const c_void, *mut c_void, usize, DataType, c_int, Comm, StreamHandle) -> Code;
        scatter: ["ncclScatter"] fn(*const c_void, *mut c_void, usize, DataType, c_int, Comm, StreamHandle) -> Code;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::library::header_check::{HeaderCheck, fields};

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
        check.prefix::<CommConfig>(
            "ncclConfig_t",
            fields!(CommConfig: size, magic, version, blocking, cluster_size as "cgaClusterSize"),
        );
        let CommConfig { magic, version, cluster_size, .. } = CommConfig::NON_BLOCKING;
        check.assert(format_args!("NCCL_API_MAGIC == {magic} && NCCL_VERSION(2, 14, 0) == {version}"));
        check.assert(format_args!("NCCL_CONFIG_UNDEF_INT == {cluster_size}"));
        [Code::VALUES, DataType::VALUES, RedOp::VALUES].iter().for_each(|values| check.values(values));
        check.functions(Version::DECLARATIONS);
        check.functions(Nccl::DECLARATIONS);
        check.run(&["third_party/nccl/nvidia/nccl/include", "tests/stand_ins/include"], &["ncclGroupStart"]);
    }
}
