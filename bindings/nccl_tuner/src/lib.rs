//! A tuner plugin for NCCL. It decides nothing: anyccl says how the next call of one communicator is to be made, and this
//! passes that on. Any other call, and any communicator that is not anyccl's, keeps NCCL's own choice.
//!
//! `versions` has the function tables that NCCL loads, and `overrides` the choices that anyccl has set.

mod overrides;
mod versions;
