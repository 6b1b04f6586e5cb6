//! The tables of the commands that get, make and check models.

use super::table::Table;
use crate::model::manifest::{Finding, Lineage, Manifest, Verdict};
use crate::record::marked_synthetic;

/// Lists the files of a model, with their sizes and hashes.
pub fn manifest_table(manifest: &Manifest) -> Table {
    let files = &manifest.contents.files;
    let name = |path: &str| match manifest.lineage {
        Some(Lineage::Synth { cut, .. }) => marked_synthetic(path, cut),
        _ => path.to_owned(),
    };
    let mut table = Table::default();
    table.left("file", files.iter().map(|file| name(&file.path)));
    table.right("size", files.iter().map(|file| file.size_bytes));
    table.left("sha256", files.iter().map(|file| file.sha256));
    table
}

/// Lists what `verify` found for each file.
pub fn findings_table(findings: &[Finding]) -> Table {
    let status = |finding: &Finding| match finding.status {
        Verdict::Ok => "ok",
        Verdict::Mismatch => "mismatch",
        Verdict::Missing => "missing",
    };
    let mut table = Table::default();
    table.left("status", findings.iter().map(status));
    table.left("path", findings.iter().map(|finding| finding.path.display()));
    if findings.iter().any(|finding| finding.detail.is_some()) {
        let details = findings.iter().map(|finding| finding.detail.as_deref().unwrap_or_default());
        table.left("detail", details);
    }
    table
}
