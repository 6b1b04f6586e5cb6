//! Checks that candle can run a model, and loads the model from a GGUF or from safetensors.

use std::cell::OnceCell;
use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device};

use super::device::Target;
use super::error::reason;
use super::families::{FAMILIES, Family, Load, LoadSafetensors};
use super::limits::{Limits, refuse_unsupported};
use super::network::Network;
use super::observer::SpanObserver;
use super::running::{Candle, LoadedModel};
use super::spans::SpanRecorder;
use super::threads::use_threads;
use super::{checkpoint, gguf, memory};
use crate::engine::observer_choice::with_best_observer;
use crate::engine::traits::{Engine, Loader, Observed};
use crate::error::{Error, IoContext, Result};
use crate::model::Model;
use crate::native::vocabulary::Vocabulary;
use crate::native::{allocations, system};
use crate::record::{Format, LoadSettings, Memory, Settings, Test};
use crate::units::{Bytes, Tokens};

/// A candle model owns both its weights and its cache, so every engine loads the weights anew.
pub struct CandleLoader {
    model: Model,
    /// The vocabulary is read on first use.
    vocabulary: Option<Vocabulary>,
    /// The sizes of a GGUF model. They are kept because every row asks for them, and reading them
    /// means parsing the file's whole header, vocabulary included.
    gguf_shape: OnceCell<gguf::Shape>,
}

impl CandleLoader {
    pub fn new(model: Model) -> Self {
        Self { model, vocabulary: None, gguf_shape: OnceCell::new() }
    }

    fn cannot_load(&self, reason: impl std::fmt::Display) -> Error {
        Error::bad_file(self.model.files.path(), format!("candle cannot load it: {reason}"))
    }

    /// Finds candle's implementation of the model's architecture and file format.
    fn family(&self) -> Result<&'static Family> {
        let architecture = &self.model.info.facts.architecture;
        let format = self.model.files.format;
        if format == Format::Gguf && architecture == "gemma3" {
            return Err(self.cannot_load(
                "its quantized gemma3 computes SiLU where the model has GELU; \
                 run this GGUF with -e llama, or give candle the safetensors of Gemma 3 270M or 1B",
            ));
        }
        let mut known = Vec::new();
        for family in FAMILIES.iter().filter(|family| family.format() == format) {
            if family.name == architecture {
                return Ok(family);
            }
            known.push(family.name);
        }
        let known = known.join(", ");
        Err(self.cannot_load(format!("the architecture {architecture} is none of {known}")))
    }

    /// Returns the GGUF's parsed header, and the open file from which its tensors can be read.
    fn open_gguf(&self) -> Result<(Content, BufReader<File>)> {
        let path = self.model.files.path();
        let mut file = BufReader::new(File::open(path).cannot("read", path)?);
        match Content::read(&mut file) {
            Ok(content) => Ok((content, file)),
            Err(error) => {
                // The usual cause is a quantization that candle lacks, so the message lists the types.
                let types: Vec<_> = self.model.info.facts.tensor_types.keys().cloned().collect();
                Err(self.cannot_load(format!("{} (it holds {})", reason(error), types.join(", "))))
            }
        }
    }

    fn gguf_shape(&self, family: &Family) -> Result<gguf::Shape> {
        if let Some(shape) = self.gguf_shape.get() {
            return Ok(*shape);
        }
        if self.model.files.weights.len() > 1 || self.model.info.facts.has_experts {
            return Err(self.cannot_load("it reads no split GGUF, and no merged expert tensors"));
        }
        let (content, _) = self.open_gguf()?;
        let shape = gguf::inspect(&content, family.name)
            .map_err(|error| self.cannot_load(reason(error)))?;
        Ok(*self.gguf_shape.get_or_init(|| shape))
    }

    /// Works out what the model can do on candle with these settings. This fails for a model that
    /// candle would compute differently from what the model's files describe.
    fn limits(&self, load: &LoadSettings) -> Result<Limits> {
        let family = self.family()?;
        match family.format() {
            Format::Safetensors => {
                let config = self.model.files.config()?;
                checkpoint::check(&config)?;
                let layers = config.size("num_hidden_layers")?;
                let vocabulary = config.size("vocab_size")?;
                let attention = checkpoint::attention_shape(&config)?;
                Ok(Limits {
                    family,
                    target: Target::choose(load, layers)?,
                    layers,
                    vocabulary,
                    attention,
                    window: checkpoint::sliding_window(&config),
                    ignored_window: None,
                    max_positions: None,
                })
            }
            Format::Gguf => {
                let shape = self.gguf_shape(family)?;
                Ok(Limits {
                    family,
                    target: Target::choose(load, shape.layers)?,
                    layers: shape.layers,
                    vocabulary: shape.vocabulary,
                    attention: shape.attention,
                    window: None,
                    ignored_window: shape.window,
                    max_positions: family.max_positions.or(self.model.info.facts.trained_context),
                })
            }
        }
    }

    fn load_network(
        &self,
        limits: Limits,
        capacity: Tokens,
        device: &Device,
    ) -> Result<Box<dyn Network>> {
        let network = match limits.family.load {
            Load::Gguf(load) => {
                let (content, mut file) = self.open_gguf()?;
                load(content, &mut file, device)
            }
            Load::Safetensors(load) => {
                self.load_safetensors(load, capacity, device, limits.number_type().dtype())?
            }
        };
        // A file that changed during the load explains a failure better than candle's error does.
        self.model.check_unchanged()?;
        network.map_err(|error| self.cannot_load(reason(error)))
    }

    /// The outer error is from our own checks of the files, and the inner one is candle's.
    fn load_safetensors(
        &self,
        load: LoadSafetensors,
        capacity: Tokens,
        device: &Device,
        dtype: DType,
    ) -> Result<candle_core::Result<Box<dyn Network>>> {
        let config = self.model.files.config()?;
        // This maps the name by which candle asks for a tensor to the tensor's name in the files.
        let mut stored_names = self.model.files.check_tensors(&config)?;
        // Some of candle's models ask for an output head even if it is tied to the embedding table.
        if config.flag("tie_word_embeddings") {
            let embedding = stored_names["model.embed_tokens.weight"].clone();
            stored_names.insert("lm_head.weight".into(), embedding);
        }
        let stored_name = move |name: &str| match stored_names.get(name) {
            Some(stored) => stored.clone(),
            None => name.to_owned(),
        };
        let config = checkpoint::for_candle(config, capacity)?;
        let weights = system::map_safetensors(&self.model.files.weights, dtype, device);
        Ok(weights.and_then(|weights| load(config.to_json(), weights.rename_f(stored_name))))
    }

    fn start(&self, settings: &Settings, capacity: Tokens) -> Result<Candle> {
        let limits = self.limits(&settings.load)?;
        refuse_unsupported(settings, limits, capacity)?;
        use_threads(settings.n_threads)?;
        let device = limits.target.open()?;
        let (network, usage) = allocations::watch(|| self.load_network(limits, capacity, &device));
        let allocated = match usage {
            // The allocator sees only main memory, so it cannot count weights on a GPU.
            Some(usage) if device.is_cpu() => Some(usage.kept()),
            _ => None,
        };
        let loaded = LoadedModel { network: network?, device, allocated };
        Ok(Candle::new(loaded, self.model.files.clone(), limits, settings))
    }
}

