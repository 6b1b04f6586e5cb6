//! Which build of an engine ran a row.

use serde::{Deserialize, Serialize};

use super::choices::EngineKind;
use crate::units::Sha256;

/// The version of an engine, and how it was compiled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct EngineBuild {
    pub engine: EngineKind,
    pub version: String,
    /// The instruction sets and options that were compiled in.
    pub instructions: Vec<String>,
    /// This is present for a user's own build of llama.cpp, and absent for a bundled engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external: Option<ExternalBuild>,
}

/// What is known of a build that `--llama-cpp` named.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ExternalBuild {
    pub name: BuildName,
    /// The git commit, in full or abbreviated, if the build says what it is.
    pub commit: Option<String>,
    /// llama.cpp's build number, such as 9222 for the release b9222.
    pub number: Option<u32>,
    /// The names of its back ends, such as `CUDA` and `CPU`.
    pub backends: Vec<String>,
}

/// Identifies a build of llama.cpp. It holds no path, so a record can never cause code to be loaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct BuildName {
    /// A short name for tables: a git ref, or the name of a folder.
    pub label: String,
    /// A hash over the hashes of libllama and of all the build's ggml libraries.
    pub sha256: Sha256,
}

impl BuildName {
    /// The value of `--llama-cpp`, and the label, for the llama.cpp that is compiled into llm-dyno.
    pub const BUNDLED: &str = "bundled";
}

impl EngineBuild {
    pub fn name(&self) -> Option<&BuildName> {
        self.external.as_ref().map(|external| &external.name)
    }

    /// Describes the build in a line, such as `master (b9222, 3c585b3, sha256 1f0c9a2e): llama.cpp …`.
    pub(crate) fn summary(&self) -> String {
        let compiled = format!("{}: {}", self.version, self.instructions.join(" "));
        let Some(ExternalBuild { name, commit, number, backends }) = &self.external else {
            return compiled;
        };
        let mut facts = Vec::from_iter(number.map(|number| format!("b{number}")));
        facts.extend(commit.iter().map(|commit| format!("commit {commit:.10}")));
        facts.push(format!("sha256 {}", name.sha256.short()));
        facts.push(backends.join("+"));
        format!("{} ({}) is {compiled}", name.label, facts.join(", "))
    }
}
