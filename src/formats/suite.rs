//! The prompt suites of `benchmark-result`.

use std::path::Path;

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::files;
use crate::record::{Acceptance, FinishReason, Request, Samplers, Workload};
use crate::units::Tokens;

const GENERATOR: &str = "numbered-records-v1";
/// The generator numbers its records with five digits.
const MAX_RECORDS: u32 = 99_999;
const RECORD: &str =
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
    synthetic_context: Option<Context>,
    #[serde(default)]
    acceptance: Bounds,
}

#[derive(Deserialize)]
struct Context {
    generator: String,
    record_count: u32,
}

#[derive(Default, Deserialize)]
struct Bounds {
    minimum_completion_tokens: Option<Tokens>,
    expected_finish_reason: Option<FinishReason>,
    minimum_prompt_tokens: Option<Tokens>,
    maximum_prompt_tokens: Option<Tokens>,
}

impl Context {
    fn text(&self) -> Result<String, String> {
        if self.generator != GENERATOR {
            return Err(format!("the generator {} is not {GENERATOR}", self.generator));
        }
        if !(1..=MAX_RECORDS).contains(&self.record_count) {
            return Err(format!("record_count must be from 1 to {MAX_RECORDS}"));
        }
        let lines = (1..=self.record_count).map(|number| format!("Record {number:05}: {RECORD}\n"));
        Ok(lines.collect::<String>() + "\n")
    }
}

pub fn read(path: &Path) -> Result<Workload> {
    let Suite { suite_id, settings, workload } =
        super::read_versioned(path, "1.0", "prompt suite")?;
    let Settings { max_tokens, temperature, top_p, top_k, min_p, seed, thinking, .. } = settings;
    if settings.cache_prompt {
        return Err(Error::bad_file(path, "cache_prompt must be false; give --cached-prefix"));
    }
    let context = workload.synthetic_context.map(|context| context.text()).transpose();
    let context = context.map_err(|problem| Error::bad_file(path, problem))?;
    let request = Request {
        system: workload.system.filter(|system| !system.is_empty()),
        thinking,
        max_tokens,
        samplers: Samplers { temperature, top_k, top_p, min_p, seed: Some(seed) },
        ..Request::new(context.unwrap_or_default() + &workload.user)
    };
    request.validate().map_err(|problem| Error::bad_file(path, problem))?;

    let bounds = workload.acceptance;
    let (least, most) = (bounds.minimum_prompt_tokens, bounds.maximum_prompt_tokens);
    let acceptance = Acceptance {
        least_output: bounds.minimum_completion_tokens,
        finish_reason: bounds.expected_finish_reason,
        prompt_range: least
            .or(most)
            .map(|_| (least.unwrap_or_default(), most.unwrap_or(Tokens(u32::MAX)))),
    };
    let name = if suite_id.is_empty() { files::name_of(path) } else { suite_id };
    Ok(Workload { name, request, acceptance })
}
