//! Reading users' text files, and writing files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, IoContext, Result};
use crate::units::Bytes;

/// Far above any config, tokenizer, manifest or record; far below a model given by mistake.
const TEXT_LIMIT: Bytes = Bytes(256 << 20);

/// What to do when the destination exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    Keep,
    Replace,
}

/// Reads UTF-8, or UTF-16 with a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let too_large =
        || Error::bad_file(path, format!("too large for a text file (over {TEXT_LIMIT})"));
    if size(path)? > TEXT_LIMIT {
        return Err(too_large());
    }
    // A pipe has no size until it is read.
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(TEXT_LIMIT.0 + 1).read_to_end(&mut bytes))
        .cannot("read", path)?;
    if bytes.len() as u64 > TEXT_LIMIT.0 {
        return Err(too_large());
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::bad_file(path, "not UTF-8 or UTF-16 text")),
    }
}

pub fn with_line_feeds(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

/// Text for a model, without what an editor decides: line ends, and blanks around and after lines.
pub fn read_prose(path: &Path) -> Result<String> {
    let text = with_line_feeds(read_text(path)?);
    let lines = Vec::from_iter(text.lines().map(str::trim_end));
    Ok(lines.join("\n").trim_matches('\n').to_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::bad_file(path, cause))
}

pub fn size(path: &Path) -> Result<Bytes> {
    Ok(Bytes(fs::metadata(path).cannot("read", path)?.len()))
}

/// Where made models and remembered hashes are kept.
pub fn cache_folder() -> PathBuf {
    let given = std::env::var_os("DYNO_CACHE").filter(|folder| !folder.is_empty());
    given.map_or_else(|| dirs::cache_dir().unwrap_or_default().join("llm-dyno"), PathBuf::from)
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    }
}

pub fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or(path.as_os_str());
    name.to_string_lossy().into_owned()
}

/// The files below `folder` in name order, without hidden ones.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let hidden = |entry: &walkdir::DirEntry| {
        entry.depth() > 0 && entry.file_name().to_string_lossy().starts_with('.')
    };
    let walk = walkdir::WalkDir::new(folder).follow_links(true);
    let mut files = Vec::new();
    for entry in walk.sort_by_file_name().into_iter().filter_entry(|entry| !hidden(entry)) {
        let entry = entry.map_err(Into::into).cannot("list", folder)?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

/// A hidden file in `folder`, with the permissions of an ordinary new file.
pub(crate) fn temporary_in(folder: &Path) -> Result<tempfile::NamedTempFile> {
    fs::create_dir_all(folder).cannot("create the folder", folder)?;
    tempfile::Builder::new()
        .make_in(folder, |path| File::create_new(path))
        .cannot("write to the folder", folder)
}

pub fn write_json(path: &Path, value: &impl Serialize, existing: Existing) -> Result<()> {
    write_text(path, &json_text(path, value)?, existing)
}

/// Fails now if writing would later.
pub fn check_writable(path: &Path, existing: Existing) -> Result<()> {
    if path.is_dir() {
        return Err(Error::bad_file(path, "this is a folder"));
    }
    if existing == Existing::Keep && path.exists() {
        return Err(already_exists(path));
    }
    temporary_in(folder_of(path)).map(drop)
}

pub fn write_text(path: &Path, text: &str, existing: Existing) -> Result<()> {
    let file = stage(path, text)?;
    file.as_file().sync_all().cannot("write", path)?;
    persist(file.into_temp_path(), path, existing)
}

/// As `write_json`, but without waiting for the disk: safe from a kill, not from a power cut.
pub(crate) fn write_json_lazily(
    path: &Path,
    value: &impl Serialize,
    existing: Existing,
) -> Result<()> {
    persist(stage(path, &json_text(path, value)?)?.into_temp_path(), path, existing)
}

fn json_text(path: &Path, value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value).map_err(Into::into).cannot("write", path)? + "\n")
}

fn stage(path: &Path, text: &str) -> Result<tempfile::NamedTempFile> {
    let mut file = temporary_in(folder_of(path))?;
    file.write_all(text.as_bytes()).cannot("write", path)?;
    Ok(file)
}

fn persist(temporary: tempfile::TempPath, path: &Path, existing: Existing) -> Result<()> {
    match existing {
        Existing::Keep => temporary.persist_noclobber(path),
        Existing::Replace => temporary.persist(path),
    }
    .map_err(|failure| match failure.error.kind() {
        ErrorKind::AlreadyExists => already_exists(path),
        _ => Error::Io { action: "write", path: path.to_owned(), cause: failure.error },
    })
}

pub(crate) fn already_exists(path: &Path) -> Error {
    Error::bad_file(path, "the file exists; give --force to replace it")
}

/// Fails unless the disk that holds `folder` has room for `needed` more bytes.
pub(crate) fn require_space(folder: &Path, needed: Bytes) -> Result<()> {
    let free = Bytes(fs4::available_space(folder).cannot("find the free space in", folder)?);
    if free < needed {
        let problem = format!("not enough disk space: {needed} needed, {free} free");
        return Err(Error::bad_file(folder, problem));
    }
    Ok(())
}

/// Waits for exclusive use of `path`, which lasts as long as the returned file.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let folder = folder_of(path);
    fs::create_dir_all(folder).cannot("create the folder", folder)?;
    let file = File::options().create(true).append(true).open(path);
    let file = file.cannot("write", path)?;
    file.lock().cannot("lock", path)?;
    Ok(file)
}

/// A hidden folder beside a large output, in which it is made.
///
/// Its name follows from the output's, so the next run reclaims what a killed one left.
pub(crate) struct Workshop {
    folder: PathBuf,
    _lock: File,
}

impl Workshop {
    const LOCK: &str = ".lock";

    pub fn beside(output: &Path) -> Result<Self> {
        let folder = folder_of(output).join(format!(".{}.partial", name_of(output)));
        let lock_path = folder.join(Self::LOCK);
        // The run that held the lock removes it when it ends; a removed lock excludes nobody.
        let lock = loop {
            let lock = lock(&lock_path)?;
            let held = lock.try_clone().and_then(same_file::Handle::from_file);
            if same_file::Handle::from_path(&lock_path).ok()
                == Some(held.cannot("lock", &lock_path)?)
            {
                break lock;
            }
        };
        for leftover in list(&folder)? {
            fs::remove_file(&leftover).cannot("remove", &leftover)?;
        }
        Ok(Self { folder, _lock: lock })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Moves a finished file, or a folder of them, to its place in one step.
    pub fn deliver(&self, made: &Path, output: &Path, existing: Existing) -> Result<()> {
        for file in list(made)? {
            let file = File::options().append(true).open(&file);
            file.and_then(|file| file.sync_all()).cannot("write", output)?;
        }
        if made.is_dir() {
            // Renaming a folder never replaces one that holds anything.
            return fs::rename(made, output).cannot("write", output);
        }
        persist(tempfile::TempPath::try_from_path(made).cannot("write", output)?, output, existing)
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        // Best effort: the next run reclaims what stays.
        let _ = fs::remove_dir_all(&self.folder);
    }
}
