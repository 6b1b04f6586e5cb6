//! candle.

mod attention_shape;
mod checkpoint;
mod device;
mod error;
mod families;
mod gguf;
mod limits;
mod memory;
mod observer;
pub mod product;
mod rope;
mod running;

use std::cell::OnceCell;
use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device};

use super::{Engine, Loader, Maker, Observed, Vocabulary};
use crate::error::{Error, IoContext, Result};
use crate::model::Model;
use crate::native::{allocations, system};
use crate::record::{
    Effective, EngineBuild, EngineKind, Format, LoadSettings, Memory, Settings, Test,
};
use crate::units::{Bytes, Tokens};
use device::Target;
use error::reason;
use families::{FAMILIES, Family, Load, Network};
use limits::{Limits, refuse_unsupported};

pub(super) const MAKER: Maker = Maker {
    loader: |model| Box::new(CandleLoader { model, vocabulary: None, shape: OnceCell::new() }),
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

struct CandleLoader {
    model: Model,
    vocabulary: Option<Vocabulary>,
    /// A GGUF's. Every row asks about it, and reading it means reading the whole vocabulary.
    shape: OnceCell<gguf::Shape>,
}

impl CandleLoader {
    fn cannot_load(&self, reason: impl std::fmt::Display) -> Error {
        Error::bad_file(self.model.files.path(), format!("candle cannot load it: {reason}"))
    }

    fn family(&self) -> Result<&'static Family> {
        let architecture = &self.model.info.facts.architecture;
        let is_gguf = self.model.files.format == Format::Gguf;
        if is_gguf && architecture == "gemma3" {
            return Err(self.cannot_load(
                "its quantized gemma3 computes SiLU where the model has GELU; \
                 run this GGUF with -e llama, or give candle the safetensors of Gemma 3 270M or 1B",
            ));
        }
        let mut known = Vec::new();
        for family in &FAMILIES {
            if matches!(family.load, Load::Gguf(_)) != is_gguf {
                continue;
            }
            if family.name == architecture {
                return Ok(family);
            }
            known.push(family.name);
        }
        let known = known.join(", ");
        Err(self.cannot_load(format!("the architecture {architecture} is none of {known}")))
    }

    fn gguf_shape(&self, family: &Family) -> Result<gguf::Shape> {
        if let Some(shape) = self.shape.get() {
            return Ok(*shape);
        }
        if self.model.files.weights.len() > 1 || self.model.info.facts.has_experts {
            return Err(self.cannot_load("it reads no split GGUF, and no merged expert tensors"));
        }
        let (content, _) = self.content()?;
        let shape = gguf::inspect(&content, family.name)
            .map_err(|error| self.cannot_load(reason(error)))?;
        Ok(*self.shape.get_or_init(|| shape))
    }

    /// Fails for a model that candle would compute differently from what its files describe.
    fn limits(&self, load: &LoadSettings) -> Result<Limits> {
        let family = self.family()?;
        let plain_limits = |layers: u32, vocabulary: u32, attention| -> Result<Limits> {
            let target = Target::choose(load, layers + 1)?;
            Ok(Limits {
                family,
                target,
                number_type: target.number_type(family.runs_in_bf16),
                layers,
                vocabulary,
                attention,
                window: None,
                ignored_window: None,
                max_positions: None,
            })
        };
        match family.load {
            Load::Safetensors(_) => {
                let config = self.model.files.config()?;
                checkpoint::check(&config)?;
                Ok(Limits {
                    window: checkpoint::sliding_window(&config),
                    ..plain_limits(
                        config.size("num_hidden_layers")?,
                        config.size("vocab_size")?,
                        checkpoint::attention_shape(&config)?,
                    )?
                })
            }
            Load::Gguf(_) => {
                let shape = self.gguf_shape(family)?;
                let trained_context = self.model.info.facts.trained_context;
                Ok(Limits {
                    ignored_window: shape.window,
                    max_positions: family.max_positions.or(trained_context),
                    ..plain_limits(shape.layers, shape.vocabulary, shape.attention)?
                })
            }
        }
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
                let config = self.model.files.config()?;
                let mut names = self.model.files.check_tensors(&config)?;
                // Not every model of candle's knows of tied heads.
                if config.flag("tie_word_embeddings") {
                    let embedding = names["model.embed_tokens.weight"].clone();
                    names.insert("lm_head.weight".into(), embedding);
                }
                let stored_name =
                    move |name: &str| names.get(name).map_or(name, String::as_str).to_owned();
                let config = checkpoint::for_candle(config, capacity)?;
                system::map_safetensors(&self.model.files.weights, number_type, device)
                    .and_then(|weights| load(config.to_json(), weights.rename_f(stored_name)))
            }
        };
        self.model.check_unchanged()?;
        loaded.map_err(|error| self.cannot_load(reason(error)))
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
        self.limits(&LoadSettings::cpu_only())?;
        if self.model.files.format == Format::Safetensors {
            let config = self.model.files.config()?;
            self.model.files.check_tensors(&config)?;
            checkpoint::for_candle(config, Tokens::ZERO)?;
        }
        Ok(())
    }

    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>> {
        let limits = self.limits(&settings.load)?;
        refuse_unsupported(settings, limits, test.context())?;
        let chunk = settings.n_ubatch.min(settings.n_batch);
        limits.refuse_past_window(test.context(), Tokens(1))?;
        limits.refuse_past_window(test.n_depth, chunk)?;
        limits.refuse_past_window(test.n_depth + test.n_prompt, chunk.min(test.n_prompt))?;
        Ok(None)
    }

    fn least_memory(&mut self, settings: &Settings, test: Test) -> Result<Bytes> {
        Ok(memory::least_for(&self.model.info.facts, self.limits(&settings.load)?, settings, test))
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
        let window = limits.window.filter(|_| limits.family.decodes_in_window);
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
            n_ubatch: Some(chunk),
            n_threads: settings.n_threads,
            flash_attn: limits.has_flash_attention(),
            type_k: cache_type,
            type_v: cache_type,
            compute_type: cache_type.to_string(),
            placement: vec![limits.target.placed(limits.layers + 1)],
            graph_parts: None,
            ignored_window: limits.ignored_window,
            scratch_offset_bytes: None,
            keeps_no_cache: false,
            load_mode: None,
            unapplied: Vec::new(),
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
