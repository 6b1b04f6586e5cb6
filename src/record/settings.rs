//! What is asked of an engine. Names and defaults are llama-bench's.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{CacheType, EngineKind, Fill, Input, LoadMode, ModelFacts, Numa, SplitMode, Switch};
use crate::error::Error;
use crate::units::{Nanos, Tokens};

/// Settings that shape the loaded weights. All of them are llama.cpp's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct LoadSettings {
    /// Negative means all.
    pub n_gpu_layers: i32,
    pub n_cpu_moe: u32,
    pub split_mode: SplitMode,
    pub main_gpu: u32,
    /// Device names. `None` takes every GPU; an empty list takes none.
    pub devices: Option<Vec<String>>,
    pub tensor_split: Vec<f32>,
    /// Pairs of a tensor name pattern and a buffer type.
    pub tensor_overrides: Vec<(String, String)>,
    pub load_mode: LoadMode,
    pub lazy_mode: Switch,
    pub no_host: bool,
    pub repack: bool,
    /// Device memory to leave free, in MiB, when llama.cpp chooses the placement. 0 is off.
    pub fit_target: u32,
    pub fit_min_ctx: Tokens,
    pub numa: Option<Numa>,
    /// `HOST:PORT` of each RPC server.
    pub rpc: Vec<String>,
}

impl LoadSettings {
    /// The defaults, without any GPU.
    pub fn cpu_only() -> Self {
        Self { devices: Some(Vec::new()), ..Self::default() }
    }

    /// `tensor_split` without the zeros at its end.
    pub(crate) fn shares(&self) -> &[f32] {
        let last = self.tensor_split.iter().rposition(|&share| share > 0.0);
        &self.tensor_split[..last.map_or(0, |last| last + 1)]
    }

    pub(crate) fn fits_placement(&self) -> bool {
        self.fit_target > 0 || self.fit_min_ctx > Tokens::ZERO
    }
}

impl Default for LoadSettings {
    fn default() -> Self {
        Self {
            n_gpu_layers: -1,
            n_cpu_moe: 0,
            split_mode: SplitMode::Layer,
            main_gpu: 0,
            devices: None,
            tensor_split: Vec::new(),
            tensor_overrides: Vec::new(),
            load_mode: LoadMode::Auto,
            lazy_mode: Switch::Auto,
            no_host: false,
            repack: true,
            fit_target: 0,
            fit_min_ctx: Tokens::ZERO,
            numa: None,
            rpc: Vec::new(),
        }
    }
}

/// Where and how eagerly llama.cpp's threads run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Scheduling {
    /// The CPUs to use; empty leaves that to the system.
    pub cpus: Vec<usize>,
    pub cpu_strict: bool,
    pub poll: u32,
    /// From -1 (low) to 3 (real time).
    pub priority: i32,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self { cpus: Vec::new(), cpu_strict: false, poll: 50, priority: 0 }
    }
}

/// How an engine is to run a model. Start from [`Settings::new`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Settings {
    pub engine: EngineKind,
    pub n_threads: u32,
    pub n_batch: Tokens,
    pub n_ubatch: Tokens,
    /// Separate sequences that are fed in one batch.
    pub n_parallel: u32,
    /// `None` is the engine's own: f16 on llama.cpp, f32 on candle.
    pub type_k: Option<CacheType>,
    pub type_v: Option<CacheType>,
    pub flash_attn: Switch,
    pub no_kv_offload: bool,
    pub no_op_offload: bool,
    pub embeddings: bool,
    /// `None` is text for a mixture of experts, whose speed depends on it, and random elsewhere.
    pub input: Option<Input>,
    pub load: LoadSettings,
    pub scheduling: Scheduling,
}

