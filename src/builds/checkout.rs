//! Reads commits from a user's git checkout of llama.cpp, and never writes to it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::cmake_cache::CmakeCache;
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::record::Commit;

/// The most commits between the two ends of a bisection.
const MOST_COMMITS: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Checkout {
    /// The top of the working tree.
    folder: PathBuf,
    /// The build folder that the user named in place of the checkout, if they did.
    build_folder: Option<PathBuf>,
}

impl Checkout {
    /// Splits `CHECKOUT@REF`. Both parts may hold an `@` themselves, so the checkout is the longest
    /// start that is a folder. Returns `None` if the whole text is a path, or no start of it is.
    pub fn split(text: &str) -> Result<Option<(Self, &str)>> {
        if with_home(text).exists() {
            return Ok(None);
        }
        for (index, _) in text.rmatch_indices('@') {
            let (folder, reference) = (&text[..index], &text[index + 1..]);
            if with_home(folder).is_dir() {
                return Ok(Some((Self::open(&with_home(folder))?, reference)));
            }
        }
        Ok(None)
    }

    /// `path` is a checkout, or a CMake build folder of one.
    pub fn open(path: &Path) -> Result<Self> {
        let path = path.canonicalize().cannot("open", path)?;
        let source = CmakeCache::in_folder(&path)?.and_then(|cache| cache.source_folder());
        let build_folder = source.is_some().then(|| path.clone());
        let checkout = Self { folder: source.unwrap_or(path), build_folder };
        // Without this test, git would answer for any repository that the folder lies in.
        if !checkout.folder.join(".git").exists() {
            return Err(Error::bad_file(&checkout.folder, "this is not the top of a git checkout"));
        }
        Ok(checkout)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn git(&self) -> Command {
        let mut git = Command::new("git");
        // A hook that calls llm-dyno has these set, and they would point git at other files.
        for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
            git.env_remove(variable);
        }
        git.arg("-C").arg(&self.folder).stdin(Stdio::null());
        git
    }

    fn run(&self, git: &mut Command) -> Result<String> {
        let output = git.output().cannot("run", Path::new("git"))?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            return Err(Error::bad_file(&self.folder, format!("git failed: {}", message.trim())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
    }

    /// Returns the full hash of a branch, a tag or any other name for a commit.
    pub fn resolve(&self, reference: &str) -> Result<String> {
        let commit = format!("{reference}^{{commit}}");
        let mut git = self.git();
        git.args(["rev-parse", "--verify", "--end-of-options", &commit]);
        self.run(&mut git).map_err(|error| match error {
            Error::BadFile { path, problem } => Error::bad_file(
                &path,
                format!("there is no commit named {reference:?} ({problem})"),
            ),
            other => other,
        })
    }

    /// llama.cpp's build number is the count of a commit's ancestors, which a shallow clone lacks.
    pub(super) fn build_number(&self, hash: &str) -> Result<Option<u32>> {
        if self.run(self.git().args(["rev-parse", "--is-shallow-repository"]))? == "true" {
            return Ok(None);
        }
        Ok(self.run(self.git().args(["rev-list", "--count", hash, "--"]))?.parse().ok())
    }

    /// Lists the commits of `GOOD..BAD`, with the good one first. A merged branch counts as one commit.
    pub fn history(&self, range: &str) -> Result<Vec<Commit>> {
        let ends = range.split_once("..").filter(|(good, bad)| !good.is_empty() && !bad.is_empty());
        let Some((good, bad)) = ends else {
            return Err(Error::Usage(format!("{range:?} is not of the form GOOD..BAD")));
        };
        let (good_hash, bad_hash) = (self.resolve(good)?, self.resolve(bad)?);
        let between = format!("{good_hash}..{bad_hash}");
        let later = self.log(&["--first-parent", "--ancestry-path", "--reverse", &between])?;
        if later.is_empty() {
            return Err(Error::Usage(format!(
                "{bad} does not descend from {good}; the older commit comes first"
            )));
        }
        if later.len() > MOST_COMMITS {
            return Err(Error::Usage(format!("{range} has more than {MOST_COMMITS} commits")));
        }
        Ok([self.log(&["--max-count=1", &good_hash])?, later].concat())
    }

    fn log(&self, arguments: &[&str]) -> Result<Vec<Commit>> {
        let mut git = self.git();
        git.args(["rev-list", "--format=%H %s", "--encoding=UTF-8"]).args(arguments).arg("--");
        let mut commits = Vec::new();
        // git puts a line `commit HASH` before each formatted one.
        for line in self.run(&mut git)?.lines().filter(|line| !line.starts_with("commit ")) {
            let (hash, subject) = line.split_once(' ').unwrap_or((line, ""));
            commits.push(Commit { hash: hash.to_owned(), subject: subject.to_owned() });
        }
        Ok(commits)
    }

    /// Makes `destination` hold the files of a commit. `index` is a file of ours in which git notes
    /// what is there, so that unchanged files keep their times and are not compiled again.
    pub(super) fn write_files(&self, hash: &str, destination: &Path, index: &Path) -> Result<()> {
        let mut git = self.git();
        git.env("GIT_INDEX_FILE", index).arg("--work-tree").arg(destination);
        // Each of these could leave files out, write into the checkout's `.git`, or run a program.
        for setting in [
            "core.sparseCheckout=false",
            "core.splitIndex=false",
            "core.fsmonitor=false",
            "core.hooksPath=/dev/null",
            "submodule.recurse=false",
        ] {
            git.args(["-c", setting]);
        }
        self.run(git.args(["read-tree", "--reset", "-u", hash])).map(drop)
    }

    /// Returns the CMake arguments that repeat the user's own configuration. Without a build folder
    /// there are none, and llama.cpp's defaults apply.
    pub fn own_cmake_arguments(&self) -> Result<Vec<String>> {
        let usual = self.build_folder.clone().unwrap_or(self.folder.join("build"));
        if let Some(cache) = CmakeCache::in_folder(&usual)? {
            return Ok(cache.arguments());
        }
        let mut found = Vec::new();
        for folder in files::entries(&self.folder)? {
            found.extend(CmakeCache::in_folder(&folder)?.map(|cache| (folder, cache)));
        }
        match &found[..] {
            [] => Ok(Vec::new()),
            [(_, only)] => Ok(only.arguments()),
            _ => {
                let names = found.iter().filter_map(|(folder, _)| folder.file_name());
                let names = Vec::from_iter(names).join(OsStr::new(", "));
                let problem = format!(
                    "it has several build folders ({}); name one as FOLDER@REF, or give --cmake-args",
                    names.display()
                );
                Err(Error::bad_file(&self.folder, problem))
            }
        }
    }
}

/// Expands a leading `~/`. A shell does that for the first path of a list, but not after a comma.
pub(super) fn with_home(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), dirs::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(path),
    }
}
