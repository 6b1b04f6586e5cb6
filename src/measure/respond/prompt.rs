//! Turns a request into the tokens of its prompt.

use serde::{Deserialize, Serialize};

use super::chat::{ChatTemplate, SpecialTokens};
use crate::engine::{Loader, Vocabulary};
use crate::error::{Error, Result};
use crate::record::Request;

/// What the model is fed for a request: the text after the chat template, and that text's tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
}

/// A request, with the chat template and the tokenizer that make its prompt.
pub struct PromptBuilder {
    pub request: Request,
    pub vocabulary: Vocabulary,
    pub template: ChatTemplate,
}

impl PromptBuilder {
    pub fn new(loader: &mut dyn Loader, request: Request) -> Result<Self> {
        let vocabulary = loader.vocabulary()?;
        let (bos, eos) = vocabulary.bounds();
        let special_tokens = SpecialTokens { bos, eos };
        let template =
            ChatTemplate::new(&request.template, vocabulary.chat_template(), special_tokens)?;
        Ok(Self { request, vocabulary, template })
    }

    /// Renders and tokenizes the prompt. The result is not kept, since this work is part of the time
    /// of every request.
    pub fn build(&self) -> Result<Prompt> {
        let text = self.template.render(&self.request)?;
        let tokens = self.vocabulary.encode(&text)?;
        if tokens.is_empty() {
            return Err(Error::Unsupported("the prompt has no tokens in this model".into()));
        }
        Ok(Prompt { text, tokens })
    }
}
