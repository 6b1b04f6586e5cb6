//! Paths as a manifest stores them.

use std::path::{MAIN_SEPARATOR, Path};

use crate::error::{IoContext, Result};
use crate::files;

/// `path` relative to `folder`, with forward slashes. The folder is created if it is missing.
pub fn relative(path: &Path, folder: &Path) -> Result<String> {
    std::fs::create_dir_all(folder).cannot("create the folder", folder)?;
    let resolve = |folder: &Path| folder.canonicalize().cannot("read", folder);
    // Only the folders are resolved, so that a symbolic link is listed under its own name.
    let absolute = resolve(files::folder_of(path))?.join(files::name_of(path));
    let relative = pathdiff::diff_paths(&absolute, resolve(folder)?).unwrap_or(absolute);
    Ok(relative.to_string_lossy().replace(MAIN_SEPARATOR, "/"))
}
