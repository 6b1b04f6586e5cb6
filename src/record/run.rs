//! The runs of a request as they were observed, and the figures that follow.

use serde::{Deserialize, Serialize};

use super::{Acceptance, Check, Drafting, FinishReason, Record, Row, Samplers, Status};
use crate::stats::{self, Ratio, Risk};
use crate::units::{Nanos, Rate, Sha256, Tokens};

/// The runs of one workload on one model and set-up, in one mode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Series {
    pub workload: String,
    /// Of the user's message, as UTF-8.
    pub user_sha256: Sha256,
    pub user_bytes: usize,
    pub max_tokens: Tokens,
    pub samplers: Samplers,
    pub thinking: Option<bool>,
    pub has_schema: bool,
    pub acceptance: Acceptance,
    pub drafting: Drafting,
    /// An index into the record's models.
    pub draft_model: Option<usize>,
    /// The series without speculation that this one took turns with.
    pub baseline: Option<usize>,
    /// False for a baseline that ran only to be compared with.
    pub is_asked: bool,
    /// The measured runs that were planned.
    pub repetitions: u32,
    pub delay_ns: Nanos,
    pub telemetry_ns: Option<Nanos>,
    pub runs: Vec<Run>,
}

/// One repetition of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Run {
    /// The row that holds its settings, status, timed spans and telemetry.
    pub row: usize,
    pub is_warm_up: bool,
    pub seed: u32,
    /// Absent if the engine failed.
    pub transcript: Option<Transcript>,
    pub checks: Vec<Check>,
    /// Where it leaves the baseline's run, if it does.
    pub divergence: Option<Divergence>,
}

/// The first token in which speculation's output differs from plain decoding's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Divergence {
    /// The output tokens that agree.
    pub common_tokens: Tokens,
    /// How far plain decoding prefers its token to the other's there, in a greedy run.
    pub logit_gap: Option<f32>,
}

/// All times are on the request's own clock, which stands still between its turns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Transcript {
    pub prompt_tokens: Tokens,
    /// Of the text after templating.
    pub prompt_sha256: Sha256,
    /// What the cache held when the clock started, by the engine's count.
    pub cached_tokens: Tokens,
    /// The largest after the prompt. Anything left over in a cache would change it.
    pub top_logit: f32,
    pub costs: Costs,
    pub streams: Vec<Stream>,
    pub drafts: Drafts,
}

/// Disjoint parts of a request's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Costs {
    /// Templating and tokenizing.
    pub prompt_ns: Nanos,
    pub prefill_ns: Nanos,
    /// The model's steps, with verifying and rolling back.
    pub decode_ns: Nanos,
    pub drafting_ns: Nanos,
    /// With detokenizing.
    pub sampling_ns: Nanos,
    pub grammar_setup_ns: Nanos,
    pub grammar_ns: Nanos,
}

/// One reply, with its tokens' times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Stream {
    /// When each token was chosen, the one that ends the text included.
    pub token_ns: Vec<Nanos>,
    pub first_content_ns: Option<Nanos>,
    pub finish_reason: FinishReason,
    pub reasoning: Option<String>,
    pub text: String,
    pub text_sha256: Sha256,
}

/// What a drafter proposed, and how much of it was kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Drafts {
    /// How often the drafter was asked.
    pub rounds: u32,
    /// For each position in a draft, how often it was filled, and how often kept.
    pub drafted: Vec<u32>,
    pub accepted: Vec<u32>,
}

impl std::ops::AddAssign<&Self> for Drafts {
    fn add_assign(&mut self, more: &Self) {
        self.rounds += more.rounds;
        for (ours, theirs) in
            [(&mut self.drafted, &more.drafted), (&mut self.accepted, &more.accepted)]
        {
            ours.resize(ours.len().max(theirs.len()), 0);
            ours.iter_mut().zip(theirs).for_each(|(count, more)| *count += more);
        }
    }
}

