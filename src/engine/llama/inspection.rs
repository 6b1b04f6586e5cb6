//! What a process can tell about the llama.cpp build that it has loaded.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::files;
use crate::model::hash::Stamp;
use crate::native::api::{Origin, describe_lacks};
use crate::native::backend::{self, Device};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inspection {
    pub version: String,
    pub instructions: Vec<String>,
    pub commit: Option<String>,
    pub backends: Vec<String>,
    pub devices: Vec<Device>,
    pub has_gpu: bool,
    /// Whether the layouts of its parameters came from its header, and not from a fingerprint.
    pub has_header: bool,
    /// Each feature that the bundled llama.cpp has and this build lacks, with the reason.
    pub lacks: Vec<(String, String)>,
    /// Every file that is mapped into the process. Only Linux tells that.
    pub mapped_files: Vec<PathBuf>,
}

impl Inspection {
    pub fn of_this_process() -> Self {
        Self {
            version: backend::version(),
            instructions: backend::instructions(),
            commit: backend::commit(),
            backends: backend::backends(),
            devices: backend::devices(),
            has_gpu: backend::has_gpu(),
            has_header: backend::layout_origin() == Origin::Header,
            lacks: describe_lacks(),
            mapped_files: mapped_files(),
        }
    }
}

/// Describes the software that computes in this process, in a text that changes with any upgrade.
/// A GPU's driver consists of a part of the system and of libraries that the process has loaded.
pub(super) fn loaded_software() -> String {
    let mut libraries = mapped_files();
    libraries.retain(|path| {
        let name = files::name_of(path);
        ["libcuda.", "libnvidia", "libvulkan", "libamdhip", "libze_"]
            .iter()
            .any(|it| name.starts_with(it))
    });
    libraries.sort();
    libraries.dedup();
    let stamps = Vec::from_iter(libraries.iter().map(|path| Stamp::of(path).ok()));
    let system = (sysinfo::System::long_os_version(), sysinfo::System::kernel_version());
    format!("{:?}", (backend::version(), backend::instructions(), system, stamps))
}

#[cfg(target_os = "linux")]
fn mapped_files() -> Vec<PathBuf> {
    use procfs::process::{MMapPath, Process};
    let mut paths = Vec::new();
    for mapping in Process::myself().and_then(|process| process.maps()).into_iter().flatten() {
        if let MMapPath::Path(path) = mapping.pathname {
            paths.push(path);
        }
    }
    paths.dedup();
    paths
}

#[cfg(not(target_os = "linux"))]
fn mapped_files() -> Vec<PathBuf> {
    Vec::new()
}
