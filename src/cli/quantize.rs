//! `llm-dyno quantize`, which does the work of llama-quantize and also reads safetensors.

use std::path::PathBuf;

use anyhow::Result;

use super::models::{ForceFlag, ModelFlags};
use super::outcome::Outcome;
use super::output::{OutputFlag, say};
use crate::files;
use crate::model::{self, Quant, QuantizeOptions, Recipe};
use crate::record::EngineKind;
use crate::report::notes;
use crate::system::default_threads;

/// Quantize or convert a GGUF or safetensors model to a new GGUF
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno quantize -hf HuggingFaceTB/SmolLM2-135M-Instruct --quant Q8_0 --out smol-q8.gguf
  llm-dyno quantize -m f16.gguf --quant IQ2_M --imatrix imatrix.gguf --out iq2.gguf")]
pub struct Quantize {
    /// The type to quantize to: any of llama.cpp's, such as F16, Q8_0, Q4_K_M or IQ4_XS
    #[arg(long)]
    quant: Quant,
    /// The GGUF to write. A manifest with its hash is written beside it
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// An importance matrix from llama-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Quantize every matrix to the --quant type, instead of llama.cpp's usual mix of types
    #[arg(long)]
    pure: bool,
    /// Accept a model that is already quantized, at a cost in quality
    #[arg(long)]
    allow_requantize: bool,
    /// Use this ggml type for the output tensor
    #[arg(long, value_name = "TYPE")]
    output_tensor_type: Option<String>,
    /// Use this ggml type for the token embeddings
    #[arg(long, value_name = "TYPE")]
    token_embedding_type: Option<String>,
    /// The number of CPU threads. The output is the same with any number
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=512))]
    threads: Option<u32>,
    #[command(flatten)]
    force: ForceFlag,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    models: ModelFlags,
}

impl Quantize {
    pub fn run(self) -> Result<Outcome> {
        let options = QuantizeOptions {
            quant: self.quant,
            pure: self.pure,
            allow_requantize: self.allow_requantize,
            output_tensor_type: self.output_tensor_type,
            token_embedding_type: self.token_embedding_type,
        };
        let threads = self.threads.unwrap_or_else(default_threads);
        let recipe = Recipe { options, imatrix: self.imatrix, threads };
        let store = self.models.hub.store();
        let source = store.get_for(&self.models.one_source()?, &[EngineKind::Llama])?;
        let made =
            model::quantize(&source.files, &recipe, &self.force.output(self.out), store.progress)?;
        self.output.print_made(&made)?;
        // A model made with `synth --layers` lacks some layers, and so does its quantized copy.
        if let Some(cut) = source.info.facts.cut {
            say("note", notes::about_cut(&files::name_of(&made.path), cut));
        }
        Ok(Outcome::Fine)
    }
}
