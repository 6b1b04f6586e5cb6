//! The figures that follow from the runs of a request: latencies, rates, and the gain from
//! speculative decoding. docs/run.md gives the formulas.

use crate::record::row::{Row, Status};
use crate::record::run::{Drafts, Run, Series, Stream, Transcript};
use crate::record::top_level::Record;
use crate::stats::{self, Ratio, Risk};
use crate::units::{Nanos, Rate, Tokens};

/// Returns tokens per second, or `None` if there were no tokens or no time passed.
fn rate(tokens: Tokens, time: Nanos) -> Option<Rate> {
    if tokens == Tokens::ZERO || time == Nanos::ZERO {
        return None;
    }
    Some(Rate::of(tokens, 1, time))
}

impl Drafts {
    /// Returns the number of tokens that were drafted, and the number that were accepted.
    pub fn totals(&self) -> (u32, u32) {
        (self.drafted.iter().sum(), self.accepted.iter().sum())
    }

    /// Returns the share of the drafted tokens that were accepted, if any were drafted.
    pub fn acceptance(&self) -> Option<f64> {
        let (drafted, accepted) = self.totals();
        if drafted == 0 {
            return None;
        }
        Some(f64::from(accepted) / f64::from(drafted))
    }

    /// Returns the share of accepted tokens for each position in a draft.
    pub fn acceptance_by_position(&self) -> Vec<f64> {
        let counts = self.accepted.iter().zip(&self.drafted);
        counts.map(|(&accepted, &drafted)| f64::from(accepted) / f64::from(drafted)).collect()
    }
}

impl Stream {
    /// Counts the reply's tokens, including the end-of-text token.
    pub fn tokens(&self) -> Tokens {
        Tokens(self.token_ns.len() as u32)
    }

    /// Returns the rate between the first token and the last. The first token itself does not
    /// count, since it comes from the prefill.
    pub fn decode_rate(&self) -> Option<Rate> {
        let first = *self.token_ns.first()?;
        let last = *self.token_ns.last()?;
        rate(self.tokens() - Tokens(1), last - first)
    }
}

impl Transcript {
    fn token_times(&self) -> impl Iterator<Item = Nanos> {
        self.streams.iter().flat_map(|stream| stream.token_ns.iter().copied())
    }

    /// Returns the time to the first token in any stream.
    pub fn first_token(&self) -> Option<Nanos> {
        self.token_times().min()
    }

    /// Returns the time to the first token in any stream that is not part of the reasoning.
    pub fn first_content(&self) -> Option<Nanos> {
        self.streams.iter().filter_map(|stream| stream.first_content_ns).min()
    }

    /// Returns the time until every stream had ended.
    pub fn latency(&self) -> Option<Nanos> {
        self.token_times().max()
    }

    /// Counts the tokens of all streams.
    pub fn output_tokens(&self) -> Tokens {
        self.streams.iter().map(Stream::tokens).sum()
    }

    /// Counts the tokens that came from decode steps. Each stream's first comes from the prefill.
    fn decoded_tokens(&self) -> Tokens {
        self.output_tokens() - Tokens(self.streams.len() as u32)
    }

    /// Returns the rate at which the uncached part of the prompt was processed, for all streams
    /// together.
    pub fn prefill_rate(&self) -> Option<Rate> {
        let per_stream = rate(self.prompt_tokens - self.cached_tokens, self.costs.prefill_ns)?;
        Some(Rate(per_stream.0 * self.streams.len() as f64))
    }

    /// Returns the rate of generation for all streams together, as a user would see it. The time
    /// for sampling is included.
    pub fn decode_rate(&self) -> Option<Rate> {
        rate(self.decoded_tokens(), self.latency()? - self.first_token()?)
    }

    /// Returns the mean of the streams' own decode rates.
    pub fn per_stream_rate(&self) -> Option<Rate> {
        let rates = self.streams.iter().filter_map(Stream::decode_rate).map(|rate| rate.0);
        stats::mean(&Vec::from_iter(rates)).map(Rate)
    }

    /// Returns the rate of generation without the time for sampling, which is what `bench` measures.
    pub fn engine_decode_rate(&self) -> Option<Rate> {
        rate(self.decoded_tokens(), self.costs.decode_ns + self.costs.drafting_ns)
    }

