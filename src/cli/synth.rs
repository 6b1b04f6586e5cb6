//! `llm-dyno synth`, which writes a synthetic model: a real architecture with random weights.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::models::{ForceFlag, HubFlags};
use super::outcome::Outcome;
use super::output::{OutputFlag, say};
use crate::files;
use crate::model::manifest::Lineage;
use crate::model::{self, Quant, Synthetic};
use crate::record::Format;
use crate::report::notes;

/// Make a model with random weights, to time it without downloading the real one
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno synth config.json --quant Q4_K_M --out synthetic.gguf
  llm-dyno synth HuggingFaceTB/SmolLM2-360M-Instruct --layers 4 --format safetensors --out synthetic")]
pub struct Synth {
    /// The model to imitate: a Hugging Face config.json, the folder that holds it, or OWNER/REPO on
    /// Hugging Face
    config: String,
    /// The type of the weights: any of llama.cpp's, or MXFP4 or NVFP4 [default: Q4_K_M; BF16 for
    /// safetensors]
    #[arg(long)]
    quant: Option<Quant>,
    /// The GGUF or folder to write. A manifest with its hash is written beside it
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// The format to write: gguf, or safetensors for a folder that candle loads
    #[arg(long, default_value = "gguf")]
    format: Format,
    /// Keep only this many layers, with at least one of each kind. Rates and memory then differ
    /// from the full model's
    #[arg(long, value_name = "N")]
    layers: Option<u32>,
    /// The random seed. The same seed gives the same weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    force: ForceFlag,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    hub: HubFlags,
}

impl Synth {
    pub fn run(self) -> Result<Outcome> {
        let Self { format, layers, seed, .. } = self;
        let names_one_file =
            self.out.extension().is_some_and(|extension| extension == "safetensors");
        ensure!(
            !names_one_file,
            "safetensors need a folder for their config too: --format safetensors --out FOLDER"
        );
        let default_quant = if format == Format::Gguf { Quant::Q4_K_M } else { Quant::BF16 };
        let quant = self.quant.unwrap_or(default_quant);
        let store = self.hub.store();
        let request =
            Synthetic { config: store.config(&self.config)?, quant, format, layers, seed };
        let made = model::synthesize(&request, &self.force.output(self.out), store.progress)?;
        self.output.print_made(&made)?;
        // The model is "cut" if `--layers` left out some of its layers.
        if let Some(Lineage::Synth { cut: Some(cut), .. }) = made.manifest.lineage {
            say("note", notes::about_cut(&files::name_of(&made.path), cut));
        }
        Ok(Outcome::Fine)
    }
}
