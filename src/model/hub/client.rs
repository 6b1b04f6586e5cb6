//! Requests to the hub, with time limits, retries, and errors that never quote a server or a token.

use std::time::Duration;

use hf_hub::{HFClient, HFError};
use reqwest::{Response, Url, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Digest, HubModel, RemoteFile, cache, stays_inside};
use crate::error::{Error, Result};
use crate::files;
use crate::record::Origin;
use crate::units::Bytes;

const ATTEMPTS: u32 = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 1000;

pub struct Client {
    pub hub: HFClient,
    /// For listings: hf-hub's drop the hashes of large files, and send the token to any next page.
    http: reqwest::Client,
    token: Option<String>,
    runtime: tokio::runtime::Runtime,
    patience: Duration,
}

/// Why one attempt failed.
pub enum Fault {
    Status {
        code: u16,
        retry_after: Option<Duration>,
    },
    /// No connection could be made.
    Unreachable(String),
    Stalled,
    /// The answer broke off or made no sense.
    Broken(String),
    Local(Error),
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        let kind = if error.is_connect() { Self::Unreachable } else { Self::Broken };
        kind(root_cause(&error.without_url()))
    }
}

impl From<HFError> for Fault {
    fn from(error: HFError) -> Self {
        let status = |code| Self::Status { code, retry_after: None };
        match error {
            HFError::Request { source, .. } => source.into(),
            HFError::RateLimited { retry_after, .. } => Self::Status { code: 429, retry_after },
            HFError::AuthRequired { .. } => status(401),
            HFError::Forbidden { .. } => status(403),
            HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. }
            | HFError::EntryNotFound { .. } => status(404),
            HFError::Http { context } | HFError::Conflict { context } => {
                status(context.status.as_u16())
            }
            other => Self::Broken(root_cause(&other)),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

/// The token that the hub's own tools would use.
fn stored_token() -> Option<String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let file =
        variable("HF_TOKEN_PATH").map_or_else(|| hf_hub::hf_home().join("token"), Into::into);
    let token = variable("HF_TOKEN").or_else(|| files::read_text(&file).ok());
    token.filter(|_| variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_none())
}

impl Client {
    pub fn new(token: Option<String>) -> Result<Self> {
        let failed = |cause: &(dyn std::error::Error + 'static)| {
            Error::Usage(format!("cannot use the hub (see HF_ENDPOINT): {}", root_cause(cause)))
        };
        let token = token
            .or_else(stored_token)
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());
        let mut hub = HFClient::builder().retry_max_attempts(0);
        if let Some(token) = &token {
            hub = hub.token(token);
        }
        let seconds =
            std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok());
        Ok(Self {
            hub: hub.build().map_err(|cause| failed(&cause))?,
            http: reqwest::Client::builder()
                .user_agent("llm-dyno")
                .build()
                .map_err(|cause| failed(&cause))?,
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(|cause| failed(&cause))?,
            patience: Duration::from_secs(seconds.unwrap_or(30)),
            token,
        })
    }

    /// Waits for one step of a transfer.
    pub fn wait<T, E: Into<Fault>>(
        &self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Fault> {
        let limited =
            self.runtime.block_on(async { tokio::time::timeout(self.patience, step).await });
        limited.map_err(|_| Fault::Stalled)?.map_err(Into::into)
    }

    /// Repeats `attempt` while its failure may pass.
    pub fn persist<T>(
        &self,
        what: &str,
        mut attempt: impl FnMut() -> Result<T, Fault>,
    ) -> Result<T> {
        let mut made = 0;
        let fault = loop {
            let fault = match attempt() {
                Ok(value) => return Ok(value),
                Err(fault) => fault,
            };
            made += 1;
            let pause = match fault {
                Fault::Status { code: 429 | 500.., retry_after: Some(pause) } => pause,
                Fault::Status { code: 429 | 500.., .. } | Fault::Broken(_) => {
                    Duration::from_millis(100 << made)
                }
                _ => break fault,
            };
            if made == ATTEMPTS || pause > LONGEST_WAIT {
                break fault;
            }
            std::thread::sleep(pause);
        };
        let what = what.to_owned();
        let problem = match fault {
            Fault::Local(error) => return Err(error),
            Fault::Unreachable(cause) => return Err(Error::HubUnreachable { what, cause }),
            Fault::Stalled => {
                let cause = format!(
                    "the transfer stalled for {} s; run again to go on",
                    self.patience.as_secs()
                );
                return Err(Error::HubUnreachable { what, cause });
            }
            Fault::Status { code: code @ 500.., .. } => {
                return Err(Error::HubUnreachable { what, cause: format!("it answered {code}") });
            }
            Fault::Broken(cause) => format!("the transfer failed {made} times: {cause}"),
            Fault::Status { code: 401, .. } if self.token.is_some() => {
                "the hub rejected the token (401); check HF_TOKEN and the name".into()
            }
            Fault::Status { code: 401, .. } => {
                "it is private, gated or misspelled (401); set HF_TOKEN if you have access".into()
            }
            Fault::Status { code: 403, .. } => {
                "access is denied (403); accept the model's terms on its page, and set HF_TOKEN"
                    .into()
            }
            Fault::Status { code: 404, .. } => {
                "the hub has no such repository, revision or file (404)".into()
            }
            Fault::Status { code: 429, .. } => {
                "the hub is limiting requests (429); try again later".into()
            }
            Fault::Status { code, .. } => format!("the hub answered {code}"),
        };
        Err(Error::Hub { what, problem })
    }

    /// Returns the body, and the address of the next page.
    fn get<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Fault> {
        let mut request = self.http.get(url.clone());
        let is_hub = Url::parse(self.hub.endpoint()).is_ok_and(|hub| hub.origin() == url.origin());
        if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
            request = request.bearer_auth(token);
        }
        let response: Response = self.wait(async { request.send().await })?;
        let field = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        if !response.status().is_success() {
            let retry_after = field(header::RETRY_AFTER)
                .and_then(|seconds| seconds.parse().ok())
                .map(Duration::from_secs);
            return Err(Fault::Status { code: response.status().as_u16(), retry_after });
        }
        let next = field(header::LINK)
            .and_then(|links| links.split('<').find(|link| link.contains("rel=\"next\"")));
        let next = next.and_then(|link| url.join(link.split_once('>')?.0).ok());
        let body = serde_json::from_slice(&self.wait(response.bytes())?);
        Ok((body.map_err(|_| Fault::Broken("the answer is not the hub's JSON".into()))?, next))
    }

    /// Pins the revision to a commit, and lists that commit's files.
    pub(super) fn list(&self, model: &HubModel) -> Result<(Origin, Vec<RemoteFile>)> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(flatten)]
            content: Content,
            lfs: Option<Content>,
        }
        #[derive(Deserialize)]
        struct Content {
            oid: String,
            #[serde(default)]
            size: Bytes,
        }
        let what = model.to_string();
        let nonsense =
            |problem: &str| Error::Hub { what: what.clone(), problem: problem.to_owned() };
        let api = |tail: String| {
            let url = format!("{}/api/models/{}/{tail}", self.hub.endpoint(), model.repository);
            Url::parse(&url).map_err(|_| nonsense("HF_ENDPOINT is not a valid address"))
        };
        let url = api(format!("revision/{}", model.revision().replace('/', "%2F")))?;
        let (Revision { sha: commit }, _) = self.persist(&what, || self.get(&url))?;
        if !cache::is_commit(&commit) {
            return Err(nonsense("the hub named no commit"));
        }

        let mut files = Vec::new();
        let mut page = api(format!("tree/{commit}?recursive=true"))?;
        for _ in 0..MAX_PAGES {
            let (entries, next): (Vec<Entry>, _) = self.persist(&what, || self.get(&page))?;
            for entry in entries
                .into_iter()
                .filter(|entry| entry.r#type == "file" && stays_inside(&entry.path))
            {
                let content = entry.lfs.unwrap_or(entry.content);
                files.push(RemoteFile {
                    path: entry.path,
                    size: content.size,
                    digest: Digest::parse(&content.oid),
                });
            }
            match next {
                Some(next) => page = next,
                None => {
                    return Ok((
                        Origin { repository: model.repository.clone(), revision: commit },
                        files,
                    ));
                }
            }
        }
        Err(nonsense("the list of files does not end"))
    }
}
