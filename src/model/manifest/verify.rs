//! Checks files against what a manifest expects, always by reading them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde::Serialize;

use super::describe::hash_tensors;
use super::expected::Expected;
use super::stored::TensorEntry;
use crate::error::{Error, Result};
use crate::files;
use crate::model::{hash, headers};
use crate::progress::Progress;
use crate::units::{Bytes, Sha256};

/// How many of the differing tensors a finding's text names.
const NAMED_TENSORS: usize = 8;

/// Whether a file has the expected bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Mismatch,
    /// The file is absent or cannot be read.
    Missing,
}

/// What checking one file showed.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub path: PathBuf,
    pub status: Verdict,
    pub expected_sha256: Sha256,
    pub sha256: Option<Sha256>,
    pub detail: Option<String>,
    /// The tensors that were changed, removed or added. Known only if the manifest hashes tensors.
    pub differing_tensors: Option<Vec<String>>,
}

/// Reads every byte, of several files at once, and gives a finding for each in order.
pub fn verify(files: &[Expected], progress: Progress) -> Vec<Finding> {
    let size = |file: &Expected| files::size(&file.path).unwrap_or_default();
    let bar = progress.bytes("verifying".into(), files.iter().map(size).sum());
    hash::in_parallel(files, |file| check(file, &bar))
}

pub(super) fn check(expected: &Expected, bar: &ProgressBar) -> Finding {
    let path = &expected.path;
    let mut finding = Finding {
        path: path.clone(),
        status: Verdict::Missing,
        expected_sha256: expected.sha256,
        sha256: None,
        detail: None,
        differing_tensors: None,
    };
    // Only regular files are read, since a device or a pipe may never end.
    if !path.is_file() {
        return finding;
    }
    let (sha256, size) = match hash_and_size(path, bar) {
        Ok(found) => found,
        Err(error) => return Finding { detail: Some(error.to_string()), ..finding },
    };
    finding.sha256 = Some(sha256);

    let mut details = Vec::new();
    if let Some(expected_size) = expected.size
        && expected_size != size
    {
        details.push(format!("{} bytes, not {}", size.0, expected_size.0));
    } else if sha256 == expected.sha256 {
        return Finding { status: Verdict::Ok, ..finding };
    }
    if let Some(problem) = why_not_a_model(path) {
        details.push(problem);
    } else if !expected.tensors.is_empty() {
        match hash_tensors(path, bar) {
            Ok(found) => {
                let names = differing_tensors(&expected.tensors, &found);
                details.push(summarize(&names));
                finding.differing_tensors = Some(names);
            }
            Err(_) => details.push("its header cannot be read".to_owned()),
        }
    }
    if !details.is_empty() {
        finding.detail = Some(details.join("; "));
    }
    Finding { status: Verdict::Mismatch, ..finding }
}

fn hash_and_size(path: &Path, bar: &ProgressBar) -> Result<(Sha256, Bytes)> {
    Ok((hash::of_file(path, bar)?, files::size(path)?))
}

/// For a file that is named like a model and is none, what it is instead, such as an HTML page.
fn why_not_a_model(path: &Path) -> Option<String> {
    let extension = path.extension()?;
    if extension != "gguf" && extension != "safetensors" {
        return None;
    }
    match headers::detect_format(path) {
        Err(Error::BadFile { problem, .. }) => Some(problem),
        _ => None,
    }
}

/// The tensors that were changed or removed, and then those that were added.
fn differing_tensors(expected: &[TensorEntry], found: &[TensorEntry]) -> Vec<String> {
    let mut unmatched: HashMap<_, _> = found.iter().map(|tensor| (&tensor.name, tensor)).collect();
    let mut names = Vec::new();
    for tensor in expected {
        if unmatched.remove(&tensor.name) != Some(tensor) {
            names.push(tensor.name.clone());
        }
    }
    for tensor in found {
        if unmatched.contains_key(&tensor.name) {
            names.push(tensor.name.clone());
        }
    }
    names
}

fn summarize(differing: &[String]) -> String {
    if differing.is_empty() {
        "only metadata changed; every tensor is the same".to_owned()
    } else if differing.len() > NAMED_TENSORS {
        let first = differing[..NAMED_TENSORS].join(", ");
        format!("{} tensors differ: {first}, ...", differing.len())
    } else {
        format!("tensors that differ: {}", differing.join(", "))
    }
}
