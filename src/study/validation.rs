//! What a run must show before its figures count.

use crate::error::{Error, Result};
use crate::record::{
    Acceptance, Check, FinishReason, Outcome, Reading, Redactor, Speculation, Stream, Transcript,
    Workload,
};
use crate::units::Tokens;

/// Two runs of one prompt may differ by this much in a logit, since a GPU can add in another order each time.
const LOGIT_NOISE: f32 = 0.1;

/// Checks the runs of one workload.
pub struct Validator<'a> {
    workload: &'a Workload,
    /// This shares no code with the grammar that shaped the output, so it can catch that one's mistakes.
    schema: Option<jsonschema::Validator>,
}

impl<'a> Validator<'a> {
    pub fn new(workload: &'a Workload) -> Result<Self> {
        let schema = workload.request.json_schema.as_ref().map(jsonschema::validator_for);
        let schema = schema
            .transpose()
            .map_err(|cause| Error::Usage(format!("the JSON schema is not valid: {cause}")))?;
        Ok(Self { workload, schema })
    }

    /// Checks one run. `first` is the first run in the same mode, which no earlier request can have
    /// affected. `readings` is `None` if telemetry is off.
    pub fn checks(
        &self,
        run: &Transcript,
        mode: Speculation,
        first: Option<&Transcript>,
        readings: Option<&[Reading]>,
    ) -> Vec<Check> {
        let Workload { request, acceptance, .. } = self.workload;
        let mut checks = Vec::new();

        let cached = run.cached_tokens;
        let to_cache = request.cached_prefix.min(run.prompt_tokens - Tokens(1));
        let evidence =
            format!("the cache held {cached} tokens at the start, and should hold {to_cache}");
        checks.push(Check::new("cache state", cached == to_cache, evidence));

        if let Some(first) = first {
            let (now, then) = (run.top_logit, first.top_logit);
            let evidence =
                format!("the prompt gave a top logit of {now}, and {then} on a new engine");
            checks.push(Check::new("same start", (now - then).abs() <= LOGIT_NOISE, evidence));
        }
        checks.extend(acceptance_checks(run, acceptance));
        if request.thinking == Some(false) {
            let count = run.streams.iter().filter(|stream| stream.reasoning.is_some()).count();
            checks.push(Check::new(
                "no reasoning",
                count == 0,
                format!("{count} replies hold reasoning"),
            ));
        }
        checks.extend(speculation_check(run, mode));
        if let Some(readings) = readings {
            let count =
                readings.iter().filter(|reading| reading.process.resident_bytes.is_some()).count();
            let evidence = format!("{count} readings saw the engine's process");
            checks.push(Check::new("telemetry", count > 0, evidence));
        }
        if let Some(schema) = &self.schema {
            checks.push(schema_check(run, schema));
        }
        checks
    }
}

/// The rules that a prompt suite can set.
fn acceptance_checks(run: &Transcript, rules: &Acceptance) -> Vec<Check> {
    let mut checks = Vec::new();
    if let Some(least) = rules.least_output {
        let shortest = run.streams.iter().map(Stream::tokens).min().unwrap_or_default();
        let evidence = format!("{shortest} tokens came, and at least {least} should");
        checks.push(Check::new("minimum tokens", shortest >= least, evidence));
    }
    if let Some(expected) = rules.finish_reason {
        let mut reasons = run.streams.iter().map(|stream| stream.finish_reason);
        let found = reasons.find(|&reason| reason != expected).unwrap_or(expected);
        let evidence = format!("it ended by {found}, and should by {expected}");
        checks.push(Check::new("finish reason", found == expected, evidence));
    }
    if let Some((least, most)) = rules.prompt_range {
        let prompt = run.prompt_tokens;
        let evidence = format!("the prompt has {prompt} tokens, and should have {least} to {most}");
        checks.push(Check::new("prompt range", (least..=most).contains(&prompt), evidence));
    }
    checks
}

fn speculation_check(run: &Transcript, mode: Speculation) -> Option<Check> {
    let rounds = run.drafts.rounds;
    let (drafted, _) = run.drafts.totals();
    let is_active = match mode {
        Speculation::None => return None,
        // The prefill gives the first token, and a draft needs room for two more.
        _ if run.output_tokens() <= Tokens(2) => return None,
        // An n-gram lookup may rightly find nothing to draft, so it only has to have been asked.
        Speculation::Ngram => rounds > 0,
        Speculation::Draft | Speculation::Mtp => drafted > 0,
    };
    let evidence = format!("{mode} drafted {drafted} tokens in {rounds} rounds");
    Some(Check::new("speculation active", is_active, evidence))
}

/// Only a reply that ended by itself can be valid. One that `-n` cut off is not judged.
fn schema_check(run: &Transcript, schema: &jsonschema::Validator) -> Check {
    let check = |status, evidence| Check { name: Check::SCHEMA.into(), status, evidence };
    let mut is_any_cut_off = false;
    for stream in &run.streams {
        if stream.finish_reason != FinishReason::Stop {
            is_any_cut_off = true;
            continue;
        }
        let violation = match serde_json::from_str(&stream.text) {
            Ok(value) => schema.validate(&value).err().map(|error| error.to_string()),
            Err(cause) => Some(format!("the output is not JSON: {cause}")),
        };
        if let Some(violation) = violation {
            return check(Outcome::Failed, Redactor::for_this_machine().text(&violation));
        }
    }
    if is_any_cut_off {
        check(Outcome::Skipped, "cut off".into())
    } else {
        check(Outcome::Ok, "valid".into())
    }
}
