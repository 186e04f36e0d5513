//! The tests that use the library as a program would. They are one binary, so that it is linked once.
#![cfg(all(feature = "shm", feature = "tcp"))]

mod arithmetic;
mod bad_input;
mod broken_links;
mod chaos;
mod clusters;
mod conformance;
mod connecting;
#[cfg(all_backends)]
mod devices;
mod examples;
mod failures;
mod forking;
mod groups;
mod guest;
mod interrupts;
#[cfg(all_backends)]
mod libraries;
mod mismatch;
#[cfg(all_backends)]
mod nccl_tuner;
mod posted;
mod rendezvous;
mod security;
mod shared_buffers;
mod shrink;
#[cfg(all_backends)]
mod stand_ins;
mod support;
mod transfers;
mod tuning;
mod worker;
