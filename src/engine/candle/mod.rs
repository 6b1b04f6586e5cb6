//! candle.

mod device;
mod families;
mod observer;
pub mod product;
mod running;

use std::cell::OnceCell;
use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device};
use serde_json::json;

use super::{Engine, Loader, Maker, Observed, Vocabulary};
use crate::error::{Error, IoContext, Result};
use crate::model::{Config, Model};
use crate::native::gguf::Header;
use crate::native::{allocations, system};
use crate::record::{
    CacheType, Effective, EngineBuild, EngineKind, Format, LoadSettings, Memory, Scheduling,
    Settings, Switch, Test,
};
use crate::units::Tokens;
use device::Target;
use families::{FAMILIES, Family, Load, Network};

pub(super) const MAKER: Maker = Maker {
    loader: |model| Box::new(CandleLoader { model, vocabulary: None, header: OnceCell::new() }),
    build,
};

fn build() -> EngineBuild {
    let is_vector = |feature: &&str| {
        ["avx", "fma", "f16c", "amx", "neon", "dotprod", "i8mm", "fp16", "bf16", "sve"]
            .iter()
            .any(|prefix| feature.starts_with(prefix))
    };
    let instructions =
        env!("DYNO_TARGET_FEATURES").split(',').filter(is_vector).map(str::to_uppercase);
    EngineBuild {
        engine: EngineKind::Candle,
        version: "candle 0.11.1".into(),
        instructions: instructions.collect(),
    }
}

