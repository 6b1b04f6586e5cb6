//! `verify --rebuild`: makes a quantized model again, to see whether it has the same bytes.

use indicatif::ProgressBar;

use super::expected::Expected;
use super::listing::Listing;
use super::stored::Lineage;
use super::verify::{Finding, Verdict, check, verify};
use crate::error::{Error, Result};
use crate::files::{self, StagingDir};
use crate::model::local::ModelFiles;
use crate::model::output::tool_version;
use crate::model::quantize::Recipe;
use crate::progress::Progress;
use crate::system::default_threads;

/// Checks the recorded source, quantizes it again, and compares the result with the manifest.
pub fn rebuild(listing: &Listing, progress: Progress) -> Result<Vec<Finding>> {
    let (Some(Lineage::Quantize { tool, source, imatrix, options }), [result]) =
        (&listing.lineage, listing.files.as_slice())
    else {
        let problem = "only a manifest that `quantize` wrote can be rebuilt";
        return Err(Error::bad_file(&listing.path, problem));
    };
    let sources = source.expected(&listing.path);
    let imatrix = imatrix.as_ref().and_then(|files| files.expected(&listing.path).pop());
    let mut inputs = sources.clone();
    if let Some(imatrix) = &imatrix {
        inputs.push(imatrix.clone());
    }
    let mut findings = verify(&inputs, progress);
    if findings.iter().any(|finding| finding.status != Verdict::Ok) {
        return Ok(findings);
    }
    let Some(first_source) = sources.first() else {
        return Err(Error::bad_file(&listing.path, "the lineage lists no source"));
    };

    // The staging folder is removed again when this function returns.
    let name = format!("rebuild-{}", result.sha256.short());
    let staging = StagingDir::beside(&files::cache_folder().join(name))?;
    let rebuilt = staging.folder().join("draft");
    let recipe = Recipe {
        options: options.clone(),
        imatrix: imatrix.map(|file| file.path),
        threads: default_threads(),
    };
    recipe.run(&ModelFiles::find(&first_source.path)?, &rebuilt, progress)?;

    let finding = check(&Expected { path: rebuilt, ..result.clone() }, &ProgressBar::hidden());
    let detail = match finding.status {
        Verdict::Ok => "rebuilt from its source".to_owned(),
        _ => format!("rebuilding gives other bytes; made by {tool}, rebuilt by {}", tool_version()),
    };
    findings.push(Finding { path: result.path.clone(), detail: Some(detail), ..finding });
    Ok(findings)
}
