//! anyccl as a C library. `include/anyccl.h` is made from this source, comments included.
//!
//! Every function asks one thing of its caller: a pointer is null, or points to what the header says for as long as
//! the call lasts. The `SAFETY` comments call that the contract.

#![allow(non_camel_case_types, reason = "these are the names in the header")]
#![allow(clippy::missing_safety_doc, reason = "the contract above is for all of them")]

mod status;

mod types;

mod arguments;

mod communicator;

mod connect;

mod collectives;
mod shared;
mod transfers;

// So that NCCL can load this library as its tuner.
use anyccl_nccl_tuner as _;

#[cfg(test)]
#[test]
fn the_header_is_up_to_date() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let mut header = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    builder.generate().unwrap().write(&mut header);
    let path = folder.join("include/anyccl.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &header).unwrap();
    }
    assert!(std::fs::read(&path).unwrap() == header, "run UPDATE_HEADER=1 cargo test -p anyccl-c");
}