/// candle's message, without the backtrace that it may carry.
fn reason(error: candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

impl Limits {
    fn has_flash_attention(self) -> bool {
        self.family.flash_attention && self.target == Target::Cpu
    }
}

struct CandleLoader {
    model: Model,
    vocabulary: Option<Vocabulary>,
    /// A GGUF's, which every row asks about and which holds the whole vocabulary.
    header: OnceCell<Header>,
}

/// What the model's metadata says about its use on candle.
#[derive(Clone, Copy)]
struct Limits {
    family: &'static Family,
    target: Target,
    number_type: (DType, CacheType),
    layers: u32,
    vocabulary: u32,
    window: Option<Tokens>,
    max_positions: Option<Tokens>,
}

impl CandleLoader {
    fn cannot_load(&self, reason: impl std::fmt::Display) -> Error {
        Error::bad_file(self.model.files.path(), format!("candle cannot load it: {reason}"))
    }

    fn limits(&self, load: &LoadSettings) -> Result<Limits> {
        let (facts, files) = (&self.model.info.facts, &self.model.files);
        let is_gguf = files.format == Format::Gguf;
        let readable =
            || FAMILIES.iter().filter(|family| matches!(family.load, Load::Gguf(_)) == is_gguf);
        let family =
            readable().find(|family| family.name == facts.architecture).ok_or_else(|| {
                let known = Vec::from_iter(readable().map(|family| family.name)).join(", ");
                self.cannot_load(format!(
                    "the architecture {} is none of {known}",
                    facts.architecture
                ))
            })?;
        let limits = |layers: u32, vocabulary, window: Option<u32>, max_positions| {
            let target = Target::choose(load, layers + 1)?;
            let (number_type, window) = (target.number_type(files.format), window.map(Tokens));
            Ok(Limits { family, target, number_type, layers, vocabulary, window, max_positions })
        };
        if !is_gguf {
            let config = files.config()?;
            if !family.several_kv_heads && config.size("num_key_value_heads")? > 1 {
                return Err(self.cannot_load(format!(
                    "its {} fails with more than one KV head; use a GGUF",
                    family.name
                )));
            }
            let window =
                config.size("sliding_window").ok().filter(|_| !family.name.starts_with("qwen"));
            return limits(
                config.size("num_hidden_layers")?,
                config.size("vocab_size")?,
                window,
                None,
            );
        }
        if files.weights.len() > 1 || facts.has_experts {
            return Err(self.cannot_load("it reads no split GGUF, and no merged expert tensors"));
        }
        let header = match self.header.get() {
            Some(header) => header,
            None => Header::read(files.path()).map(|header| self.header.get_or_init(|| header))?,
        };
        let size =
            |key: &str| header.number(&format!("{}.{key}", family.name)).map(|size| size as u32);
        let embedding =
            header.tensors().into_iter().find(|(tensor, _)| tensor.name == "token_embd.weight");
        limits(
            size("block_count").unwrap_or_default(),
            embedding.ok_or_else(|| self.cannot_load("it has no token_embd.weight"))?.0.shape[1]
                as u32,
            size("attention.sliding_window").filter(|&window| window > 0),
            family.max_positions.map(Tokens).or(facts.trained_context),
        )
    }

    /// The config in the spelling that candle's structs want, with rotary tables for `capacity`.
    fn config(&self, capacity: Tokens) -> Result<Config> {
        let mut config = self.model.files.config()?;
        let positions = config.size("max_position_embeddings")?.max(capacity.0);
        config.set("max_position_embeddings", positions);
        config.set("sliding_window_pattern", config.period()?);
        config.set("eos_token_id", ());
        config.assume(json!({ "max_window_layers": 0 }));
        if config.family() == "qwen2" {
            config.set("sliding_window", positions);
        }
        Ok(config)
    }

    fn content(&self) -> Result<(Content, BufReader<File>)> {
        let path = self.model.files.path();
        let mut file = BufReader::new(File::open(path).cannot("read", path)?);
        let types = Vec::from_iter(self.model.info.facts.tensor_types.keys().cloned()).join(", ");
        let content = Content::read(&mut file)
            .map_err(|error| self.cannot_load(format!("{} (it holds {types})", reason(error))))?;
        Ok((content, file))
    }

    fn load(
        &self,
        family: &Family,
        capacity: Tokens,
        device: &Device,
        number_type: DType,
    ) -> Result<Box<dyn Network>> {
        let loaded = match family.load {
            Load::Gguf(load) => {
                self.content().map(|(content, mut file)| load(content, &mut file, device))?
            }
            Load::Safetensors(load) => {
                let config = self.config(capacity)?;
                let (prefix, is_tied) =
                    (self.model.files.check_tensors(&config)?, config.flag("tie_word_embeddings"));
                // Not every model of candle's knows of tied heads.
                let stored_name = move |name: &str| match name {
                    "lm_head.weight" if is_tied => format!("{prefix}model.embed_tokens.weight"),
                    _ => format!("{prefix}{name}"),
                };
                system::map_safetensors(&self.model.files.weights, number_type, device)
                    .and_then(|weights| load(config.to_json(), weights.rename_f(stored_name)))
            }
        };
        self.model.check_unchanged()?;
        loaded.map_err(|error| self.cannot_load(reason(error)))
    }
}

/// Names the first setting that candle has no way to follow.
fn refuse_unsupported(settings: &Settings, limits: Limits, context: Tokens) -> Result<()> {
    let (family, load, plain) = (limits.family, &settings.load, LoadSettings::default());
    let cache_types = format!("cache type but {} (-ctk, -ctv)", limits.number_type.1);
    let fixed_attention = if limits.has_flash_attention() {
        "-fa off for this model"
    } else {
        "flash attention (-fa on) for this model"
    };
    let refusals = [
        (
            settings.flash_attn
                == if limits.has_flash_attention() { Switch::Off } else { Switch::On },
            fixed_attention,
        ),
        (
            [settings.type_k, settings.type_v]
                .iter()
                .flatten()
                .any(|kind| *kind != limits.number_type.1),
            &cache_types,
        ),
        (settings.n_parallel > 1 && !family.batches, "batches of sequences (-np) for this model"),
        (settings.embeddings, "embeddings mode (-embd)"),
        (
            settings.no_kv_offload || settings.no_op_offload || load.no_host,
            "offload options (-nkvo, -nopo, --no-host)",
        ),
        (
            settings.scheduling != Scheduling::default(),
            "thread options (-C, --cpu-strict, --poll, --prio)",
        ),
        (
            (load.load_mode, load.lazy_mode, load.repack, load.numa)
                != (plain.load_mode, plain.lazy_mode, plain.repack, plain.numa),
            "load options (-lm, -mmp, -dio, -lzm, --repack, --numa)",
        ),
        (
            load.n_cpu_moe > 0 || !load.tensor_overrides.is_empty() || load.fits_placement(),
            "tensor placement (-ncmoe, -ot, -fitt, -fitc)",
        ),
        (
            (load.split_mode, load.main_gpu) != (plain.split_mode, plain.main_gpu)
                || !load.tensor_split.is_empty(),
            "splitting over GPUs (-sm, -mg, -ts)",
        ),
    ];
    if let Some((_, feature)) = refusals.iter().find(|(is_asked, _)| *is_asked) {
        return Err(Error::Unsupported(format!("candle has no {feature}")));
    }
    match limits.max_positions {
        Some(most) if context > most => Err(Error::Unsupported(format!(
            "candle runs a {} GGUF up to {most} positions, not {context}",
            family.name
        ))),
        _ => Ok(()),
    }
}

/// candle sizes its thread pools from the environment, once in a process.
fn use_threads(threads: u32) -> Result<()> {
    static FIRST: std::sync::Once = std::sync::Once::new();
    FIRST.call_once(|| {
        ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"]
            .iter()
            .for_each(|name| system::set_variable(name, &threads.to_string()))
    });
    let pools = [candle_core::utils::barrier_pool().n_workers() + 1, rayon::current_num_threads()];
    match pools.into_iter().find(|&size| size != threads as usize) {
        Some(fixed) => Err(Error::Unsupported(format!(
            "candle's thread count is fixed at {fixed} in this process; {threads} needs another"
        ))),
        None => Ok(()),
    }
}

impl Loader for CandleLoader {
    fn check_unchanged(&self) -> Result<()> {
        self.model.check_unchanged()
    }

    fn check(&mut self) -> Result<()> {
        match self.limits(&LoadSettings::cpu_only())?.family.load {
            Load::Gguf(_) => self.content().map(drop),
            Load::Safetensors(_) => {
                self.model.files.check_tensors(&self.config(Tokens::ZERO)?).map(drop)
            }
        }
    }

    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>> {
        let limits = self.limits(&settings.load)?;
        refuse_unsupported(settings, limits, test.context())?;
        let chunk = settings.n_ubatch.min(settings.n_batch);
        if chunk != Settings::new(settings.engine).n_ubatch
            && chunk < test.n_prompt
            && !running::can_chunk(limits, test.context())
        {
            return Err(Error::Unsupported(format!(
                "candle's {} takes this prompt only whole (-ub, -b)",
                limits.family.name
            )));
        }
        running::chunk_size(limits, Tokens(1), test.n_depth, test.n_prompt).map(|_| None)
    }

    /// llama.cpp's, so that both engines get the same tokens, samplers and grammars.
    fn vocabulary(&mut self) -> Result<Vocabulary> {
        Ok(match &mut self.vocabulary {
            Some(known) => known,
            unknown => unknown.insert(self.model.files.vocabulary()?),
        }
        .clone())
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>> {
        Ok(Box::new(self.start(settings, capacity)?))
    }

    fn open_observed(&mut self, settings: &Settings, capacity: Tokens) -> Result<Observed> {
        let spans = observer::Spans::default();
        let engine = spans.around(|| self.start(settings, capacity))?;
        spans.wait_for(&engine.device);
        let limits = self.limits(&settings.load)?;
        let window = limits.window.filter(|_| limits.family.honours_window);
        let observer =
            observer::SpanObserver::new(spans, self.model.files.matrices()?, &engine, window)?;
        Ok(super::observed(engine, observer))
    }
}

impl CandleLoader {
    fn start(&self, settings: &Settings, capacity: Tokens) -> Result<running::Candle> {
        let limits = self.limits(&settings.load)?;
        refuse_unsupported(settings, limits, capacity)?;
        use_threads(settings.n_threads)?;
        let (device, (number_type, cache_type)) = (limits.target.open()?, limits.number_type);
        let (network, usage) =
            allocations::watch(|| self.load(limits.family, capacity, &device, number_type));
        let chunk = settings.n_ubatch.min(settings.n_batch);
        let effective = Effective {
            description: None,
            n_ctx: None,
            n_ubatch: running::can_chunk(limits, capacity).then_some(chunk),
            n_threads: settings.n_threads,
            flash_attn: limits.has_flash_attention(),
            type_k: cache_type,
            type_v: cache_type,
            compute_type: cache_type.to_string(),
            placement: vec![limits.target.placed(limits.layers + 1)],
            graph_parts: None,
            ignored_window: limits.window.filter(|_| !limits.family.honours_window),
        };
        // Only main memory can be counted.
        let weights = usage.filter(|_| device.is_cpu()).map(|usage| usage.kept());
        Ok(running::Candle::new(
            network?,
            device,
            self.model.files.clone(),
            limits,
            settings,
            effective,
            weights,
        ))
    }
}
