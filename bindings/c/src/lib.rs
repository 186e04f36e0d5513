//! anyccl as a C library. `include/anyccl.h` is generated from this source, comments included.
//!
//! Every function asks one thing of its caller: each pointer is null or valid. A valid pointer points to what the
//! header says, for as long as the call lasts. Null and misaligned pointers are refused before they are used.

#![allow(non_camel_case_types, reason = "these are the names in the header")]
#![allow(clippy::missing_safety_doc, reason = "all functions have the one requirement above")]

// The header declares things in the order of these modules. The blank lines keep rustfmt from sorting them.
mod status;

mod types;

mod arguments;

mod communicator;

mod compressed;
mod connect;

mod collectives;
mod shared;
mod transfers;

// Linking this crate lets NCCL load the library as its tuner plugin.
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

#[cfg(test)]
#[test]
fn the_header_has_every_operation_type_and_reduction() {
    use anyccl::{Compression, DType, Operation, ReduceOp};

    let header = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/include/anyccl.h")).unwrap();
    let constant = |name: &str| {
        let start = format!("#define ANYCCL_{} ", name.to_uppercase());
        let value = header.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("there is no constant for {name}")).parse().unwrap()
    };
    for &operation in Operation::ALL {
        let suffix = if operation == Operation::SharedBuffer { "_new" } else { "" };
        assert!(header.contains(&format!(" anyccl_{operation}{suffix}(")), "there is no function for {operation}");
    }
    for &dtype in DType::ALL {
        assert_eq!(arguments::dtype("the buffer", constant(dtype.name())).unwrap(), dtype);
    }
    for &compression in Compression::ALL {
        assert_eq!(arguments::compression(constant(&format!("compress_{compression}"))).unwrap(), compression);
    }
    for &op in ReduceOp::ALL {
        assert_eq!(arguments::reduce_op(constant(op.name())).unwrap(), op);
    }
}
