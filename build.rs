//! Compiles the C++ in `src/native/`, and tells the crate how it was built, which records report.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let llama_root = env::var("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 exports its root");
    compile_shims(&llama_root);
    // The bundled build's parameters are set by name, through its header, as any other build's are.
    println!("cargo::rustc-env=DYNO_LLAMA_HEADER={llama_root}/include/llama.h");

    let is_linux = env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux");
    if is_linux && env::var_os("CARGO_FEATURE_CUDA").is_some() {
        add_library_search_paths(&llama_root);
    }

    // Some export formats ask for the commit of the benchmark tool.
    if let Some(commit) = commit_of_checkout().or_else(commit_of_package) {
        println!("cargo::rustc-env=DYNO_COMMIT={commit}");
    }

    println!("cargo::rustc-env=DYNO_OPT_LEVEL={}", env::var("OPT_LEVEL").expect("Cargo sets it"));

    // Records name the CPU instructions that the Rust code, which includes candle, was compiled for.
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    println!("cargo::rustc-env=DYNO_TARGET_FEATURES={features}");
}

fn compile_shims(llama_root: &str) {
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .include(Path::new(llama_root).join("include"))
        .file("src/native/shim.cpp")
        .compile("dyno_shim");
    println!("cargo::rerun-if-changed=src/native/shim.cpp");
}

/// A CUDA build links llama.cpp as shared libraries. This makes the binary look for libraries
/// beside itself first, then where llama.cpp was built, and then in the CUDA toolkit, which need
/// not be on the system's search path.
fn add_library_search_paths(llama_root: &str) {
    println!("cargo::rerun-if-env-changed=CUDA_PATH");
    // `--disable-new-dtags` makes the paths apply to the libraries' own dependencies too.
    println!("cargo::rustc-link-arg=-Wl,--disable-new-dtags,-rpath,$ORIGIN");

    let mut roots = vec![llama_root.to_owned()];
    if let Ok(toolkit) = env::var("CUDA_PATH") {
        roots.push(toolkit);
    }
    for root in roots {
        for name in ["lib", "lib64", "extras/CUPTI/lib64"] {
            let folder = Path::new(&root).join(name);
            if folder.is_dir() {
                println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder.display());
            }
        }
    }
}

/// Returns the commit that is checked out, and has Cargo build again when that changes.
fn commit_of_checkout() -> Option<String> {
    // Without this test, git would answer for any repository that the source was copied into.
    if !Path::new(".git").exists() {
        return None;
    }
    let commit = git(&["rev-parse", "HEAD"])?;
    if let Some(reflog) = git(&["rev-parse", "--git-path", "logs/HEAD"])
        && Path::new(&reflog).exists()
    {
        println!("cargo::rerun-if-changed={reflog}");
    }
    Some(commit)
}

/// Returns the commit that `cargo package` noted in the crate, in the form `"sha1": "COMMIT"`.
fn commit_of_package() -> Option<String> {
    let json = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    let (_, after_key) = json.split_once("\"sha1\"")?;
    let commit = after_key.split('"').nth(1)?;
    Some(commit.to_owned())
}

/// Returns what git printed, if it ran and succeeded.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    if !output.status.success() {
        return None;
    }
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
