//! The flags that name builds of llama.cpp.

use std::cell::OnceCell;

use anyhow::{Context, Result};

use crate::builds::{Build, Builder};
use crate::progress::Progress;
use crate::record::BuildName;
use crate::worker::Placement;

#[derive(clap::Args)]
#[command(next_help_heading = "Builds of llama.cpp")]
pub struct BuildFlags {
    /// The builds of llama.cpp to run. Each is `bundled`, a path (a checkout, a CMake build folder, an
    /// unpacked release, an install prefix, llama-server or libllama), or CHECKOUT@REF to compile a
    /// git commit [default: bundled]
    #[arg(long, value_name = "LIST", env = "DYNO_LLAMA_CPP", hide_env_values = true)]
    llama_cpp: Vec<String>,
    /// The arguments with which CMake compiles CHECKOUT@REF, such as "-DGGML_CUDA=ON" [default: the
    /// configuration of the checkout's build folder]
    #[arg(long, value_name = "ARGUMENTS", allow_hyphen_values = true)]
    cmake_args: Vec<String>,
    #[arg(skip)]
    opened: OnceCell<Vec<Option<Build>>>,
}

impl BuildFlags {
    /// The values of `--llama-cpp`. A comma separates them, unless it is part of an existing path.
    pub fn values(&self) -> Vec<String> {
        let mut values = Vec::new();
        for list in &self.llama_cpp {
            if std::path::Path::new(list).exists() {
                values.push(list.clone());
            } else {
                values.extend(list.split(',').filter(|value| !value.is_empty()).map(str::to_owned));
            }
        }
        values
    }

    pub fn names_external_build(&self) -> bool {
        self.values().iter().any(|value| value != BuildName::BUNDLED)
    }

    pub fn builder(&self) -> Result<Builder> {
        let placement = Placement::Workers { program: std::env::current_exe()?, verbose: false };
        let mut cmake_arguments = None;
        for text in &self.cmake_args {
            // The text is split as a shell would split it, but no shell ever sees it.
            let words = shlex::split(text).context("--cmake-args has an unclosed quote")?;
            cmake_arguments.get_or_insert_with(Vec::new).extend(words);
        }
        Ok(Builder { cmake_arguments, progress: Progress::Shown, ..Builder::new(placement) })
    }

    /// Finds or compiles every build, at the first call. `None` stands for the bundled one. The list
    /// is empty without `--llama-cpp`.
    pub fn all(&self) -> Result<&[Option<Build>]> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let builds = self.builder()?.open_all(&self.values())?;
        Ok(self.opened.get_or_init(|| builds))
    }

    /// The external builds that `all` has opened so far.
    pub fn opened(&self) -> Vec<Build> {
        self.opened.get().into_iter().flatten().flatten().cloned().collect()
    }
}
