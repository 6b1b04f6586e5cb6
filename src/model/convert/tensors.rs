//! Checks that a checkpoint holds exactly the tensors that its config implies.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Error, Result};
use crate::model::checkpoint::OUTPUT_HEAD;
use crate::model::config::Config;
use crate::model::headers::StoredTensor;
use crate::model::layout::{Layout, TensorSpec};
use crate::model::local::{LocatedTensor, ModelFiles};

/// Fails if the keys of `stored` lack a tensor of the layout, or include one that the layout has no
/// place for. Ignoring such a tensor would silently give another model.
pub fn check_names<T>(layout: &Layout, stored: &BTreeMap<String, T>) -> Result<(), String> {
    let implied = layout.tensors.iter().filter_map(|tensor| tensor.checkpoint_name.as_ref());
    let implied = BTreeSet::from_iter(implied);
    for &name in &implied {
        if !stored.contains_key(name) {
            return Err(format!("the weights lack {name}, which config.json implies"));
        }
    }
    for name in stored.keys() {
        // Some checkpoints also store a copy of tied embeddings, or RoPE's frequencies.
        let is_redundant = name == OUTPUT_HEAD || name.contains("rotary_emb");
        if !implied.contains(name) && !is_redundant {
            return Err(format!("the weights hold {name}, which config.json does not imply"));
        }
    }
    Ok(())
}

fn check_shape_and_type(
    name: &str,
    stored: &StoredTensor,
    implied: &TensorSpec,
) -> Result<(), String> {
    let StoredTensor { kind, shape, .. } = stored;
    if *shape != implied.shape {
        let implied = &implied.shape;
        return Err(format!("{name} has the shape {shape:?}, but config.json implies {implied:?}"));
    }
    if !["f32", "f16", "bf16"].contains(&kind.as_str()) {
        return Err(format!("{name} is of type {kind}; only f32, f16 and bf16 can be read"));
    }
    Ok(())
}

/// The checkpoint's tensors by name, once their names, shapes and types have been checked.
pub(super) fn read_checked(
    checkpoint: &ModelFiles,
    layout: &Layout,
) -> Result<BTreeMap<String, LocatedTensor>> {
    let bad_file = |problem: String| Error::bad_file(checkpoint.path(), problem);
    let by_name = checkpoint.language_model_tensors()?;
    check_names(layout, &by_name).map_err(bad_file)?;
    for implied in &layout.tensors {
        if let Some(name) = &implied.checkpoint_name {
            check_shape_and_type(name, &by_name[name].stored, implied).map_err(bad_file)?;
        }
    }
    Ok(by_name)
}

impl ModelFiles {
    /// Checks safetensors against their config. The result maps each tensor's name in a text-only
    /// checkpoint to its name in these files, which differs if the model is multimodal.
    pub(crate) fn check_tensors(&self, config: &Config) -> Result<BTreeMap<String, String>> {
        let by_name = read_checked(self, &Layout::of(config)?)?;
        Ok(by_name.into_iter().map(|(name, tensor)| (name, tensor.stored.name)).collect())
    }
}
