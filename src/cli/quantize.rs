use std::path::PathBuf;

use anyhow::Result;

use super::Outcome;
use super::models::{Force, ModelFlags};
use super::output::{Style, say};
use crate::files;
use crate::model::{self, Quant, QuantizeOptions, Recipe};
use crate::record::EngineKind;
use crate::report::notes;
use crate::system::default_threads;

/// Make a GGUF of another type, from a GGUF or safetensors
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno quantize -hf HuggingFaceTB/SmolLM2-135M-Instruct --quant Q8_0 --out smol-q8.gguf
  llm-dyno quantize -m f16.gguf --quant IQ2_M --imatrix imatrix.gguf --out iq2.gguf")]
pub struct Quantize {
    /// Any of llama.cpp's types, such as F16, Q8_0, Q4_K_M or IQ4_XS
    #[arg(long)]
    quant: Quant,
    /// The GGUF to write. Its manifest goes beside it
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// An importance matrix from llama-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Give every matrix the main type, without the usual mix
    #[arg(long)]
    pure: bool,
    /// Accept a source that is quantized already, which costs quality
    #[arg(long)]
    allow_requantize: bool,
    /// The ggml type of the output head
    #[arg(long, value_name = "TYPE")]
    output_tensor_type: Option<String>,
    /// The ggml type of the embedding table
    #[arg(long, value_name = "TYPE")]
    token_embedding_type: Option<String>,
    /// Threads. The result does not depend on them
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=512))]
    threads: Option<u32>,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    models: ModelFlags,
}

impl Quantize {
    pub fn run(self) -> Result<Outcome> {
        let Self {
            quant,
            pure,
            allow_requantize,
            output_tensor_type,
            token_embedding_type,
            imatrix,
            ..
        } = self;
        let options = QuantizeOptions {
            quant,
            pure,
            allow_requantize,
            output_tensor_type,
            token_embedding_type,
        };
        let recipe =
            Recipe { options, imatrix, threads: self.threads.unwrap_or_else(default_threads) };
        let store = self.models.hub.store();
        let source = store.get_for(&self.models.one_source()?, &[EngineKind::Llama])?;
        let made =
            model::quantize(&source.files, &recipe, &self.force.output(self.out), store.progress)?;
        self.style.print_made(&made)?;
        if let Some(cut) = source.info.facts.cut {
            say("note", notes::about_cut(&files::name_of(&made.path), cut));
        }
        Ok(Outcome::Fine)
    }
}
