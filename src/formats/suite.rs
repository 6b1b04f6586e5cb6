//! Reads a prompt suite: a JSON file with one prompt, its sampling settings and what a valid reply
//! must satisfy. People write these for the benchmark described in `benchmark_result/mod.rs`.

use std::path::Path;

use serde::Deserialize;

use super::json::read_versioned;
use crate::error::{Error, Result};
use crate::files;
use crate::record::{Acceptance, FinishReason, Request, Samplers, Workload};
use crate::units::Tokens;

/// The only known way in which a suite pads its prompt: numbered lines that all hold `RECORD_TEXT`.
const GENERATOR: &str = "numbered-records-v1";
/// The generator numbers its records with five digits.
const MAX_RECORDS: u32 = 99_999;
const RECORD_TEXT: &str =
    "amber cedar delta frost harbor juniper lunar meadow quartz river summit violet.";

#[derive(Deserialize)]
struct Suite {
    suite_id: String,
    settings: Settings,
    workload: Task,
}

#[derive(Deserialize)]
struct Settings {
    max_tokens: Tokens,
    temperature: f32,
    top_p: f32,
    top_k: u32,
    min_p: f32,
    seed: u32,
    #[serde(default)]
    cache_prompt: bool,
    thinking: Option<bool>,
}

#[derive(Deserialize)]
struct Task {
    system: Option<String>,
    user: String,
    /// Filler text that goes before `user`, to make a long prompt.
    synthetic_context: Option<Filler>,
    #[serde(default)]
    acceptance: Bounds,
}

#[derive(Deserialize)]
struct Filler {
    generator: String,
    record_count: u32,
}

/// What a run must satisfy to count as valid.
#[derive(Default, Deserialize)]
struct Bounds {
    minimum_completion_tokens: Option<Tokens>,
    expected_finish_reason: Option<FinishReason>,
    minimum_prompt_tokens: Option<Tokens>,
    maximum_prompt_tokens: Option<Tokens>,
}

impl Filler {
    fn text(&self) -> Result<String, String> {
        if self.generator != GENERATOR {
            return Err(format!("the generator {} is not {GENERATOR}", self.generator));
        }
        if !(1..=MAX_RECORDS).contains(&self.record_count) {
            return Err(format!("record_count must be from 1 to {MAX_RECORDS}"));
        }
        let mut text = String::new();
        for number in 1..=self.record_count {
            text += &format!("Record {number:05}: {RECORD_TEXT}\n");
        }
        Ok(text + "\n")
    }
}

impl Bounds {
    fn acceptance(self) -> Acceptance {
        let prompt_range = match (self.minimum_prompt_tokens, self.maximum_prompt_tokens) {
            (None, None) => None,
            (least, most) => {
                Some((least.unwrap_or(Tokens::ZERO), most.unwrap_or(Tokens(u32::MAX))))
            }
        };
        Acceptance {
            least_output: self.minimum_completion_tokens,
            finish_reason: self.expected_finish_reason,
            prompt_range,
        }
    }
}

pub fn read(path: &Path) -> Result<Workload> {
    let Suite { suite_id, settings, workload } = read_versioned(path, "1.0", "prompt suite")?;
    if settings.cache_prompt {
        return Err(Error::bad_file(path, "cache_prompt must be false; give --cached-prefix"));
    }
    let filler = match workload.synthetic_context {
        Some(filler) => filler.text().map_err(|problem| Error::bad_file(path, problem))?,
        None => String::new(),
    };
    let Settings { max_tokens, temperature, top_p, top_k, min_p, seed, thinking, .. } = settings;
    let request = Request {
        system: workload.system.filter(|system| !system.is_empty()),
        thinking,
        max_tokens,
        samplers: Samplers { temperature, top_k, top_p, min_p, seed: Some(seed) },
        ..Request::new(filler + &workload.user)
    };
    request.validate().map_err(|problem| Error::bad_file(path, problem))?;

    let name = if suite_id.is_empty() { files::name_of(path) } else { suite_id };
    Ok(Workload { name, request, acceptance: workload.acceptance.acceptance() })
}
