//! Which server to ask for models, and with which token.

use std::path::PathBuf;

use reqwest::Url;

use crate::error::{Error, Result};
use crate::files;

const HUGGING_FACE: &str = "https://huggingface.co";

/// How to reach the hub. The variables `HF_TOKEN` and `HF_HUB_OFFLINE` apply as well.
#[derive(Clone, Default)]
pub struct HubAccess {
    pub token: Option<String>,
    pub offline: bool,
}

/// A server with the hub's interface.
pub(super) struct Endpoint {
    pub url: Url,
    pub token: Option<String>,
    /// False if `MODEL_ENDPOINT` names another server than the one that Hugging Face's tools use.
    pub is_hugging_face: bool,
}

/// The value of an environment variable. As in llama.cpp, an empty one counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_switched_on(name: &str) -> bool {
    let value = variable(name).unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true", "enabled"].contains(&value.as_str())
}

fn url_in(name: &str) -> Result<Option<Url>> {
    let Some(text) = variable(name) else {
        return Ok(None);
    };
    match Url::parse(&text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(Some(url)),
        // The value is not quoted, since an address may hold a password.
        _ => Err(Error::Usage(format!("{name} must be an http:// or https:// address"))),
    }
}

/// The token that Hugging Face's own tools would use.
fn hugging_face_token() -> Option<String> {
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some() {
        return None;
    }
    if let Some(token) = variable("HF_TOKEN") {
        return Some(token);
    }
    let file = match variable("HF_TOKEN_PATH") {
        Some(path) => PathBuf::from(path),
        None => hf_hub::hf_home().join("token"),
    };
    files::read_text(&file).ok()
}

impl HubAccess {
    pub(super) fn is_offline(&self) -> bool {
        self.offline || is_switched_on("HF_HUB_OFFLINE") || is_switched_on("LLAMA_ARG_OFFLINE")
    }

    /// `MODEL_ENDPOINT` comes before `HF_ENDPOINT`, as in llama.cpp.
    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        let hugging_face = match url_in("HF_ENDPOINT")? {
            Some(url) => url,
            None => Url::parse(HUGGING_FACE).expect("the address is valid"),
        };
        let url = url_in("MODEL_ENDPOINT")?.unwrap_or_else(|| hugging_face.clone());
        let is_hugging_face = url.origin() == hugging_face.origin();

        // MODEL_ENDPOINT often names another company's hub, which must not learn the user's
        // Hugging Face token. It gets only a token that was given for this very command.
        let mut token = self.token.clone();
        if token.is_none() && is_hugging_face {
            token = hugging_face_token();
        }
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        Ok(Endpoint { url, token, is_hugging_face })
    }
}
