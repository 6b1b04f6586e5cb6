//! Which of a repository's files make up the model that was asked for.
//!
//! The rules for GGUF files follow `find_best_model` in llama.cpp's `common/download.cpp`.
//! An error is the reason why no file fits, as in "it has no Q6_K".

use std::collections::BTreeSet;

use super::name::HubModel;
use super::remote::RemoteFile;
use crate::model::checkpoint::{COMPANIONS, CONFIG, SINGLE_FILE};
use crate::model::local::shard_names;
use crate::native::quantizer::Quant;

/// What llama.cpp looks for, in this order, when no quant is named.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// A GGUF with one of these in its name is no model of its own, but a projector or a draft head.
const SIDECAR_WORDS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];

const NO_MODEL: &str = "it holds neither GGUF files nor a safetensors model";

/// The file that stands for a model: its only weights file, or its first shard.
#[derive(Debug)]
pub(super) struct Choice {
    pub path: String,
    /// Why this file was taken, if the model's name does not make that plain.
    pub remark: Option<String>,
}

impl Choice {
    pub fn new(path: &str) -> Self {
        Self { path: path.to_owned(), remark: None }
    }
}

pub(super) fn choose(paths: &[&str], model: &HubModel) -> Result<Choice, String> {
    match (&model.file, &model.quant) {
        (Some(name), _) => by_name(paths, name),
        (None, Some(quant)) => by_quant(paths, &quant.to_uppercase()),
        (None, None) => by_default(paths),
    }
}

/// All shards of the chosen model in order, and after safetensors their config and tokenizer.
pub(super) fn parts_of(chosen: &str, files: &[RemoteFile]) -> Result<Vec<RemoteFile>, String> {
    let find = |path: &str| files.iter().find(|file| file.path == path).cloned();
    let shards = shard_names(chosen, |path| find(path).is_some());
    let mut parts = Vec::new();
    for shard in shards.unwrap_or_else(|| vec![chosen.to_owned()]) {
        parts.push(find(&shard).ok_or_else(|| format!("{shard} is missing"))?);
    }
    if chosen.ends_with(".safetensors") {
        let folder = chosen.strip_suffix(file_name(chosen)).unwrap_or_default();
        for name in COMPANIONS {
            parts.extend(find(&format!("{folder}{name}")));
        }
    }
    Ok(parts)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The files with this extension, with only the first shard of a split model.
fn first_shards<'a>(paths: &[&'a str], extension: &str) -> Vec<&'a str> {
    let is_first = |path: &str| match shard_names(path, |other| paths.contains(&other)) {
        Some(shards) => shards[0] == path,
        None => true,
    };
    paths.iter().copied().filter(|path| path.ends_with(extension) && is_first(path)).collect()
}

fn gguf_models<'a>(paths: &[&'a str]) -> Vec<&'a str> {
    let mut models = first_shards(paths, ".gguf");
    models.retain(|path| !SIDECAR_WORDS.iter().any(|word| file_name(path).contains(word)));
    models
}

fn several_match(candidates: &[&str]) -> String {
    format!("several files match; name one with -hff: {}", candidates.join(", "))
}

fn by_name(paths: &[&str], name: &str) -> Result<Choice, String> {
    if paths.contains(&name) {
        return Ok(Choice::new(name));
    }
    let suffix = format!("/{name}");
    let in_folders: Vec<_> = paths.iter().copied().filter(|path| path.ends_with(&suffix)).collect();
    match in_folders.as_slice() {
        [] => {
            let models = [first_shards(paths, ".gguf"), first_shards(paths, ".safetensors")];
            Err(format!("it has no such file, only {}", models.concat().join(", ")))
        }
        [only] => Ok(Choice::new(only)),
        several => Err(several_match(several)),
    }
}

fn by_quant(paths: &[&str], quant: &str) -> Result<Choice, String> {
    let ggufs = gguf_models(paths);
    if let Some(choice) = gguf_with_tag(&ggufs, quant) {
        return Ok(choice);
    }
    let checkpoint = match checkpoint(paths)? {
        Some(checkpoint) => checkpoint,
        None if ggufs.is_empty() => return Err(NO_MODEL.into()),
        None => {
            let available = ggufs.iter().map(|&path| quant_in(path).unwrap_or(path.into()));
            let available = Vec::from_iter(BTreeSet::from_iter(available)).join(", ");
            return Err(format!("it has no {quant}, only {available}"));
        }
    };
    // The quant will be made from the safetensors, so it must be one that llama.cpp knows.
    match quant.parse::<Quant>() {
        Ok(_) => Ok(checkpoint),
        Err(unknown) => Err(unknown.to_string()),
    }
}

