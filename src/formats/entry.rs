//! One result in a common form, whatever file it came from. `show` prints one line for each.

use std::rc::Rc;

use serde::{Serialize, Serializer};

use super::setup::Setup;
use crate::record::{Status, Test};
use crate::stats::{self, Margin};
use crate::units::Bytes;

/// A rate in tokens per second, summed over all streams, with what is known of its uncertainty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub mean: f64,
    /// The 95% margin within the run that measured the rate, if the file gives samples or an interval.
    pub margin: Option<Margin>,
    /// The standard error divided by the mean, if the file gives samples or their spread.
    pub noise: Option<f64>,
}

impl Figure {
    /// Makes a figure from a rate that a file states without samples or spread.
    pub fn stated(mean: f64) -> Self {
        Self { mean, margin: None, noise: None }
    }

    /// Makes a figure from sampled rates. Returns `None` if there are none.
    pub fn of(rates: &[f64]) -> Option<Self> {
        let margin = Margin::of(rates).filter(|margin| margin.0.is_finite());
        let mean = stats::mean(rates)?;
        let noise = stats::deviation(rates)
            .and_then(|deviation| stats::relative_error(mean, deviation, rates.len()));
        Some(Self { mean, margin, noise })
    }

    /// Returns the low and the high end of the 95% interval.
    pub fn interval(&self) -> Option<(f64, f64)> {
        Some(self.margin?.around(self.mean))
    }
}

/// In JSON, a figure is only its mean.
impl Serialize for Figure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.mean.serialize(serializer)
    }
}

/// One result. A field is `None` if its file does not give it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Entry {
    /// The name of the file's format, such as `llama-bench`.
    pub format: &'static str,
    pub model: Option<String>,
    /// The llama-bench-style test, such as `pp512`. A real request has none.
    #[serde(serialize_with = "as_text")]
    pub test: Option<Test>,
    /// The tokens in each sequence when its generation starts: the depth plus the prompt.
    pub context_tokens: Option<u64>,
    /// The number of streams (parallel sequences) that ran at once.
    pub concurrency: Option<u64>,
    pub output_tokens: Option<u64>,
    /// The prompt tokens that came from a prompt cache, and so shortened the time to the first token.
    pub cached_tokens: Option<u64>,
    /// The prefill rate. It counts only tokens that were computed, never cached ones.
    #[serde(rename = "prefill_tok_s")]
    pub prefill: Option<Figure>,
    #[serde(rename = "decode_tok_s")]
    pub decode: Option<Figure>,
    /// The rate of a prompt and a generation that were timed together, as by llama-bench's `-pg`.
    #[serde(rename = "combined_tok_s")]
    pub combined: Option<Figure>,
    pub decode_tok_s_per_stream: Option<f64>,
    /// The median time to the first token.
    pub ttft_ms: Option<f64>,
    pub memory_bytes: Option<Bytes>,
    /// The memory that must be resident. Only a record of `llm-dyno memory` gives it.
    pub required_bytes: Option<Bytes>,
    /// How many times the result was measured.
    pub samples: Option<u64>,
    /// Whether the model has random weights.
    pub synthetic: bool,
    /// Text such as `2 of 80 layers`, if a synthetic model has only some of the real model's layers.
    pub layer_cut: Option<String>,
    /// Whether the KV cache was filled to its depth by copying tokens instead of computing them.
    pub fast_fill: bool,
    /// Whether the run stopped before this result was complete.
    pub interrupted: bool,
    pub error: Option<String>,
    pub remark: Option<String>,
    /// A reader leaves this empty, and hands the set-up to `Document::push`, which fills it in.
    #[serde(serialize_with = "as_map")]
    pub setup: Rc<Setup>,
}

fn as_text<S: Serializer>(test: &Option<Test>, serializer: S) -> Result<S::Ok, S::Error> {
    test.map(|test| test.to_string()).serialize(serializer)
}

fn as_map<S: Serializer>(setup: &Rc<Setup>, serializer: S) -> Result<S::Ok, S::Error> {
    setup.as_ref().serialize(serializer)
}

impl Entry {
    /// A result that does not give its number of streams is taken to have one.
    pub(crate) fn is_single_stream(&self) -> bool {
        self.concurrency.is_none_or(|count| count == 1)
    }

    /// Returns the three kinds of rate, each with its name in tables.
    pub fn rates(&self) -> [(&'static str, Option<Figure>); 3] {
        [("prefill", self.prefill), ("decode", self.decode), ("both", self.combined)]
    }

    pub(crate) fn has_rate(&self) -> bool {
        self.prefill.is_some() || self.decode.is_some() || self.combined.is_some()
    }

    /// Puts a remark in front of any that the entry already has.
    pub(crate) fn add_remark(&mut self, remark: String) {
        self.remark = Some(match self.remark.take() {
            Some(earlier) => format!("{remark}; {earlier}"),
            None => remark,
        });
    }

    /// Names what was timed, such as `tg128` or `context 8192`.
    pub fn work(&self) -> String {
        match (self.test, self.context_tokens) {
            (Some(test), _) => test.to_string(),
            (None, Some(context)) => format!("context {context}"),
            (None, None) => "an unknown context".into(),
        }
    }

    /// Returns the caveats that must be shown wherever this result's rates are.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.interrupted {
            caveats.push(Status::INTERRUPTED.into());
        }
        if self.synthetic {
            caveats.push("synthetic".into());
        }
        if let Some(cut) = &self.layer_cut {
            caveats.push(cut.clone());
        }
        if self.fast_fill {
            caveats.push("fast fill".into());
        }
        if let Some(count @ 1..) = self.cached_tokens {
            caveats.push(format!("{count} tokens were cached"));
        }
        if let Some(remark) = &self.remark {
            caveats.push(remark.clone());
        }
        if let Some(error) = &self.error {
            caveats.push(format!("failed: {error}"));
        }
        caveats
    }
}
