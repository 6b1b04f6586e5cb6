//! llama.cpp's sampler that keeps a generation within a JSON schema.

use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;

use super::api::{Grammars, api, lacks};
use super::c_strings::c_string;
use super::vocabulary::Vocabulary;
use super::{log, sys};
use crate::error::{Error, Result};

// This is defined in shim.cpp.
unsafe extern "C" {
    fn dyno_try_accept(
        accept: unsafe extern "C" fn(*mut sys::llama_sampler, i32),
        sampler: *mut sys::llama_sampler,
        token: i32,
    ) -> bool;
}

/// Follows a generation token by token, and knows which tokens a JSON schema allows next.
pub struct Grammar {
    functions: &'static Grammars,
    sampler: *mut sys::llama_sampler,
    /// The vocabulary must stay alive, because the sampler points to it.
    _vocabulary: Vocabulary,
}

impl Grammar {
    /// Builds the grammar that allows only JSON that matches `schema`.
    pub fn of_schema(vocabulary: &Vocabulary, schema: &str) -> Result<Self> {
        let Some(functions) = &api().grammars else {
            return Err(lacks("--json-schema", "llama_sampler_apply"));
        };
        let (sampler, _) = log::capture(|| {
            // The rules are text, so the bundled llama.cpp can write them for any build.
            let rules = c_string(&llama_cpp_2::json_schema_to_grammar(schema).ok()?).ok()?;
            let init = functions.llama_sampler_init_grammar;
            // SAFETY: the texts outlive the call, and the grammar keeps the vocabulary alive.
            let sampler = unsafe { init(vocabulary.raw(), rules.as_ptr(), c"root".as_ptr()) };
            (!sampler.is_null()).then_some(sampler)
        });
        let sampler = sampler.ok_or_else(|| {
            Error::Unsupported("llama.cpp cannot turn this JSON schema into a grammar".into())
        })?;
        Ok(Self { functions, sampler, _vocabulary: vocabulary.clone() })
    }

    /// Tests one token, which is far quicker than `restrict` on the whole vocabulary.
    pub fn allows(&mut self, token: u32) -> bool {
        let mut candidate = [LlamaTokenData::new(LlamaToken(token as i32), 0.0, 0.0)];
        self.restrict(&mut candidate);
        candidate[0].logit().is_finite()
    }

    /// Sets the logit of each candidate that the grammar forbids to minus infinity.
    pub fn restrict(&mut self, candidates: &mut [LlamaTokenData]) {
        let mut array = sys::llama_token_data_array {
            data: candidates.as_mut_ptr().cast(),
            size: candidates.len(),
            selected: -1,
            sorted: false,
        };
        // SAFETY: `LlamaTokenData` is a transparent wrapper of llama.cpp's struct, and this sampler
        // changes only the logits.
        unsafe { (self.functions.llama_sampler_apply)(self.sampler, &mut array) }
    }

    /// Moves the grammar past a token that was generated.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        let accept = self.functions.llama_sampler_accept;
        // SAFETY: the sampler is alive.
        if unsafe { dyno_try_accept(accept, self.sampler, token as i32) } {
            return Ok(());
        }
        Err(Error::Engine(format!("the grammar cannot go on after token {token}")))
    }
}

impl Drop for Grammar {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the pointer.
        unsafe { (self.functions.llama_sampler_free)(self.sampler) }
    }
}
