fn main() {
    // Envoy unloads a module with its last config, which would lose every quota and pull the code
    // from under the clock's thread.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
        // Envoy's distroless image has no libgcc_s to unwind with.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
