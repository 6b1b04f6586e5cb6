//! The table and the findings of a live `compare`, in which the variants took turns. A variant is one
//! model with one set of settings. `saved.rs` compares result files instead.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::cells::or_absent;
use super::columns::{add_engine, add_model, add_threads_and_settings, add_weight_types};
pub use super::findings::Findings;
use super::findings::{Finding, add_ratios, mark_if_interrupted, percent};
use super::table::{Table, plain};
use crate::formats::{Fields, fields, llama_bench, merged};
use crate::record::{Comparison, LogitCheck, Quality, Record, Row, Rules};
use crate::stats::{Ratio, Verdict};
use crate::units::{Bytes, Rate};

/// One line of the table, which is one test of one variant.
struct Line<'a> {
    /// The variant's index in the comparison.
    variant: usize,
    row: &'a Row,
    /// The index of the variant that this one is compared with, or `None` if this one is a baseline.
    baseline_variant: Option<usize>,
    /// The baseline's row for the same test. For a baseline, this is its own row.
    baseline_row: &'a Row,
    rules: Rules,
}

impl Line<'_> {
    fn ratio(&self) -> Option<Ratio> {
        match self.baseline_variant {
            Some(_) => self.rules.ratio(self.row, self.baseline_row),
            None => None,
        }
    }

    fn verdict(&self) -> Verdict {
        self.rules.verdict(self.row, self.baseline_row)
    }

    fn verdict_cell(&self) -> String {
        if self.row.error().is_some() {
            return "failed".to_owned();
        }
        let verdict = match self.baseline_variant {
            Some(_) => self.verdict().to_string(),
            None => "baseline".to_owned(),
        };
        mark_if_interrupted(&verdict, self.row.is_interrupted())
    }

    /// A variant stops taking turns once it has its verdict, and the machine's speed may drift after
    /// that. For such a variant, this returns the baseline's rate in only the rounds that both were in.
    fn baseline_rate_in_shared_rounds(&self) -> Option<Rate> {
        let rounds = self.row.rounds();
        if self.row.error().is_some() || rounds >= self.baseline_row.rounds() {
            return None;
        }
        let mut baseline = self.baseline_row.clone();
        baseline.passes.truncate(rounds);
        Some(baseline.estimate(None)?.mean)
    }
}

/// Returns the lines of all variants for the first test, then those for the second, and so on.
fn lines<'a>(record: &'a Record, comparison: &Comparison) -> Vec<Line<'a>> {
    let mut lines = Vec::new();
    // There is one set of rules for each test.
    for test in 0..comparison.rules.len() {
        for (index, variant) in comparison.variants.iter().enumerate() {
            let baseline = &comparison.variants[variant.baseline.unwrap_or(index)];
            lines.push(Line {
                variant: index,
                row: &record.rows[variant.rows[test]],
                baseline_variant: variant.baseline,
                baseline_row: &record.rows[baseline.rows[test]],
                rules: comparison.rules_of(variant.rows[test]),
            });
        }
    }
    lines
}

/// Returns the findings of a record of `compare`. Any other record has none.
pub fn live(record: &Record) -> Findings {
    let Some(comparison) = &record.comparison else {
        return Findings::default();
    };
    let mut all = Vec::new();
    for line in lines(record, comparison) {
        if let Some(baseline_variant) = line.baseline_variant {
            all.push(finding(record, comparison, &line, baseline_variant));
        }
    }
    Findings {
        text: format!("{}{}", table(record, comparison), builds_and_machine(record)),
        notes: notes(record, comparison, &all),
        all,
        missing: Vec::new(),
    }
}

/// Returns the list below a comparison of builds, which says all that a reader of the pasted table
/// needs to know about them.
fn builds_and_machine(record: &Record) -> String {
    if record.builds.iter().all(|build| build.external.is_none()) {
        return String::new();
    }
    let mut list = String::from("\n");
    for build in &record.builds {
        let bundled = if build.external.is_none() { "bundled is " } else { "" };
        list += &format!("- {bundled}{}\n", plain(&build.summary()));
    }
    let gpus = record.rows.iter().flat_map(|row| &row.effective).flat_map(|it| it.gpus());
    let gpu_names = BTreeSet::from_iter(gpus.filter_map(|gpu| gpu.description.as_deref()));
    let hardware = Vec::from_iter([record.machine.cpu.as_str()].into_iter().chain(gpu_names));
    list + &format!("- measured in turns on {}\n", plain(&hardware.join(", ")))
}

pub(super) fn table(record: &Record, comparison: &Comparison) -> Table {
    let lines = lines(record, comparison);
    let rows = Vec::from_iter(lines.iter().map(|line| line.row));
    let rate = |row: &Row| row.estimate(None).map(|estimate| estimate.mean);
    let mut table = Table::default();
    table.right("#", lines.iter().map(|line| line.variant + 1));
    add_variants(&mut table, record, &rows);
    table.right("test", rows.iter().map(|row| row.test));
    table.right("t/s", rows.iter().map(|row| or_absent(rate(row))));
    let baseline_rates = lines.iter().map(Line::baseline_rate_in_shared_rounds);
    table.optional("baseline t/s in its rounds", baseline_rates);
    table.right("rounds", rows.iter().map(|row| row.rounds()));
    add_ratios(&mut table, &Vec::from_iter(lines.iter().map(Line::ratio)));
    table.left("verdict", lines.iter().map(Line::verdict_cell));
    let logits = lines.iter().map(|line| comparison.variants[line.variant].logits.as_ref());
    table.optional("logits", logits.map(|check| check.map(logits_cell)));
    add_quality(&mut table, record, comparison, &lines);
    table
}

