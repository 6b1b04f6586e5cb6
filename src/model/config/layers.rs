//! The kind of each of a model's layers, which a config either lists or implies by its family.

use serde_json::Value;

use super::values::Config;
use crate::error::{Error, Result};

/// llama.cpp's `LLAMA_MAX_LAYERS`.
const MAX_LAYERS: u32 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerKind {
    FullAttention,
    /// Attention over a window of the latest tokens.
    SlidingAttention,
    /// Mamba or linear attention, which keep a state of fixed size in place of a KV cache.
    Recurrent,
    /// A feed-forward block alone. Only Nemotron-H counts these as layers.
    FeedForward,
    /// A mixture of experts alone, also only in Nemotron-H.
    Experts,
}

impl LayerKind {
    /// The single characters are those of Nemotron-H's `hybrid_override_pattern`.
    fn from_name(name: &str) -> Option<Self> {
        match name {
            "full_attention" | "attention" | "*" => Some(Self::FullAttention),
            "sliding_attention" => Some(Self::SlidingAttention),
            "linear_attention" | "mamba" | "M" => Some(Self::Recurrent),
            "mlp" | "-" => Some(Self::FeedForward),
            "moe" | "E" => Some(Self::Experts),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::FullAttention => "full_attention",
            Self::SlidingAttention => "sliding_attention",
            Self::Recurrent => "linear_attention",
            Self::FeedForward => "mlp",
            Self::Experts => "moe",
        }
    }
}

impl Config {
    /// The kind of each layer, from the first to the last.
    pub fn layer_kinds(&self) -> Result<Vec<LayerKind>> {
        let names = match self.listed_layer_names() {
            Some(names) => names,
            None => self.implied_layer_names()?,
        };
        let listed = names.len();
        let count = self.optional_size("num_hidden_layers")?.unwrap_or(listed as u32);
        if !(1..=MAX_LAYERS).contains(&count) || count as usize != listed {
            return Err(self.problem(format!(
                "{count} layers, {listed} of them listed; both must agree, from 1 to {MAX_LAYERS}"
            )));
        }
        let mut kinds = Vec::new();
        for name in names {
            match LayerKind::from_name(&name) {
                Some(kind) => kinds.push(kind),
                None => return Err(self.problem(format!("unknown layer kind {name:?}"))),
            }
        }
        Ok(kinds)
    }

    /// The name of each layer's kind, if the config has them as a list or as a string of letters.
    fn listed_layer_names(&self) -> Option<Vec<String>> {
        if let Some(Value::Array(list)) = self.get("layer_types").or(self.get("layers_block_type"))
        {
            let names = list.iter().map(|name| name.as_str().unwrap_or_default().to_owned());
            return Some(names.collect());
        }
        let pattern = self.get("hybrid_override_pattern")?.as_str()?;
        Some(pattern.chars().map(String::from).collect())
    }

    /// The name of each layer's kind in a config that lists none. The family then decides how often
    /// a layer has full attention, and of which kind the layers in between are.
    fn implied_layer_names(&self) -> Result<Vec<String>> {
        let period = match self.family() {
            "gemma3" => self.optional_size("sliding_window_pattern")?.unwrap_or(6),
            "gpt_oss" => 2,
            "qwen3_5" => self.optional_size("full_attention_interval")?.unwrap_or(4),
            "nemotron_h" => return Err(self.missing_key("hybrid_override_pattern")),
            _ => 1,
        };
        let in_between = match self.family() {
            "qwen3_5" => LayerKind::Recurrent,
            _ => LayerKind::SlidingAttention,
        };
        // One layer too many is enough for the caller to refuse the config.
        let count = self.size("num_hidden_layers")?.min(MAX_LAYERS + 1);
        let mut names = Vec::new();
        for number in 1..=count {
            let kind = if number % period == 0 { LayerKind::FullAttention } else { in_between };
            names.push(kind.name().to_owned());
        }
        Ok(names)
    }

    /// The N for which every Nth layer has full attention. The engines take this one number in place
    /// of a list, so an irregular pattern is an error.
    pub fn period(&self) -> Result<u32> {
        let kinds = self.layer_kinds()?;
        let first_full = kinds.iter().position(|kind| *kind == LayerKind::FullAttention);
        let period = first_full.unwrap_or(kinds.len()) + 1;
        for (index, kind) in kinds.iter().enumerate() {
            let should_be_full = (index + 1) % period == 0;
            if (*kind == LayerKind::FullAttention) != should_be_full {
                return Err(self.problem("full attention layers must come at even steps"));
            }
        }
        Ok(period as u32)
    }

    /// Shortens the model to its first `count` layers, while keeping at least one layer of each kind.
    /// If a kind occurs only later, a layer of that kind is appended, and to make room the last layer
    /// whose kind occurs twice is removed.
    pub fn keep_layers(&mut self, count: u32) -> Result<()> {
        let all = self.layer_kinds()?;
        if count == 0 || count as usize > all.len() {
            let problem = format!("--layers must be from 1 to this model's {}", all.len());
            return Err(Error::Usage(problem));
        }
        let mut kept = all[..count as usize].to_vec();
        for kind in all {
            if kept.contains(&kind) {
                continue;
            }
            let repeats_a_kind = |&layer: &usize| kept[..layer].contains(&kept[layer]);
            let Some(spare_layer) = (0..kept.len()).rfind(repeats_a_kind) else {
                let problem = format!("{count} layers cannot hold every kind that this model has");
                return Err(Error::Usage(problem));
            };
            kept.remove(spare_layer);
            kept.push(kind);
        }
        self.set("num_hidden_layers", count);
        self.set("layer_types", Vec::from_iter(kept.iter().map(|kind| kind.name())));
        Ok(())
    }
}
