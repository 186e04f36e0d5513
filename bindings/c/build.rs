fn main() {
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        // No version in the name, since no release breaks a program. It stays loaded, since it has threads.
        Ok("linux") => println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libanyccl.so,-z,nodelete"),
        Ok("macos") => println!("cargo::rustc-cdylib-link-arg=-Wl,-install_name,@rpath/libanyccl.dylib"),
        _ => {}
    }
}
