//! Checks that candle would compute the same model from a GGUF as llama.cpp does.
//!
//! candle's models read the keys and tensors that they know, and silently ignore the rest.
//! So a file is refused unless every one of its keys and tensors is accounted for here.

use std::collections::BTreeSet;

use candle_core::quantized::gguf_file::{Content, Value};
use candle_core::{Result, bail};

use super::attention_shape::AttentionShape;
use crate::units::Tokens;

/// Each of candle's models reads these keys.
const APPLIED_KEYS: [&str; 7] = [
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.layer_norm_rms_epsilon",
];

/// These keys change nothing in the logits that llama.cpp gives for these architectures.
const HARMLESS_KEYS: [&str; 7] = [
    "vocab_size",
    "pooling_type",
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.sliding_window",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
];

/// This RoPE frequency base applies if a GGUF names none. candle's phi3 always uses it.
const DEFAULT_ROPE_BASE: f64 = 10_000.0;

/// This optional tensor holds a divisor for each RoPE frequency, as in Llama 3.1.
pub const ROPE_FREQS: &str = "rope_freqs.weight";
pub const EMBEDDING: &str = "token_embd.weight";
pub const OUTPUT_HEAD: &str = "output.weight";

/// The sizes of a model that candle can run.
#[derive(Clone, Copy)]
pub struct Shape {
    pub layers: u32,
    /// The number of tokens in the vocabulary.
    pub vocabulary: u32,
    pub attention: AttentionShape,
    /// The sliding window that the GGUF names. Both engines ignore it for these architectures.
    pub window: Option<Tokens>,
}

/// Reads a GGUF's metadata keys by their short names: `block_count` for `llama.block_count`.
pub struct Keys<'a> {
    /// The GGUF's header, as candle parses it.
    pub content: &'a Content,
    pub architecture: &'a str,
}

impl Keys<'_> {
    fn get(&self, key: &str) -> Option<&Value> {
        self.content.metadata.get(&format!("{}.{key}", self.architecture))
    }

    fn number(&self, key: &str) -> Result<Option<f64>> {
        match self.get(key) {
            None => Ok(None),
            Some(Value::U32(number)) => Ok(Some(f64::from(*number))),
            Some(Value::F32(number)) => Ok(Some(f64::from(*number))),
            Some(Value::Bool(is_set)) => Ok(Some(f64::from(*is_set))),
            Some(_) => bail!("{}.{key} is not a single u32, f32 or bool", self.architecture),
        }
    }

    /// Reads a key that must be present and above 0.
    pub fn size(&self, key: &str) -> Result<u32> {
        match self.get(key) {
            Some(Value::U32(size)) if *size > 0 => Ok(*size),
            _ => bail!("{}.{key} must be a single u32 above 0", self.architecture),
        }
    }

    /// Returns the width that candle gives an attention head. Only its qwen3 reads that from a key.
    pub fn head_width(&self) -> Result<u32> {
        if self.architecture == "qwen3" {
            return self.size("attention.key_length");
        }
        Ok(self.size("embedding_length")? / self.size("attention.head_count")?)
    }

    pub fn rope_base(&self) -> Result<f64> {
        match self.get("rope.freq_base") {
            None => Ok(DEFAULT_ROPE_BASE),
            Some(Value::F32(base)) => Ok(f64::from(*base)),
            Some(_) => bail!("{}.rope.freq_base is not an f32", self.architecture),
        }
    }

    fn rope_scaling_type(&self) -> Result<&str> {
        match self.get("rope.scaling.type") {
            None => Ok("linear"),
            Some(kind) => Ok(kind.to_string()?),
        }
    }

    /// Returns the key from which llama.cpp takes the RoPE scaling factor. Older files call that key
    /// `rope.scale_linear`.
    fn rope_factor_key(&self) -> &'static str {
        match self.get("rope.scaling.factor") {
            Some(_) => "rope.scaling.factor",
            None => "rope.scale_linear",
        }
    }

    /// Returns the factor by which RoPE scaling stretches the context, which is 1 without scaling.
    /// llama.cpp takes a stored factor of 0 to mean no scaling.
    pub fn rope_factor(&self) -> Result<f64> {
        match self.number(self.rope_factor_key())? {
            Some(factor) if factor != 0.0 && self.rope_scaling_type()? != "none" => Ok(factor),
            _ => Ok(1.0),
        }
    }

    /// Fails if the key is present with another value than `assumed`, which candle's model always uses.
    fn require(&self, key: &str, assumed: f64) -> Result<()> {
        let architecture = self.architecture;
        match self.number(key)? {
            Some(found) if found != assumed => bail!(
                "{architecture}.{key} is {found}, and candle's {architecture} always takes {assumed}"
            ),
            _ => Ok(()),
        }
    }

    /// The only scaling that we can apply is the linear kind in llama, which `rope.rs` adds.
    fn check_rope_scaling(&self) -> Result<()> {
        let architecture = self.architecture;
        let kind = self.rope_scaling_type()?;
        if self.rope_factor()? == 1.0 || (architecture == "llama" && kind == "linear") {
            return Ok(());
        }
        let key = if kind == "linear" { self.rope_factor_key() } else { "rope.scaling.type" };
        bail!("candle's {architecture} has no {kind} rope scaling ({architecture}.{key})")
    }

    /// Fails if the key's value would make llama.cpp compute something that candle does not.
    fn check(&self, key: &str) -> Result<()> {
        let architecture = self.architecture;
        match key {
            _ if APPLIED_KEYS.contains(&key) || HARMLESS_KEYS.contains(&key) => Ok(()),
            "attention.key_length" | "attention.value_length" | "rope.dimension_count" => {
                self.require(key, self.head_width()?.into())
            }
            "rope.freq_base" if architecture == "phi3" => self.require(key, DEFAULT_ROPE_BASE),
            // The other models apply any base, so it need only have the right type.
            "rope.freq_base" => self.rope_base().map(|_base| ()),
            "rope.scaling.type" | "rope.scaling.factor" | "rope.scale_linear" => {
                self.check_rope_scaling()
            }
            "rope.scaling.attn_factor" | "attention.causal" => self.require(key, 1.0),
            "expert_count" | "expert_used_count" | "nextn_predict_layers" => self.require(key, 0.0),
            _ => bail!("candle's {architecture} would ignore the key {architecture}.{key}"),
        }
    }
}

