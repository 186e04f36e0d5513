//! The tests that use the library as a program would. They are one binary, so that it is linked once.
#![cfg(all(feature = "shm", feature = "tcp"))]

mod arithmetic;
mod bad_input;
#[cfg(target_os = "linux")]
mod broken_links;
mod chaos;
mod closing;
#[cfg(target_os = "linux")]
mod clusters;
mod compression;
mod conformance;
mod connecting;
#[cfg(all_backends)]
mod devices;
mod dropped_receives;
mod examples;
mod failures;
mod footprint;
#[cfg(unix)]
mod forking;
mod groups;
mod grow;
mod identity;
mod interrupts;
#[cfg(all(all_backends, target_os = "linux"))]
mod libraries;
#[cfg(target_os = "linux")]
mod listening;
mod long_waits;
mod many_ranks;
mod mismatch;
#[cfg(all(all_backends, target_os = "linux"))]
mod nccl_tuner;
mod posted;
mod rendezvous;
#[cfg(target_os = "linux")]
mod resources;
#[cfg(target_os = "linux")]
mod sandboxes;
mod security;
mod send_methods;
mod shared_buffers;
mod shrink;
#[cfg(all(all_backends, target_os = "linux"))]
mod stand_ins;
mod support;
mod transfers;
mod tuning;
#[cfg(all(all_backends, target_os = "linux"))]
mod ucx;
mod unknown_lengths;
mod worker;
