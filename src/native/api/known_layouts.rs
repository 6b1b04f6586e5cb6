//! The history of llama.cpp's parameter structs, for builds that come without a header.
//!
//! The bytes of a build's default parameters are a fingerprint of its layouts. To add a version of
//! llama.cpp, add the fields that it introduces, and end the ranges of those that it removes.

use std::collections::BTreeSet;
use std::ops::Range;

use super::layout::{Layout, Layouts, Scalar, WrittenBytes};

/// A point in llama.cpp's history. It is a build number, or one of the constants below for the
/// releases that have none.
type Version = u32;

const OLDEST: Version = 5649;
const V0_6: Version = 100_006;
const V0_9: Version = 100_009;
const V1_0: Version = 101_000;
const LATEST: Version = Version::MAX;
const ALWAYS: Range<Version> = OLDEST..LATEST;

/// A field's name, its type, its default if that never changed, and the versions that have it.
type KnownField = (&'static str, Scalar, Option<i64>, Range<Version>);

const NULL: Option<i64> = Some(0);
const FALSE: Option<i64> = Some(0);
const TRUE: Option<i64> = Some(1);
const F16: Option<i64> = Some(1);
const MINUS_ONE_F32: Option<i64> = Some((-1.0f32).to_bits() as i32 as i64);

const MODEL_FIELDS: &[KnownField] = &[
    ("devices", Scalar::POINTER, NULL, ALWAYS),
    ("tensor_buft_overrides", Scalar::POINTER, NULL, ALWAYS),
    ("n_gpu_layers", Scalar::I32, None, ALWAYS),
    ("split_mode", Scalar::I32, Some(1), ALWAYS),
    ("load_mode", Scalar::I32, Some(1), 10105..10364),
    ("load_mode", Scalar::I32, Some(-1), 10364..LATEST),
    ("lazy_mode", Scalar::I32, Some(1), V0_6..LATEST),
    ("main_gpu", Scalar::I32, Some(0), ALWAYS),
    ("tensor_split", Scalar::POINTER, NULL, ALWAYS),
    ("progress_callback", Scalar::POINTER, NULL, ALWAYS),
    ("progress_callback_user_data", Scalar::POINTER, NULL, ALWAYS),
    ("kv_overrides", Scalar::POINTER, NULL, ALWAYS),
    ("vocab_only", Scalar::BOOL, FALSE, ALWAYS),
    ("use_mmap", Scalar::BOOL, TRUE, OLDEST..10105),
    ("use_direct_io", Scalar::BOOL, None, 7668..10105),
    ("use_mlock", Scalar::BOOL, FALSE, OLDEST..10105),
    ("check_tensors", Scalar::BOOL, FALSE, ALWAYS),
    ("use_extra_bufts", Scalar::BOOL, TRUE, 6049..LATEST),
    ("no_host", Scalar::BOOL, FALSE, 6700..LATEST),
    ("no_alloc", Scalar::BOOL, FALSE, 7407..LATEST),
    ("load_mtp", Scalar::BOOL, FALSE, 10212..LATEST),
];

const CONTEXT_FIELDS: &[KnownField] = &[
    ("n_ctx", Scalar::U32, Some(512), ALWAYS),
    ("n_batch", Scalar::U32, Some(2048), ALWAYS),
    ("n_ubatch", Scalar::U32, Some(512), ALWAYS),
    ("n_seq_max", Scalar::U32, Some(1), ALWAYS),
    ("n_rs_seq", Scalar::U32, Some(0), 9180..LATEST),
    ("n_outputs_max", Scalar::U32, Some(0), 9460..LATEST),
    ("n_outputs_max_per_seq", Scalar::U32, None, 10355..LATEST),
    ("n_threads", Scalar::I32, Some(4), ALWAYS),
    ("n_threads_batch", Scalar::I32, Some(4), ALWAYS),
    ("ctx_type", Scalar::I32, Some(0), 9180..LATEST),
    ("rope_scaling_type", Scalar::I32, Some(-1), ALWAYS),
    ("pooling_type", Scalar::I32, Some(-1), ALWAYS),
    ("attention_type", Scalar::I32, Some(-1), ALWAYS),
    ("flash_attn_type", Scalar::I32, Some(-1), 6325..LATEST),
    ("rope_freq_base", Scalar::F32, Some(0), ALWAYS),
    ("rope_freq_scale", Scalar::F32, Some(0), ALWAYS),
    ("yarn_ext_factor", Scalar::F32, MINUS_ONE_F32, ALWAYS),
    ("yarn_attn_factor", Scalar::F32, None, ALWAYS),
    ("yarn_beta_fast", Scalar::F32, None, ALWAYS),
    ("yarn_beta_slow", Scalar::F32, None, ALWAYS),
    ("yarn_orig_ctx", Scalar::U32, Some(0), ALWAYS),
    ("defrag_thold", Scalar::F32, MINUS_ONE_F32, OLDEST..V1_0),
    ("cb_eval", Scalar::POINTER, NULL, ALWAYS),
    ("cb_eval_user_data", Scalar::POINTER, NULL, ALWAYS),
    ("type_k", Scalar::I32, F16, ALWAYS),
    ("type_v", Scalar::I32, F16, ALWAYS),
    ("moe_cache_size", Scalar::SIZE, Some(0), V0_9..LATEST),
    ("moe_cache_cpu_share", Scalar::F32, Some(0), V1_0..LATEST),
    ("abort_callback", Scalar::POINTER, NULL, ALWAYS),
    ("abort_callback_data", Scalar::POINTER, NULL, ALWAYS),
    ("embeddings", Scalar::BOOL, FALSE, ALWAYS),
    ("offload_kqv", Scalar::BOOL, TRUE, ALWAYS),
    ("flash_attn", Scalar::BOOL, None, OLDEST..6325),
    ("no_perf", Scalar::BOOL, TRUE, ALWAYS),
    ("op_offload", Scalar::BOOL, TRUE, ALWAYS),
    ("swa_full", Scalar::BOOL, TRUE, ALWAYS),
    ("kv_unified", Scalar::BOOL, FALSE, 5913..LATEST),
    ("samplers", Scalar::POINTER, NULL, 7627..LATEST),
    ("n_samplers", Scalar::SIZE, Some(0), 7627..LATEST),
    ("ctx_other", Scalar::POINTER, NULL, 9549..LATEST),
];

const CONSTANTS: &[(&str, i64, Range<Version>)] = &[
    ("LLAMA_SPLIT_MODE_NONE", 0, ALWAYS),
    ("LLAMA_SPLIT_MODE_LAYER", 1, ALWAYS),
    ("LLAMA_SPLIT_MODE_ROW", 2, ALWAYS),
    ("LLAMA_SPLIT_MODE_TENSOR", 3, 8738..LATEST),
    ("LLAMA_FLASH_ATTN_TYPE_DISABLED", 0, 6325..LATEST),
    ("LLAMA_FLASH_ATTN_TYPE_ENABLED", 1, 6325..LATEST),
    ("LLAMA_LOAD_MODE_NONE", 0, 10105..LATEST),
    ("LLAMA_LOAD_MODE_MMAP", 1, 10105..LATEST),
    ("LLAMA_LOAD_MODE_MLOCK", 2, 10145..LATEST),
    ("LLAMA_LOAD_MODE_MMAP_MLOCK", 3, 10145..LATEST),
    ("LLAMA_LOAD_MODE_DIRECT_IO", 3, 10105..10145),
    ("LLAMA_LOAD_MODE_DIRECT_IO", 4, 10145..LATEST),
    ("LLAMA_LAZY_MODE_OFF", 0, V0_6..LATEST),
    ("LLAMA_LAZY_MODE_ON", 2, V0_6..LATEST),
];

/// The default parameters as a library wrote them.
pub struct Fingerprint {
    pub model: WrittenBytes,
    pub context: WrittenBytes,
}

fn layout_at(version: Version, fields: &[KnownField]) -> Layout {
    let mut layout = Layout::default();
    for (name, scalar, _, versions) in fields {
        if versions.contains(&version) {
            layout.push(name, *scalar);
        }
    }
    layout
}

fn layouts_at(version: Version) -> Layouts {
    let mut layouts = Layouts {
        model: layout_at(version, MODEL_FIELDS),
        context: layout_at(version, CONTEXT_FIELDS),
        ..Layouts::default()
    };
    for (name, value, versions) in CONSTANTS {
        if versions.contains(&version) {
            layouts.constants.insert((*name).to_owned(), *value);
        }
    }
    layouts
}

/// The versions in which a struct or a constant changed.
fn versions_with_changes() -> BTreeSet<Version> {
    let of_fields = MODEL_FIELDS.iter().chain(CONTEXT_FIELDS).map(|field| &field.3);
    let ranges = of_fields.chain(CONSTANTS.iter().map(|constant| &constant.2));
    let mut versions = BTreeSet::from_iter(ranges.flat_map(|range| [range.start, range.end]));
    versions.remove(&LATEST);
    versions
}

/// Returns a field's default in one version. Without a version, returns the default that the field
/// has in all versions, if they agree.
fn usual_default(fields: &[KnownField], name: &str, version: Option<Version>) -> Option<i64> {
    let mut defaults = BTreeSet::new();
    for (known_name, _, default, versions) in fields {
        if *known_name == name && version.is_none_or(|version| versions.contains(&version)) {
            defaults.insert(*default);
        }
    }
    if defaults.len() == 1 { defaults.pop_first()? } else { None }
}

impl Fingerprint {
    /// Says why these parameters cannot have the layouts from a header, if they cannot.
    pub fn contradicts(&self, layouts: &Layouts) -> Option<String> {
        self.mismatch(layouts, None)
    }

    fn mismatch(&self, layouts: &Layouts, version: Option<Version>) -> Option<String> {
        let of_model = |name: &str| usual_default(MODEL_FIELDS, name, version);
        if let Some(problem) = layouts.model.mismatch(&self.model, of_model) {
            return Some(format!("the library's llama_model_params {problem}"));
        }
        let of_context = |name: &str| usual_default(CONTEXT_FIELDS, name, version);
        let problem = layouts.context.mismatch(&self.context, of_context)?;
        Some(format!("the library's llama_context_params {problem}"))
    }

    /// Lists the known layouts that these parameters can have. There can be several, because a new
    /// field that is 0 by default may take the place of padding.
    pub fn candidates(&self) -> Vec<Layouts> {
        let mut found = Vec::new();
        for version in versions_with_changes() {
            let layouts = layouts_at(version);
            if self.mismatch(&layouts, Some(version)).is_none() {
                found.push(layouts);
            }
        }
        found
    }

    /// Returns the fields on which all candidates agree, or `None` if the layouts are unknown.
    pub fn layouts(&self) -> Option<Layouts> {
        let mut candidates = self.candidates();
        let mut common = candidates.pop()?;
        for other in &candidates {
            common.keep_common(other);
        }
        Some(common)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes that a library of this version writes, if its compiler zeroes the padding.
    fn fingerprint_at(version: Version) -> Fingerprint {
        let written = |fields: &[KnownField]| {
            let layout = layout_at(version, fields);
            let mut bytes = vec![Some(0); layout.size()];
            for field in &layout.fields {
                let value = usual_default(fields, &field.name, Some(version)).unwrap_or(0);
                bytes.splice(
                    field.bytes(),
                    value.to_le_bytes().map(Some)[..field.scalar.size].to_vec(),
                );
            }
            bytes.resize(1024, None);
            bytes
        };
        Fingerprint { model: written(MODEL_FIELDS), context: written(CONTEXT_FIELDS) }
    }

    #[test]
    fn no_version_is_given_a_field_or_a_constant_of_another() {
        for version in versions_with_changes() {
            let found = fingerprint_at(version).layouts().unwrap();
            let mut right = found.clone();
            right.keep_common(&layouts_at(version));
            assert_eq!(found, right, "{version}");
            for name in ["n_ctx", "n_ubatch", "n_threads", "type_v", "offload_kqv", "swa_full"] {
                assert!(found.context.field(name).is_some(), "{version} has no {name}");
            }
        }
    }

    #[test]
    fn an_unknown_field_makes_the_layout_unknown() {
        let mut fingerprint = fingerprint_at(V1_0);
        // Eight bytes are inserted after `n_seq_max`.
        fingerprint.context.splice(16..16, [Some(0); 8]);
        assert_eq!(fingerprint.layouts(), None);
    }

    #[test]
    fn the_header_of_another_version_is_contradicted() {
        for (library, header) in [(5649, 9180), (9180, 5649), (7627, 7668), (V0_9, V1_0)] {
            let fingerprint = fingerprint_at(library);
            assert_eq!(fingerprint.contradicts(&layouts_at(library)), None);
            assert!(fingerprint.contradicts(&layouts_at(header)).is_some(), "{library} {header}");
        }
    }
}
