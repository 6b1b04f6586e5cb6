//! Reads `CMakeCache.txt`, in which a CMake build folder keeps its configuration.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::files;

pub struct CmakeCache {
    /// Each is a line such as `GGML_CUDA:BOOL=ON`, split into its name, type and value.
    entries: Vec<[String; 3]>,
}

impl CmakeCache {
    /// Returns `None` if this is no build folder.
    pub fn in_folder(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join("CMakeCache.txt");
        if !path.is_file() {
            return Ok(None);
        }
        let mut entries = Vec::new();
        for line in files::read_text(&path)?.lines() {
            if let Some(entry) = regex::regex!(r"^(\w+):([A-Z]+)=(.*)$").captures(line) {
                entries.push(entry.extract().1.map(str::to_owned));
            }
        }
        Ok(Some(Self { entries }))
    }

    fn get(&self, wanted: &str) -> Option<&str> {
        self.entries.iter().find(|[name, ..]| name == wanted).map(|[.., value]| value.as_str())
    }

    /// The checkout that the folder builds.
    pub fn source_folder(&self) -> Option<PathBuf> {
        self.get("CMAKE_HOME_DIRECTORY").map(PathBuf::from)
    }

    pub fn is_static(&self) -> bool {
        let is_off = |value: &str| ["OFF", "0", "FALSE", "NO"].contains(&&*value.to_uppercase());
        self.get("BUILD_SHARED_LIBS").is_some_and(is_off)
    }

    /// Returns the arguments that configure another folder to compile the engine as this one does.
    pub fn arguments(&self) -> Vec<String> {
        let of_compilers = regex::regex!(
            r"^CMAKE_(BUILD_TYPE|TOOLCHAIN_FILE|PREFIX_PATH|INTERPROCEDURAL_OPTIMIZATION|OSX_ARCHITECTURES|SHARED_LINKER_FLAGS|(C|CXX|CUDA|HIP)_(COMPILER|HOST_COMPILER|COMPILER_LAUNCHER|ARCHITECTURES|FLAGS\w*))$"
        );
        let of_engine = regex::regex!(r"^((GGML|LLAMA)_\w+|(AMD)?GPU_TARGETS|CUDAToolkit_ROOT)$");
        let mut arguments = Vec::new();
        for [name, kind, value] in &self.entries {
            let is_result = kind == "INTERNAL" || kind == "STATIC" || value.ends_with("-NOTFOUND");
            if !is_result && (of_engine.is_match(name) || of_compilers.is_match(name)) {
                arguments.push(format!("-D{name}={value}"));
            }
        }
        arguments
    }
}
