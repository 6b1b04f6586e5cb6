//! Checks a request before any weights are loaded, so that a mistake in it is reported at once.

use super::prompt::{Prompt, PromptBuilder};
use crate::engine::{self, Loader, Vocabulary};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::native::grammar::Grammar;
use crate::record::{Request, Speculation};

/// Models of one family pad their vocabularies to different sizes. Like llama.cpp, we accept a draft
/// model whose vocabulary is longer or shorter by up to this many tokens.
const MAX_VOCABULARY_SIZE_DIFFERENCE: u32 = 128;

/// Checks the request's chat template and JSON schema, the `modes` of speculation and the draft
/// model. Returns the request's prompt.
pub fn preflight(
    loader: &mut dyn Loader,
    request: Request,
    modes: &[Speculation],
    draft_model: Option<&Model>,
) -> Result<Prompt> {
    let builder = PromptBuilder::new(loader, request)?;
    builder.template.check(&builder.request)?;
    for &mode in modes {
        loader.check_speculation(mode)?;
    }
    if let Some(schema) = &builder.request.json_schema {
        Grammar::of_schema(&builder.vocabulary, &schema.to_string())?;
    }
    if let Some(draft_model) = draft_model {
        check_draft_model(draft_model, &builder.vocabulary)?;
    }
    builder.build()
}

/// Fails unless the draft model can be loaded, and has the same tokens as the `main` vocabulary.
fn check_draft_model(draft_model: &Model, main: &Vocabulary) -> Result<()> {
    let mut loader = engine::draft_loader(draft_model);
    loader.check()?;
    let draft = loader.vocabulary()?;
    let shared_size = main.size().min(draft.size());
    if main.size().abs_diff(draft.size()) > MAX_VOCABULARY_SIZE_DIFFERENCE
        || main.fingerprint(shared_size) != draft.fingerprint(shared_size)
    {
        let sizes = format!("{} tokens against {}", draft.size(), main.size());
        let problem =
            format!("a draft model needs the model's vocabulary, and this has another ({sizes})");
        return Err(Error::bad_file(draft_model.files.path(), problem));
    }
    Ok(())
}
