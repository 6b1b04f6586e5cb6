//! Checks files against what a manifest expects, always by reading them.

use std::collections::HashMap;
use std::path::PathBuf;

use indicatif::ProgressBar;
use serde::Serialize;

use super::{Expected, Lineage, Listing, TensorEntry, hash_tensors};
use crate::error::{Error, Result};
use crate::files::{self, Workshop};
use crate::model::output::tool_version;
use crate::model::{ModelFiles, Recipe, hash, local};
use crate::progress::Progress;
use crate::record::default_threads;
use crate::units::Sha256;

/// Whether a file has the expected bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Mismatch,
    /// Absent or unreadable.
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
    /// Where the manifest has tensor hashes: those that changed, went or came.
    pub differing_tensors: Option<Vec<String>>,
}

/// Reads every byte, of several files at once, and gives a finding for each in order.
pub fn verify(files: &[Expected], progress: Progress) -> Vec<Finding> {
    let size = |file: &Expected| files::size(&file.path).unwrap_or_default();
    let bar = progress.bytes("verifying".into(), files.iter().map(size).sum());
    hash::in_parallel(files, |file| check(file, &bar))
}

fn check(expected: &Expected, bar: &ProgressBar) -> Finding {
    let path = &expected.path;
    let mut finding = Finding {
        path: path.clone(),
        status: Verdict::Missing,
        expected_sha256: expected.sha256,
        sha256: None,
        detail: None,
        differing_tensors: None,
    };
    // A device or a pipe may never end.
    if !path.is_file() {
        return finding;
    }
    let (sha256, size) =
        match hash::of_file(path, bar).and_then(|sha256| Ok((sha256, files::size(path)?))) {
            Ok(found) => found,
            Err(error) => return Finding { detail: Some(error.to_string()), ..finding },
        };
    finding.sha256 = Some(sha256);
    let wrong_size = expected.size.filter(|expected| *expected != size);
    if sha256 == expected.sha256 && wrong_size.is_none() {
        return Finding { status: Verdict::Ok, ..finding };
    }
    let mut details =
        Vec::from_iter(wrong_size.map(|expected| format!("{} bytes, not {}", size.0, expected.0)));
    if let Err(Error::BadFile { problem, .. }) = local::sniff(path)
        && path
            .extension()
            .is_some_and(|extension| extension == "gguf" || extension == "safetensors")
    {
        details.push(problem);
    } else if !expected.tensors.is_empty() {
        finding.differing_tensors =
            hash_tensors(path, bar).ok().map(|found| differing(&expected.tensors, &found));
        details.push(match finding.differing_tensors.as_deref() {
            None => "its header cannot be read".to_owned(),
            Some([]) => "only metadata changed; every tensor is the same".to_owned(),
            Some(names) if names.len() > 8 => {
                format!("{} tensors differ: {}, ...", names.len(), names[..8].join(", "))
            }
            Some(names) => format!("tensors that differ: {}", names.join(", ")),
        });
    }
    Finding {
        status: Verdict::Mismatch,
        detail: (!details.is_empty()).then(|| details.join("; ")),
        ..finding
    }
}

fn differing(expected: &[TensorEntry], found: &[TensorEntry]) -> Vec<String> {
    let mut unmatched: HashMap<_, _> = found.iter().map(|tensor| (&tensor.name, tensor)).collect();
    let mut names: Vec<_> =
        expected.iter().filter(|tensor| unmatched.remove(&tensor.name) != Some(tensor)).collect();
    names.extend(found.iter().filter(|tensor| unmatched.contains_key(&tensor.name)));
    names.into_iter().map(|tensor| tensor.name.clone()).collect()
}

/// Checks the recorded source, quantizes it again, and compares the result with the manifest.
pub fn rebuild(listing: &Listing, progress: Progress) -> Result<Vec<Finding>> {
    let (Some(Lineage::Quantize { tool, source, imatrix, options }), [result]) =
        (&listing.lineage, listing.files.as_slice())
    else {
        return Err(Error::bad_file(
            &listing.path,
            "only a manifest that `quantize` wrote can be rebuilt",
        ));
    };
    let sources = source.expected(&listing.path);
    let imatrix = imatrix.as_ref().and_then(|set| set.expected(&listing.path).pop());
    let mut findings = verify(&Vec::from_iter(sources.iter().chain(&imatrix).cloned()), progress);
    if findings.iter().any(|finding| finding.status != Verdict::Ok) {
        return Ok(findings);
    }
    let first = sources
        .first()
        .ok_or_else(|| Error::bad_file(&listing.path, "the lineage lists no source"))?;
    let workshop = Workshop::beside(
        &files::cache_folder().join(format!("rebuild-{}", result.sha256.short())),
    )?;
    let path = workshop.folder().join("draft");
    let recipe = Recipe {
        options: options.clone(),
        imatrix: imatrix.map(|file| file.path),
        threads: default_threads(),
    };
    recipe.run(&ModelFiles::find(&first.path)?, &path, progress)?;

    let mut finding = check(&Expected { path, ..result.clone() }, &ProgressBar::hidden());
    finding.path.clone_from(&result.path);
    finding.detail = Some(match finding.status {
        Verdict::Ok => "rebuilt from its source".to_owned(),
        _ => format!("rebuilding gives other bytes; made by {tool}, rebuilt by {}", tool_version()),
    });
    findings.push(finding);
    Ok(findings)
}
