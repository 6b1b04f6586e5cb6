//! Models from the Hugging Face hub, kept in the cache that its other clients share.

pub(super) mod cache;
mod client;
mod download;
mod select;

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use super::Config;
use super::local::CONFIG;
use super::manifest::FileSet;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::record::Origin;
use crate::units::{Bytes, Sha256};
use client::Client;

/// `OWNER/REPO[/FILE][:QUANT][@REVISION]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubModel {
    pub(super) repository: String,
    pub quant: Option<String>,
    pub revision: Option<String>,
    pub file: Option<String>,
}

/// Whether a name from a user or a server stays below the folder that it is joined to.
fn stays_inside(name: &str) -> bool {
    let is_plain = |component| matches!(component, Component::Normal(_));
    !name.is_empty() && !name.contains('\\') && Path::new(name).components().all(is_plain)
}

impl FromStr for HubModel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let form =
            regex::regex!(r"^([\w.-]+/[\w.-]+)(?:/([^:@]+))?(?::([\w.-]+))?(?:@([\w./-]+))?$");
        let invalid =
            || Error::Usage(format!("{text} is not of the form OWNER/REPO[:QUANT][@REVISION]"));
        let parts = form.captures(text).ok_or_else(invalid)?;
        let part = |index| parts.get(index).map(|part| part.as_str().to_owned());
        let model = Self {
            repository: parts[1].to_owned(),
            file: part(2),
            quant: part(3),
            revision: part(4),
        };
        (stays_inside(&model.repository) && stays_inside(model.revision()))
            .then_some(model)
            .ok_or_else(invalid)
    }
}

impl fmt::Display for HubModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        for (mark, part) in [('/', &self.file), (':', &self.quant), ('@', &self.revision)] {
            part.iter().try_for_each(|part| write!(f, "{mark}{part}"))?;
        }
        Ok(())
    }
}

impl HubModel {
    fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }
}

/// Adds to `HF_TOKEN` and `HF_HUB_OFFLINE`.
#[derive(Clone, Default)]
pub struct HubAccess {
    pub token: Option<String>,
    pub offline: bool,
}

/// How the hub identifies a file's content. Its cache names blobs by this.
#[derive(Clone, Debug, PartialEq)]
enum Digest {
    Sha256(Sha256),
    /// Of a file that is small enough to live in Git itself.
    GitBlob([u8; 20]),
}

impl Digest {
    fn parse(hex: &str) -> Option<Self> {
        hex.parse().map(Self::Sha256).or(hex::FromHex::from_hex(hex).map(Self::GitBlob)).ok()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sha256(sha256) => sha256.fmt(f),
            Self::GitBlob(sha1) => f.write_str(&hex::encode(sha1)),
        }
    }
}

#[derive(Clone, Debug)]
struct RemoteFile {
    path: String,
    size: Bytes,
    /// Unknown only in a cache that holds copies in place of links.
    digest: Option<Digest>,
}

pub(super) struct Hub {
    token: Option<String>,
    offline: bool,
    progress: Progress,
    /// Stops before the weights if their config shows that no engine can run them.
    pub only_runnable: bool,
}

impl Hub {
    pub fn new(access: &HubAccess, progress: Progress) -> Self {
        let switch = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let offline = access.offline || ["1", "on", "yes", "true"].contains(&switch.as_str());
        Self { token: access.token.clone(), offline, progress, only_runnable: false }
    }

    /// Returns the first weights file.
    pub fn pull(&mut self, model: &HubModel) -> Result<PathBuf> {
        self.pull_chosen(model, |files| select::choose(files, model))
    }

    pub fn pull_config(&mut self, model: &HubModel) -> Result<PathBuf> {
        self.pull_chosen(model, |files| {
            let config = files.iter().find(|file| file.path == CONFIG);
            config.map(|config| vec![config]).ok_or_else(|| format!("it has no {CONFIG}"))
        })
    }

    /// Gets what a manifest pins, asking the hub only for files that the cache lacks.
    pub fn pull_pinned(&self, origin: &Origin, pinned: &FileSet) -> Result<PathBuf> {
        let files = pinned.files.iter().map(|file| RemoteFile {
            path: file.path.clone(),
            size: file.size_bytes,
            digest: Some(Digest::Sha256(file.sha256)),
        });
        self.fetch(origin, &Vec::from_iter(files))
    }

    fn pull_chosen(
        &mut self,
        model: &HubModel,
        choose: impl Fn(&[RemoteFile]) -> Result<Vec<&RemoteFile>, String>,
    ) -> Result<PathBuf> {
        let refusal = |problem: String| Error::Hub { what: model.to_string(), problem };
        let mut unreachable = None;
        let online = match self.offline {
            true => None,
            false => match Client::new(self.token.clone())?.list(model) {
                Err(error @ Error::HubUnreachable { .. }) => {
                    unreachable = Some(error);
                    None
                }
                listed => Some(listed?),
            },
        };
        self.offline = online.is_none();
        let listed = online
            .or_else(|| cache::list(model))
            .ok_or_else(|| "it is not in the cache".to_owned());
        let chosen = listed.and_then(|(origin, files)| {
            Ok((origin, choose(&files)?.into_iter().cloned().collect::<Vec<_>>()))
        });
        let (origin, files) = match (chosen, unreachable) {
            (Ok(chosen), None) => chosen,
            (Ok(chosen), Some(error)) => {
                self.progress
                    .note(format!("note: {error}; using the cached commit {}", chosen.0.revision));
                chosen
            }
            (Err(_), Some(error)) => return Err(error),
            (Err(problem), None) if self.offline => {
                return Err(refusal(format!("offline, and {problem}")));
            }
            (Err(problem), None) => return Err(refusal(problem)),
        };
        let first = self.fetch(&origin, &files)?;
        if !self.offline {
            cache::note_revision(&origin, model.revision())?;
        }
        Ok(first)
    }

    /// Goes backwards, so that a snapshot which has the first weights file has everything.
    fn fetch(&self, origin: &Origin, files: &[RemoteFile]) -> Result<PathBuf> {
        let snapshot = cache::snapshot(origin);
        for file in files.iter().rev() {
            let path = snapshot.join(&file.path);
            let config = path.with_file_name(CONFIG);
            if self.only_runnable && file.path.ends_with(".safetensors") && config.exists() {
                Config::read(&config)?.of_plain_floats()?;
            }
            if download::is_intact(&path, file, self.progress) {
                continue;
            }
            if self.offline {
                let state = if path.exists() {
                    "the cached file is damaged"
                } else {
                    "the file is not in the cache"
                };
                return Err(Error::Hub {
                    what: format!("{}/{}", origin.repository, file.path),
                    problem: format!("offline, and {state}"),
                });
            }
            download::download(&Client::new(self.token.clone())?, origin, file, self.progress)?;
        }
        Ok(snapshot.join(&files[0].path))
    }
}
