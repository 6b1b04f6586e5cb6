//! Finds a build's commit and build number, which libllama itself does not tell.

use std::path::Path;

use regex::{Regex, regex};

use crate::files;

/// llama.cpp's build number is its count of commits. A smaller one than this comes from a shallow
/// clone, or from another repository that the source was copied into.
const LEAST_REAL_NUMBER: u32 = 1000;

#[derive(Clone, Debug, Default)]
pub struct Version {
    pub commit: Option<String>,
    pub number: Option<u32>,
}

impl Version {
    pub fn new(commit: Option<String>, number: Option<u32>) -> Self {
        Self { commit, number: number.filter(|&number| number >= LEAST_REAL_NUMBER) }
    }

    /// `commit_in_ggml` is the commit that the build's ggml reports.
    pub fn of_library(library: &Path, commit_in_ggml: Option<String>) -> Self {
        let folder = files::folder_of(library);
        // conda's builds report the commit of their recipe, but the package's name has the number.
        for package in files::entries(&folder.join("../conda-meta")).unwrap_or_default() {
            if let Some(version) =
                capture(regex!(r"^llama\.cpp-([0-9.]+)-"), &files::name_of(&package))
            {
                return Self::new(None, version.parse().ok());
            }
        }
        let config = ["cmake/llama/llama-config.cmake", "../llama-config.cmake"]
            .iter()
            .find_map(|name| files::read_text(&folder.join(name)).ok())
            .unwrap_or_default();
        let number = capture(regex!(r"\.(?:b|so\.0\.0\.)([0-9]+)"), &files::name_of(library))
            .or_else(|| capture(regex!(r"set\(LLAMA_BUILD_NUMBER +([0-9]+)"), &config));
        let commit = commit_in_ggml
            .or_else(|| capture(regex!(r"set\(LLAMA_BUILD_COMMIT +([0-9a-f]{7,})"), &config));
        Self::new(commit, number.and_then(|number| number.parse().ok()))
    }
}

fn capture(pattern: &Regex, text: &str) -> Option<String> {
    Some(pattern.captures(text)?[1].to_owned())
}
