//! Compiles a commit of llama.cpp with CMake, in llm-dyno's cache, and keeps its libraries.
//!
//! Each checkout has one folder for each set of CMake arguments:
//!
//! ```text
//! source/   the files of the commit that was compiled last
//! build/    CMake's build folder, which makes the next commit's compilation incremental
//! kept/     a folder for each commit, with its libraries and its header
//! ```

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use indicatif::ProgressBar;
use regex::regex;

use super::checkout::Checkout;
use super::locate;
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::progress::Progress;
use crate::units::Sha256;
use crate::worker::Interrupt;

/// These come before the user's arguments, which can override them.
const DEFAULT_ARGUMENTS: [&str; 1] = ["-DCMAKE_BUILD_TYPE=Release"];
/// These come last. We need shared libraries, and none of llama.cpp's programs.
const REQUIRED_ARGUMENTS: [&str; 10] = [
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_STATIC=OFF",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DLLAMA_BUILD_COMMON=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_TOOLS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_CURL=OFF",
];

pub struct Compilation<'a> {
    checkout: &'a Checkout,
    arguments: &'a [String],
    folder: PathBuf,
    progress: Progress,
    interrupt: &'a Interrupt,
}

impl<'a> Compilation<'a> {
    pub fn new(
        checkout: &'a Checkout,
        arguments: &'a [String],
        progress: Progress,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        // By default llama.cpp is compiled for this very CPU, and a home folder may serve several.
        let cpu = (crate::system::cpu_name(), crate::system::vector_instructions());
        let variables = ["CC", "CXX", "CFLAGS", "CXXFLAGS", "CUDACXX"].map(std::env::var_os);
        let key = Sha256::of(format!(
            "{:?}",
            (checkout.folder(), arguments, cpu, variables, compiler_versions(arguments))
        ));
        let folder = files::cache_folder().join("builds").join(key.short());
        let folder = std::path::absolute(&folder).cannot("open", &folder)?;
        Ok(Self { checkout, arguments, folder, progress, interrupt })
    }

    /// Returns the folder with a commit's libraries and header, and compiles them if there is none.
    /// A commit that does not compile gives [`Error::Engine`].
    pub fn libraries_of(&self, hash: &str, label: &str) -> Result<PathBuf> {
        let kept = self.folder.join("kept").join(hash);
        if kept.exists() {
            return Ok(kept);
        }
        let lock = files::lock(&self.folder.join("lock"))?;
        if kept.exists() {
            return Ok(kept);
        }
        self.progress.note(format!("compiling {label} ({hash:.10})"));
        let [source, build, unfinished] =
            ["source", "build", "unfinished"].map(|it| self.folder.join(it));
        // A compiler that was killed can leave a truncated file, which looks up to date.
        let was_killed = unfinished.exists();
        File::create(&unfinished).cannot("write", &unfinished)?;
        let _ = fs::remove_file(self.folder.join("index.lock"));
        fs::create_dir_all(&source).cannot("create the folder", &source)?;
        self.checkout.write_files(hash, &source, &self.folder.join("index"))?;

        let mut compiled = self.compile(&source, &build, label, &lock);
        if was_killed && matches!(compiled, Err(Error::Engine(_))) {
            fs::remove_dir_all(&build).cannot("remove", &build)?;
            compiled = self.compile(&source, &build, label, &lock);
        }
        if matches!(compiled, Ok(()) | Err(Error::Engine(_))) {
            fs::remove_file(&unfinished).cannot("remove", &unfinished)?;
        }
        compiled?;
        keep(&source, &build, &kept)?;
        Ok(kept)
    }

    fn compile(&self, source: &Path, build: &Path, label: &str, lock: &File) -> Result<()> {
        // Otherwise a library that this commit no longer makes would be kept with it.
        for library in engine_files_under(build) {
            fs::remove_file(&library).cannot("remove", &library)?;
        }
        // Otherwise this commit would get the defaults of the first one that was compiled here. The
        // object files stay, so the compilation is still incremental.
        let _ = fs::remove_file(build.join("CMakeCache.txt"));
        let log_path = self.folder.join("cmake.log");
        let mut log = File::create(&log_path).cannot("write", &log_path)?;
        let bar = self.progress.bar("{wide_bar} {pos}%, {elapsed}", 100);

        let mut configure = Command::new("cmake");
        configure.args(DEFAULT_ARGUMENTS).args(self.arguments).args(REQUIRED_ARGUMENTS);
        configure.arg("-S").arg(source).arg("-B").arg(build);
        let mut make = Command::new("cmake");
        make.arg("--build").arg(build).args(["--config", "Release", "--target", "llama"]);
        if std::env::var_os("CMAKE_BUILD_PARALLEL_LEVEL").is_none() {
            make.arg("--parallel").arg(num_cpus::get().to_string());
        }
        for command in [configure, make] {
            if let Some(first_error) = self.run(command, &mut log, &bar, lock)? {
                let first_error = first_error.replace(&format!("{}/", source.display()), "");
                self.progress.note(format!("CMake's output is in {}", log_path.display()));
                return Err(Error::Engine(format!("{label} does not compile: {first_error}")));
            }
        }
        Ok(())
    }

