//! Asks the hub which commit a revision stands for, and which files that commit has.

use reqwest::Url;
use serde::Deserialize;

use super::client::Client;
use super::failure::Failure;
use super::name::{HubModel, MAIN_BRANCH, stays_inside};
use super::remote::{Digest, RemoteFile, is_commit};
use crate::error::Result;
use crate::record::Origin;
use crate::units::Bytes;

/// No repository's listing has nearly this many pages. The limit ends one that goes in a circle.
const MAX_PAGES: usize = 1000;

/// The files of one commit.
pub(super) struct CommitListing {
    pub origin: Origin,
    /// The branch, tag or commit that led here.
    pub revision: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
struct RevisionInfo {
    sha: String,
}

#[derive(Deserialize)]
struct Refs {
    branches: Vec<Branch>,
}

#[derive(Deserialize)]
struct Branch {
    name: String,
    #[serde(rename = "targetCommit")]
    commit: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(flatten)]
    in_git: Content,
    /// For a large file, Git holds only a pointer, and this describes the file itself.
    lfs: Option<Content>,
}

#[derive(Deserialize)]
struct Content {
    /// Git's "object id", which is a hash of the content.
    oid: String,
    #[serde(default)]
    size: Bytes,
}

pub(super) fn list(client: &Client, model: &HubModel) -> Result<CommitListing> {
    let to_error = |failure: Failure| failure.into_error(&model.to_string(), &client.endpoint);
    let Branch { name, commit } = resolve(client, model).map_err(to_error)?;
    if !is_commit(&commit) || !stays_inside(&name) {
        return Err(to_error(Failure::NotTheHub));
    }
    let files = list_files(client, model, &commit).map_err(to_error)?;
    let origin = Origin { repository: model.repository.clone(), revision: commit };
    Ok(CommitListing { origin, revision: name, files })
}

fn api_url(client: &Client, model: &HubModel, tail: &[&str]) -> Url {
    let repository = ["api", "models"].into_iter().chain(model.repository.split('/'));
    client.url(repository.chain(tail.iter().copied()))
}

fn resolve(client: &Client, model: &HubModel) -> Result<Branch, Failure> {
    let revision = model.revision_or_main();
    match client.get_json::<RevisionInfo>(&api_url(client, model, &["revision", revision])) {
        Ok(page) => Ok(Branch { name: revision.to_owned(), commit: page.content.sha }),
        // The repository may have no `main`, or the server only the calls that llama.cpp makes.
        Err(not_found @ Failure::Status { code: 404, .. }) if model.revision.is_none() => {
            default_branch(client, model)?.ok_or(not_found)
        }
        Err(failure) => Err(failure),
    }
}

/// Picks a branch as llama.cpp does: `main`, or else the first one.
fn default_branch(client: &Client, model: &HubModel) -> Result<Option<Branch>, Failure> {
    let refs: Refs = client.get_json(&api_url(client, model, &["refs"]))?.content;
    let main = refs.branches.iter().position(|branch| branch.name == MAIN_BRANCH);
    Ok(refs.branches.into_iter().nth(main.unwrap_or(0)))
}

fn list_files(client: &Client, model: &HubModel, commit: &str) -> Result<Vec<RemoteFile>, Failure> {
    let mut url = api_url(client, model, &["tree", commit]);
    url.set_query(Some("recursive=true"));
    let mut files = Vec::new();
    for _ in 0..MAX_PAGES {
        let page = client.get_json::<Vec<TreeEntry>>(&url)?;
        for entry in page.content {
            if entry.r#type == "file" && stays_inside(&entry.path) {
                let content = entry.lfs.unwrap_or(entry.in_git);
                let digest = Digest::parse(&content.oid);
                files.push(RemoteFile { path: entry.path, size: content.size, digest });
            }
        }
        match page.next {
            Some(next) => url = next,
            None => return Ok(files),
        }
    }
    Err(Failure::Broken("the list of files does not end".into()))
}
