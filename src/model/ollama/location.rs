//! Where Ollama keeps its stores, and the manifest of a model within one.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::files;

/// Ollama's own registry has two names. `manifests` uses the first, and `manifests-v2` the second.
const OLD_REGISTRY: &str = "registry.ollama.ai";
const NEW_REGISTRY: &str = "ollama.com";

/// The folder in `OLLAMA_MODELS`, or else the user's own store and that of the Linux service.
pub fn stores() -> Vec<PathBuf> {
    if let Some(folder) = std::env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        return vec![folder.into()];
    }
    let mut homes = Vec::from_iter(dirs::home_dir());
    homes.push("/usr/share/ollama".into());
    homes.iter().map(|home| home.join(".ollama/models")).collect()
}

/// `[[HOST/]NAMESPACE/]MODEL[:TAG]`, with the defaults filled in.
struct Name<'a> {
    host: &'a str,
    namespace: &'a str,
    model: &'a str,
    tag: &'a str,
}

impl<'a> Name<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let without_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (path, tag) = match without_scheme.rsplit_once(':') {
            // A colon before a slash starts the host's port.
            Some((path, tag)) if !tag.contains('/') => (path, tag),
            _ => (without_scheme, "latest"),
        };
        match path.split('/').collect::<Vec<_>>()[..] {
            [model] => Ok(Self { host: OLD_REGISTRY, namespace: "library", model, tag }),
            [namespace, model] => Ok(Self { host: OLD_REGISTRY, namespace, model, tag }),
            [host, namespace, model] => Ok(Self { host, namespace, model, tag }),
            _ => Err(Error::Usage(format!(
                "ollama:{text} is not of the form ollama:[[HOST/]NAMESPACE/]MODEL[:TAG]"
            ))),
        }
    }

    /// Looks in Ollama's own order: `manifests-v2` first, and then `manifests`.
    fn manifest_in(&self, store: &Path) -> Option<PathBuf> {
        let escaped_host = self.host.replace(':', "%3A");
        let is_own_registry =
            [OLD_REGISTRY, NEW_REGISTRY].iter().any(|host| host.eq_ignore_ascii_case(self.host));
        let places = if is_own_registry {
            vec![
                ("manifests-v2", NEW_REGISTRY),
                ("manifests", OLD_REGISTRY),
                ("manifests", NEW_REGISTRY),
            ]
        } else {
            vec![("manifests-v2", escaped_host.as_str()), ("manifests", self.host)]
        };
        places.into_iter().find_map(|(tree, host)| {
            find_ignoring_case(&store.join(tree), &[host, self.namespace, self.model, self.tag])
        })
    }
}

/// The entry at `parts` below `folder`. Ollama's names ignore case, and most file systems do not.
fn find_ignoring_case(folder: &Path, parts: &[&str]) -> Option<PathBuf> {
    let Some((part, rest)) = parts.split_first() else {
        return Some(folder.to_owned());
    };
    let entries = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    let mut matches: Vec<PathBuf> =
        entries.filter(|path| files::name_of(path).eq_ignore_ascii_case(part)).collect();
    // The exact spelling goes first.
    matches.sort_by_key(|path| files::name_of(path) != *part);
    matches.iter().find_map(|path| find_ignoring_case(path, rest))
}

/// A model's manifest, and the store that holds its blobs.
pub(super) struct Location {
    pub store: PathBuf,
    pub manifest: PathBuf,
}

pub(super) fn locate(text: &str) -> Result<Location> {
    let name = Name::parse(text)?;
    let stores = stores();
    for store in &stores {
        if let Some(manifest) = name.manifest_in(store) {
            return Ok(Location { store: store.clone(), manifest });
        }
    }
    let mut problem = format!("Ollama has no model {text}; see `ollama list`");
    // The Linux service's store belongs to the user `ollama`.
    for store in &stores {
        if store.read_dir().is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        {
            problem += &format!(" (you may not read {})", store.display());
        }
    }
    Err(Error::bad_file(&stores[0], problem))
}
