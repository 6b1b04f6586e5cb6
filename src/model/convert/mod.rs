//! Safetensors to GGUF, a few rows at a time.

pub(super) mod support;
pub(super) mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use half::{bf16, f16};

use super::Config;
use super::blueprint::{Blueprint, Part, Role};
use super::local::{CUT_KEYS, HEAD, Place, SYNTHETIC, StoredTensor};
use super::{ModelFiles, Quant};
use crate::error::{Error, Result};
use crate::files;
use crate::native::gguf::{Header, Value};
use crate::native::model::{self as native, Allocation};
use crate::native::tensor::TensorType;
use crate::native::vocabulary::Vocabulary;
use crate::progress::Progress;
use crate::record::{Format, LoadSettings};
use vocabulary::Tokenizer;

/// Values converted at once, unless one head is larger.
const CHUNK: u64 = 1 << 20;

/// Fails unless a checkpoint has every tensor of the blueprint, and none that it would drop.
pub(super) fn check_names<T>(
    blueprint: &Blueprint,
    stored: &BTreeMap<String, T>,
) -> Result<(), String> {
    let implied = BTreeSet::from_iter(blueprint.parts.iter().flat_map(|part| &part.source));
    if let Some(name) = implied.iter().find(|name| !stored.contains_key(name.as_str())) {
        return Err(format!("the weights lack {name}, which config.json implies"));
    }
    // A tied head and rotary tables follow from the rest.
    let is_redundant = |name: &str| name == HEAD || name.contains("rotary_emb");
    match stored.keys().find(|name| !implied.contains(name) && !is_redundant(name)) {
        Some(name) => Err(format!("the weights hold {name}, which config.json does not imply")),
        None => Ok(()),
    }
}

/// Finds each part in the checkpoint, which must hold nothing that the blueprint would drop.
pub(super) fn locate(blueprint: &Blueprint, source: &ModelFiles) -> Result<Vec<Option<Place>>> {
    let problem = |problem: String| Error::bad_file(source.path(), problem);
    let stored = source.text_tensors()?;
    check_names(blueprint, &stored).map_err(problem)?;
    let find = |name: &String, part: &Part| {
        let place = stored[name].clone();
        let StoredTensor { kind, shape, .. } = &place.1;
        if *shape != part.shape {
            return Err(problem(format!(
                "{name} has the shape {shape:?}, but config.json implies {:?}",
                part.shape
            )));
        }
        if !["f32", "f16", "bf16"].contains(&kind.as_str()) {
            return Err(problem(format!(
                "{name} is of type {kind}; only f32, f16 and bf16 can be read"
            )));
        }
        Ok(place)
    };
    let parts = blueprint.parts.iter();
    parts.map(|part| part.source.as_ref().map(|name| find(name, part)).transpose()).collect()
}

fn metadata(
    source: &ModelFiles,
    config: &Config,
    blueprint: &Blueprint,
    quant: Quant,
) -> Result<Vec<(String, Value)>> {
    let mut metadata = blueprint.metadata(quant);
    let tokenizer = Tokenizer::read(source)?;
    metadata.extend(tokenizer.metadata(config, blueprint.vocabulary)?);
    // llama.cpp goes by the model's name for that.
    if tokenizer.strips_like_phi3() {
        metadata.push(("general.name".into(), Value::Text("phi3".into())));
    }
    if config.flag(SYNTHETIC) {
        metadata.extend(synthetic_marks(config));
    }
    Ok(metadata)
}

/// The keys by which a synthetic model's config marks it, as GGUF metadata.
pub(super) fn synthetic_marks(config: &Config) -> Vec<(String, Value)> {
    let mut marks = vec![(SYNTHETIC.to_owned(), Value::Bool(true))];
    for key in CUT_KEYS {
        if let Ok(count) = config.size(key) {
            marks.push((key.to_owned(), Value::U32(count)));
        }
    }
    marks
}

impl ModelFiles {
    /// Without any weights. Safetensors' tokenizer goes through a GGUF that holds nothing else.
    pub(crate) fn vocabulary(&self) -> Result<Vocabulary> {
        let load = |shards: &[PathBuf]| {
            let model =
                native::Model::load(shards, &LoadSettings::cpu_only(), Allocation::VocabularyOnly)?;
            Vocabulary::of(model.into())
        };
        if self.format == Format::Gguf {
            return load(&self.weights);
        }
        let (config, file) = (self.config()?, files::temporary_in(&std::env::temp_dir())?);
        let metadata = metadata(self, &config, &Blueprint::of(&config)?, Quant::F16)?;
        Header::new(&metadata, &[])?.write(file.path(), |_, _| Ok(()))?;
        load(&[file.path().to_owned()])
    }
}

/// `quant` is F32, F16 or BF16.
pub(super) fn convert(
    source: &ModelFiles,
    quant: Quant,
    output: &Path,
    progress: Progress,
) -> Result<()> {
    let config = source.config()?;
    support::check(&config)?;
    let blueprint = Blueprint::of(&config)?;
    let places = locate(&blueprint, source)?;
    let metadata = metadata(source, &config, &blueprint, quant)?;
    let kind = quant.float_type().expect("conversion keeps floats");
    let tensors: Vec<_> = blueprint.parts.iter().map(|part| part.stored_as(kind)).collect();
    let header = Header::new(&metadata, &tensors)?;
    files::require_space(files::folder_of(output), header.file_size())?;

    let bar = progress.step("converting to GGUF".into(), Some(header.file_size()));
    header.write(output, |index, sink| {
        let (part, kind) = (&blueprint.parts[index], tensors[index].kind);
        let mut sink = bar.wrap_write(sink);
        match (&places[index], &part.role) {
            (Some((shard, tensor)), _) => {
                copy(&source.weights[*shard], tensor, part, kind, &mut sink)
            }
            (None, Role::Constant(values)) => sink.write_all(&kind.encode(values)),
            (None, _) => unreachable!("{} belongs to a family that we do not convert", part.name),
        }
    })
}

fn copy(
    path: &Path,
    tensor: &StoredTensor,
    part: &Part,
    kind: TensorType,
    sink: &mut impl Write,
) -> io::Result<()> {
    let count: u64 = part.shape.iter().product();
    let value_size = (tensor.bytes.end - tensor.bytes.start) / count;
    let chunk = part.interleave_heads.map_or(CHUNK, |heads| count / u64::from(heads));
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(tensor.bytes.start))?;
    let mut bytes = Vec::new();
    for done in (0..count).step_by(chunk as usize) {
        bytes.resize((chunk.min(count - done) * value_size) as usize, 0);
        file.read_exact(&mut bytes)?;
        let mut values: Vec<f32> = match tensor.kind.as_str() {
            "f16" => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&value| f16::from_le_bytes(value).to_f32())
                .collect(),
            "bf16" => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&value| bf16::from_le_bytes(value).to_f32())
                .collect(),
            _ => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        };
        if part.interleave_heads.is_some() {
            let row = if part.shape.len() > 1 { part.shape[0] as usize } else { 1 };
            let (first, second) = values.split_at(values.len() / 2);
            values = first
                .chunks(row)
                .zip(second.chunks(row))
                .flat_map(|(a, b)| a.iter().chain(b))
                .copied()
                .collect();
        }
        if part.offset != 0.0 {
            values.iter_mut().for_each(|value| *value += part.offset);
        }
        sink.write_all(&kind.encode(&values))?;
    }
    Ok(())
}