fn logits_cell(check: &LogitCheck) -> String {
    match check.difference() {
        None => "not checked".to_owned(),
        Some(0.0) => "identical".to_owned(),
        Some(share) if check.have_parted() => format!("WRONG, {:.1}% apart", 100.0 * share),
        Some(share) => format!("agree within {}", percent(share.max(0.0001))),
    }
}

/// Adds the columns in which variants can differ.
fn add_variants(table: &mut Table, record: &Record, rows: &[&Row]) {
    add_model(table, record, rows);
    add_weight_types(table, record, rows);
    add_engine(table, rows);
    // A row names its own build only if it ran in another build of llm-dyno.
    if rows.iter().any(|row| row.build.is_some()) {
        let binaries = rows.iter().map(|row| if row.build.is_some() { "other" } else { "this" });
        table.left("binary", binaries);
    }
    add_threads_and_settings(table, rows);
}

/// Adds the columns of `--quality`, if that was measured.
fn add_quality(table: &mut Table, record: &Record, comparison: &Comparison, lines: &[Line]) {
    let variants = || lines.iter().map(|line| &comparison.variants[line.variant]);
    let cells =
        |cell: fn(Quality) -> String| variants().map(move |variant| variant.quality.map(cell));
    let memory = |line: &Line| -> Option<Bytes> {
        let variant = &comparison.variants[line.variant];
        if variant.quality.is_some() { variant.memory(record) } else { None }
    };
    let beaten_by = |line: &Line| {
        comparison.beaten_by(record, line.variant).map(|better| format!("#{}", better + 1))
    };
    table.optional("memory", lines.iter().map(memory));
    table.optional("KL divergence", cells(|quality| format!("{:.5}", quality.kl_divergence())));
    table.optional(
        "same top token",
        cells(|quality| format!("{:.1}%", 100.0 * quality.top_agreement())),
    );
    table.optional("perplexity", cells(|quality| format!("{:.3}", quality.perplexity())));
    table.optional("beaten by", lines.iter().map(beaten_by));
}

fn finding(
    record: &Record,
    comparison: &Comparison,
    line: &Line,
    baseline_variant: usize,
) -> Finding {
    let Line { variant, row, baseline_row, rules, .. } = *line;
    let side = |variant: usize, row: &Row| -> Fields {
        let mut side = llama_bench::row_fields(record, row);
        side.extend(fields(quality_fields(record, comparison, variant)));
        side
    };
    let mut about_test = json!({
        "test": row.test.to_string(),
        "variant": variant + 1,
        "error": row.error().or(baseline_row.error()),
        "rounds": row.rounds(),
        "confidence": 1.0 - rules.risk.0,
        "margin": rules.margin,
        "interleaved": rules.is_interleaved,
    });
    if let Some(check) = &comparison.variants[variant].logits {
        about_test["logits_difference"] = json!(check.difference());
        about_test["logits_agree"] = json!(check.difference().map(|_| !check.have_parted()));
    }
    let sides = json!({ "a": side(baseline_variant, baseline_row), "b": side(variant, row) });
    Finding {
        label: format!("{} at {}", variant_label(record, line), row.test),
        ratio: line.ratio(),
        verdict: line.verdict(),
        is_interrupted: row.is_interrupted() && baseline_row.error().is_none(),
        details: merged([about_test, quality_fields(record, comparison, variant), sides]),
    }
}

/// Names a variant by its number and by how it differs from its baseline: `#2 (threads 8, fa 1)`.
fn variant_label(record: &Record, line: &Line) -> String {
    let mut table = Table::default();
    add_variants(&mut table, record, &[line.baseline_row, line.row]);
    let changes = table.changes();
    let number = line.variant + 1;
    if changes.is_empty() {
        format!("#{number}")
    } else {
        format!("#{number} ({})", changes.join(", "))
    }
}

fn quality_fields(record: &Record, comparison: &Comparison, variant: usize) -> Value {
    let quality = comparison.variants[variant].quality;
    json!({
        "memory_bytes": comparison.variants[variant].memory(record),
        "kl_divergence": quality.map(|quality| quality.kl_divergence()),
        "top_token_agreement": quality.map(|quality| quality.top_agreement()),
        "perplexity": quality.map(|quality| quality.perplexity()),
        "scored_tokens": quality.map(|quality| quality.tokens),
        "beaten_by": comparison.beaten_by(record, variant).map(|better| better + 1),
    })
}

fn notes(record: &Record, comparison: &Comparison, findings: &[Finding]) -> Vec<String> {
    let rules = comparison.rules[0];
    let mut notes = vec![format!(
        "all intervals hold together with 99% confidence; `same` is within {}",
        percent(rules.margin)
    )];
    if !rules.is_interleaved {
        notes.push("the variants cannot be loaded together, so whole loads took turns, which cancels less drift".into());
    }
    let needs_more_rounds =
        |finding: &Finding| finding.ratio.is_some() && finding.verdict == Verdict::Inconclusive;
    if findings.iter().any(needs_more_rounds) {
        notes.push("a larger --budget or -r narrows an inconclusive interval".into());
    }
    if let Some(quality) = comparison.variants[0].quality {
        notes.push(format!("quality is over {} tokens", quality.tokens));
    }
    let mut about_other_builds = BTreeSet::new();
    for variant in &comparison.variants {
        if let Some(LogitCheck::Skipped(reason)) = &variant.logits {
            about_other_builds.insert(format!("the builds' logits were not compared: {reason}"));
        }
    }
    for build in record.rows.iter().filter_map(|row| row.build.as_ref()) {
        let instructions = build.instructions.join(" ");
        about_other_builds
            .insert(format!("the other binary has {}: {instructions}", build.version));
    }
    notes.extend(about_other_builds);
    notes
}
