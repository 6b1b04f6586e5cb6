//! Finds a model's files, checks that they are whole, and reads what their headers say.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};

use super::{Config, Quant};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::native::gguf::Header;
use crate::native::system;
use crate::record::{Format, LayerCut, ModelFacts};
use crate::units::{Bytes, Tokens};

pub(super) const CONFIG: &str = "config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Where multimodal checkpoints kept their template before there was [`CHAT_TEMPLATE`].
pub(super) const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
pub(super) const SHARD_INDEX: &str = "model.safetensors.index.json";
pub(super) const SINGLE_FILE: &str = "model.safetensors";
/// The files beside safetensors that belong to the model.
pub(super) const COMPANIONS: [&str; 6] =
    [CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, SHARD_INDEX];
/// Marks random weights, in GGUF metadata and in config.json.
pub(super) const SYNTHETIC: &str = "llm_dyno.synthetic";
/// In the same places: the layers that a cut kept, and those of the real model.
pub(super) const CUT_KEYS: [&str; 2] = ["llm_dyno.cut.layers", "llm_dyno.cut.source_layers"];
pub(super) const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/";
/// The prefixes of the language model's tensors in multimodal checkpoints, and what a checkpoint
/// of text alone has in their place. `transformers` has saved both layouts.
const TEXT_PREFIXES: [(&str, &str); 2] =
    [("language_model.", ""), ("model.language_model.", "model.")];
pub(super) const HEAD: &str = "lm_head.weight";

/// The files of one model on this machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelFiles {
    pub format: Format,
    /// Every shard, in order.
    pub weights: Vec<PathBuf>,
}

/// A tensor within one file.
#[derive(Clone, Debug)]
pub(super) struct StoredTensor {
    pub name: String,
    pub kind: String,
    /// The row length first.
    pub shape: Vec<u64>,
    pub bytes: Range<u64>,
}

/// A shard's index, and a tensor in it.
pub(super) type Place = (usize, StoredTensor);

/// The name without its multimodal prefix, if it has one.
fn text_name(stored: &str) -> Option<String> {
    for (prefix, replacement) in TEXT_PREFIXES {
        if let Some(rest) = stored.strip_prefix(prefix) {
            return Some(format!("{replacement}{rest}"));
        }
    }
    None
}

/// Takes items by their tensors' stored names, and keeps the language model's, by their text names.
pub(super) fn by_text_name<T>(stored: Vec<(String, T)>) -> BTreeMap<String, T> {
    let is_multimodal = stored.iter().any(|(name, _)| text_name(name).is_some());
    let mut by_name = BTreeMap::new();
    for (stored_name, item) in stored {
        let name = match text_name(&stored_name) {
            Some(name) => name,
            // In the newer layout, the head lies outside the language model.
            None if !is_multimodal || stored_name == HEAD => stored_name,
            None => continue,
        };
        by_name.insert(name, item);
    }
    by_name
}

/// model.safetensors.index.json, which gives each tensor's shard.
#[derive(Deserialize)]
pub(super) struct ShardIndex {
    pub weight_map: BTreeMap<String, PathBuf>,
}

/// The names of all shards, given that of one: `x-00002-of-00003.gguf`. Some sets have a shard 0 too.
pub(super) fn shard_names(name: &str, exists: impl Fn(&str) -> bool) -> Option<Vec<String>> {
    let (stem, extension) = name.rsplit_once('.')?;
    let (numbered, count) = stem.rsplit_once("-of-")?;
    let (base, number) = numbered.rsplit_once('-')?;
    let width = number.len();
    let named = |shard: u16| format!("{base}-{shard:0width$}-of-{count}.{extension}");
    let shards = u16::from(!exists(&named(0)))..=count.parse().ok()?;
    let is_shard = width >= 5 && shards.contains(&number.parse().ok()?);
    is_shard.then(|| shards.map(named).collect())
}

/// Tells the format from the first bytes, and names what people get in a model's place.
pub(super) fn sniff(path: &Path) -> Result<Format> {
    if !path.metadata().cannot("read", path)?.is_file() {
        return Err(Error::bad_file(path, "not a regular file"));
    }
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(256).read_to_end(&mut start))
        .cannot("read", path)?;
    let text = encoding_rs::UTF_8.decode(&start).0;
    let problem = match start.as_slice() {
        [b'G', b'G', b'U', b'F', ..] => return Ok(Format::Gguf),
        // The length of a JSON header, then the header.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(Format::Safetensors),
        [] => "the file is empty",
        _ if text.starts_with(LFS_POINTER) => {
            "this is a Git LFS pointer, not the model; run `git lfs pull`"
        }
        _ if text.trim_start().starts_with('<') => {
            "this is an HTML page, not a model; download the file itself"
        }
        _ => "neither a GGUF nor a safetensors file",
    };
    Err(Error::bad_file(path, problem))
}

