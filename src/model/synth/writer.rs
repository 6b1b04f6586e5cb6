//! Writes a synthetic model, as a GGUF or as a folder of safetensors with a config and a tokenizer.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use indicatif::ProgressBar;
use serde_json::json;

use super::tokenizer;
use super::weights::RandomWeights;
use crate::error::{Error, IoContext, Result};
use crate::files::{self, Existing};
use crate::model::checkpoint::{CONFIG, SINGLE_FILE, TOKENIZER, TOKENIZER_CONFIG};
use crate::model::config::Config;
use crate::model::convert::vocabulary::Tokenizer;
use crate::model::layout::{CONVERTIBLE, Layout, Role, TensorSpec};
use crate::model::marks::{self, SYNTHETIC};
use crate::native::gguf::{Header, Value};
use crate::native::quantizer::{self, Quant};
use crate::native::tensor::{TensorInfo, TensorType};
use crate::progress::Progress;
use crate::units::Bytes;

/// A safetensors header is padded with spaces to a multiple of this, which aligns the data after it.
const SAFETENSORS_ALIGNMENT: usize = 8;

pub struct Writer {
    pub config: Config,
    pub layout: Layout,
    pub quant: Quant,
    pub seed: u64,
    pub progress: Progress,
}

/// The JSON header of a safetensors file, and the size of the tensors that follow it.
struct SafetensorsHeader {
    json: Vec<u8>,
    data_size: Bytes,
}

/// A matrix's type in a model of NVFP4 or MXFP4. The embedding table and the output head get Q8_0.
/// A matrix whose rows are not a whole number of blocks falls back to Q8_0, and then to F16.
fn type_in_fp4_model(matrix: &TensorSpec, fp4_type: TensorType) -> TensorType {
    let fits = |kind: TensorType| matrix.shape[0].is_multiple_of(kind.block_length());
    if matrix.role != Role::Embedding && fits(fp4_type) {
        fp4_type
    } else if fits(TensorType::Q8_0) {
        TensorType::Q8_0
    } else {
        TensorType::F16
    }
}

impl Writer {
    pub fn write_gguf(&self, path: &Path) -> Result<()> {
        let metadata = self.gguf_metadata(path)?;
        let infos = self.tensors_with_types()?;
        let header = Header::new(&metadata, &infos)?;
        let bar = self.check_space_and_show_bar(path, header.file_size())?;
        let mut weights = RandomWeights::new(self.seed, self.layout.shape.layers);
        header.write(path, |index, sink| {
            let tensor = &self.layout.tensors[index];
            weights.write_for_gguf(tensor, infos[index].kind, &mut bar.wrap_write(sink))
        })
    }

    fn gguf_metadata(&self, path: &Path) -> Result<Vec<(String, Value)>> {
        let mut metadata = self.layout.metadata(self.quant);
        let name = match marks::cut_in_config(&self.config) {
            Some(cut) => format!("synthetic (random weights, {cut})"),
            None => "synthetic (random weights)".to_owned(),
        };
        metadata.push(("general.name".into(), Value::Text(name)));
        metadata.extend(marks::as_gguf_metadata(&self.config));

        let vocab_size = self.layout.vocab_size;
        let tokenizer = Tokenizer {
            path: path.to_owned(),
            definition: serde_json::from_value(tokenizer::definition(vocab_size))
                .expect("our own tokenizer.json is valid"),
            settings: tokenizer::settings(),
        };
        metadata.extend(tokenizer.metadata(&self.config, vocab_size)?);
        Ok(metadata)
    }

