//! Gets a model's files into the cache, and falls back on the cache when the hub fails.

use std::path::PathBuf;
use std::time::Duration;

use super::access::HubAccess;
use super::cache::{self, Snapshot};
use super::client::Client;
use super::name::HubModel;
use super::remote::{Digest, RemoteFile};
use super::retry::{FULL_WAIT, SHORT_WAIT};
use super::select::{self, Choice};
use super::{download, listing};
use crate::error::{Error, Result};
use crate::model::checkpoint::CONFIG;
use crate::model::local::ModelFiles;
use crate::model::manifest::stored::FileSet;
use crate::model::purpose::Purpose;
use crate::progress::Progress;
use crate::record::{Format, Origin};

pub struct Hub<'a> {
    pub access: &'a HubAccess,
    pub progress: Progress,
    /// What the model is wanted for. Weights that cannot serve it are not downloaded.
    pub purpose: Purpose,
}

/// Picks a model's first file from the paths of a commit, or says why none fits.
type Chooser<'a> = &'a dyn Fn(&[&str]) -> Result<Choice, String>;

/// The files of one model in one snapshot.
struct Selection {
    snapshot: Snapshot,
    /// The weights in order, then the config and the tokenizer.
    files: Vec<RemoteFile>,
    remark: Option<String>,
}

impl Selection {
    fn new(origin: &Origin, files: Vec<RemoteFile>, remark: Option<String>) -> Self {
        Self { snapshot: Snapshot::locate(origin, &files[0].path), files, remark }
    }

    fn first_file(&self) -> PathBuf {
        self.snapshot.path_of(&self.files[0].path)
    }
}

fn is_hub_failure(error: &Error) -> bool {
    matches!(error, Error::Hub { .. } | Error::HubUnreachable { .. })
}

