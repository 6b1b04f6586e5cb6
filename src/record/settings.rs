//! What is asked of an engine: its settings, the test to run, and how long to sample it.
//!
//! Where llama-bench has the same setting, its name and its default are used.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::build::BuildName;
use super::choices::{CacheType, EngineKind, Fill, Input, LoadMode, Numa, SplitMode, Switch};
use super::model::ModelFacts;
use crate::error::Error;
use crate::system::default_threads;
use crate::units::{Nanos, Tokens};

/// The settings that decide how and where the weights are loaded. All of them come from llama.cpp.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct LoadSettings {
    /// The number of layers to put on GPUs. A negative number means all of them.
    pub n_gpu_layers: i32,
    /// The number of layers, counted from the first, whose experts stay on the CPU.
    pub n_cpu_moe: u32,
    pub split_mode: SplitMode,
    pub main_gpu: u32,
    /// The names of the GPUs to use. `None` means every GPU, and an empty list means none.
    pub devices: Option<Vec<String>>,
    /// The proportion of the model that each GPU gets.
    pub tensor_split: Vec<f32>,
    /// The values of `-ot`. Each is a pattern for tensor names, and the buffer type to put them in.
    pub tensor_overrides: Vec<(String, String)>,
    pub load_mode: LoadMode,
    /// Whether very large tensors are read from the file on demand.
    pub lazy_mode: Switch,
    /// Whether to do without pinned host buffers, which speed up copies to a GPU.
    pub no_host: bool,
    /// Whether weights may be copied into a layout that suits this CPU's kernels.
    pub repack: bool,
    /// Lets llama.cpp choose the placement, leaving this many MiB free on each device. 0 is off.
    pub fit_target: u32,
    /// Lets llama.cpp choose the placement, with room for at least this context. 0 is off.
    pub fit_min_ctx: Tokens,
    pub numa: Option<Numa>,
    /// The address of each RPC server, as `HOST:PORT`.
    pub rpc: Vec<String>,
    /// The values of `--set`, by the name of their field in llama.cpp's parameters.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
}

impl LoadSettings {
    /// Returns the default settings, but with no GPU in use.
    pub fn cpu_only() -> Self {
        Self { devices: Some(Vec::new()), ..Self::default() }
    }

    /// Writes the values of `--set` as `FIELD=VALUE`, with spaces between them.
    pub(crate) fn fields_text(&self) -> String {
        Vec::from_iter(self.fields.iter().map(|(field, value)| format!("{field}={value}")))
            .join(" ")
    }

    /// Returns `tensor_split` without the zeros at its end.
    pub(crate) fn shares(&self) -> &[f32] {
        match self.tensor_split.iter().rposition(|&share| share > 0.0) {
            Some(last) => &self.tensor_split[..=last],
            None => &[],
        }
    }

    /// Whether llama.cpp is asked to fit the model into the devices' memory by itself.
    pub(crate) fn asks_for_fit(&self) -> bool {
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
            fields: BTreeMap::new(),
        }
    }
}

/// How llama.cpp's threads are scheduled on the CPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Scheduling {
    /// The numbers of the CPUs in the CPU mask. If the list is empty, the system chooses.
    pub cpus: Vec<usize>,
    /// Whether each thread is pinned to one of those CPUs.
    pub cpu_strict: bool,
    /// How long an idle thread spins before it sleeps, as a level from 0 to 100.
    pub poll: u32,
    /// The priority, from -1 (low) to 3 (real time).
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
    /// The user's own build of llama.cpp (`--llama-cpp`). `None` means the bundled engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub llama_cpp: Option<BuildName>,
    pub n_threads: u32,
    pub n_batch: Tokens,
    pub n_ubatch: Tokens,
    /// The number of separate sequences that are fed together in each batch.
    pub n_parallel: u32,
    /// The type of the K cache. `None` means the engine's default: f16 on llama.cpp, f32 on candle.
    pub type_k: Option<CacheType>,
    /// The type of the V cache, with the same default.
    pub type_v: Option<CacheType>,
    pub flash_attn: Switch,
    pub no_kv_offload: bool,
    pub no_op_offload: bool,
    pub embeddings: bool,
    /// The tokens to feed. `None` means random tokens, except for a mixture of experts. That gets
    /// text, because its speed depends on which experts the tokens select.
    pub input: Option<Input>,
    pub load: LoadSettings,
    pub scheduling: Scheduling,
}