    /// Returns the share of the latency that went to anything but prefill, decode steps and drafts.
    pub fn share_outside_engine(&self) -> Option<f64> {
        let latency = self.latency()?;
        let in_engine = self.costs.prefill_ns + self.costs.decode_ns + self.costs.drafting_ns;
        Some((latency - in_engine).seconds() / latency.seconds())
    }

    /// Returns a percentile of the time from one token of a stream to the next, in milliseconds.
    pub fn inter_token_millis(&self, percent: usize) -> Option<f64> {
        let mut gaps = Vec::new();
        for stream in &self.streams {
            for pair in stream.token_ns.windows(2) {
                gaps.push((pair[1] - pair[0]).millis());
            }
        }
        stats::percentile(&gaps, percent)
    }
}

impl Run {
    /// Returns the run's row. `record` must be the record that this run is part of.
    pub fn row<'a>(&self, record: &'a Record) -> &'a Row {
        &record.rows[self.row]
    }

    /// Returns the transcript if the run finished and passed all its checks.
    fn valid_transcript(&self, record: &Record) -> Option<&Transcript> {
        let transcript = self.transcript.as_ref()?;
        if self.row(record).status == Status::Ok { Some(transcript) } else { None }
    }
}

impl Series {
    /// Lists the runs that are not warm-up runs.
    pub fn measured(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| !run.is_warm_up)
    }

    /// Whether the command was stopped before the series had all its planned runs. A series that
    /// ends with a failure of the engine counts as failed, not as interrupted.
    pub(crate) fn is_interrupted(&self, record: &Record) -> bool {
        if let Some(last) = self.runs.last()
            && last.transcript.is_none()
            && last.row(record).error().is_some()
        {
            return false;
        }
        self.measured().count() < self.repetitions as usize
    }

    /// Returns the row that stands for the whole series in tables. It is the row of the first
    /// measured run that did not fail, or of the very first if they all did.
    pub(crate) fn typical_row<'a>(&self, record: &'a Record) -> Option<&'a Row> {
        let rows = || self.measured().map(|run| run.row(record));
        rows().find(|row| row.error().is_none()).or_else(|| rows().next())
    }

    /// Lists the transcripts that count in the statistics: those of the measured runs that passed
    /// all their checks.
    pub fn valid<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = &'a Transcript> {
        self.measured().filter_map(|run| run.valid_transcript(record))
    }

    /// Returns this series' decode rate divided by that of plain decoding. Each run is compared
    /// with the baseline's run that it took turns with.
    pub fn speed_up(&self, record: &Record) -> Option<Ratio> {
        let baseline = self.baseline_series(record)?;
        let decode_rate = |run: &Run| run.valid_transcript(record)?.decode_rate();
        let mut log_ratios = Vec::new();
        for (run, baseline_run) in self.measured().zip(baseline.measured()) {
            if let Some(rate) = decode_rate(run)
                && let Some(baseline_rate) = decode_rate(baseline_run)
            {
                log_ratios.push((rate.0 / baseline_rate.0).ln());
            }
        }
        Ratio::of_pairs(&log_ratios, Risk::USUAL)
    }

    /// Whether the run at `index` produced the same tokens as plain decoding did. The answer is
    /// `None` if either of the two has no reply.
    pub fn is_identical(&self, record: &Record, index: usize) -> Option<bool> {
        let run = self.runs.get(index)?;
        let baseline_run = self.baseline_series(record)?.runs.get(index)?;
        if run.transcript.is_none() || baseline_run.transcript.is_none() {
            return None;
        }
        Some(run.divergence.is_none())
    }

    fn baseline_series<'a>(&self, record: &'a Record) -> Option<&'a Series> {
        record.series.get(self.baseline?)
    }
}

impl Record {
    /// Lists the series that have a measured run, each with its [`Series::typical_row`].
    pub(crate) fn measured_series(&self) -> Vec<(&Series, &Row)> {
        let mut measured = Vec::new();
        for series in &self.series {
            if let Some(row) = series.typical_row(self) {
                measured.push((series, row));
            }
        }
        measured
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::choices::FinishReason;
    use crate::record::run::Costs;
    use crate::units::Sha256;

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
