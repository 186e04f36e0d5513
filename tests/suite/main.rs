//! The tests that use the library as a program would. They are one binary, so that it is linked once.
#![cfg(all(feature = "shm", feature = "tcp"))]

mod arithmetic;
mod bad_input;
mod conformance;
mod connecting;
mod examples;
mod failures;
mod guest;
mod mismatch;
mod support;
mod transfers;
