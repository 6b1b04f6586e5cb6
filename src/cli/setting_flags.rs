//! The flags for an engine's settings. Most take a list, and every combination of the values is
//! run.

use anyhow::Result;

use super::values::{self, Range, Single, expand};
use crate::record::{CacheType, Input, LoadMode, Numa, Settings, SplitMode, Switch};
use crate::study::check_row_count;
use crate::units::Tokens;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Settings (lists such as 4,8 and ranges such as 4-16+4; every combination is run)"
)]
pub struct SettingFlags {
    /// The number of CPU threads [default: the performance cores that this process may use]
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    threads: Vec<Range<u32>>,
    /// The number of independent sequences that are batched together [default: 1]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    parallel: Vec<Range<u32>>,
    /// The logical batch size: the most tokens submitted at once [default: 2048]
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    batch_size: Vec<Range<u32>>,
    /// The physical batch size: the most tokens computed at once [default: 512]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    ubatch_size: Vec<Range<u32>>,
    /// The type of the KV cache's keys: f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl
    /// [default: f16; f32 on candle]
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    cache_type_k: Vec<CacheType>,
    /// The type of the KV cache's values, with the choices and default of -ctk. A quantized type
    /// needs flash attention
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    cache_type_v: Vec<CacheType>,
    /// Flash attention: on (or 1), off (or 0) or auto [default: auto]
    #[arg(long, value_name = "MODE", value_delimiter = ',', allow_hyphen_values = true, value_parser = values::switch)]
    flash_attn: Vec<Switch>,
    /// The number of layers to offload to GPUs [default: -1, which is all]
    #[arg(long, value_name = "N", value_delimiter = ',', allow_hyphen_values = true)]
    n_gpu_layers: Vec<Range<i32>>,
    /// The number of layers whose mixture-of-experts weights stay on the CPU [default: 0]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    n_cpu_moe: Vec<Range<u16>>,
    /// The devices to offload to: auto, none, or names such as CUDA0/CUDA1 [default: auto]
    #[arg(long, value_name = "DEVICES", value_delimiter = ',', value_parser = values::devices)]
    device: Vec<Single<Option<Vec<String>>>>,
    /// How to split the model across GPUs: none, layer, row or tensor [default: layer]
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    split_mode: Vec<SplitMode>,
    /// The index of the GPU to use with -sm none [default: 0]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    main_gpu: Vec<Range<u32>>,
    /// Each GPU's share of the model, such as 3/1
    #[arg(long, value_name = "SHARES", value_delimiter = ',', value_parser = values::tensor_split)]
    tensor_split: Vec<Single<Vec<f32>>>,
    /// Put the tensors that match a pattern in a buffer type: PATTERN=BUFFER, with ; between rules
    #[arg(long, value_name = "RULES", value_delimiter = ',', value_parser = values::tensor_overrides)]
    override_tensor: Vec<Single<Vec<(String, String)>>>,
    /// Keep the KV cache in main memory [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    no_kv_offload: Vec<bool>,
    /// Do not offload operations to a GPU when their weights are in main memory [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    no_op_offload: Vec<bool>,
    /// Do not use pinned host buffers [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    no_host: Vec<bool>,
    /// Repack the weights into the layout that is fastest on this CPU [default: 1]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    repack: Vec<bool>,
    /// How to load the model's file: auto, none (plain reads), mmap, mlock, mmap+mlock or dio
    /// (direct I/O) [default: auto]
    #[arg(long, value_name = "MODE", value_delimiter = ',', conflicts_with_all = ["mmap", "direct_io"])]
    load_mode: Vec<LoadMode>,
    /// The older spelling of -lm: 0 is -lm none, and 1 is -lm mmap
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    mmap: Vec<bool>,
    /// The older spelling of -lm: 1 is -lm dio
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    direct_io: Vec<bool>,
    /// Read very large tensors on demand: on, off or auto [default: auto]
    #[arg(long, value_name = "MODE", value_delimiter = ',', value_parser = values::switch)]
    lazy_mode: Vec<Switch>,
    /// Compute an embedding for every token [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    embeddings: Vec<bool>,
    /// Let llama.cpp fit the model to the devices' memory, leaving this much free on each
    #[arg(long, value_name = "MiB", value_delimiter = ',')]
    fit_target: Vec<Range<u32>>,
    /// The smallest context size that this fitting must leave room for
    #[arg(long, value_name = "N", value_delimiter = ',')]
    fit_ctx: Vec<Range<u32>>,
    /// The CPUs to run on, as a mask in hex
    #[arg(short = 'C', long, value_name = "MASK", value_delimiter = ',', value_parser = values::cpu_mask)]
    cpu_mask: Vec<Single<Vec<usize>>>,
    /// Pin each thread to one CPU of the mask [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = values::boolean)]
    cpu_strict: Vec<bool>,
    /// How much idle threads busy-wait for work, from 0 to 100 [default: 50]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    poll: Vec<Range<u8>>,
    /// Set a field of llama_model_params or llama_context_params that has no flag, such as
    /// mla_attn=1,3 on ik_llama.cpp. Repeat the flag for more fields
    #[arg(long, value_name = "FIELD=VALUES", value_parser = values::field_values)]
    set: Vec<(String, Vec<String>)>,
    /// The tokens to feed the model: random or text [default: text for a mixture of experts, whose
    /// routing depends on them; else random]
    #[arg(long, value_name = "KIND")]
    input: Option<Input>,
    /// Process priority, from -1 (low) to 3 (real time)
    #[arg(long, value_name = "N", allow_hyphen_values = true, value_parser = clap::value_parser!(i32).range(-1..=3))]
    prio: Option<i32>,
    /// The NUMA strategy: distribute, isolate or numactl
    #[arg(long, value_name = "MODE")]
    numa: Option<Numa>,
    /// Add the devices of these RPC servers
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    rpc: Vec<String>,
}

