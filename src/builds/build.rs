//! A build of llama.cpp that has been found, loaded once for a trial, and hashed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::locate;
use super::version::Version;
use crate::engine::{self, Inspection, Libraries};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::model::hash::{self, Stamp};
use crate::progress::Progress;
use crate::record::{BuildName, EngineBuild, EngineKind, ExternalBuild, Redactor};
use crate::worker::{self, Placement};

/// To run a case on a build, put its [`Build::name`] in the case's settings, and the build itself
/// in the study's `Runner`.
#[derive(Clone, Debug)]
pub struct Build {
    name: BuildName,
    version: Version,
    pub(crate) libraries: Libraries,
    pub(crate) inspection: Inspection,
    /// The state of each library when it was hashed.
    stamps: Vec<(PathBuf, Stamp)>,
}

impl Build {
    /// Loads the libraries in a worker, to check them. Without a `version`, the build's files tell it.
    pub(super) fn open(
        libraries: Libraries,
        label: &str,
        version: Option<Version>,
        placement: &Placement,
    ) -> Result<Self> {
        let inspection = worker::inspect(placement, &libraries)?;
        let paths = library_files(&libraries, &inspection)?;
        let mut stamps = Vec::new();
        for path in &paths {
            stamps.push((path.clone(), Stamp::of(path)?));
        }
        // The order must not depend on where the files are, or on the versions in their names.
        let mut hashes = hash::remembered(&paths, Progress::Hidden)?;
        hashes.sort_by_key(|hash| hash.0);
        let label = Redactor::for_this_machine().text(label);
        let version = version
            .unwrap_or_else(|| Version::of_library(&libraries.llama, inspection.commit.clone()));
        let name = BuildName { label, sha256: hash::of_shards(&hashes) };
        Ok(Self { name, version, libraries, inspection, stamps })
    }

    pub fn name(&self) -> &BuildName {
        &self.name
    }

    /// What a record says about this build.
    pub fn description(&self) -> EngineBuild {
        let Inspection { version, instructions, backends, .. } = self.inspection.clone();
        let Version { commit, number } = self.version.clone();
        let external = Some(ExternalBuild { name: self.name.clone(), commit, number, backends });
        EngineBuild { engine: EngineKind::Llama, version, instructions, external }
    }

    /// Workers load the libraries again and again. If the user compiles them anew in the meantime,
    /// later rows would run other code than the record's hash says.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        for (path, stamp) in &self.stamps {
            if Stamp::of(path).ok().as_ref() != Some(stamp) {
                return Err(Error::bad_file(path, "the library has changed since it was hashed"));
            }
        }
        Ok(())
    }

    /// Makes every `Rig` of this process run on this build. Call it before anything else in `main`.
    ///
    /// The system must know where a build's libraries are from the start of a process. If it does
    /// not, this runs the program again with that search path, and exits with that run's status.
    pub fn load_into_this_process(&self) -> Result<()> {
        let search_path = self.libraries.search_variable()?;
        if std::env::var_os(Libraries::SEARCH_VARIABLE).as_ref() == Some(&search_path) {
            return engine::load_llama_cpp(&self.libraries);
        }
        let program = std::env::current_exe().cannot("find", Path::new("this program"))?;
        let mut again = Command::new(&program);
        again.args(std::env::args_os().skip(1)).env(Libraries::SEARCH_VARIABLE, search_path);
        std::process::exit(again.status().cannot("start", &program)?.code().unwrap_or(1))
    }
}

/// Lists libllama, the ggml libraries that it has loaded, and all of ggml's modules beside it.
fn library_files(libraries: &Libraries, inspection: &Inspection) -> Result<Vec<PathBuf>> {
    let mut in_build = Vec::new();
    for folder in libraries.search_path.iter().chain(&libraries.module_folders) {
        in_build.extend(locate::engine_files_in(folder)?);
    }
    let mut paths = BTreeSet::from([libraries.llama.clone()]);
    for path in &in_build {
        // Files with a version at their end may be left over from earlier builds.
        let is_current = path.extension().is_some_and(|it| it == std::env::consts::DLL_EXTENSION);
        if is_current && files::name_of(path).contains("ggml") {
            paths.insert(path.canonicalize().cannot("open", path)?);
        }
    }
    let without_version = |path: &Path| files::name_of(path).split('.').next().map(str::to_owned);
    for loaded in inspection.mapped_files.iter().filter(|path| locate::is_engine_library(path)) {
        let is_in_build = |path: &PathBuf| path.canonicalize().is_ok_and(|real| real == *loaded);
        let has_namesake = in_build.iter().any(|it| without_version(it) == without_version(loaded));
        if has_namesake && !in_build.iter().any(is_in_build) {
            let problem = format!(
                "it loads {} in place of the library beside it; was the build copied from there?",
                loaded.display()
            );
            return Err(Error::bad_file(&libraries.llama, problem));
        }
        paths.insert(loaded.clone());
    }
    Ok(Vec::from_iter(paths))
}