    /// The layout's tensors, with the types that they would have in the real model of this quant.
    fn tensors_with_types(&self) -> Result<Vec<TensorInfo>> {
        if let Some(float_type) = self.quant.float_type() {
            return Ok(self.layout.tensor_infos(float_type));
        }
        let tensors = &self.layout.tensors;
        let mut infos = self.layout.tensor_infos(TensorType::F16);
        let matrices =
            Vec::from_iter((0..tensors.len()).filter(|&index| tensors[index].is_quantizable()));

        // llama.cpp's quantizer cannot make NVFP4, and uses MXFP4 only for experts.
        let fp4_type = match self.quant {
            Quant::NVFP4 => Some(TensorType::NVFP4),
            Quant::MXFP4 if self.layout.shape.experts == 0 => Some(TensorType::MXFP4),
            _ => None,
        };
        if let Some(fp4_type) = fp4_type {
            for index in matrices {
                infos[index].kind = type_in_fp4_model(&tensors[index], fp4_type);
            }
        } else {
            let unquantized = Vec::from_iter(matrices.iter().map(|&index| infos[index].clone()));
            let types = quantizer::choose_types(&self.layout.shape, self.quant, &unquantized)?;
            for (index, kind) in matrices.into_iter().zip(types) {
                infos[index].kind = kind;
            }
        }
        Ok(infos)
    }

    pub fn write_checkpoint(&self, folder: &Path) -> Result<()> {
        if !CONVERTIBLE.contains(&self.config.family()) {
            let problem = format!("safetensors can be made only for {}", CONVERTIBLE.join(", "));
            return Err(self.config.problem(problem));
        }
        let Some(float_type) = self.quant.float_type() else {
            return Err(Error::Usage("safetensors hold F32, F16 or BF16".into()));
        };
        let header = self.safetensors_header(float_type);
        let bar = self.check_space_and_show_bar(folder, header.data_size)?;

        let mut config = self.config.clone();
        // To `transformers`, plain "gemma3" means the multimodal model.
        if config.family() == "gemma3" {
            config.set("model_type", "gemma3_text");
        }
        for (name, content) in [
            (CONFIG, config.to_json()),
            (TOKENIZER, tokenizer::definition(self.layout.vocab_size)),
            (TOKENIZER_CONFIG, tokenizer::settings()),
        ] {
            files::write_json(&folder.join(name), &content, Existing::Keep)?;
        }
        let path = folder.join(SINGLE_FILE);
        self.write_safetensors(&path, &header.json, float_type, &bar).cannot("write", &path)
    }

    fn safetensors_header(&self, float_type: TensorType) -> SafetensorsHeader {
        // `transformers` expects the format "pt", which stands for PyTorch.
        let mut header = json!({ "__metadata__": { "format": "pt", SYNTHETIC: "true" } });
        let mut data_size = Bytes::ZERO;
        for tensor in &self.layout.tensors {
            let Some(name) = &tensor.checkpoint_name else { continue };
            let start = data_size;
            data_size += float_type.size_of(tensor.elements());
            // Safetensors list the dimensions in the reverse of ggml's order.
            let shape = Vec::from_iter(tensor.shape.iter().rev());
            header[name] = json!({
                "dtype": self.quant.to_string(),
                "shape": shape,
                "data_offsets": [start, data_size],
            });
        }
        let mut json = header.to_string().into_bytes();
        json.resize(json.len().next_multiple_of(SAFETENSORS_ALIGNMENT), b' ');
        SafetensorsHeader { json, data_size }
    }

    fn write_safetensors(
        &self,
        path: &Path,
        header: &[u8],
        float_type: TensorType,
        bar: &ProgressBar,
    ) -> io::Result<()> {
        let mut file = bar.wrap_write(BufWriter::new(File::create(path)?));
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(header)?;
        let mut weights = RandomWeights::new(self.seed, self.layout.shape.layers);
        for tensor in &self.layout.tensors {
            if tensor.checkpoint_name.is_some() {
                weights.write_for_checkpoint(tensor, float_type, &mut file)?;
            }
        }
        file.flush()
    }

    fn check_space_and_show_bar(&self, path: &Path, size: Bytes) -> Result<ProgressBar> {
        files::require_space(files::folder_of(path), size)?;
        Ok(self.progress.step(format!("writing {size} of random weights"), Some(size)))
    }
}