impl Loader for CandleLoader {
    fn check(&mut self) -> Result<()> {
        self.limits(&LoadSettings::cpu_only())?;
        if self.model.files.format == Format::Safetensors {
            let config = self.model.files.config()?;
            self.model.files.check_tensors(&config)?;
            checkpoint::for_candle(config, Tokens::ZERO)?;
        }
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        self.model.check_unchanged()
    }

    /// candle cannot tell its memory in advance, so this only refuses what cannot run.
    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>> {
        let limits = self.limits(&settings.load)?;
        refuse_unsupported(settings, limits, test.context())?;
        let ubatch = settings.n_ubatch.min(settings.n_batch);
        // These three check the generation, the filling of the depth, and the prompt.
        limits.refuse_past_window(test.context(), Tokens(1))?;
        limits.refuse_past_window(test.n_depth, ubatch)?;
        limits.refuse_past_window(test.n_depth + test.n_prompt, ubatch.min(test.n_prompt))?;
        Ok(None)
    }

    fn least_memory(&mut self, settings: &Settings, test: Test) -> Result<Bytes> {
        let limits = self.limits(&settings.load)?;
        Ok(memory::lower_bound(&self.model.info.facts, limits, settings, test))
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>> {
        Ok(Box::new(self.start(settings, capacity)?))
    }

    fn open_observed(&mut self, settings: &Settings, capacity: Tokens) -> Result<Observed> {
        let recorder = SpanRecorder::default();
        let engine = recorder.subscribe_during(|| self.start(settings, capacity))?;
        recorder.set_device(engine.device());
        let limits = self.limits(&settings.load)?;
        let window = if limits.family.decodes_in_window { limits.window } else { None };
        let observer = SpanObserver::new(recorder, self.model.files.matrices()?, &engine, window)?;
        Ok(with_best_observer(engine, observer))
    }

    /// This is llama.cpp's tokenizer, so that both engines get the same tokens, samplers and grammars.
    fn vocabulary(&mut self) -> Result<Vocabulary> {
        if let Some(vocabulary) = &self.vocabulary {
            return Ok(vocabulary.clone());
        }
        let vocabulary = self.model.files.vocabulary()?;
        self.vocabulary = Some(vocabulary.clone());
        Ok(vocabulary)
    }
}
