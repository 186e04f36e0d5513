//! Tells the linker the name by which programs find the shared library.

fn main() {
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        // The name has no version, since no release breaks a program. `nodelete` keeps the code loaded for its threads.
        Ok("linux") => println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libanyccl.so,-z,nodelete"),
        Ok("macos") => println!("cargo::rustc-cdylib-link-arg=-Wl,-install_name,@rpath/libanyccl.dylib"),
        _ => {}
    }
}
