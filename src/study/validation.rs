//! What a run must show before its figures count.

use jsonschema::Validator;

use crate::error::{Error, Result};
use crate::record::{
    Acceptance, Check, FinishReason, Outcome, Reading, Speculation, Stream, Transcript, Workload,
};
use crate::units::Tokens;

/// A GPU may add in another order each time.
const LOGIT_NOISE: f32 = 0.1;

pub struct Examiner<'a> {
    workload: &'a Workload,
    /// It shares no code with the grammar that shaped the output.
    validator: Option<Validator>,
}

impl<'a> Examiner<'a> {
    pub fn new(workload: &'a Workload) -> Result<Self> {
        let validator = workload.request.json_schema.as_ref().map(jsonschema::validator_for);
        let validator = validator
            .transpose()
            .map_err(|cause| Error::Usage(format!("the JSON schema is not valid: {cause}")))?;
        Ok(Self { workload, validator })
    }

    /// `first` is the series' first run, on a new engine. `readings` are absent where telemetry is off.
    pub fn checks(
        &self,
        run: &Transcript,
        mode: Speculation,
        first: Option<&Transcript>,
        readings: Option<&[Reading]>,
    ) -> Vec<Check> {
        let Workload { request, acceptance, .. } = self.workload;
        let Acceptance { least_output, finish_reason, prompt_range } = *acceptance;
        let (prompt, cached) = (run.prompt_tokens, run.cached_tokens);
        let to_cache = request.cached_prefix.min(prompt - Tokens(1));
        let shortest = run.streams.iter().map(Stream::tokens).min().unwrap_or_default();
        let checks = [
            Some(Check::new(
                "cache state",
                cached == to_cache,
                format!("the cache held {cached} tokens at the start, and should hold {to_cache}"),
            )),
            first.map(|first| {
                let evidence = format!(
                    "the prompt gave a top logit of {}, and {} on a new engine",
                    run.top_logit, first.top_logit
                );
                Check::new(
                    "same start",
                    (run.top_logit - first.top_logit).abs() <= LOGIT_NOISE,
                    evidence,
                )
            }),
            least_output.map(|least| {
                let evidence = format!("{shortest} tokens came, and at least {least} should");
                Check::new("minimum tokens", shortest >= least, evidence)
            }),
            finish_reason.map(|expected| {
                let mut reasons = run.streams.iter().map(|stream| stream.finish_reason);
                let found = reasons.find(|&reason| reason != expected).unwrap_or(expected);
                let evidence = format!("it ended by {found}, and should by {expected}");
                Check::new("finish reason", found == expected, evidence)
            }),
            prompt_range.map(|(least, most)| {
                let evidence =
                    format!("the prompt has {prompt} tokens, and should have {least} to {most}");
                Check::new("prompt range", (least..=most).contains(&prompt), evidence)
            }),
            (request.thinking == Some(false)).then(|| {
                let thinkers = run.streams.iter().filter(|it| it.reasoning.is_some()).count();
                Check::new(
                    "no reasoning",
                    thinkers == 0,
                    format!("{thinkers} replies hold reasoning"),
                )
            }),
            speculation(run, mode),
            readings.map(|readings| {
                let count =
                    readings.iter().filter(|it| it.process.resident_bytes.is_some()).count();
                Check::new(
                    "telemetry",
                    count > 0,
                    format!("{count} readings saw the engine's process"),
                )
            }),
            self.validator.as_ref().map(|validator| schema(run, validator)),
        ];
        checks.into_iter().flatten().collect()
    }
}

/// Looking up may rightly find nothing to draft.
fn speculation(run: &Transcript, mode: Speculation) -> Option<Check> {
    let (rounds, (drafted, _)) = (run.drafts.rounds, run.drafts.totals());
    let is_active = match mode {
        Speculation::None => return None,
        // The prefill gives the first token, and a draft needs room for two more.
        _ if run.output_tokens() <= Tokens(2) => return None,
        Speculation::Ngram => rounds > 0,
        Speculation::Draft | Speculation::Mtp => drafted > 0,
    };
    let evidence = format!("{mode} drafted {drafted} tokens in {rounds} rounds");
    Some(Check::new("speculation active", is_active, evidence))
}

fn schema(run: &Transcript, validator: &Validator) -> Check {
    let whole = run.streams.iter().filter(|stream| stream.finish_reason == FinishReason::Stop);
    let violation = whole.clone().find_map(|stream| match serde_json::from_str(&stream.text) {
        Ok(value) => validator.validate(&value).err().map(|error| error.to_string()),
        Err(cause) => Some(format!("the output is not JSON: {cause}")),
    });
    let (status, evidence) = match violation {
        Some(violation) => {
            (Outcome::Failed, crate::record::Redactor::for_this_machine().text(&violation))
        }
        None if whole.count() < run.streams.len() => (Outcome::Skipped, "cut off".into()),
        None => (Outcome::Ok, "valid".into()),
    };
    Check { name: Check::SCHEMA.into(), status, evidence }
}
