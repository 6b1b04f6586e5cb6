//! Reads users' text files, and writes files atomically: they appear complete or not at all.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use same_file::Handle;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, IoContext, Result};
use crate::units::Bytes;

/// The largest text file that we read. Any config, tokenizer, manifest or record is far smaller, and
/// the limit keeps us from loading a model that was named by mistake.
const TEXT_LIMIT: Bytes = Bytes(256 << 20);

/// What to do when the destination exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    /// The existing file stays, and the write fails.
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
    // A pipe has no size until it is read, so the limit is checked again afterwards.
    let file = File::open(path).cannot("read", path)?;
    let mut bytes = Vec::new();
    file.take(TEXT_LIMIT.0 + 1).read_to_end(&mut bytes).cannot("read", path)?;
    if bytes.len() as u64 > TEXT_LIMIT.0 {
        return Err(too_large());
    }
    // A byte-order mark makes this decoder switch to the encoding that the mark stands for.
    let (text, _encoding, had_errors) = encoding_rs::UTF_8.decode(&bytes);
    if had_errors {
        return Err(Error::bad_file(path, "not UTF-8 or UTF-16 text"));
    }
    Ok(text.into_owned())
}

/// Turns the line ends of Windows and of old Macs into `\n`.
pub fn with_line_feeds(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

/// Reads a prompt so that its tokens do not depend on the editor that saved it. Line ends become
/// `\n`, spaces at the end of a line are dropped, and so are blank lines at the start and the end.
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

/// llm-dyno's own cache, which holds converted models and the hashes of files.
pub fn cache_folder() -> PathBuf {
    match std::env::var_os("DYNO_CACHE") {
        Some(folder) if !folder.is_empty() => PathBuf::from(folder),
        _ => dirs::cache_dir().unwrap_or_default().join("llm-dyno"),
    }
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    }
}

/// The last part of a path, or the whole path if it ends in no name, as `..` does.
pub fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or(path.as_os_str());
    name.to_string_lossy().into_owned()
}

/// The files and folders directly in `folder`, in name order.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).cannot("list", folder)? {
        paths.push(entry.cannot("list", folder)?.path());
    }
    paths.sort();
    Ok(paths)
}

/// All files below `folder` in name order, without hidden ones. Given a file, it lists that file.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_hidden = |entry: &walkdir::DirEntry| {
        entry.depth() > 0 && entry.file_name().to_string_lossy().starts_with('.')
    };
    let walk = walkdir::WalkDir::new(folder).follow_links(true);
    let mut files = Vec::new();
    for entry in walk.sort_by_file_name().into_iter().filter_entry(|entry| !is_hidden(entry)) {
        let entry = entry.map_err(Into::into).cannot("list", folder)?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

/// Creates a hidden temporary file in `folder`. It has the permissions of any new file, whereas
/// tempfile's default would leave a file that is later renamed readable only by its owner.
pub(crate) fn temporary_in(folder: &Path) -> Result<tempfile::NamedTempFile> {
    fs::create_dir_all(folder).cannot("create the folder", folder)?;
    tempfile::Builder::new()
        .make_in(folder, |path| File::create_new(path))
        .cannot("write to the folder", folder)
}

pub fn write_json(path: &Path, value: &impl Serialize, existing: Existing) -> Result<()> {
    write_text(path, &json_text(path, value)?, existing)
}

/// Checks that `path` can be written, so that a long run does not fail only at its end.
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
    let file = write_temporary(path, text)?;
    file.as_file().sync_all().cannot("write", path)?;
    persist(file.into_temp_path(), path, existing)
}

/// As [`write_json`], but without waiting for the disk. The file is then safe if the process is
/// killed, but not if the power fails.
pub(crate) fn write_json_lazily(
    path: &Path,
    value: &impl Serialize,
    existing: Existing,
) -> Result<()> {
    let file = write_temporary(path, &json_text(path, value)?)?;
    persist(file.into_temp_path(), path, existing)
}

fn json_text(path: &Path, value: &impl Serialize) -> Result<String> {
    let text = serde_json::to_string_pretty(value).map_err(Into::into).cannot("write", path)?;
    Ok(text + "\n")
}

/// Writes `text` to a temporary file in the same folder as `path`.
fn write_temporary(path: &Path, text: &str) -> Result<tempfile::NamedTempFile> {
    let mut file = temporary_in(folder_of(path))?;
    file.write_all(text.as_bytes()).cannot("write", path)?;
    Ok(file)
}

/// Renames a temporary file to `path`.
fn persist(temporary: tempfile::TempPath, path: &Path, existing: Existing) -> Result<()> {
    let renamed = match existing {
        Existing::Keep => temporary.persist_noclobber(path),
        Existing::Replace => temporary.persist(path),
    };
    renamed.map_err(|failure| match failure.error.kind() {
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

/// Waits for an exclusive lock on the file `path`. Dropping the returned file releases the lock.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let folder = folder_of(path);
    fs::create_dir_all(folder).cannot("create the folder", folder)?;
    let file = File::options().create(true).append(true).open(path).cannot("write", path)?;
    file.lock().cannot("lock", path)?;
    Ok(file)
}

/// As [`lock`], for a lock file that its holder deletes when it is done. A process that was waiting
/// then gets the lock on a deleted file, which keeps nobody else out, and so it has to try again.
fn lock_deletable(path: &Path) -> Result<File> {
    loop {
        let file = lock(path)?;
        let locked = file.try_clone().and_then(Handle::from_file).cannot("lock", path)?;
        if Handle::from_path(path).is_ok_and(|current| current == locked) {
            return Ok(file);
        }
    }
}

/// A hidden folder in which a large output is written before it is moved into place. Only one process
/// at a time can use it, and dropping it removes the folder.
///
/// Its name follows from the output's, so the next run can clear away what a killed one left.
pub(crate) struct StagingDir {
    folder: PathBuf,
    _lock: File,
}

impl StagingDir {
    pub fn beside(output: &Path) -> Result<Self> {
        let folder = folder_of(output).join(format!(".{}.partial", name_of(output)));
        let lock = lock_deletable(&folder.join(".lock"))?;
        for leftover in list(&folder)? {
            fs::remove_file(&leftover).cannot("remove", &leftover)?;
        }
        Ok(Self { folder, _lock: lock })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Moves a finished file, or a folder of them, to its place in one step.
    pub fn move_into_place(&self, draft: &Path, output: &Path, existing: Existing) -> Result<()> {
        // The data must be on the disk first, or a power cut could leave an incomplete output.
        for path in list(draft)? {
            let file = File::options().append(true).open(&path).cannot("write", output)?;
            file.sync_all().cannot("write", output)?;
        }
        if draft.is_dir() {
            // Renaming a folder never replaces one that holds anything.
            return fs::rename(draft, output).cannot("write", output);
        }
        let temporary = tempfile::TempPath::try_from_path(draft).cannot("write", output)?;
        persist(temporary, output, existing)
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        // A failure is ignored, since the next run clears the folder anyway.
        let _ = fs::remove_dir_all(&self.folder);
    }
}