/// The tensors that a file's header lists.
pub(super) fn tensors_in(path: &Path) -> Result<Vec<StoredTensor>> {
    match sniff(path)? {
        Format::Gguf => Ok(gguf_tensors(&Header::read(path)?)),
        Format::Safetensors => {
            let (header, list) =
                SafeTensors::read_metadata(&system::map(path)?).map_err(|cause| {
                    Error::bad_file(path, format!("the file is truncated or damaged ({cause})"))
                })?;
            let at = |offset: usize| (8 + header + offset) as u64;
            let tensors = list.tensors().into_iter().map(|(name, tensor)| StoredTensor {
                name,
                kind: tensor.dtype.to_string().to_lowercase(),
                shape: tensor.shape.iter().rev().map(|&length| length as u64).collect(),
                bytes: at(tensor.data_offsets.0)..at(tensor.data_offsets.1),
            });
            let mut tensors: Vec<_> = tensors.collect();
            tensors.sort_by_key(|tensor| tensor.bytes.start);
            Ok(tensors)
        }
    }
}

/// `number` looks a key up in GGUF metadata or in a config.
pub(super) fn read_cut(number: impl Fn(&str) -> Option<u32>) -> Option<LayerCut> {
    let [layers, source_layers] = CUT_KEYS.map(number);
    Some(LayerCut { layers: layers?, source_layers })
}

fn gguf_tensors(header: &Header) -> Vec<StoredTensor> {
    let tensors = header.tensors().into_iter();
    tensors
        .map(|(tensor, bytes)| StoredTensor {
            name: tensor.name,
            kind: tensor.kind.to_string(),
            shape: tensor.shape,
            bytes,
        })
        .collect()
}