impl Settings {
    /// Returns the default settings for `engine` on this machine.
    pub fn new(engine: EngineKind) -> Self {
        Self {
            engine,
            llama_cpp: None,
            n_threads: default_threads(),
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

    /// Whether the two are equal in everything but their build of llama.cpp.
    pub(crate) fn equals_but_for_build(&self, other: &Self) -> bool {
        *self == Self { llama_cpp: self.llama_cpp.clone(), ..other.clone() }
    }

    /// Names the engine in a message: `candle`, `llama`, or the label of a user's own build.
    pub(crate) fn engine_label(&self) -> String {
        self.llama_cpp.as_ref().map_or(self.engine.to_string(), |name| name.label.clone())
    }

    /// The name of the build in tables and messages.
    pub(crate) fn build_label(&self) -> &str {
        self.llama_cpp.as_ref().map_or(BuildName::BUNDLED, |name| &name.label)
    }

    /// Returns the types of the K and the V cache, with the engine's default where none was given.
    pub(crate) fn cache_types(&self) -> (CacheType, CacheType) {
        let default = self.engine.default_cache_type();
        (self.type_k.unwrap_or(default), self.type_v.unwrap_or(default))
    }

    /// Returns the kind of tokens to feed to this model.
    pub(crate) fn input_for(&self, model: &ModelFacts) -> Input {
        match self.input {
            Some(input) => input,
            None if model.has_experts => Input::Text,
            None => Input::Random,
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let counts = [
            ("-t", self.n_threads),
            ("-b", self.n_batch.0),
            ("-ub", self.n_ubatch.0),
            ("-np", self.n_parallel),
        ];
        let most = Test::MAX_CONTEXT.0;
        for (flag, count) in counts {
            if !(1..=most).contains(&count) {
                return Err(Error::Usage(format!("{flag} must be from 1 to {most}, not {count}")));
            }
        }
        Ok(())
    }
}

/// The work that one row times in each sequence: a prompt, a generation, or one after the other.
/// It prints as in llama-bench, for example `tg128 @ d4096`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Test {
    pub n_prompt: Tokens,
    pub n_gen: Tokens,
    /// The number of tokens that are already in the KV cache when the timing starts.
    pub n_depth: Tokens,
}

impl Test {
    /// The most tokens that a sequence may have.
    pub const MAX_CONTEXT: Tokens = Tokens(1 << 24);

    /// Makes a test that processes a prompt of this length, such as `pp512`.
    pub const fn prefill(tokens: u32) -> Self {
        Self { n_prompt: Tokens(tokens), n_gen: Tokens::ZERO, n_depth: Tokens::ZERO }
    }

    /// Makes a test that generates this many tokens, such as `tg128`.
    pub const fn decode(tokens: u32) -> Self {
        Self { n_prompt: Tokens::ZERO, n_gen: Tokens(tokens), n_depth: Tokens::ZERO }
    }

    /// Returns the same test, run with `depth` tokens already in the KV cache.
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

    /// Counts the tokens that are timed: the prompt and the generation.
    pub fn length(&self) -> Tokens {
        self.n_prompt + self.n_gen
    }

    /// Returns the context size that each sequence needs.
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

/// How `bench` measures each row, and for how long.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Sampling {
    /// The number of passes for each row. With `None`, a row runs until the interval of its rate
    /// is narrow or its time budget is spent.
    pub repetitions: Option<u32>,
    /// The time budget of each row. With `None`, the rows that share a KV cache divide a default
    /// budget among them.
    pub budget_ns: Option<Nanos>,
    pub warm_up: bool,
    /// How to fill the KV cache up to a test's depth. `None` means a fast fill where that is known
    /// to change no rate, and a computed one elsewhere.
    pub fill: Option<Fill>,
    /// The pause before each row starts.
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