    /// Runs CMake. If that fails, returns the line of its output that best says why.
    fn run(
        &self,
        mut cmake: Command,
        log: &mut File,
        bar: &ProgressBar,
        lock: &File,
    ) -> Result<Option<String>> {
        let name = Path::new("cmake");
        let (output, writer) = std::io::pipe().cannot("run", name)?;
        cmake.stdout(writer.try_clone().cannot("run", name)?).stderr(writer);
        // CMake inherits the lock, which so holds for as long as it runs, even if we are killed.
        cmake.stdin(lock.try_clone().cannot("run", name)?);
        // llama.cpp asks git for its commit, and must not find a repository above our cache.
        cmake.env("GIT_CEILING_DIRECTORIES", &self.folder).env_remove("GIT_DIR");
        let mut child = cmake.spawn().cannot("run", name)?;
        // The output ends only once our own copies of the pipe's writing end are closed.
        drop(cmake);

        let mut first_error = None;
        let mut machine_fault = None;
        let mut last_line = String::new();
        for line in BufReader::new(output).split(b'\n').map_while(std::io::Result::ok) {
            if self.interrupt.check().is_err() {
                let _ = child.kill();
                break;
            }
            let line = String::from_utf8_lossy(&line);
            let _ = writeln!(log, "{line}");
            if let Some(percent) = percent_done(&line) {
                bar.set_position(percent);
            } else if first_error.is_none()
                && regex!(r"(?i)\berror\b|undefined ref").is_match(&line)
            {
                first_error = Some(line.trim().to_owned());
            }
            if regex!("(Killed|Terminated) signal|due to signal 9|No space left|[Oo]ut of memory|Cannot allocate|No CMAKE_.*_COMPILER").is_match(&line) {
                machine_fault = Some(line.trim().to_owned());
            }
            last_line = line.trim().to_owned();
        }
        let status = child.wait().cannot("run", name)?;
        // Ctrl-C reaches the compiler too, and that is no fault of the commit.
        self.interrupt.check()?;
        // Neither is a compiler that is missing, or that ran out of memory or disk space.
        if let (false, Some(fault)) = (status.success(), machine_fault) {
            return Err(std::io::Error::other(fault)).cannot("compile in", &self.folder);
        }
        Ok((!status.success()).then(|| first_error.unwrap_or(last_line)))
    }
}

/// Returns what the usual compilers, and those that the user has named, say about their versions.
/// Libraries from before an upgrade of a compiler must not be compared with ones from after it.
fn compiler_versions(arguments: &[String]) -> Vec<Option<Vec<u8>>> {
    let mut compilers = Vec::from(["cc", "c++", "nvcc", "hipcc", "glslc"].map(String::from));
    compilers.extend(["CC", "CXX", "CUDACXX"].iter().filter_map(|name| std::env::var(name).ok()));
    for argument in arguments {
        if let Some(named) = regex!(r"CMAKE_\w+_COMPILER(?::\w+)?=(.+)").captures(argument) {
            compilers.push(named[1].to_owned());
        }
    }
    let version = |compiler| Some(Command::new(compiler).arg("--version").output().ok()?.stdout);
    compilers.into_iter().map(version).collect()
}

/// Reads make's `[ 42%]` or Ninja's `[21/50]` from the start of a line.
fn percent_done(line: &str) -> Option<u64> {
    let (progress, _) = line.strip_prefix('[')?.split_once(']')?;
    match progress.split_once('/') {
        Some((done, all)) => (100 * done.parse::<u64>().ok()?).checked_div(all.parse().ok()?),
        None => progress.trim().strip_suffix('%')?.parse().ok(),
    }
}

fn engine_files_under(build: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(build).into_iter().flatten();
    let paths = entries.map(|entry| entry.into_path());
    paths.filter(|path| locate::is_engine_library(path)).collect()
}

/// Copies the libraries and the header into `kept`, which appears only once it is complete.
fn keep(source: &Path, build: &Path, kept: &Path) -> Result<()> {
    let draft = kept.with_extension("draft");
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft).cannot("create the folder", &draft)?;
    for file in engine_files_under(build).iter().chain([&source.join("include/llama.h")]) {
        let copy = draft.join(files::name_of(file));
        // A library has up to three names, of which two are links.
        #[cfg(unix)]
        if let Ok(target) = fs::read_link(file) {
            std::os::unix::fs::symlink(target, &copy).cannot("write", &copy)?;
            continue;
        }
        fs::copy(file, &copy).cannot("copy", file)?;
    }
    fs::rename(&draft, kept).cannot("write", kept)
}