impl Drafts {
    /// The tokens drafted, and those accepted.
    pub fn totals(&self) -> (u32, u32) {
        (self.drafted.iter().sum(), self.accepted.iter().sum())
    }

    /// Accepted over drafted tokens.
    pub fn acceptance(&self) -> Option<f64> {
        let (drafted, accepted) = self.totals();
        (drafted > 0).then(|| f64::from(accepted) / f64::from(drafted))
    }

    /// The same for each position in a draft.
    pub fn acceptance_by_position(&self) -> Vec<f64> {
        let counts = self.accepted.iter().zip(&self.drafted);
        counts.map(|(&accepted, &drafted)| f64::from(accepted) / f64::from(drafted)).collect()
    }
}

fn rate(tokens: Tokens, time: Nanos) -> Option<Rate> {
    (tokens > Tokens::ZERO && time > Nanos::ZERO).then(|| Rate::of(tokens, 1, time))
}

impl Stream {
    /// With the one that ends the text.
    pub fn tokens(&self) -> Tokens {
        Tokens(self.token_ns.len() as u32)
    }

    /// (n - 1) / the time from the first token to the last.
    pub fn decode_rate(&self) -> Option<Rate> {
        rate(self.tokens() - Tokens(1), *self.token_ns.last()? - *self.token_ns.first()?)
    }
}

impl Transcript {
    fn times(&self) -> impl Iterator<Item = Nanos> {
        self.streams.iter().flat_map(|stream| stream.token_ns.iter().copied())
    }

    /// When any stream had one.
    pub fn first_token(&self) -> Option<Nanos> {
        self.times().min()
    }

    /// When any stream had a token that is no reasoning.
    pub fn first_content(&self) -> Option<Nanos> {
        self.streams.iter().filter_map(|stream| stream.first_content_ns).min()
    }

    /// When the last stream ended.
    pub fn latency(&self) -> Option<Nanos> {
        self.times().max()
    }

    /// Over all streams.
    pub fn output_tokens(&self) -> Tokens {
        self.streams.iter().map(Stream::tokens).sum()
    }

    /// Each stream's first token comes from the prefill.
    fn decoded_tokens(&self) -> Tokens {
        self.output_tokens() - Tokens(self.streams.len() as u32)
    }

    /// Of the tokens that were not cached, over all streams.
    pub fn prefill_rate(&self) -> Option<Rate> {
        let each = rate(self.prompt_tokens - self.cached_tokens, self.costs.prefill_ns)?;
        Some(Rate(each.0 * self.streams.len() as f64))
    }

    /// Over all streams, with sampling.
    pub fn decode_rate(&self) -> Option<Rate> {
        rate(self.decoded_tokens(), self.latency()? - self.first_token()?)
    }

    /// The mean of the streams' own decode rates.
    pub fn per_stream_rate(&self) -> Option<Rate> {
        let rates = self.streams.iter().filter_map(|stream| Some(stream.decode_rate()?.0));
        stats::mean(&Vec::from_iter(rates)).map(Rate)
    }

    /// As `bench` times it: without sampling.
    pub fn engine_decode_rate(&self) -> Option<Rate> {
        rate(self.decoded_tokens(), self.costs.decode_ns + self.costs.drafting_ns)
    }

    /// The part of the latency that is not prefill, steps or drafts.
    pub fn share_outside_engine(&self) -> Option<f64> {
        let inside = self.costs.prefill_ns + self.costs.decode_ns + self.costs.drafting_ns;
        Some((self.latency()? - inside).seconds() / self.latency()?.seconds())
    }

    /// A percentile of the time between tokens, by nearest rank.
    pub fn inter_token_millis(&self, percent: usize) -> Option<f64> {
        let pairs = self.streams.iter().flat_map(|stream| stream.token_ns.windows(2));
        stats::percentile(&Vec::from_iter(pairs.map(|pair| (pair[1] - pair[0]).millis())), percent)
    }
}

