//! Checks that candle computes the model that a GGUF describes, which is what llama.cpp computes.
//!
//! candle's models read the keys and tensors that they know, and pass over the rest in silence.
//! So each one must be listed here, or the file is refused.

use std::collections::BTreeSet;

use candle_core::quantized::gguf_file::{Content, Value};
use candle_core::{Result, bail};

use super::attention_shape::AttentionShape;
use crate::units::Tokens;

/// Keys that each of candle's models reads.
const APPLIED_KEYS: [&str; 7] = [
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.layer_norm_rms_epsilon",
];

/// Keys that change nothing in the logits that llama.cpp gives for these architectures.
const INERT_KEYS: [&str; 7] = [
    "vocab_size",
    "pooling_type",
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.sliding_window",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
];

/// Where a GGUF names none, and always in candle's phi3.
const DEFAULT_ROPE_BASE: f64 = 10_000.0;

pub const ROPE_FREQS: &str = "rope_freqs.weight";
pub const EMBEDDING: &str = "token_embd.weight";
pub const HEAD: &str = "output.weight";

/// The sizes of a model that candle can run.
#[derive(Clone, Copy)]
pub struct Shape {
    pub layers: u32,
    pub vocabulary: u32,
    pub attention: AttentionShape,
    /// llama.cpp ignores it in these architectures, and so does candle.
    pub window: Option<Tokens>,
}

/// The keys of one architecture, named without its prefix.
pub struct Keys<'a> {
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

    pub fn size(&self, key: &str) -> Result<u32> {
        match self.get(key) {
            Some(Value::U32(size)) if *size > 0 => Ok(*size),
            _ => bail!("{}.{key} must be a single u32 above 0", self.architecture),
        }
    }

    /// The width of an attention head in candle's model. Only its qwen3 reads that from a key.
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

    /// The key that llama.cpp takes the factor from. The second is its older name.
    fn rope_factor_key(&self) -> &'static str {
        match self.get("rope.scaling.factor") {
            Some(_) => "rope.scaling.factor",
            None => "rope.scale_linear",
        }
    }

    /// By how much positions are stretched. To llama.cpp, a factor of 0 means none.
    pub fn rope_factor(&self) -> Result<f64> {
        match self.number(self.rope_factor_key())? {
            Some(factor) if factor != 0.0 && self.rope_scaling_type()? != "none" => Ok(factor),
            _ => Ok(1.0),
        }
    }

    /// The key may be absent, or have the one value that candle's model computes with.
    fn require(&self, key: &str, computed: f64) -> Result<()> {
        let architecture = self.architecture;
        match self.number(key)? {
            Some(found) if found != computed => bail!(
                "{architecture}.{key} is {found}, and candle's {architecture} always takes {computed}"
            ),
            _ => Ok(()),
        }
    }

    fn check_rope_scaling(&self) -> Result<()> {
        let (architecture, kind) = (self.architecture, self.rope_scaling_type()?);
        if self.rope_factor()? == 1.0 || (architecture == "llama" && kind == "linear") {
            return Ok(());
        }
        let key = if kind == "linear" { self.rope_factor_key() } else { "rope.scaling.type" };
        bail!("candle's {architecture} has no {kind} rope scaling ({architecture}.{key})")
    }

    fn check(&self, key: &str) -> Result<()> {
        let architecture = self.architecture;
        match key {
            _ if APPLIED_KEYS.contains(&key) || INERT_KEYS.contains(&key) => Ok(()),
            "attention.key_length" | "attention.value_length" | "rope.dimension_count" => {
                self.require(key, self.head_width()?.into())
            }
            "rope.freq_base" if architecture == "phi3" => self.require(key, DEFAULT_ROPE_BASE),
            "rope.freq_base" => self.rope_base().map(drop),
            "rope.scaling.type" | "rope.scaling.factor" | "rope.scale_linear" => {
                self.check_rope_scaling()
            }
            "rope.scaling.attn_factor" | "attention.causal" => self.require(key, 1.0),
            "expert_count" | "expert_used_count" | "nextn_predict_layers" => self.require(key, 0.0),
            _ => bail!("candle's {architecture} would ignore the key {architecture}.{key}"),
        }
    }
}

/// The tensors that candle's model reads in each layer, after `blk.N.`.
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

fn check_tensors(content: &Content, architecture: &str, layers: u32) -> Result<()> {
    let mut unread: BTreeSet<&str> = content.tensor_infos.keys().map(String::as_str).collect();
    // Without a head of its own, a model uses its embedding.
    unread.remove(HEAD);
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

/// Fails with the name of the first tensor or key that candle would not follow.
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
