//! Finds a build's libraries and header, from whichever path the user has.

use std::path::{Path, PathBuf};

use regex::regex;

use super::cmake_cache::CmakeCache;
use super::elf_files;
use crate::engine::{Header, Libraries};
use crate::error::{Error, IoContext, Result};
use crate::files;

/// Where libllama is in a release, a CMake build folder, an install prefix and ik_llama.cpp's build.
const USUAL_FOLDERS: [&str; 8] = [
    "",
    "bin",
    "lib",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
    "bin/Release",
    "src",
];
/// Builds are also looked for this many folders further down, as in `package/bins/linux-x64`.
const SEARCH_DEPTH: usize = 3;

/// `path` is a checkout, a build folder, an unpacked release, a prefix, a program or libllama itself.
pub fn libraries(path: &Path) -> Result<Libraries> {
    let path = &path.canonicalize().cannot("open", path)?;
    let llama = if path.is_dir() { library_under(path)? } else { library_of_file(path)? };
    elf_files::require_this_architecture(&llama)?;
    let folder = files::folder_of(&llama).to_owned();

    let cache = cmake_cache_above(&folder)?;
    if cache.as_ref().is_some_and(CmakeCache::is_static) {
        // The library is left over from an earlier configuration.
        return Err(is_static(path));
    }
    let mut search_path = vec![folder.clone()];
    // ik_llama.cpp's build leaves libggml in a folder of its own.
    search_path
        .extend(folder.join("../ggml/src").canonicalize().ok().filter(|_| folder.ends_with("src")));
    let mut module_folders = vec![folder.clone()];
    for other in ["ggml", "../bin"] {
        module_folders.extend(folder.join(other).canonicalize().ok());
    }
    let header = header(&folder, cache.as_ref()).map(|path| Header { path, is_certain: false });
    Ok(Libraries { llama, search_path, module_folders, header })
}

/// Lists the files in a folder that are libllama or one of ggml's libraries, with all their links.
pub fn engine_files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = files::entries(folder)?;
    found.retain(|path| is_engine_library(path));
    Ok(found)
}

pub fn is_engine_library(path: &Path) -> bool {
    is_libllama(path)
        || regex!(r"^(lib)?ggml.*\.(so(\.[0-9]+)*|dylib|dll)$").is_match(&files::name_of(path))
}

/// The name can hold a version, as in `libllama.so.0` and `libllama.v0.4.0.so`. Libraries such as
/// `libllama-common.so` are not the engine.
fn is_libllama(path: &Path) -> bool {
    regex!(r"^(lib)?llama(\.[bv]?[0-9][0-9.]*)?\.(so(\.[0-9]+)*|dylib|dll)$")
        .is_match(&files::name_of(path))
}

/// A build folder keeps the files of earlier versions. The shortest name links to the current one.
fn library_in(folder: &Path) -> Result<Option<PathBuf>> {
    let mut found = files::entries(folder).unwrap_or_default();
    found.retain(|path| is_libllama(path));
    found.sort_by_key(|path| path.as_os_str().len());
    let Some(shortest) = found.first() else { return Ok(None) };
    let has_version =
        files::name_of(shortest).contains(|character: char| character.is_ascii_digit());
    let library = shortest.canonicalize().cannot("open", shortest)?;
    if has_version && found.iter().any(|other| other.canonicalize().is_ok_and(|it| it != library)) {
        return Err(several(folder, &found));
    }
    Ok(Some(library))
}

fn library_in_usual_folder(root: &Path) -> Result<Option<PathBuf>> {
    for name in USUAL_FOLDERS {
        if let Some(library) = library_in(&root.join(name))? {
            return Ok(Some(library));
        }
    }
    Ok(None)
}

fn library_under(root: &Path) -> Result<PathBuf> {
    if let Some(library) = library_in_usual_folder(root)? {
        return Ok(library);
    }
    let mut found = Vec::new();
    let mut has_static_build = false;
    let is_visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let entries = walkdir::WalkDir::new(root).max_depth(SEARCH_DEPTH).sort_by_file_name();
    for entry in entries.into_iter().filter_entry(is_visible).flatten() {
        let name = entry.file_name();
        if entry.path().is_dir() {
            found.extend(library_in(entry.path())?);
        } else if name == "libllama.a" {
            has_static_build = true;
        } else if name == "llama-server" || name == "llama-bench" {
            has_static_build |= elf_files::is_linked_statically(entry.path());
        }
    }
    match &found[..] {
        [only] => Ok(only.clone()),
        [] if has_static_build => Err(is_static(root)),
        [] if root.join("include/llama.h").exists() && root.join("CMakeLists.txt").exists() => {
            let problem =
                "this checkout has no libllama; build it, or add @HEAD to have llm-dyno build it";
            Err(Error::bad_file(root, problem))
        }
        [] => Err(Error::bad_file(root, "there is no libllama in this folder")),
        _ => Err(several(root, &found)),
    }
}

fn library_of_file(path: &Path) -> Result<PathBuf> {
    if is_libllama(path) {
        return Ok(path.to_owned());
    }
    let name = files::name_of(path);
    if name.ends_with(".a") || (name.starts_with("llama") && elf_files::is_linked_statically(path))
    {
        return Err(is_static(path));
    }
    let folder = files::folder_of(path);
    let mut library = None;
    if name.contains("llama") && !name.contains(".tar") && !name.ends_with(".zip") {
        library = library_in(folder)?;
        if library.is_none() && folder.ends_with("bin") {
            library = library_in_usual_folder(files::folder_of(folder))?;
        }
    }
    let problem =
        "this is neither libllama nor a program with one beside it; unpack an archive first";
    library.ok_or_else(|| Error::bad_file(path, problem))
}

fn is_static(path: &Path) -> Error {
    let problem =
        "this is a static build, which cannot be loaded; configure it with -DBUILD_SHARED_LIBS=ON";
    Error::bad_file(path, problem)
}

fn several(folder: &Path, libraries: &[PathBuf]) -> Error {
    let names = libraries.iter().map(|path| path.strip_prefix(folder).unwrap_or(path).display());
    let names = Vec::from_iter(names.map(|name| name.to_string())).join(", ");
    Error::bad_file(folder, format!("there are several builds here, so name one: {names}"))
}

/// Returns the configuration of the build folder whose output folder this is.
fn cmake_cache_above(folder: &Path) -> Result<Option<CmakeCache>> {
    for output_folder in ["bin", "src", "bin/Release"] {
        if folder.ends_with(output_folder) {
            let depth = Path::new(output_folder).components().count();
            return CmakeCache::in_folder(folder.ancestors().nth(depth).unwrap_or(folder));
        }
    }
    Ok(None)
}

fn header(library_folder: &Path, cache: Option<&CmakeCache>) -> Option<PathBuf> {
    let mut folders = vec![library_folder.to_owned(), library_folder.join("include")];
    folders.extend(cache.and_then(CmakeCache::source_folder).map(|source| source.join("include")));
    // In a prefix, the libraries are in `lib`, `lib64` or `bin`, or in a folder within `lib`.
    for prefix_child in library_folder.ancestors().take(2) {
        if ["lib", "lib64", "bin"].iter().any(|name| prefix_child.ends_with(name)) {
            folders.push(prefix_child.with_file_name("include"));
        }
    }
    folders.into_iter().map(|folder| folder.join("llama.h")).find(|path| path.is_file())
}
