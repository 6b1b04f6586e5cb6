//! Finds all files of a model on this machine, given one of them or their folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::checkpoint::{
    self, COMPANIONS, CONFIG, SHARD_INDEX, SINGLE_FILE, ShardIndex, TOKENIZER,
};
use super::config::Config;
use super::headers::{self, StoredTensor};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::record::Format;

/// Both llama.cpp and `transformers` pad a shard's number to this many digits.
const SHARD_NUMBER_DIGITS: usize = 5;

/// The files of one model on this machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelFiles {
    pub format: Format,
    /// The only weights file, or all shards in order.
    pub weights: Vec<PathBuf>,
}

/// A tensor, and the file that holds it.
#[derive(Clone, Debug)]
pub(super) struct LocatedTensor {
    pub file: PathBuf,
    pub stored: StoredTensor,
}

/// If `name` is that of a shard, such as `x-00002-of-00003.gguf`, the names of all shards in order.
/// Some models count their shards from 0, so `exists` is asked whether there is a shard 0.
pub(super) fn shard_names(name: &str, exists: impl Fn(&str) -> bool) -> Option<Vec<String>> {
    let (stem, extension) = name.rsplit_once('.')?;
    let (base_and_number, count) = stem.rsplit_once("-of-")?;
    let (base, number) = base_and_number.rsplit_once('-')?;
    let digits = number.len();
    let name_of_shard = |shard: u16| format!("{base}-{shard:0digits$}-of-{count}.{extension}");

    let first = if exists(&name_of_shard(0)) { 0 } else { 1 };
    let shards = first..=count.parse().ok()?;
    if digits < SHARD_NUMBER_DIGITS || !shards.contains(&number.parse().ok()?) {
        return None;
    }
    Some(shards.map(name_of_shard).collect())
}

/// The name of each model's weights file in a folder. A split model is listed by its first shard.
fn models_in(folder: &Path) -> Result<Vec<String>> {
    let mut models = BTreeSet::new();
    for entry in folder.read_dir().cannot("list", folder)?.flatten() {
        let name = files::name_of(&entry.path());
        let is_weights = name.ends_with(".gguf") || name.ends_with(".safetensors");
        if !is_weights || name.starts_with('.') {
            continue;
        }
        match shard_names(&name, |shard| folder.join(shard).exists()) {
            Some(shards) => models.insert(shards[0].clone()),
            None => models.insert(name),
        };
    }
    Ok(Vec::from_iter(models))
}

impl ModelFiles {
    /// Finds a model from its weights file, from any of its shards, or from its folder.
    pub fn find(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Self::in_folder(path);
        }
        let format = headers::detect_format(path)?;
        match shard_names(&files::name_of(path), |name| path.with_file_name(name).exists()) {
            Some(names) => {
                let shards = names.iter().map(|name| path.with_file_name(name));
                Self::of_shards(format, shards.collect())
            }
            None => Ok(Self { format, weights: vec![path.to_owned()] }),
        }
    }

    /// The folder must be a checkpoint, or else hold exactly one model.
    fn in_folder(folder: &Path) -> Result<Self> {
        if folder.join(SINGLE_FILE).exists() {
            return Self::find(&folder.join(SINGLE_FILE));
        }
        if folder.join(SHARD_INDEX).exists() {
            let index: ShardIndex = files::read_json(&folder.join(SHARD_INDEX))?;
            let shards =
                BTreeSet::from_iter(index.weight_map.values().map(|name| folder.join(name)));
            if !shards.is_empty() {
                return Self::of_shards(Format::Safetensors, Vec::from_iter(shards));
            }
        }
        match models_in(folder)?.as_slice() {
            [] => Err(Error::bad_file(folder, "the folder holds no GGUF or safetensors file")),
            [only] => Self::find(&folder.join(only)),
            several => {
                let problem = format!("name one of its models: {}", several.join(", "));
                Err(Error::bad_file(folder, problem))
            }
        }
    }

    fn of_shards(format: Format, weights: Vec<PathBuf>) -> Result<Self> {
        for (index, shard) in weights.iter().enumerate() {
            if !shard.exists() {
                let problem = format!("shard {} of {} is missing", index + 1, weights.len());
                return Err(Error::bad_file(shard, problem));
            }
            if headers::detect_format(shard)? != format {
                return Err(Error::bad_file(
                    shard,
                    "this shard is in another format than the rest",
                ));
            }
        }
        Ok(Self { format, weights })
    }

    /// The first weights file, which stands for the model in messages.
    pub fn path(&self) -> &Path {
        &self.weights[0]
    }

    /// The path of a file in the same folder as the weights.
    pub(super) fn beside(&self, name: &str) -> PathBuf {
        self.path().with_file_name(name)
    }

    pub(crate) fn tokenizer(&self) -> PathBuf {
        self.beside(TOKENIZER)
    }

    /// The weights files, followed for safetensors by the config, the tokenizer and the like.
    pub fn all(&self) -> Vec<PathBuf> {
        let mut paths = self.weights.clone();
        if self.format == Format::Safetensors {
            let companions = COMPANIONS.iter().map(|name| self.beside(name));
            paths.extend(companions.filter(|path| path.exists()));
        }
        paths
    }

    /// Reads the config beside safetensors, and fails if it says that they are quantized.
    pub(crate) fn config(&self) -> Result<Config> {
        let config = Config::read(&self.beside(CONFIG))?;
        config.require_unquantized()?;
        Ok(config)
    }

    /// A checkpoint's tensors by name. Of a multimodal one, this gives only the language model's
    /// tensors, under the names that they would have in a text-only checkpoint.
    pub(super) fn language_model_tensors(&self) -> Result<BTreeMap<String, LocatedTensor>> {
        let mut tensors = Vec::new();
        for file in &self.weights {
            for stored in headers::tensors_in(file)? {
                tensors.push((stored.name.clone(), LocatedTensor { file: file.clone(), stored }));
            }
        }
        Ok(checkpoint::language_model_tensors(tensors))
    }
}
