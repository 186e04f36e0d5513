fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // No version in the name, since no release breaks a program. It stays loaded, since it has threads.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libanyccl.so,-z,nodelete");
    }
}
