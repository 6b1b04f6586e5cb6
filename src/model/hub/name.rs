//! The name of a model on the hub, as `-hf` takes it.

use std::fmt;
use std::path::{Component, Path};
use std::str::FromStr;

use crate::error::{Error, Result};

/// The branch that is used when a name gives no revision.
pub(super) const MAIN_BRANCH: &str = "main";

/// `OWNER/REPO[/FILE][:QUANT][@REVISION]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubModel {
    pub(super) repository: String,
    pub quant: Option<String>,
    pub revision: Option<String>,
    pub file: Option<String>,
}

/// Whether a name from a user or a server stays below the folder that it is joined to.
pub(super) fn stays_inside(name: &str) -> bool {
    let is_plain = |component| matches!(component, Component::Normal(_));
    !name.is_empty() && !name.contains('\\') && Path::new(name).components().all(is_plain)
}

impl FromStr for HubModel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let form =
            regex::regex!(r"^([\w.-]+/[\w.-]+)(?:/([^:@]+))?(?::([\w.-]+))?(?:@([\w./-]+))?$");
        let invalid =
            || Error::Usage(format!("{text} is not of the form OWNER/REPO[:QUANT][@REVISION]"));
        let parts = form.captures(text).ok_or_else(invalid)?;
        let part = |index| parts.get(index).map(|part| part.as_str().to_owned());
        let model = Self {
            repository: parts[1].to_owned(),
            file: part(2),
            quant: part(3),
            revision: part(4),
        };
        // Both become parts of paths in the cache.
        if !stays_inside(&model.repository) || !stays_inside(model.revision_or_main()) {
            return Err(invalid());
        }
        Ok(model)
    }
}

impl fmt::Display for HubModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        for (separator, part) in [('/', &self.file), (':', &self.quant), ('@', &self.revision)] {
            if let Some(part) = part {
                write!(f, "{separator}{part}")?;
            }
        }
        Ok(())
    }
}

impl HubModel {
    pub(super) fn revision_or_main(&self) -> &str {
        self.revision.as_deref().unwrap_or(MAIN_BRANCH)
    }
}
