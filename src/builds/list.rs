//! Turns the values of `--llama-cpp` into builds.

use std::path::Path;

use super::build::Build;
use super::checkout::{Checkout, with_home};
use super::cmake::Compilation;
use super::locate;
use super::version::Version;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::record::BuildName;
use crate::worker::{Interrupt, Placement};

/// Finds builds of llama.cpp, and compiles those that are given as a commit.
#[derive(Clone)]
pub struct Builder {
    /// This must be `Placement::Workers`, since each build is first tried in a process of its own.
    pub placement: Placement,
    /// The arguments for CMake. `None` repeats the configuration of the checkout's build folder.
    pub cmake_arguments: Option<Vec<String>>,
    pub progress: Progress,
    pub interrupt: Interrupt,
}

/// A value of `--llama-cpp` whose path or commit has been found.
enum Found {
    Bundled,
    Libraries(crate::engine::Libraries),
    Commit(Checkout, String),
}

impl Builder {
    pub fn new(placement: Placement) -> Self {
        let (progress, interrupt) = Default::default();
        Self { placement, cmake_arguments: None, progress, interrupt }
    }

    /// Each value is `bundled`, which gives `None`, a path, or `CHECKOUT@REF`.
    pub fn open_all(&self, values: &[String]) -> Result<Vec<Option<Build>>> {
        // A mistake in the last value is reported before minutes are spent compiling the first.
        let mut found = Vec::new();
        let mut name_parts = Vec::new();
        for value in values {
            if value == BuildName::BUNDLED {
                found.push(Found::Bundled);
                name_parts.push(vec![value.clone()]);
            } else if let Some((checkout, reference)) = Checkout::split(value)? {
                if reference.contains("..") {
                    return Err(Error::Usage(format!(
                        "{value} is a range of commits, which only `bisect` takes"
                    )));
                }
                let folder = value[..value.len() - reference.len() - 1].to_owned();
                name_parts
                    .push([folder_names(&with_home(&folder)), vec![reference.to_owned()]].concat());
                let hash = checkout.resolve(reference)?;
                found.push(Found::Commit(checkout, hash));
            } else {
                found.push(Found::Libraries(locate::libraries(&with_home(value))?));
                name_parts.push(folder_names(&with_home(value)));
            }
        }
        let mut builds = Vec::new();
        for (found, label) in found.into_iter().zip(labels(&name_parts)) {
            builds.push(match found {
                Found::Bundled => None,
                Found::Libraries(it) => Some(Build::open(it, &label, None, &self.placement)?),
                Found::Commit(checkout, hash) => Some(self.open_commit(&checkout, &hash, &label)?),
            });
        }
        Ok(builds)
    }

    /// The arguments with which CMake is to compile this checkout's commits.
    pub fn cmake_arguments_for(&self, checkout: &Checkout) -> Result<Vec<String>> {
        match &self.cmake_arguments {
            Some(given) => Ok(given.clone()),
            None => checkout.own_cmake_arguments(),
        }
    }

    /// Compiles the commit with this full hash, unless that was done before.
    pub fn open_commit(&self, checkout: &Checkout, hash: &str, label: &str) -> Result<Build> {
        let arguments = self.cmake_arguments_for(checkout)?;
        let compilation = Compilation::new(checkout, &arguments, self.progress, &self.interrupt)?;
        let mut libraries = locate::libraries(&compilation.libraries_of(hash, label)?)?;
        if let Some(header) = &mut libraries.header {
            header.is_certain = true;
        }
        let version = Version::new(Some(hash.to_owned()), checkout.build_number(hash)?);
        Build::open(libraries, label, Some(version), &self.placement)
    }
}

/// The names of the folders that lead to a build, without those at the end that every build has.
fn folder_names(path: &Path) -> Vec<String> {
    let absolute = std::path::absolute(path).unwrap_or(path.to_owned());
    let folder = if absolute.is_file() { crate::files::folder_of(&absolute) } else { &absolute };
    let mut names = Vec::from_iter(folder.iter().map(|name| name.to_string_lossy().into_owned()));
    while names.len() > 2
        && ["bin", "lib", "lib64", "src", "build", ".."].contains(&&*names[names.len() - 1])
    {
        names.pop();
    }
    names
}

/// Names each build by the last of its name's parts, and by more of them where two would be equal.
fn labels(name_parts: &[Vec<String>]) -> Vec<String> {
    let ending =
        |parts: &[String], count: usize| parts[parts.len().saturating_sub(count)..].join("/");
    let mut labels = Vec::new();
    for (index, parts) in name_parts.iter().enumerate() {
        let is_unique = |&count: &usize| {
            name_parts
                .iter()
                .all(|other| other == parts || ending(other, count) != ending(parts, count))
        };
        let mut label = ending(parts, (1..parts.len()).find(is_unique).unwrap_or(parts.len()));
        let earlier_copies = name_parts[..index].iter().filter(|other| *other == parts).count();
        if earlier_copies > 0 {
            label += &format!(" ({})", earlier_copies + 1);
        }
        labels.push(label);
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_as_short_as_they_can_be_and_all_different() {
        let paths = ["/a/old/build/bin", "/a/x/vulkan", "/a/y/vulkan/lib", "/a/old/build"];
        let parts = paths.map(|path| folder_names(Path::new(path)));
        assert_eq!(labels(&parts), ["old", "x/vulkan", "y/vulkan", "old (2)"]);
    }
}
