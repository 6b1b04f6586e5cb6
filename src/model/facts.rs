//! Reads the facts that a record keeps about a model, such as its architecture, quant and size.

use std::collections::BTreeMap;
use std::path::Path;

use super::checkpoint::OUTPUT_HEAD;
use super::headers::{self, StoredTensor};
use super::local::ModelFiles;
use super::marks::{self, SYNTHETIC};
use crate::error::{Error, Result};
use crate::files;
use crate::native::gguf::Header;
use crate::native::quantizer::Quant;
use crate::record::{Format, ModelFacts};
use crate::units::{Bytes, Tokens};

/// Sums over all tensors of a model.
struct Totals {
    parameters: u64,
    bytes_by_type: BTreeMap<String, Bytes>,
    /// The type with the most bytes, spelled like a quant.
    main_type: String,
}

impl Totals {
    fn of(tensors: &[StoredTensor], path: &Path) -> Result<Self> {
        let mut parameters = 0;
        let mut bytes_by_type = BTreeMap::<String, Bytes>::new();
        for tensor in tensors {
            parameters += tensor.shape.iter().product::<u64>();
            let size = Bytes(tensor.bytes.end - tensor.bytes.start);
            *bytes_by_type.entry(tensor.kind.clone()).or_default() += size;
        }
        let Some((main_type, _)) = bytes_by_type.iter().max_by_key(|(_, bytes)| **bytes) else {
            return Err(Error::bad_file(path, "the file holds no tensors"));
        };
        Ok(Self { parameters, main_type: main_type.to_uppercase(), bytes_by_type })
    }
}

/// Fails unless a GGUF's header agrees that it is shard `index` of `count`, counting from 0.
/// Shards are found by their names, so a renamed one would otherwise pass for a whole model.
fn check_shard_number(path: &Path, header: &Header, index: usize, count: usize) -> Result<()> {
    let stored_index = header.number("split.no").unwrap_or(0);
    let stored_count = header.number("split.count").unwrap_or(1).max(1);
    if stored_index == index as u64 && stored_count == count as u64 {
        return Ok(());
    }
    let shard = format!("{:05}-of-{stored_count:05}", stored_index + 1);
    let problem = format!("this is shard {shard}, so its name must end in -{shard}.gguf");
    Err(Error::bad_file(path, problem))
}

fn check_not_truncated(path: &Path, tensors: &[StoredTensor]) -> Result<()> {
    let needed = tensors.iter().map(|tensor| tensor.bytes.end).max().unwrap_or(0);
    let Bytes(size) = files::size(path)?;
    if size < needed {
        let problem = format!("the file is truncated: it has {size} of {needed} bytes");
        return Err(Error::bad_file(path, problem));
    }
    Ok(())
}

impl ModelFiles {
    /// Reads the headers, and checks that no file is truncated.
    pub fn facts(&self) -> Result<ModelFacts> {
        match self.format {
            Format::Gguf => self.gguf_facts(),
            Format::Safetensors => self.safetensors_facts(),
        }
    }

    pub(super) fn gguf_headers(&self) -> Result<Vec<Header>> {
        self.weights.iter().map(|path| Header::read(path)).collect()
    }

    fn gguf_facts(&self) -> Result<ModelFacts> {
        let shard_headers = self.gguf_headers()?;
        let mut tensors = Vec::new();
        for (index, header) in shard_headers.iter().enumerate() {
            let path = &self.weights[index];
            check_shard_number(path, header, index, shard_headers.len())?;
            let in_shard = headers::tensors_in_gguf(header);
            check_not_truncated(path, &in_shard)?;
            tensors.extend(in_shard);
        }

        // Only the first shard has the model's metadata.
        let header = &shard_headers[0];
        let Some(architecture) = header.text("general.architecture") else {
            return Err(Error::bad_file(self.path(), "the file names no architecture"));
        };
        let totals = Totals::of(&tensors, self.path())?;
        let quant = match header.number("general.file_type").and_then(Quant::of_file_type) {
            Some(quant) => String::from(quant),
            None => totals.main_type,
        };
        let context = header.number(&format!("{architecture}.context_length"));
        let experts = header.number(&format!("{architecture}.expert_count")).unwrap_or(0);
        Ok(ModelFacts {
            format: self.format,
            architecture,
            quant,
            n_params: totals.parameters,
            tensor_types: totals.bytes_by_type,
            trained_context: context.and_then(|length| length.try_into().ok()).map(Tokens),
            has_experts: experts > 1,
            synthetic: header.number(SYNTHETIC) == Some(1),
            cut: marks::cut_in_gguf(header),
        })
    }

    fn safetensors_facts(&self) -> Result<ModelFacts> {
        let mut by_name = self.language_model_tensors()?;
        let config = self.config()?;
        // With tied embeddings, the embedding table serves as the output head. Some checkpoints
        // store a copy of it as the head anyway, which no engine reads.
        if config.flag("tie_word_embeddings") {
            by_name.remove(OUTPUT_HEAD);
        }
        let tensors = Vec::from_iter(by_name.into_values().map(|tensor| tensor.stored));
        let totals = Totals::of(&tensors, self.path())?;
        Ok(ModelFacts {
            format: self.format,
            architecture: config.family().to_owned(),
            quant: totals.main_type,
            n_params: totals.parameters,
            tensor_types: totals.bytes_by_type,
            trained_context: config.size("max_position_embeddings").ok().map(Tokens),
            has_experts: config.get("num_experts_per_tok").is_some(),
            synthetic: config.flag(SYNTHETIC),
            cut: marks::cut_in_config(&config),
        })
    }
}
