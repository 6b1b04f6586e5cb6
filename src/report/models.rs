//! The tables of the commands that get, make and check models.

use super::Table;
use crate::model::manifest::{Finding, Lineage, Manifest, Verdict};
use crate::record::marked_synthetic;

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

pub fn findings_table(findings: &[Finding]) -> Table {
    let mut table = Table::default();
    table.left(
        "status",
        findings.iter().map(|finding| match finding.status {
            Verdict::Ok => "ok",
            Verdict::Mismatch => "mismatch",
            Verdict::Missing => "missing",
        }),
    );
    table.left("path", findings.iter().map(|finding| finding.path.display()));
    if findings.iter().any(|finding| finding.detail.is_some()) {
        table.left(
            "detail",
            findings.iter().map(|finding| finding.detail.as_deref().unwrap_or_default()),
        );
    }
    table
}
