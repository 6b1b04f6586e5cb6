//! Which of a repository's files make up the model that was asked for.

use std::collections::BTreeSet;

use super::{HubModel, RemoteFile};
use crate::model::Quant;
use crate::model::local::{COMPANIONS, CONFIG, SINGLE_FILE, shard_names};

/// llama-bench's choice.
const DEFAULT_QUANT: &str = "Q4_K_M";

/// llama.cpp takes a GGUF with one of these in its name for no model: a projector, a draft head.
const ACCESSORIES: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];

/// The weights in order, then their companions.
pub(super) fn choose<'a>(
    files: &'a [RemoteFile],
    model: &HubModel,
) -> Result<Vec<&'a RemoteFile>, String> {
    let find = |path: &str| files.iter().find(|file| file.path == path);
    let first = match &model.file {
        Some(name) => by_name(files, name)?,
        None => by_quant(files, model.quant.as_deref())?,
    };
    let shards =
        shard_names(first, |path| find(path).is_some()).unwrap_or_else(|| vec![first.to_owned()]);
    let shards = shards
        .iter()
        .map(|shard| find(shard).ok_or_else(|| format!("the shard {shard} is missing")));
    let mut chosen = shards.collect::<Result<Vec<_>, _>>()?;
    if first.ends_with(".safetensors") {
        let folder = &first[..first.rfind('/').map_or(0, |slash| slash + 1)];
        chosen.extend(COMPANIONS.iter().filter_map(|name| find(&format!("{folder}{name}"))));
    }
    Ok(chosen)
}

/// Each model once, by its first shard.
fn models(files: &[RemoteFile]) -> impl Iterator<Item = &str> {
    let paths = files.iter().map(|file| file.path.as_str());
    paths.filter(|path| path.ends_with(".gguf") || path.ends_with(".safetensors")).filter(|path| {
        shard_names(path, |other| files.iter().any(|file| file.path == other))
            .is_none_or(|shards| shards[0] == *path)
    })
}

fn by_name<'a>(files: &'a [RemoteFile], name: &str) -> Result<&'a str, String> {
    let paths = || files.iter().map(|file| file.path.as_str());
    match paths().find(|path| *path == name) {
        Some(exact) => Ok(exact),
        None => only(paths().filter(|path| path.ends_with(&format!("/{name}"))).collect())?
            .ok_or_else(|| {
                format!("it has no such file, only {}", Vec::from_iter(models(files)).join(", "))
            }),
    }
}

fn only(candidates: Vec<&str>) -> Result<Option<&str>, String> {
    match candidates.as_slice() {
        [] | [_] => Ok(candidates.first().copied()),
        several => Err(format!("several files match; name one with -hff: {}", several.join(", "))),
    }
}

fn by_quant<'a>(files: &'a [RemoteFile], quant: Option<&str>) -> Result<&'a str, String> {
    let pattern =
        regex::regex!(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?16|FP?32|(?:MX|NV)FP4\w*))");
    let tag = |path: &str| {
        pattern.captures_iter(&path.to_uppercase()).last().map(|found| found[1].to_owned())
    };
    let is_accessory = |path: &str| {
        let name = path.rsplit('/').next().unwrap_or(path);
        ACCESSORIES.iter().any(|word| name.contains(word))
    };
    let ggufs: Vec<_> = models(files)
        .filter(|path| path.ends_with(".gguf") && !is_accessory(path))
        .map(|path| (path, tag(path)))
        .collect();
    let tagged = |wanted: String| {
        only(
            ggufs
                .iter()
                .filter(|(_, tag)| tag.as_ref() == Some(&wanted))
                .map(|(path, _)| *path)
                .collect(),
        )
    };
    let wanted = quant.unwrap_or(DEFAULT_QUANT).to_uppercase();
    for spelling in [wanted.clone(), format!("UD-{wanted}")] {
        if let Some(path) = tagged(spelling)? {
            return Ok(path);
        }
    }

    let has_config = files.iter().any(|file| file.path == CONFIG);
    let checkpoints = models(files).filter(|path| has_config && path.ends_with(".safetensors"));
    let is_main = |path: &&str| {
        *path == SINGLE_FILE
            || path.starts_with("model-0")
            || path.starts_with("model.safetensors-0")
    };
    let safetensors = only(checkpoints.filter(is_main).collect())?;
    let tags: BTreeSet<_> =
        ggufs.iter().map(|(path, tag)| tag.as_deref().unwrap_or(path)).collect();
    match (safetensors, ggufs.as_slice()) {
        // The quant will be made from these.
        (Some(path), _) => {
            wanted.parse::<Quant>().map(|_| path).map_err(|unknown| unknown.to_string())
        }
        (None, []) => Err("it holds neither GGUF files nor a safetensors model".into()),
        (None, [(path, None)]) if quant.is_none() => Ok(path),
        (None, _) => Err(format!("it has no {wanted}, only {}", Vec::from_iter(tags).join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(paths: &[&str], quant: &str) -> Result<Vec<String>, String> {
        let files: Vec<_> = paths
            .iter()
            .map(|path| RemoteFile { path: (*path).into(), size: Default::default(), digest: None })
            .collect();
        let chosen = choose(&files, &format!("a/b{quant}").parse().unwrap())?;
        Ok(chosen.iter().map(|file| file.path.clone()).collect())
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

    #[test]
    fn two_models_of_one_quant_are_ambiguous() {
        assert!(chosen(&["1b-Q4_K_M.gguf", "3b-Q4_K_M.gguf"], "").unwrap_err().contains("-hff"));
    }
}
