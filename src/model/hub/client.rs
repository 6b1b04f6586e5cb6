//! Single HTTP requests to the hub, each with a time limit.

use std::time::Duration;

use futures::stream::LocalBoxStream;
use futures::{StreamExt, TryStreamExt};
use reqwest::header::{self, AsHeaderName};
use reqwest::{Response, StatusCode, Url};
use serde::de::DeserializeOwned;

use super::access::{self, Endpoint, HubAccess};
use super::failure::{Failure, root_cause};
use super::remote::RemoteFile;
use super::retry::{self, Retries};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::record::Origin;
use crate::units::Bytes;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// The requests are our own and not hf-hub's, because that crate drops the hashes of large files
/// and the rate limit's reset time, and sends the token to whichever host has a listing's next page.
pub(super) struct Client {
    pub endpoint: Endpoint,
    http: reqwest::Client,
    runtime: tokio::runtime::Runtime,
    /// How long the server may stay silent.
    timeout: Duration,
    /// The longest pause before a failed request is tried again.
    longest_wait: Duration,
    progress: Progress,
}

/// One page of an answer in JSON.
pub(super) struct Page<T> {
    pub content: T,
    pub next: Option<Url>,
}

/// A file's bytes as they arrive.
pub(super) struct Transfer {
    /// Where in the file the first chunk belongs.
    pub start: Bytes,
    pub chunks: LocalBoxStream<'static, Result<Vec<u8>, Failure>>,
}

fn header_text(response: &Response, name: impl AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Reads `Link: <ADDRESS>; rel="next"`.
fn next_page(response: &Response) -> Option<Url> {
    let links = header_text(response, header::LINK)?;
    let next = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    let (address, _) = next.split_once('>')?;
    response.url().join(address).ok()
}

impl Client {
    pub fn new(access: &HubAccess, longest_wait: Duration, progress: Progress) -> Result<Self> {
        let cannot_start = |cause: &(dyn std::error::Error + 'static)| {
            Error::Usage(format!("cannot use the hub: {}", root_cause(cause)))
        };
        let http = reqwest::Client::builder().user_agent("llm-dyno").build();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let seconds =
            access::variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
        Ok(Self {
            endpoint: access.endpoint()?,
            http: http.map_err(|cause| cannot_start(&cause))?,
            runtime: runtime.map_err(|cause| cannot_start(&cause))?,
            timeout: seconds.map_or(DEFAULT_TIMEOUT, Duration::from_secs),
            longest_wait,
            progress,
        })
    }

    pub fn retries(&self) -> Retries {
        Retries::new(self.longest_wait, self.progress)
    }

    /// The endpoint's address with these segments added, each of them escaped.
    pub fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.url.clone();
        url.path_segments_mut().expect("HTTP addresses have paths").pop_if_empty().extend(segments);
        url
    }

    /// Waits for one step of a request, up to the time limit.
    pub fn wait<T, E: Into<Failure>>(
        &self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failure> {
        match self.runtime.block_on(async { tokio::time::timeout(self.timeout, step).await }) {
            Ok(result) => result.map_err(Into::into),
            Err(_) => Err(Failure::Stalled(self.timeout)),
        }
    }

    /// Asks for the bytes from `offset` on. A status other than success is a failure.
    fn get(&self, url: &Url, offset: Bytes) -> Result<Response, Failure> {
        let mut request = self.http.get(url.clone());
        // reqwest itself removes the token when it is redirected to another host.
        if let Some(token) = &self.endpoint.token
            && url.origin() == self.endpoint.url.origin()
        {
            request = request.bearer_auth(token);
        }
        if offset > Bytes::ZERO {
            request = request.header(header::RANGE, format!("bytes={}-", offset.0));
        }
        let response = self.wait(async { request.send().await })?;
        if !response.status().is_success() {
            return Err(Failure::Status {
                code: response.status().as_u16(),
                retry_after: retry::requested_wait(response.headers()),
            });
        }
        Ok(response)
    }

    /// Gets one page of the hub's API, with retries.
    pub fn get_json<T: DeserializeOwned>(&self, url: &Url) -> Result<Page<T>, Failure> {
        let mut retries = self.retries();
        loop {
            match self.get_json_once(url) {
                Ok(page) => return Ok(page),
                Err(failure) => retries.wait_after(failure)?,
            }
        }
    }

    fn get_json_once<T: DeserializeOwned>(&self, url: &Url) -> Result<Page<T>, Failure> {
        let response = self.get(url, Bytes::ZERO)?;
        let next = next_page(&response);
        let body = self.wait(response.bytes())?;
        match serde_json::from_slice(&body) {
            Ok(content) => Ok(Page { content, next }),
            Err(error) if error.is_eof() => Err(Failure::Broken("the answer broke off".into())),
            Err(_) => Err(Failure::NotTheHub),
        }
    }

    /// Starts to download a file at `offset`. A server that ignores ranges starts it at 0.
    pub fn start_transfer(
        &self,
        origin: &Origin,
        file: &RemoteFile,
        offset: Bytes,
    ) -> Result<Transfer, Failure> {
        let commit = origin.repository.split('/').chain(["resolve", origin.revision.as_str()]);
        let response = self.get(&self.url(commit.chain(file.path.split('/'))), offset)?;
        if response.headers().contains_key("x-xet-hash") && self.endpoint.is_hugging_face {
            drop(response);
            return self.start_xet_transfer(origin, file, offset);
        }

        // A login page comes with the status 200, and must not end up in the partial file.
        let start = match response.status() {
            StatusCode::PARTIAL_CONTENT => offset,
            _ => Bytes::ZERO,
        };
        let has_right_length = response.content_length() == Some((file.size - start).0);
        let content_type = header_text(&response, header::CONTENT_TYPE).unwrap_or_default();
        if content_type.starts_with("text/html") && !has_right_length {
            return Err(Failure::NotTheHub);
        }
        if response.content_length().is_some() && !has_right_length {
            return Err(Failure::Broken("the answer does not have the file's size".into()));
        }
        let chunks = response.bytes_stream().map_ok(Vec::from).err_into().boxed_local();
        Ok(Transfer { start, chunks })
    }

    /// The hub keeps large files in a chunked storage called Xet, whose protocol hf-hub speaks. The crate
    /// finds `HF_TOKEN` by itself, so it must not be used for any endpoint but Hugging Face's.
    fn start_xet_transfer(
        &self,
        origin: &Origin,
        file: &RemoteFile,
        offset: Bytes,
    ) -> Result<Transfer, Failure> {
        let mut builder =
            hf_hub::HFClient::builder().endpoint(self.endpoint.url.as_str()).retry_max_attempts(0);
        if let Some(token) = &self.endpoint.token {
            builder = builder.token(token);
        }
        let (owner, name) = hf_hub::split_id(&origin.repository);
        let repository = builder.build()?.model(owner, name);
        let range = (offset > Bytes::ZERO).then_some(offset.0..file.size.0);
        let request =
            repository.download_file_stream().filename(&file.path).revision(&origin.revision);
        let (_, body) = self.wait(request.maybe_range(range).send())?;
        Ok(Transfer { start: offset, chunks: body.map_ok(Vec::from).err_into().boxed_local() })
    }
}
