//! The times and rates that `run` reports for each request.

use crate::record::{Record, Series, Transcript};
use crate::stats::Summary;
use crate::units::{Nanos, Rate};

#[derive(Clone, Copy)]
pub struct Metric {
    /// The metric's key in JSON.
    pub key: &'static str,
    /// The metric's name in tables.
    pub name: &'static str,
    /// Computes the metric for one run, or returns `None` if the run does not have it.
    pub compute: fn(&Transcript) -> Option<f64>,
}

impl Metric {
    /// Returns the metric's statistics over the valid runs of a series.
    pub fn summary(self, record: &Record, series: &Series) -> Option<Summary> {
        Summary::of(&Vec::from_iter(series.valid(record).filter_map(self.compute)))
    }
}

pub const FIRST_TOKEN: Metric = Metric {
    key: "ttft_ms",
    name: "first token, ms",
    compute: |run| run.first_token().map(Nanos::millis),
};

pub const PREFILL: Metric = Metric {
    key: "prefill_tok_s",
    name: "prefill t/s",
    compute: |run| run.prefill_rate().map(tokens_per_second),
};

pub const DECODE: Metric = Metric {
    key: "decode_tok_s",
    name: "decode t/s",
    compute: |run| run.decode_rate().map(tokens_per_second),
};

/// All metrics, in the order in which they are printed. docs/run.md defines them.
pub const METRICS: [Metric; 13] = [
    FIRST_TOKEN,
    Metric {
        key: "first_content_ms",
        name: "first content token, ms",
        compute: |run| run.first_content().map(Nanos::millis),
    },
    Metric {
        key: "latency_ms",
        name: "whole request, ms",
        compute: |run| run.latency().map(Nanos::millis),
    },
    PREFILL,
    DECODE,
    Metric {
        key: "decode_tok_s_per_stream",
        name: "decode t/s per stream",
        compute: |run| run.per_stream_rate().map(tokens_per_second),
    },
    Metric {
        key: "engine_decode_tok_s",
        name: "decode t/s without sampling",
        compute: |run| run.engine_decode_rate().map(tokens_per_second),
    },
    Metric {
        key: "inter_token_ms_p50",
        name: "between tokens p50, ms",
        compute: |run| run.inter_token_millis(50),
    },
    Metric {
        key: "inter_token_ms_p90",
        name: "between tokens p90, ms",
        compute: |run| run.inter_token_millis(90),
    },
    Metric {
        key: "inter_token_ms_p99",
        name: "between tokens p99, ms",
        compute: |run| run.inter_token_millis(99),
    },
    Metric {
        key: "outside_engine_percent",
        name: "outside the engine, %",
        compute: |run| run.share_outside_engine().map(|share| 100.0 * share),
    },
    Metric {
        key: "grammar_setup_ms",
        name: "grammar set-up, ms",
        compute: |run| millis_unless_zero(run.costs.grammar_setup_ns),
    },
    Metric {
        key: "grammar_ms",
        name: "grammar, ms",
        compute: |run| millis_unless_zero(run.costs.grammar_ns),
    },
];

fn tokens_per_second(Rate(rate): Rate) -> f64 {
    rate
}

/// A request without a grammar spends no time on one, and should not show that as a time of zero.
fn millis_unless_zero(time: Nanos) -> Option<f64> {
    (time > Nanos::ZERO).then(|| time.millis())
}