impl Hub<'_> {
    /// Returns the first weights file.
    pub fn pull(&self, model: &HubModel) -> Result<PathBuf> {
        self.pull_chosen(model, &|paths| select::choose(paths, model))
    }

    pub fn pull_config(&self, model: &HubModel) -> Result<PathBuf> {
        self.pull_chosen(model, &|paths| match paths.contains(&CONFIG) {
            true => Ok(Choice::new(CONFIG)),
            false => Err(format!("it has no {CONFIG}")),
        })
    }

    /// Gets what a manifest pins, asking the hub only for files that the cache lacks.
    pub fn pull_pinned(&self, origin: &Origin, pinned: &FileSet) -> Result<PathBuf> {
        let files = pinned.files.iter().map(|file| RemoteFile {
            path: file.path.clone(),
            size: file.size_bytes,
            digest: Some(Digest::Sha256(file.sha256)),
        });
        let selection = Selection::new(origin, files.collect(), None);
        if self.access.is_offline() {
            self.require_intact(&selection)?;
        } else {
            self.download_missing(&selection, FULL_WAIT)?;
        }
        Ok(selection.first_file())
    }

    fn pull_chosen(&self, model: &HubModel, choose: Chooser) -> Result<PathBuf> {
        let selection = match self.access.is_offline() {
            true => self.pull_offline(model, choose)?,
            false => self.pull_online(model, choose)?,
        };
        if let Some(remark) = &selection.remark {
            self.progress.note(format!("note: {model}: {remark}"));
        }
        Ok(selection.first_file())
    }

    fn pull_offline(&self, model: &HubModel, choose: Chooser) -> Result<Selection> {
        let cached = find_cached(model, choose).map_err(|problem| Error::Hub {
            what: model.to_string(),
            problem: format!("offline, and {problem}"),
        })?;
        self.require_intact(&cached)?;
        if !cached.snapshot.is_named(model.revision_or_main()) {
            let commit = &cached.snapshot.origin.revision;
            self.progress.note(format!("note: {model}: offline; using the cached commit {commit}"));
        }
        Ok(cached)
    }

    fn pull_online(&self, model: &HubModel, choose: Chooser) -> Result<Selection> {
        let cached = find_cached(model, choose).ok();
        let cached = cached.filter(|cached| self.require_intact(cached).is_ok());
        let longest_wait = if cached.is_some() { SHORT_WAIT } else { FULL_WAIT };
        let client = Client::new(self.access, longest_wait, self.progress)?;
        let listed = match listing::list(&client, model) {
            Ok(listed) => listed,
            Err(error) => return self.fall_back(error, cached),
        };

        let refusal = |problem| Error::Hub { what: model.to_string(), problem };
        let paths: Vec<&str> = listed.files.iter().map(|file| file.path.as_str()).collect();
        let choice = choose(&paths).map_err(refusal)?;
        let files = select::parts_of(&choice.path, &listed.files).map_err(refusal)?;
        let latest = Selection::new(&listed.origin, files, choice.remark);
        cache::save_paths(&listed.origin, &paths);

        // The hub has now said which file is meant, and no other file may stand in for it.
        let cached = cached.filter(|cached| cached.files[0].path == latest.files[0].path);
        let longest_wait = if cached.is_some() { SHORT_WAIT } else { FULL_WAIT };
        if let Err(error) = self.download_missing(&latest, longest_wait) {
            return self.fall_back(error, cached);
        }
        latest.snapshot.save_ref(&listed.revision)?;
        Ok(latest)
    }

    /// Uses the cached model, and says so, if there is one and the hub is what failed.
    fn fall_back(&self, error: Error, cached: Option<Selection>) -> Result<Selection> {
        match cached {
            Some(cached) if is_hub_failure(&error) => {
                let commit = &cached.snapshot.origin.revision;
                self.progress.note(format!("note: {error}; using the cached commit {commit}"));
                Ok(cached)
            }
            _ => Err(error),
        }
    }

    /// The files that the cache lacks, or holds with wrong bytes.
    fn missing<'a>(&self, selection: &'a Selection) -> Vec<&'a RemoteFile> {
        let is_cached = |file: &RemoteFile| {
            file.is_intact_at(&selection.snapshot.path_of(&file.path), self.progress)
        };
        selection.files.iter().filter(|file| !is_cached(file)).collect()
    }

    fn require_intact(&self, selection: &Selection) -> Result<()> {
        let Some(file) = self.missing(selection).into_iter().next() else {
            return Ok(());
        };
        let state = match selection.snapshot.path_of(&file.path).exists() {
            true => "the cached file is damaged",
            false => "the file is not in the cache",
        };
        Err(Error::Hub {
            what: format!("{}/{}", selection.snapshot.origin.repository, file.path),
            problem: format!("offline, and {state}"),
        })
    }

    fn download_missing(&self, selection: &Selection, longest_wait: Duration) -> Result<()> {
        let snapshot = &selection.snapshot;
        let missing = self.missing(selection);
        if missing.is_empty() {
            return Ok(());
        }
        let client = Client::new(self.access, longest_wait, self.progress)?;
        download::require_space(snapshot, &missing)?;

        // A checkpoint's config and tokenizer come first, since they may show that the weights
        // would be of no use.
        let (checkpoint_weights, others): (Vec<_>, Vec<_>) =
            missing.into_iter().partition(|file| file.path.ends_with(".safetensors"));
        // Each list goes backwards, so that a snapshot which has the first shard has everything.
        for file in others.iter().rev() {
            download::download(&client, snapshot, file, self.progress)?;
        }
        if !checkpoint_weights.is_empty() {
            let weights = vec![selection.first_file()];
            self.purpose.check_checkpoint(&ModelFiles { format: Format::Safetensors, weights })?;
        }
        for file in checkpoint_weights.iter().rev() {
            download::download(&client, snapshot, file, self.progress)?;
        }
        Ok(())
    }
}

/// The model in the best snapshot that has all its shards, or why the first snapshot does not do.
fn find_cached(model: &HubModel, choose: Chooser) -> Result<Selection, String> {
    let mut first_problem = None;
    for snapshot in cache::snapshots_for(model) {
        match select_in(snapshot, choose) {
            Ok(selection) => return Ok(selection),
            Err(problem) => first_problem = first_problem.or(Some(problem)),
        }
    }
    Err(first_problem.unwrap_or_else(|| "it is not in the cache".into()))
}

fn select_in(snapshot: Snapshot, choose: Chooser) -> Result<Selection, String> {
    let cached = snapshot.files();
    // Choosing among all of the commit's files keeps `OWNER/REPO` from meaning Q4_K_M while the
    // hub answers, and whichever quant happens to be cached while it does not.
    let paths = match cache::saved_paths(&snapshot.origin) {
        Some(paths) => paths,
        None => cached.iter().map(|file| file.path.clone()).collect(),
    };
    let choice = choose(&Vec::from_iter(paths.iter().map(String::as_str)))?;
    let files = select::parts_of(&choice.path, &cached)
        .map_err(|missing| format!("{missing} from the cache"))?;
    Ok(Selection { snapshot, files, remark: choice.remark })
}
