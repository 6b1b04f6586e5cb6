//! A git checkout that stands in for llama.cpp's, and compiles in a second.
//!
//! Its CMake project links the bundled llama.cpp's object files into a shared library. Its one source
//! file wraps two of ggml's functions, so that a commit can make the engine slow or wrong.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::Sandbox;

const WRAPPERS: &str = r#"
#include <unistd.h>
extern "C" {
int __real_ggml_graph_compute(void *, void *);
void __real_ggml_compute_forward_rope(void *, void *);
void ggml_compute_forward_rope_back(void *, void *);
int __wrap_ggml_graph_compute(void * graph, void * plan) {
    BEFORE_GRAPH;
    return __real_ggml_graph_compute(graph, plan);
}
void __wrap_ggml_compute_forward_rope(void * params, void * tensor) {
    ROPE;
}
}
"#;

/// What a commit's engine does.
#[derive(Clone, Copy)]
pub enum Behaviour {
    Sound,
    /// Each step takes many times as long.
    Slow,
    SlowRope,
    WrongRope,
    Crashes,
    UsesUnknownInstruction,
    DoesNotCompile,
}

impl Behaviour {
    fn source(self) -> String {
        let sound_rope = "__real_ggml_compute_forward_rope(params, tensor)";
        let (before_graph, rope) = match self {
            Self::Sound => ("", sound_rope.to_owned()),
            Self::Slow => ("usleep(10000)", sound_rope.to_owned()),
            Self::SlowRope => ("", format!("usleep(300); {sound_rope}")),
            Self::WrongRope => ("", "ggml_compute_forward_rope_back(params, tensor)".to_owned()),
            Self::Crashes => ("_exit(3)", sound_rope.to_owned()),
            Self::UsesUnknownInstruction => ("kill(getpid(), SIGILL)", sound_rope.to_owned()),
            Self::DoesNotCompile => ("no_such_function()", sound_rope.to_owned()),
        };
        let wrappers = WRAPPERS.replace("BEFORE_GRAPH", before_graph).replace("ROPE", &rope);
        format!("#include <signal.h>{wrappers}")
    }
}

pub const BUNDLED_HEADER: &str = env!("DYNO_LLAMA_HEADER");

/// The static libraries that llm-dyno itself is linked to.
fn archives() -> String {
    let root = Path::new(BUNDLED_HEADER).parent().unwrap().parent().unwrap();
    let mut found = Vec::new();
    for folder in ["lib", "lib64"].into_iter().filter_map(|name| root.join(name).read_dir().ok()) {
        for path in folder.map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            if name == "libllama.a" || (name.starts_with("libggml") && name.ends_with(".a")) {
                found.push(format!("\"{}\"", path.display()));
            }
        }
    }
    found.join(" ")
}

pub struct SmallCheckout<'a> {
    sandbox: &'a Sandbox,
    pub folder: PathBuf,
}

impl<'a> SmallCheckout<'a> {
    /// Makes the checkout `llama.cpp` in the sandbox, as yet without a commit.
    pub fn new(sandbox: &'a Sandbox) -> Self {
        let project = format!(
            "cmake_minimum_required(VERSION 3.14)
            project(llama CXX)
            set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
            add_library(llama wrappers.cpp)
            target_link_libraries(llama PRIVATE -Wl,--wrap=ggml_graph_compute,--wrap=ggml_compute_forward_rope
                -Wl,--whole-archive {} -Wl,--no-whole-archive -fopenmp)
            if(GGML_REFUSE)
                message(FATAL_ERROR \"GGML_REFUSE is ${{GGML_REFUSE}}\")
            endif()",
            archives()
        );
        sandbox.write("llama.cpp/CMakeLists.txt", project);
        sandbox.write("llama.cpp/include/llama.h", std::fs::read(BUNDLED_HEADER).unwrap());
        let checkout = Self { sandbox, folder: sandbox.path("llama.cpp") };
        checkout.git(&["init", "-q", "-b", "master"]);
        checkout
    }

    pub fn git(&self, arguments: &[&str]) -> String {
        let mut git = Command::new("git");
        git.current_dir(&self.folder).env("GIT_CONFIG_GLOBAL", "/dev/null");
        git.args(["-c", "user.name=Tests", "-c", "user.email=tests@example.com"]).args(arguments);
        let output = git.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Adds a commit, tags it, and returns its hash.
    pub fn commit(&self, tag: &str, behaviour: Behaviour) -> String {
        self.sandbox.write("llama.cpp/wrappers.cpp", format!("// {tag}\n{}", behaviour.source()));
        self.git(&["add", "-A"]);
        self.git(&["commit", "-q", "-m", &format!("Commit {tag}")]);
        self.git(&["tag", tag]);
        self.git(&["rev-parse", "HEAD"])
    }

    /// Builds the working tree as a user would, into `llama.cpp/build`.
    pub fn build(&self, arguments: &[&str]) {
        for step in [&[&["-B", "build"], arguments].concat(), &vec!["--build", "build"]] {
            let output =
                Command::new("cmake").args(step).current_dir(&self.folder).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
    }

    /// The path and the content of every file, those in `.git` included.
    pub fn state(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let with_content = |path: PathBuf| (path.clone(), std::fs::read(path).unwrap());
        self.sandbox.files("llama.cpp").into_iter().map(with_content).collect()
    }
}
