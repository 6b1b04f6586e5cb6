//! The flags whose lists multiply into settings.

use anyhow::Result;

use super::lists::{self, One, Range, values};
use crate::record::{CacheType, Input, LoadMode, Numa, Settings, SplitMode, Switch};
use crate::study::check_row_count;
use crate::units::Tokens;

#[derive(clap::Args)]
#[command(next_help_heading = "Settings (comma lists and ranges; every combination runs)")]
pub struct Grid {
    /// Threads [default: the performance cores that this process may use]
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    threads: Vec<Range<u32>>,
    /// Separate sequences in one batch [default: 1]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    parallel: Vec<Range<u32>>,
    /// The most tokens submitted at once [default: 2048]
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    batch_size: Vec<Range<u32>>,
    /// The most tokens computed at once [default: 512]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    ubatch_size: Vec<Range<u32>>,
    /// f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl [default: f16; f32 on candle]
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    cache_type_k: Vec<CacheType>,
    /// As for K. A quantized type needs flash attention
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    cache_type_v: Vec<CacheType>,
    /// Flash attention: on, off or auto; 1 or 0 [default: auto]
    #[arg(long, value_name = "MODE", value_delimiter = ',', allow_hyphen_values = true, value_parser = lists::switch)]
    flash_attn: Vec<Switch>,
    /// Layers on GPUs [default: -1, which is all]
    #[arg(long, value_name = "N", value_delimiter = ',', allow_hyphen_values = true)]
    n_gpu_layers: Vec<Range<i32>>,
    /// Layers whose experts stay on the CPU [default: 0]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    n_cpu_moe: Vec<Range<u16>>,
    /// auto, none, or names with / between them [default: auto]
    #[arg(long, value_name = "DEVICES", value_delimiter = ',', value_parser = lists::devices)]
    device: Vec<One<Option<Vec<String>>>>,
    /// none, layer, row or tensor [default: layer]
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    split_mode: Vec<SplitMode>,
    /// The GPU for -sm none [default: 0]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    main_gpu: Vec<Range<u32>>,
    /// Each GPU's share, with / between them
    #[arg(long, value_name = "SHARES", value_delimiter = ',', value_parser = lists::tensor_split)]
    tensor_split: Vec<One<Vec<f32>>>,
    /// PATTERN=BUFFER, with ; between rules
    #[arg(long, value_name = "RULES", value_delimiter = ',', value_parser = lists::overrides)]
    override_tensor: Vec<One<Vec<(String, String)>>>,
    /// Keep the KV cache in main memory [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    no_kv_offload: Vec<bool>,
    /// Send no work on CPU weights to a GPU [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    no_op_offload: Vec<bool>,
    /// Use no pinned host buffers [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    no_host: Vec<bool>,
    /// Lay weights out again for this CPU's kernels [default: 1]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    repack: Vec<bool>,
    /// auto, none, mmap, mlock, mmap+mlock or dio [default: auto]
    #[arg(long, value_name = "MODE", value_delimiter = ',', conflicts_with_all = ["mmap", "direct_io"])]
    load_mode: Vec<LoadMode>,
    /// The older spelling of -lm none and -lm mmap
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    mmap: Vec<bool>,
    /// The older spelling of -lm dio
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    direct_io: Vec<bool>,
    /// Read very large tensors on demand: on, off or auto [default: auto]
    #[arg(long, value_name = "MODE", value_delimiter = ',', value_parser = lists::switch)]
    lazy_mode: Vec<Switch>,
    /// Compute an embedding for every token [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    embeddings: Vec<bool>,
    /// Let llama.cpp place the layers, leaving this much free on each device
    #[arg(long, value_name = "MiB", value_delimiter = ',')]
    fit_target: Vec<Range<u32>>,
    /// The least context that this placement must hold
    #[arg(long, value_name = "N", value_delimiter = ',')]
    fit_ctx: Vec<Range<u32>>,
    /// The CPUs to run on, in hex
    #[arg(short = 'C', long, value_name = "MASK", value_delimiter = ',', value_parser = lists::cpu_mask)]
    cpu_mask: Vec<One<Vec<usize>>>,
    /// Pin each thread to one of them [default: 0]
    #[arg(long, value_name = "0|1", value_delimiter = ',', value_parser = lists::flag)]
    cpu_strict: Vec<bool>,
    /// How eagerly idle threads wait, from 0 to 100 [default: 50]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    poll: Vec<Range<u8>>,
    /// random or text [default: text for a mixture of experts, else random]
    #[arg(long, value_name = "KIND")]
    input: Option<Input>,
    /// Process priority, from -1 (low) to 3 (real time)
    #[arg(long, value_name = "N", allow_hyphen_values = true, value_parser = clap::value_parser!(i32).range(-1..=3))]
    prio: Option<i32>,
    /// distribute, isolate or numactl
    #[arg(long, value_name = "MODE")]
    numa: Option<Numa>,
    /// RPC servers whose devices to add
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    rpc: Vec<String>,
}

