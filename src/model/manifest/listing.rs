//! Reads any kind of manifest into the files that it expects, telling the kinds apart by content.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::expected::Expected;
use super::other_tools;
use super::stored::{Lineage, Manifest};
use crate::error::{Error, Result};
use crate::files;
use crate::model::checkpoint::COMPANIONS;
use crate::model::headers::{self, LFS_POINTER};
use crate::model::identity::Model;
use crate::units::Sha256;

/// The files that a manifest of any kind expects.
#[derive(Clone, Debug)]
pub struct Listing {
    pub path: PathBuf,
    pub files: Vec<Expected>,
    pub lineage: Option<Lineage>,
}

impl Listing {
    /// Reads our manifests, checksum files, download manifests, Git LFS pointers and Ollama's manifests.
    pub fn read(path: &Path) -> Result<Self> {
        if headers::detect_format(path).is_ok() {
            return Err(Error::bad_file(
                path,
                "this is a model; give its manifest or checksum file",
            ));
        }
        let text = files::read_text(path)?;
        let listing = Self::parse(text.trim_start(), path)
            .map_err(|problem| Error::bad_file(path, problem))?;
        if listing.files.is_empty() {
            return Err(Error::bad_file(path, "the manifest lists no files"));
        }
        Ok(listing)
    }

    fn parse(text: &str, path: &Path) -> Result<Self, String> {
        let of_files = |files| Self { path: path.to_owned(), files, lineage: None };
        if text.starts_with(LFS_POINTER) {
            return other_tools::from_lfs_pointer(text, path).map(of_files);
        }
        if !text.starts_with('{') {
            return other_tools::from_checksums(text, path).map(of_files);
        }
        let json: Value = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
        let has = |key: &str| json.get(key).is_some();
        if has("format") && has("files") {
            let Manifest { contents, lineage, .. } = Manifest::from_json(json)?;
            Ok(Self { path: path.to_owned(), files: contents.expected(path), lineage })
        } else if has("layers") || has("manifests") {
            other_tools::from_ollama(json, path).map(of_files)
        } else if has("sha256") {
            other_tools::from_download(json, path).map(of_files)
        } else {
            Err("this JSON is no manifest of llm-dyno, of Ollama or of a download".into())
        }
    }

    /// Fails unless the manifests list the model's weights, under any name. A config or a tokenizer
    /// must match too, if they list a file of its name. Without manifests, any model passes.
    pub fn require(listings: &[Self], model: &Model) -> Result<()> {
        let Some(first) = listings.first() else {
            return Ok(());
        };
        let listed: Vec<&Expected> = listings.iter().flat_map(|listing| &listing.files).collect();
        let is_listed = |sha256: &Sha256| listed.iter().any(|file| file.sha256 == *sha256);
        for (name, sha256) in &model.source_files {
            let must_be_listed = if COMPANIONS.contains(&name.as_str()) {
                listed.iter().any(|file| file.path.ends_with(name))
            } else {
                // For a model that we converted, listing the result is as good as listing its source.
                !is_listed(&model.info.sha256)
            };
            if must_be_listed && !is_listed(sha256) {
                return Err(Error::Usage(format!(
                    "{} does not match {}: no file there has the sha256 of {name}, {sha256}",
                    model.info.name,
                    first.path.display()
                )));
            }
        }
        Ok(())
    }
}
