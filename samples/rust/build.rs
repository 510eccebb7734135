//! Compiles search.tdsl to an archive, which includes the runtime, and links it.
use std::{env, process::Command};

fn main() {
    let directory = env::var("OUT_DIR").unwrap();
    let status = Command::new(env::var("TDSLC").unwrap_or("tdslc".into()))
        .args(["search.tdsl", "-o", &format!("{directory}/libsearch.a")])
        .status()
        .expect("cannot run tdslc");
    assert!(status.success(), "tdslc failed");

    println!("cargo:rustc-link-search=native={directory}");
    println!("cargo:rustc-link-lib=static=search");
    println!("cargo:rerun-if-changed=search.tdsl");
    println!("cargo:rerun-if-env-changed=TDSLC");
}