/// The settings so far, and the longest list that is applied.
struct Product(Vec<Settings>, usize);

impl Product {
    /// Varies one setting faster than those before it. No values leave its default.
    fn vary<T: Clone>(&mut self, values: &[T], set: impl Fn(&mut Settings, T)) -> Result<()> {
        if !(1..=self.1).contains(&values.len()) {
            return Ok(());
        }
        check_row_count(self.0.len().saturating_mul(values.len()))?;
        let pairs = self
            .0
            .iter()
            .flat_map(|settings| values.iter().map(|value| (settings.clone(), value.clone())));
        self.0 = Vec::from_iter(pairs.map(|(mut settings, value)| {
            set(&mut settings, value);
            settings
        }));
        Ok(())
    }
}

impl Grid {
    /// In llama-bench's order.
    pub fn settings(&self, base: Settings) -> Result<Vec<Settings>> {
        self.product(base, usize::MAX)
    }

    /// With only the flags that have one value.
    pub fn without_lists(&self, base: Settings) -> Result<Settings> {
        Ok(self.product(base, 1)?.swap_remove(0))
    }

    fn product(&self, base: Settings, longest: usize) -> Result<Vec<Settings>> {
        let mut base = Settings { input: self.input, ..base };
        base.scheduling.priority = self.prio.unwrap_or_default();
        base.load.numa = self.numa;
        base.load.rpc.clone_from(&self.rpc);
        let mut all = Product(vec![base], longest);
        all.vary(&values(&self.fit_target), |s, margin| s.load.fit_target = margin)?;
        all.vary(&values(&self.fit_ctx), |s, size| s.load.fit_min_ctx = Tokens(size))?;
        all.vary(&values(&self.n_gpu_layers), |s, layers| s.load.n_gpu_layers = layers)?;
        all.vary(&values(&self.n_cpu_moe), |s, layers| s.load.n_cpu_moe = layers.into())?;
        all.vary(&self.split_mode, |s, mode| s.load.split_mode = mode)?;
        all.vary(&values(&self.main_gpu), |s, gpu| s.load.main_gpu = gpu)?;
        all.vary(&self.device, |s, One(devices)| s.load.devices = devices)?;
        all.vary(&self.tensor_split, |s, One(shares)| s.load.tensor_split = shares)?;
        all.vary(&self.override_tensor, |s, One(rules)| s.load.tensor_overrides = rules)?;
        all.vary(&self.load_mode, |s, mode| s.load.load_mode = mode)?;
        all.vary(&self.mmap, |s, maps| {
            s.load.load_mode = if maps { LoadMode::Mmap } else { LoadMode::None }
        })?;
        all.vary(&self.direct_io, |s, is_direct| {
            s.load.load_mode = if is_direct { LoadMode::DirectIo } else { s.load.load_mode }
        })?;
        all.vary(&self.lazy_mode, |s, mode| s.load.lazy_mode = mode)?;
        all.vary(&self.no_host, |s, flag| s.load.no_host = flag)?;
        all.vary(&self.repack, |s, flag| s.load.repack = flag)?;
        all.vary(&self.embeddings, |s, flag| s.embeddings = flag)?;
        all.vary(&self.no_op_offload, |s, flag| s.no_op_offload = flag)?;
        all.vary(&values(&self.batch_size), |s, size| s.n_batch = Tokens(size))?;
        all.vary(&values(&self.ubatch_size), |s, size| s.n_ubatch = Tokens(size))?;
        all.vary(&self.cache_type_k, |s, kind| s.type_k = Some(kind))?;
        all.vary(&self.cache_type_v, |s, kind| s.type_v = Some(kind))?;
        all.vary(&self.no_kv_offload, |s, flag| s.no_kv_offload = flag)?;
        all.vary(&self.flash_attn, |s, mode| s.flash_attn = mode)?;
        all.vary(&values(&self.threads), |s, threads| s.n_threads = threads)?;
        all.vary(&self.cpu_mask, |s, One(cpus)| s.scheduling.cpus = cpus)?;
        all.vary(&self.cpu_strict, |s, flag| s.scheduling.cpu_strict = flag)?;
        all.vary(&values(&self.poll), |s, level| s.scheduling.poll = level.into())?;
        all.vary(&values(&self.parallel), |s, sequences| s.n_parallel = sequences)?;
        all.0.iter().try_for_each(Settings::validate)?;
        Ok(all.0)
    }
}