/// Returns the tensors that candle's model reads in each layer, without their prefix `blk.N.`.
fn layer_tensors(architecture: &str) -> Vec<&'static str> {
    let mut names = vec![
        "attn_norm.weight",
        "attn_output.weight",
        "ffn_norm.weight",
        "ffn_up.weight",
        "ffn_down.weight",
    ];
    if architecture == "phi3" {
        names.push("attn_qkv.weight");
    } else {
        names.extend(["attn_q.weight", "attn_k.weight", "attn_v.weight", "ffn_gate.weight"]);
    }
    match architecture {
        "qwen2" => names.extend(["attn_q.bias", "attn_k.bias", "attn_v.bias"]),
        "qwen3" => names.extend(["attn_q_norm.weight", "attn_k_norm.weight"]),
        _ => {}
    }
    names
}

/// Fails if the GGUF lacks a tensor that candle reads, or has one that candle would not read.
fn check_tensors(content: &Content, architecture: &str, layers: u32) -> Result<()> {
    let mut unread: BTreeSet<&str> = content.tensor_infos.keys().map(String::as_str).collect();
    // These two are optional. A model without an output head uses its embedding table for that.
    unread.remove(OUTPUT_HEAD);
    if architecture == "llama" {
        unread.remove(ROPE_FREQS);
    }
    let mut read = |name: &str| {
        if !unread.remove(name) {
            bail!("candle's {architecture} needs the tensor {name}");
        }
        Ok(())
    };
    read(EMBEDDING)?;
    read("output_norm.weight")?;
    for layer in 0..layers {
        for name in layer_tensors(architecture) {
            read(&format!("blk.{layer}.{name}"))?;
        }
    }
    match unread.first() {
        Some(name) => bail!("candle's {architecture} would ignore the tensor {name}"),
        None => Ok(()),
    }
}

/// Returns the model's sizes, or fails with the name of the first tensor or key that candle would
/// not follow.
pub fn inspect(content: &Content, architecture: &str) -> Result<Shape> {
    let keys = Keys { content, architecture };
    let layers = keys.size("block_count")?;
    check_tensors(content, architecture, layers)?;

    // Keys under any other prefix describe the tokenizer or the file, and not the computation.
    let prefix = format!("{architecture}.");
    let own_keys: BTreeSet<&str> =
        content.metadata.keys().filter_map(|key| key.strip_prefix(&prefix)).collect();
    for key in own_keys {
        keys.check(key)?;
    }

    let (vocabulary, _) = content.tensor_infos[EMBEDDING].shape.dims2()?;
    let window = keys.size("attention.sliding_window").ok().map(Tokens);
    let attention = AttentionShape {
        heads: keys.size("attention.head_count")?,
        kv_heads: keys.size("attention.head_count_kv")?,
        head_width: keys.head_width()?,
        full_layers: layers,
    };
    Ok(Shape { layers, vocabulary: vocabulary as u32, attention, window })
}
