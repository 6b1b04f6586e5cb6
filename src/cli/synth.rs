use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Outcome;
use super::models::{Force, HubFlags};
use super::output::{Style, say};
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
    /// A Hugging Face config.json, its folder, or OWNER/REPO on the hub
    config: String,
    /// Any of llama.cpp's types, MXFP4 or NVFP4 [default: Q4_K_M; BF16 for safetensors]
    #[arg(long)]
    quant: Option<Quant>,
    /// The GGUF or folder to write. Its manifest goes beside it
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// gguf, or safetensors for a folder that candle loads
    #[arg(long, default_value = "gguf")]
    format: Format,
    /// Keep only this many layers, with one of each kind at least. Results are then not the real model's
    #[arg(long, value_name = "N")]
    layers: Option<u32>,
    /// The same seed gives the same weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    style: Style,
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
        let quant =
            self.quant.unwrap_or(if format == Format::Gguf { Quant::Q4_K_M } else { Quant::BF16 });
        let store = self.hub.store();
        let request =
            Synthetic { config: store.config(&self.config)?, quant, format, layers, seed };
        let made = model::synthesize(&request, &self.force.output(self.out), store.progress)?;
        self.style.print_made(&made)?;
        if let Some(Lineage::Synth { cut: Some(cut), .. }) = made.manifest.lineage {
            say("note", notes::about_cut(&files::name_of(&made.path), cut));
        }
        Ok(Outcome::Fine)
    }
}