impl Settings {
    /// The defaults for `engine` on this machine.
    pub fn new(engine: EngineKind) -> Self {
        Self {
            engine,
            n_threads: crate::system::default_threads(),
            n_batch: Tokens(2048),
            n_ubatch: Tokens(512),
            n_parallel: 1,
            type_k: None,
            type_v: None,
            flash_attn: Switch::Auto,
            no_kv_offload: false,
            no_op_offload: false,
            embeddings: false,
            input: None,
            load: LoadSettings::default(),
            scheduling: Scheduling::default(),
        }
    }

    /// The types of K and V, with the engine's own where none was asked for.
    pub(crate) fn cache_types(&self) -> (CacheType, CacheType) {
        let own = self.engine.default_cache_type();
        (self.type_k.unwrap_or(own), self.type_v.unwrap_or(own))
    }

    pub(crate) fn input_for(&self, model: &ModelFacts) -> Input {
        self.input.unwrap_or(if model.has_experts { Input::Text } else { Input::Random })
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let counts = [
            ("-t", self.n_threads),
            ("-b", self.n_batch.0),
            ("-ub", self.n_ubatch.0),
            ("-np", self.n_parallel),
        ];
        match counts.iter().find(|(_, count)| !(1..=Test::MAX_CONTEXT.0).contains(count)) {
            Some((flag, count)) => Err(Error::Usage(format!(
                "{flag} must be from 1 to {}, not {count}",
                Test::MAX_CONTEXT
            ))),
            None => Ok(()),
        }
    }
}

/// The work of one row, per sequence: a prompt, then generation, on top of a depth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Test {
    pub n_prompt: Tokens,
    pub n_gen: Tokens,
    pub n_depth: Tokens,
}

impl Test {
    /// The most tokens in a sequence.
    pub const MAX_CONTEXT: Tokens = Tokens(1 << 24);

    /// A prompt of this length, as `pp512`.
    pub const fn prefill(tokens: u32) -> Self {
        Self { n_prompt: Tokens(tokens), n_gen: Tokens::ZERO, n_depth: Tokens::ZERO }
    }

    /// A generation of this length, as `tg128`.
    pub const fn decode(tokens: u32) -> Self {
        Self { n_gen: Tokens(tokens), ..Self::prefill(0) }
    }

    /// The same, on top of this many cached tokens.
    pub fn at_depth(self, depth: u32) -> Self {
        Self { n_depth: Tokens(depth), ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.length() == Tokens::ZERO || self.context() > Self::MAX_CONTEXT {
            return Err(Error::Usage(format!(
                "{self}: a test takes from 1 to {} tokens, with its depth",
                Self::MAX_CONTEXT
            )));
        }
        Ok(())
    }

    /// The tokens that one pass feeds.
    pub fn length(&self) -> Tokens {
        self.n_prompt + self.n_gen
    }

    /// The context that each sequence needs.
    pub fn context(&self) -> Tokens {
        self.n_depth + self.length()
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.n_prompt.0, self.n_gen.0) {
            (prompt, 0) => write!(f, "pp{prompt}")?,
            (0, generated) => write!(f, "tg{generated}")?,
            (prompt, generated) => write!(f, "pp{prompt}+tg{generated}")?,
        }
        match self.n_depth.0 {
            0 => Ok(()),
            depth => write!(f, " @ d{depth}"),
        }
    }
}

/// How much each row is sampled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Sampling {
    /// Passes for each row. `None` samples until the interval is tight or the budget is spent.
    pub repetitions: Option<u32>,
    /// For each row. `None` is less for each row, the more rows share a cache.
    pub budget_ns: Option<Nanos>,
    pub warm_up: bool,
    /// `None` is a fast fill where that is known to change no rate.
    pub fill: Option<Fill>,
    /// A pause before each row starts.
    pub delay_ns: Nanos,
    /// The longest time between two readings of the sensors. `None` turns them off.
    pub telemetry_ns: Option<Nanos>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repetitions: None,
            budget_ns: None,
            warm_up: true,
            fill: None,
            delay_ns: Nanos::ZERO,
            telemetry_ns: Some(Nanos::from_millis(250)),
        }
    }
}