/// What to do with a flag that was given several values.
#[derive(Clone, Copy, PartialEq)]
enum Lists {
    Expand,
    Ignore,
}

/// Every combination of the values of the flags that have been applied so far.
struct Combinations {
    settings: Vec<Settings>,
    lists: Lists,
}

impl Combinations {
    /// Replaces each combination with a copy for each value, so that the flag applied last changes
    /// fastest. A flag without values leaves its setting at the default.
    fn vary<T: Clone>(&mut self, values: &[T], set: impl Fn(&mut Settings, T)) -> Result<()> {
        if values.is_empty() || (values.len() > 1 && self.lists == Lists::Ignore) {
            return Ok(());
        }
        check_row_count(self.settings.len().saturating_mul(values.len()))?;
        let mut varied = Vec::new();
        for settings in &self.settings {
            for value in values {
                let mut copy = settings.clone();
                set(&mut copy, value.clone());
                varied.push(copy);
            }
        }
        self.settings = varied;
        Ok(())
    }
}

impl SettingFlags {
    /// Applies every combination of the flags' values to `base`, in llama-bench's order.
    pub fn combinations(&self, base: Settings) -> Result<Vec<Settings>> {
        self.apply(base, Lists::Expand)
    }

    /// Applies only those flags to `base` that were given a single value.
    pub fn apply_single_values(&self, base: Settings) -> Result<Settings> {
        let mut only_combination = self.apply(base, Lists::Ignore)?;
        Ok(only_combination.remove(0))
    }

    fn apply(&self, mut base: Settings, lists: Lists) -> Result<Vec<Settings>> {
        base.input = self.input;
        base.scheduling.priority = self.prio.unwrap_or_default();
        base.load.numa = self.numa;
        base.load.rpc.clone_from(&self.rpc);

        let mut all = Combinations { settings: vec![base], lists };
        self.vary_model_settings(&mut all)?;
        self.vary_context_settings(&mut all)?;
        for settings in &all.settings {
            settings.validate()?;
        }
        Ok(all.settings)
    }

    /// Applies the flags that decide how the model is loaded.
    fn vary_model_settings(&self, all: &mut Combinations) -> Result<()> {
        all.vary(&expand(&self.fit_target), |s, margin| s.load.fit_target = margin)?;
        all.vary(&expand(&self.fit_ctx), |s, size| s.load.fit_min_ctx = Tokens(size))?;
        all.vary(&expand(&self.n_gpu_layers), |s, layers| s.load.n_gpu_layers = layers)?;
        all.vary(&expand(&self.n_cpu_moe), |s, layers| s.load.n_cpu_moe = layers.into())?;
        all.vary(&self.split_mode, |s, mode| s.load.split_mode = mode)?;
        all.vary(&expand(&self.main_gpu), |s, gpu| s.load.main_gpu = gpu)?;
        all.vary(&self.device, |s, Single(devices)| s.load.devices = devices)?;
        all.vary(&self.tensor_split, |s, Single(shares)| s.load.tensor_split = shares)?;
        all.vary(&self.override_tensor, |s, Single(rules)| s.load.tensor_overrides = rules)?;
        all.vary(&self.load_mode, |s, mode| s.load.load_mode = mode)?;
        all.vary(&self.mmap, |s, uses_mmap| {
            s.load.load_mode = if uses_mmap { LoadMode::Mmap } else { LoadMode::None }
        })?;
        all.vary(&self.direct_io, |s, is_direct| {
            if is_direct {
                s.load.load_mode = LoadMode::DirectIo;
            }
        })?;
        all.vary(&self.lazy_mode, |s, mode| s.load.lazy_mode = mode)?;
        for (field, values) in &self.set {
            all.vary(values, |s, value| drop(s.load.fields.insert(field.clone(), value)))?;
        }
        all.vary(&self.no_host, |s, flag| s.load.no_host = flag)?;
        all.vary(&self.repack, |s, flag| s.load.repack = flag)
    }

    /// Applies the flags that decide how a context on the loaded model computes.
    fn vary_context_settings(&self, all: &mut Combinations) -> Result<()> {
        all.vary(&self.embeddings, |s, flag| s.embeddings = flag)?;
        all.vary(&self.no_op_offload, |s, flag| s.no_op_offload = flag)?;
        all.vary(&expand(&self.batch_size), |s, size| s.n_batch = Tokens(size))?;
        all.vary(&expand(&self.ubatch_size), |s, size| s.n_ubatch = Tokens(size))?;
        all.vary(&self.cache_type_k, |s, kind| s.type_k = Some(kind))?;
        all.vary(&self.cache_type_v, |s, kind| s.type_v = Some(kind))?;
        all.vary(&self.no_kv_offload, |s, flag| s.no_kv_offload = flag)?;
        all.vary(&self.flash_attn, |s, mode| s.flash_attn = mode)?;
        all.vary(&expand(&self.threads), |s, threads| s.n_threads = threads)?;
        all.vary(&self.cpu_mask, |s, Single(cpus)| s.scheduling.cpus = cpus)?;
        all.vary(&self.cpu_strict, |s, flag| s.scheduling.cpu_strict = flag)?;
        all.vary(&expand(&self.poll), |s, level| s.scheduling.poll = level.into())?;
        all.vary(&expand(&self.parallel), |s, sequences| s.n_parallel = sequences)
    }
}
