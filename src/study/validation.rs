//! What a run must show before its figures count.

use jsonschema::Validator;

use crate::error::{Error, Result};
use crate::record::{
    Acceptance, Check, FinishReason, Outcome, Speculation, Stream, Transcript, Workload,
};
use crate::units::Tokens;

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

    /// `readings` is their number, where telemetry is on.
    pub fn checks(
        &self,
        run: &Transcript,
        mode: Speculation,
        readings: Option<usize>,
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
            readings.map(|count| Check::new("telemetry", count > 0, format!("{count} readings"))),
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
        Some(violation) => (Outcome::Failed, violation),
        None if whole.count() < run.streams.len() => (Outcome::Skipped, "cut off".into()),
        None => (Outcome::Ok, "valid".into()),
    };
    Check { name: Check::SCHEMA.into(), status, evidence }
}