impl ModelFiles {
    /// `path` is any shard of a model, or the folder of one.
    pub fn find(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Self::in_folder(path);
        }
        let format = sniff(path)?;
        match shard_names(&files::name_of(path), |name| path.with_file_name(name).exists()) {
            Some(names) => Self::of_shards(
                format,
                names.iter().map(|name| path.with_file_name(name)).collect(),
            ),
            None => Ok(Self { format, weights: vec![path.to_owned()] }),
        }
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        if folder.join(SINGLE_FILE).exists() {
            return Self::find(&folder.join(SINGLE_FILE));
        }
        if folder.join(SHARD_INDEX).exists() {
            let index: ShardIndex = files::read_json(&folder.join(SHARD_INDEX))?;
            let shards: BTreeSet<_> =
                index.weight_map.values().map(|name| folder.join(name)).collect();
            if !shards.is_empty() {
                return Self::of_shards(Format::Safetensors, shards.into_iter().collect());
            }
        }
        let entries = folder.read_dir().cannot("list", folder)?.flatten();
        let names = entries.map(|entry| files::name_of(&entry.path()));
        let models: BTreeSet<String> = names
            .filter(|name| {
                !name.starts_with('.')
                    && (name.ends_with(".gguf") || name.ends_with(".safetensors"))
            })
            .map(|name| {
                shard_names(&name, |name| folder.join(name).exists())
                    .map_or(name, |mut shards| shards.swap_remove(0))
            })
            .collect();
        match Vec::from_iter(models).as_slice() {
            [] => Err(Error::bad_file(folder, "the folder holds no GGUF or safetensors file")),
            [only] => Self::find(&folder.join(only)),
            several => Err(Error::bad_file(
                folder,
                format!("name one of its models: {}", several.join(", ")),
            )),
        }
    }

    fn of_shards(format: Format, weights: Vec<PathBuf>) -> Result<Self> {
        for (index, shard) in weights.iter().enumerate() {
            if !shard.exists() {
                return Err(Error::bad_file(
                    shard,
                    format!("shard {} of {} is missing", index + 1, weights.len()),
                ));
            }
            if sniff(shard)? != format {
                return Err(Error::bad_file(
                    shard,
                    "this shard is in another format than the rest",
                ));
            }
        }
        Ok(Self { format, weights })
    }

    /// The file that stands for the model in messages.
    pub fn path(&self) -> &Path {
        &self.weights[0]
    }

    pub(super) fn beside(&self, name: &str) -> PathBuf {
        self.path().with_file_name(name)
    }

    pub(crate) fn tokenizer(&self) -> PathBuf {
        self.beside(TOKENIZER)
    }

    /// The weights, then the config and tokenizer where those are files of their own.
    pub fn all(&self) -> Vec<PathBuf> {
        let companions = COMPANIONS.iter().map(|name| self.beside(name));
        let companions =
            companions.filter(|path| self.format == Format::Safetensors && path.exists());
        self.weights.iter().cloned().chain(companions).collect()
    }

    /// The config of safetensors that hold plain floats.
    pub(crate) fn config(&self) -> Result<Config> {
        Config::read(&self.beside(CONFIG))?.of_plain_floats()
    }

    /// The language model's safetensors, by the names that a checkpoint of text alone gives them.
    pub(super) fn text_tensors(&self) -> Result<BTreeMap<String, Place>> {
        let mut places = Vec::new();
        for (shard, path) in self.weights.iter().enumerate() {
            for tensor in tensors_in(path)? {
                places.push((tensor.name.clone(), (shard, tensor)));
            }
        }
        Ok(by_text_name(places))
    }

    /// Checks the safetensors against the config, and gives the stored name for each text name.
    pub(crate) fn check_tensors(&self, config: &Config) -> Result<BTreeMap<String, String>> {
        super::convert::locate(&super::blueprint::Blueprint::of(config)?, self)?;
        let tensors = self.text_tensors()?.into_iter();
        Ok(tensors.map(|(name, (_, tensor))| (name, tensor.name)).collect())
    }

    /// Reads the headers, and checks that no file is cut short.
    pub fn facts(&self) -> Result<ModelFacts> {
        let (mut facts, tensors) = match self.format {
            Format::Gguf => self.gguf_facts()?,
            Format::Safetensors => self.safetensors_facts()?,
        };
        for tensor in &tensors {
            facts.n_params += tensor.shape.iter().product::<u64>();
            *facts.tensor_types.entry(tensor.kind.clone()).or_default() +=
                Bytes(tensor.bytes.end - tensor.bytes.start);
        }
        let commonest = facts.tensor_types.iter().max_by_key(|(_, bytes)| **bytes);
        let (commonest, _) =
            commonest.ok_or_else(|| Error::bad_file(self.path(), "the file holds no tensors"))?;
        if facts.quant.is_empty() {
            facts.quant = commonest.to_uppercase();
        }
        Ok(facts)
    }

    fn gguf_facts(&self) -> Result<(ModelFacts, Vec<StoredTensor>)> {
        let headers =
            self.weights.iter().map(|path| Header::read(path)).collect::<Result<Vec<_>>>()?;
        let mut tensors = Vec::new();
        for (index, (path, header)) in self.weights.iter().zip(&headers).enumerate() {
            let number = header.number("split.no").unwrap_or(0);
            let count = header.number("split.count").unwrap_or(1).max(1);
            if (number, count) != (index as u64, headers.len() as u64) {
                let place = format!("{:05}-of-{count:05}", number + 1);
                return Err(Error::bad_file(
                    path,
                    format!("this is shard {place}, so its name must end in -{place}.gguf"),
                ));
            }
            let own = gguf_tensors(header);
            let (needed, size) = (
                own.iter().map(|tensor| tensor.bytes.end).max().unwrap_or(0),
                files::size(path)?.0,
            );
            if size < needed {
                return Err(Error::bad_file(
                    path,
                    format!("the file is truncated: it has {size} of {needed} bytes"),
                ));
            }
            tensors.extend(own);
        }
        let header = &headers[0];
        let architecture = header.text("general.architecture");
        let architecture = architecture
            .ok_or_else(|| Error::bad_file(self.path(), "the file names no architecture"))?;
        let own = |key: &str| header.number(&format!("{architecture}.{key}"));
        let quant = header.number("general.file_type").and_then(Quant::of_file_type);
        let facts = ModelFacts {
            format: self.format,
            quant: quant.map(String::from).unwrap_or_default(),
            n_params: 0,
            tensor_types: BTreeMap::new(),
            trained_context: own("context_length")
                .and_then(|length| length.try_into().ok())
                .map(Tokens),
            has_experts: own("expert_count") > Some(1),
            synthetic: header.number(SYNTHETIC) == Some(1),
            cut: read_cut(|key| header.number(key)?.try_into().ok()),
            architecture,
        };
        Ok((facts, tensors))
    }

    fn safetensors_facts(&self) -> Result<(ModelFacts, Vec<StoredTensor>)> {
        let mut places = self.text_tensors()?;
        let config = self.config()?;
        // Some checkpoints store a tied head a second time, and no engine reads it.
        if config.flag("tie_word_embeddings") {
            places.remove(HEAD);
        }
        let tensors = places.into_values().map(|(_, tensor)| tensor).collect();
        let facts = ModelFacts {
            format: self.format,
            architecture: config.family().to_owned(),
            quant: String::new(),
            n_params: 0,
            tensor_types: BTreeMap::new(),
            trained_context: config.size("max_position_embeddings").ok().map(Tokens),
            has_experts: config.get("num_experts_per_tok").is_some(),
            synthetic: config.flag(SYNTHETIC),
            cut: read_cut(|key| config.size(key).ok()),
        };
        Ok((facts, tensors))
    }
}