fn by_default(paths: &[&str]) -> Result<Choice, String> {
    let ggufs = gguf_models(paths);
    let [preferred, second] = DEFAULT_QUANTS;
    if let Some(choice) = gguf_with_tag(&ggufs, preferred) {
        return Ok(choice);
    }
    let fallback = match (gguf_with_tag(&ggufs, second), ggufs.first()) {
        (Some(choice), _) => choice.path,
        (None, Some(first)) => (*first).to_owned(),
        (None, None) => return checkpoint(paths)?.ok_or(NO_MODEL.into()),
    };
    let remark = format!("found no {preferred}; using {fallback}, as llama.cpp does");
    Ok(Choice { path: fallback, remark: Some(remark) })
}

/// The safetensors of a transformers checkpoint at the root of the repository.
fn checkpoint(paths: &[&str]) -> Result<Option<Choice>, String> {
    if !paths.contains(&CONFIG) {
        return Ok(None);
    }
    let mut candidates = first_shards(paths, ".safetensors");
    candidates.retain(|path| {
        *path == SINGLE_FILE
            || path.starts_with("model-0")
            || path.starts_with("model.safetensors-0")
    });
    match candidates.as_slice() {
        [] => Ok(None),
        [only] => Ok(Some(Choice::new(only))),
        several => Err(several_match(several)),
    }
}

/// The quant that a path names, in upper case: `UD-Q4_K_XL` for `model-UD-Q4_K_XL.gguf`.
fn quant_in(path: &str) -> Option<String> {
    let pattern =
        regex::regex!(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?16|FP?32|(?:MX|NV)FP4\w*))");
    let path = path.to_uppercase();
    let last = pattern.captures_iter(&path).last()?;
    Some(last[1].to_owned())
}

/// The first GGUF that has `tag`, which is in upper case.
fn gguf_with_tag(ggufs: &[&str], tag: &str) -> Option<Choice> {
    let with_quant = |quant: &str| -> Vec<&str> {
        ggufs.iter().copied().filter(|path| quant_in(path).as_deref() == Some(quant)).collect()
    };
    let mut candidates = with_quant(tag);
    if candidates.is_empty() {
        // The publisher Unsloth puts `UD-` before the names of its "dynamic" quants.
        candidates = with_quant(&format!("UD-{tag}"));
    }
    if candidates.is_empty() {
        candidates = ggufs.iter().copied().filter(|path| mentions(path, tag)).collect();
    }
    let (first, others) = candidates.split_first()?;
    let mut choice = Choice::new(first);
    if !others.is_empty() {
        let others = others.join(", ");
        choice.remark = Some(format!(
            "using {first}, the first match, as llama.cpp does; -hff names another: {others}"
        ));
    }
    Some(choice)
}

/// llama.cpp's rule: a tag is any text in the path that a dot or a hyphen follows. That would take
/// BF16 for F16, so the end of another quant's name does not count here.
fn mentions(path: &str, tag: &str) -> bool {
    let is_another_quant = quant_in(path).is_some_and(|quant| quant[1..] == *tag);
    let path = path.to_uppercase();
    !is_another_quant && (path.contains(&format!("{tag}.")) || path.contains(&format!("{tag}-")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(paths: &[&str], quant: &str) -> Result<Vec<String>, String> {
        let files: Vec<_> = paths
            .iter()
            .map(|path| RemoteFile { path: (*path).into(), size: Default::default(), digest: None })
            .collect();
        let choice = choose(paths, &format!("a/b{quant}").parse().unwrap())?;
        Ok(parts_of(&choice.path, &files)?.into_iter().map(|file| file.path).collect())
    }

    #[test]
    fn a_tag_matches_whole_and_in_any_case() {
        let paths = [
            "m-Q4_K_M.gguf",
            "m.q4_k.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m-BF16.gguf",
            "m-F16.gguf",
            "m.mmproj-F16.gguf",
            "mtp-m-Q8_0.gguf",
        ];
        for (quant, index) in
            [("", 0), (":Q4_K", 1), (":q4_k_xl", 2), (":UD-Q4_K_XL", 2), (":bf16", 3), (":F16", 4)]
        {
            assert_eq!(chosen(&paths, quant).unwrap(), [paths[index]], "{quant}");
        }
        assert_eq!(
            chosen(&paths, ":Q8_0").unwrap_err(),
            "it has no Q8_0, only BF16, F16, Q4_K, Q4_K_M, UD-Q4_K_XL"
        );
    }

    #[test]
    fn a_split_model_comes_whole_or_not_at_all() {
        let paths = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
        assert_eq!(chosen(&paths, ":Q8_0").unwrap(), paths);
        assert!(
            chosen(&paths[..1], ":Q8_0").unwrap_err().contains("00002-of-00002.gguf is missing")
        );
    }

    #[test]
    fn safetensors_may_count_from_zero_but_not_come_twice() {
        let paths =
            ["model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors", "config.json"];
        assert_eq!(chosen(&paths, "").unwrap(), paths);
        assert!(
            chosen(&[&paths[..], &["model.safetensors"]].concat(), "")
                .unwrap_err()
                .contains("-hff")
        );
    }
}
