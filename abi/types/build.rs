//! Selects DAT 2.0. The two libraries include the same source as a module, each with its version.

fn main() {
    #![allow(
        clippy::print_stdout,
        reason = "this is how a build script talks to cargo"
    )]
    println!("cargo::rerun-if-changed=../types/build.rs");
    println!("cargo::rustc-cfg=dat2");
}
