//! The keys with which we mark a model as synthetic (it has random weights) or as a cut (it has only
//! some of the real model's layers). GGUF metadata and config.json use the same keys.

use super::config::Config;
use crate::native::gguf::{Header, Value};
use crate::record::LayerCut;

pub const SYNTHETIC: &str = "llm_dyno.synthetic";
/// The number of layers that a cut has.
pub const CUT_LAYERS: &str = "llm_dyno.cut.layers";
/// The number of layers that the real model has.
pub const CUT_SOURCE_LAYERS: &str = "llm_dyno.cut.source_layers";

pub fn cut_in_config(config: &Config) -> Option<LayerCut> {
    let layers = config.size(CUT_LAYERS).ok()?;
    Some(LayerCut { layers, source_layers: config.size(CUT_SOURCE_LAYERS).ok() })
}

pub fn cut_in_gguf(header: &Header) -> Option<LayerCut> {
    let count = |key| u32::try_from(header.number(key)?).ok();
    Some(LayerCut { layers: count(CUT_LAYERS)?, source_layers: count(CUT_SOURCE_LAYERS) })
}

/// The marks in a synthetic model's config, as GGUF metadata.
pub fn as_gguf_metadata(config: &Config) -> Vec<(String, Value)> {
    let mut metadata = vec![(SYNTHETIC.to_owned(), Value::Bool(true))];
    for key in [CUT_LAYERS, CUT_SOURCE_LAYERS] {
        if let Ok(count) = config.size(key) {
            metadata.push((key.to_owned(), Value::U32(count)));
        }
    }
    metadata
}
