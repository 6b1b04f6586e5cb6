//! Refuses settings that an engine would silently ignore, since it would then run another model.
//!
//! Throughout, `implementation` names the engine's code for the error message, as in "candle's llama".

use serde_json::Value;

use super::values::{Config, rope_type};
use crate::error::Result;

impl Config {
    /// Fails if the config gives `key` another value than the one that is built into the engine.
    pub fn require(
        &self,
        key: &str,
        built_in: impl Into<Value>,
        implementation: &str,
    ) -> Result<()> {
        let found = self.get(key).unwrap_or(&Value::Null);
        self.require_value(key, found, built_in.into(), implementation)
    }

    /// As [`Self::require`], for a nested value that the caller has looked up. A null counts as absent.
    pub fn require_value(
        &self,
        key: &str,
        found: &Value,
        built_in: Value,
        implementation: &str,
    ) -> Result<()> {
        // serde_json's `==` would tell 1 from 1.0.
        let is_same_number = found.is_number() && found.as_f64() == built_in.as_f64();
        if found.is_null() || *found == built_in || is_same_number {
            return Ok(());
        }
        Err(self.problem(format!("{key} is {found}, and {implementation} always takes {built_in}")))
    }

    /// Fails unless the activation function is the family's usual one: GELU for Gemma 3, else SiLU.
    pub fn require_usual_activation(&self, implementation: &str) -> Result<()> {
        if self.family() == "gemma3" {
            return self.require("hidden_activation", "gelu_pytorch_tanh", implementation);
        }
        // Swish is another name for SiLU.
        if self.get("hidden_act").is_some_and(|name| name == "swish") {
            return Ok(());
        }
        self.require("hidden_act", "silu", implementation)
    }

    /// Refuses the variants of attention that neither engine has in the families that we convert.
    pub fn require_plain_attention(&self, implementation: &str) -> Result<()> {
        self.require("is_causal", true, implementation)?;
        self.require("use_bidirectional_attention", false, implementation)?;
        self.require("attn_logit_softcapping", Value::Null, implementation)?;
        if self.family() != "phi3" {
            self.require("partial_rotary_factor", 1, implementation)?;
        }
        if let Some(rope) = self.get("rope_parameters")
            && rope_type(&rope["sliding_attention"]) != "default"
        {
            let problem =
                format!("{implementation} cannot scale rope_parameters.sliding_attention");
            return Err(self.problem(problem));
        }
        Ok(())
    }

    /// Refuses a checkpoint that was quantized for `transformers`, as with GPTQ or AWQ.
    pub fn require_unquantized(&self) -> Result<()> {
        if self.get("quantization_config").is_some() {
            return Err(self.problem(
                "quantized safetensors run on neither engine; use a GGUF or the original weights",
            ));
        }
        Ok(())
    }
}
