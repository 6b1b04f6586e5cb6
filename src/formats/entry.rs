//! One result in our own terms, whatever file it came from.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Serialize, Serializer};

use crate::record::{Status, Test};
use crate::stats::{self, Margin};
use crate::units::Bytes;

/// What was run on what, by llama-bench's names and in one spelling. A missing key is unknown.
pub type Setup = BTreeMap<&'static str, String>;

/// The keys that say which model it was.
pub const MODEL_KEYS: [&str; 5] =
    ["model_sha256", "model_name", "model_size", "model_n_params", "quant"];

/// The keys that say how it was run.
#[rustfmt::skip]
pub const SETTING_KEYS: [&str; 23] = [
    "engine", "workload", "n_threads", "n_batch", "n_ubatch", "type_k", "type_v", "flash_attn",
    "n_gpu_layers", "n_cpu_moe", "split_mode", "main_gpu", "no_kv_offload", "devices", "tensor_split",
    "embeddings", "tensor_buft_overrides", "no_op_offload", "no_host", "repack", "fit_target",
    "fit_min_ctx", "is_pp_shared",
];

/// The keys in which two runs of the same thing may differ.
#[rustfmt::skip]
pub const CIRCUMSTANCE_KEYS: [&str; 15] = [
    "build_commit", "build_number", "cpu_info", "gpu_info", "backends", "model_filename", "use_mmap",
    "use_direct_io", "load_mode", "lazy_mode", "cpu_mask", "cpu_strict", "poll", "input", "speculate",
];

/// Tokens per second over all streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub mean: f64,
    /// Within its own run, where the file has the samples.
    pub margin: Option<Margin>,
    /// The standard error of the mean as a share of it, where the file gives samples or their spread.
    pub noise: Option<f64>,
}

impl Figure {
    pub fn stated(mean: f64) -> Self {
        Self { mean, margin: None, noise: None }
    }

    pub fn of(rates: &[f64]) -> Option<Self> {
        let margin = Margin::of(rates).filter(|margin| margin.0.is_finite());
        let mean = stats::mean(rates)?;
        let noise =
            stats::deviation(rates).and_then(|it| stats::relative_error(mean, it, rates.len()));
        Some(Self { mean, margin, noise })
    }

    pub fn interval(&self) -> Option<(f64, f64)> {
        Some(self.margin?.around(self.mean))
    }
}

impl Serialize for Figure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.mean.serialize(serializer)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Entry {
    pub format: &'static str,
    pub model: Option<String>,
    /// For the results of tools that feed made-up tokens.
    #[serde(serialize_with = "as_text")]
    pub test: Option<Test>,
    /// In each sequence when its generation starts: the depth and the prompt.
    pub context_tokens: Option<u64>,
    pub concurrency: Option<u64>,
    pub output_tokens: Option<u64>,
    /// Of the prompt, which make its time to the first token shorter.
    pub cached_tokens: Option<u64>,
    /// Only ever of tokens that were computed.
    #[serde(rename = "prefill_tok_s")]
    pub prefill: Option<Figure>,
    #[serde(rename = "decode_tok_s")]
    pub decode: Option<Figure>,
    /// Of a prompt and a generation that were timed as one.
    #[serde(rename = "combined_tok_s")]
    pub combined: Option<Figure>,
    pub decode_tok_s_per_stream: Option<f64>,
    pub ttft_ms: Option<f64>,
    pub memory_bytes: Option<Bytes>,
    /// What must be resident, which only a record of `memory` says.
    pub required_bytes: Option<Bytes>,
    pub samples: Option<u64>,
    pub synthetic: bool,
    /// `2 of 80 layers`, for a synthetic model that has only some of the real one's.
    pub layer_cut: Option<String>,
    pub fast_fill: bool,
    /// The run stopped before this result was complete.
    pub interrupted: bool,
    pub error: Option<String>,
    pub remark: Option<String>,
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
    /// A file that does not count its streams has one.
    pub(crate) fn is_single_stream(&self) -> bool {
        self.concurrency.is_none_or(|count| count == 1)
    }

    /// Each kind of rate, whether it has it or not.
    pub fn rates(&self) -> [(&'static str, Option<Figure>); 3] {
        [("prefill", self.prefill), ("decode", self.decode), ("both", self.combined)]
    }

    pub(crate) fn has_rate(&self) -> bool {
        self.rates().iter().any(|(_, rate)| rate.is_some())
    }

    pub(crate) fn add_remark(&mut self, remark: String) {
        self.remark = Some(match self.remark.take() {
            Some(earlier) => format!("{remark}; {earlier}"),
            None => remark,
        });
    }

    /// Its work in a few words.
    pub fn work(&self) -> String {
        match (self.test, self.context_tokens) {
            (Some(test), _) => test.to_string(),
            (None, Some(context)) => format!("context {context}"),
            (None, None) => "an unknown context".into(),
        }
    }

    pub fn marks(&self) -> Vec<String> {
        let marks = [
            self.interrupted.then(|| Status::INTERRUPTED.into()),
            self.synthetic.then(|| "synthetic".into()),
            self.layer_cut.clone(),
            self.fast_fill.then(|| "fast fill".into()),
            self.cached_tokens
                .filter(|&count| count > 0)
                .map(|count| format!("{count} tokens were cached")),
            self.remark.clone(),
            self.error.as_ref().map(|error| format!("failed: {error}")),
        ];
        marks.into_iter().flatten().collect()
    }
}
