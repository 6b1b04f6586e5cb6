use std::{env, path::Path, process::Command};

fn main() {
    let llama_root = env::var("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 exports its root");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .include(Path::new(&llama_root).join("include"))
        .file("src/native/shim.cpp")
        .file("src/native/scratch.cpp")
        .compile("dyno_shim");
    println!("cargo::rerun-if-changed=src/native/scratch.cpp");
    println!("cargo::rerun-if-changed=src/native/shim.cpp");

    // A CUDA build has llama.cpp as shared libraries. They are looked for beside the binary, and then
    // where they were built; the toolkit's too, which need not be on the system's path.
    if env::var_os("CARGO_FEATURE_CUDA").is_some()
        && env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux")
    {
        println!("cargo::rerun-if-env-changed=CUDA_PATH");
        println!("cargo::rustc-link-arg=-Wl,--disable-new-dtags,-rpath,$ORIGIN");
        for root in [llama_root].into_iter().chain(env::var("CUDA_PATH")) {
            for folder in
                ["lib", "lib64", "extras/CUPTI/lib64"].map(|name| Path::new(&root).join(name))
            {
                if folder.is_dir() {
                    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder.display());
                }
            }
        }
    }

    // Some formats ask for the commit of the tool. Only this package's own repository will do.
    let git = |words: &[&str]| {
        let output =
            Command::new("git").args(words).output().ok().filter(|it| it.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    if Path::new(".git").exists()
        && let Some(commit) = git(&["rev-parse", "HEAD"])
    {
        println!("cargo::rustc-env=DYNO_COMMIT={commit}");
        let log =
            git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|it| Path::new(it).exists());
        log.iter().for_each(|log| println!("cargo::rerun-if-changed={log}"));
    } else if let Ok(note) = std::fs::read_to_string(".cargo_vcs_info.json")
        && let Some(commit) = note.split('"').skip_while(|part| *part != "sha1").nth(2)
    {
        // `cargo package` notes the commit that it packed.
        println!("cargo::rustc-env=DYNO_COMMIT={commit}");
    }

    println!("cargo::rustc-env=DYNO_OPT_LEVEL={}", env::var("OPT_LEVEL").expect("Cargo sets it"));

    // Records name the instructions that the Rust side, and so candle, was compiled for.
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    println!("cargo::rustc-env=DYNO_TARGET_FEATURES={features}");
}
