//! Why a request to the hub failed, in messages that never quote a server or a token.

use std::time::Duration;

use hf_hub::HFError;

use super::access::Endpoint;
use crate::error::Error;

pub(super) enum Failure {
    /// The server answered with an HTTP error, and may have said when to ask again.
    Status { code: u16, retry_after: Option<Duration> },
    /// No connection could be made.
    Unreachable(String),
    /// Nothing arrived for this long.
    Stalled(Duration),
    /// Something other than the hub answered, such as a captive portal with its login page.
    NotTheHub,
    /// The answer broke off, or was not the file that was asked for.
    Broken(String),
    /// The fault is on this machine, such as a full disk.
    Local(Error),
}

pub(super) fn root_cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let could_not_connect = error.is_connect();
        let cause = root_cause(&error.without_url());
        if could_not_connect { Self::Unreachable(cause) } else { Self::Broken(cause) }
    }
}

impl From<HFError> for Failure {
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

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl Failure {
    /// The error for the user. `what` is the model or file that was asked for.
    pub fn into_error(self, what: &str, endpoint: &Endpoint) -> Error {
        let unreachable = |cause| Error::HubUnreachable { what: what.to_owned(), cause };
        let refused = |problem| Error::Hub { what: what.to_owned(), problem };
        match self {
            Self::Local(error) => error,
            Self::Unreachable(cause) => unreachable(cause),
            Self::Stalled(time) => unreachable(format!(
                "the transfer stalled for {} s; run again to go on",
                time.as_secs()
            )),
            Self::NotTheHub => unreachable(
                "something else answered in its place, such as a network's login page".into(),
            ),
            Self::Status { code: code @ 500.., .. } => unreachable(format!("it answered {code}")),
            Self::Status { code, retry_after } => {
                refused(explain_status(code, retry_after, endpoint))
            }
            Self::Broken(cause) => refused(format!("the transfer keeps failing: {cause}")),
        }
    }
}

fn explain_status(code: u16, retry_after: Option<Duration>, endpoint: &Endpoint) -> String {
    let token = match endpoint.is_hugging_face {
        true => "HF_TOKEN",
        false => "-hft (MODEL_ENDPOINT is not sent HF_TOKEN)",
    };
    match (code, retry_after) {
        (401, _) if endpoint.token.is_some() => {
            format!("the hub rejected the token (401); check the name and {token}")
        }
        (401, _) => {
            format!("it is private, gated or misspelled (401); if you have access, set {token}")
        }
        (403, _) => {
            format!("access is denied (403); accept the model's terms on its page, and set {token}")
        }
        (404, _) => "the hub has no such repository, revision or file (404)".into(),
        (429, Some(time)) if !time.is_zero() => format!(
            "the hub is limiting requests (429) for another {} s; try again later",
            time.as_secs()
        ),
        (429, _) => "the hub is limiting requests (429); try again later".into(),
        _ => format!("the hub answered {code}"),
    }
}