impl Record {
    /// Those with a measured run, each with its typical row.
    pub(crate) fn measured_series(&self) -> Vec<(&Series, &Row)> {
        self.series.iter().filter_map(|series| Some((series, series.typical_row(self)?))).collect()
    }
}

impl Series {
    /// Without the warm-ups.
    pub fn measured(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| !run.is_warm_up)
    }

    /// Whether it has fewer runs than were planned, and not because its last one failed.
    pub(crate) fn is_interrupted(&self, record: &Record) -> bool {
        let ends_in_failure = self
            .runs
            .last()
            .is_some_and(|run| run.transcript.is_none() && run.row(record).error().is_some());
        self.measured().count() < self.repetitions as usize && !ends_in_failure
    }

    /// That of its first valid measured run, or else of its first measured run.
    pub(crate) fn typical_row<'a>(&self, record: &'a Record) -> Option<&'a Row> {
        self.measured().map(|run| run.row(record)).min_by_key(|row| row.error().is_some())
    }

    /// The transcripts that count in the statistics.
    pub fn valid<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = &'a Transcript> {
        self.measured().filter_map(|run| run.valid(record))
    }

    /// Its decode rate over its baseline's, from the runs that took turns.
    pub fn speed_up(&self, record: &Record) -> Option<Ratio> {
        let rate = |run: &Run| Some(run.valid(record)?.decode_rate()?.0);
        let pairs = self.measured().zip(record.series.get(self.baseline?)?.measured());
        let logs = pairs.filter_map(|(ours, plain)| Some((rate(ours)? / rate(plain)?).ln()));
        Ratio::of_pairs(&Vec::from_iter(logs), Risk::USUAL)
    }

    /// Whether the run at `index` gave the tokens of the baseline's run.
    pub fn is_identical(&self, record: &Record, index: usize) -> Option<bool> {
        let (ours, plain) = (self.runs.get(index)?, record.series.get(self.baseline?)?);
        ours.transcript.as_ref().zip(plain.runs.get(index)?.transcript.as_ref())?;
        Some(ours.divergence.is_none())
    }
}

impl Run {
    /// In the record that this run is from.
    pub fn row<'a>(&self, record: &'a Record) -> &'a Row {
        &record.rows[self.row]
    }

    fn valid(&self, record: &Record) -> Option<&Transcript> {
        self.transcript.as_ref().filter(|_| self.row(record).status == Status::Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_their_formulas() {
        let stream = |millis: &[u64]| Stream {
            token_ns: millis.iter().copied().map(Nanos::from_millis).collect(),
            first_content_ns: None,
            finish_reason: FinishReason::Stop,
            reasoning: None,
            text: String::new(),
            text_sha256: Sha256::of(""),
        };
        let (prefill_ns, decode_ns) = (Nanos::from_millis(400), Nanos::from_millis(400));
        let transcript = Transcript {
            prompt_tokens: Tokens(100),
            prompt_sha256: Sha256::of(""),
            cached_tokens: Tokens(60),
            top_logit: 0.0,
            costs: Costs { prefill_ns, decode_ns, ..Costs::default() },
            streams: vec![stream(&[500, 600, 700, 1000]), stream(&[500, 600])],
            drafts: Drafts::default(),
        };
        assert_eq!(transcript.prefill_rate(), Some(Rate(200.0)));
        assert_eq!(transcript.decode_rate(), Some(Rate(8.0)));
        assert_eq!(transcript.per_stream_rate(), Some(Rate((6.0 + 10.0) / 2.0)));
        assert_eq!(transcript.engine_decode_rate(), Some(Rate(10.0)));
        assert_eq!(transcript.share_outside_engine(), Some(0.2));
        assert_eq!(transcript.inter_token_millis(99), Some(300.0));
        assert_eq!(stream(&[500]).decode_rate(), None);
    }
}
