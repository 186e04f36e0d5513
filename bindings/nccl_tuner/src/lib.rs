//! A tuner plugin for NCCL. It decides nothing: anyccl says how the next call of one communicator is to be made, and this
//! passes that on. Any other call, and any communicator that is not anyccl's, gets no advice.

mod orders;
mod versions;
