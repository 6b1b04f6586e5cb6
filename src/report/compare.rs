//! The verdicts of `compare`, and those of a live record.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Table, add_settings, interval, model_label, or_absent};
use crate::formats::{Fields, fields, llama_bench};
use crate::record::{Comparison, Record, Row};
use crate::stats::{Ratio, Verdict};

/// One row against its baseline.
pub struct Finding {
    pub label: String,
    pub ratio: Option<Ratio>,
    pub verdict: Verdict,
    /// Both rows as `bench` gives them, and what else there is to say.
    pub(super) details: Fields,
}

#[derive(Default)]
pub struct Findings {
    pub all: Vec<Finding>,
    pub text: String,
    pub notes: Vec<String>,
    /// A line for each file that lacks some of the baseline's rows.
    pub(super) missing: Vec<String>,
}

impl Findings {
    pub fn rows(&self) -> Vec<Fields> {
        let row = |finding: &Finding| {
            let (low, high) = finding.ratio.and_then(|ratio| ratio.interval).unzip();
            let own = json!({
                "ratio": finding.ratio.map(|ratio| ratio.value),
                "ratio_ci_low": low,
                "ratio_ci_high": high,
                "verdict": finding.verdict,
                "status": if finding.ratio.is_some() { "ok" } else { "failed" },
            });
            fields(own).into_iter().chain(finding.details.clone()).collect()
        };
        self.all.iter().map(row).collect()
    }

    /// A line for each row whose rate is lower by more than `share`, or is missing.
    pub fn regressions(&self, share: f64) -> Vec<String> {
        let line = |Finding { label, ratio, verdict, .. }: &Finding| match ratio {
            None => Some(format!("{label} has no rate to compare")),
            Some(ratio) if ratio.value < 1.0 - share => {
                let doubt = if *verdict == Verdict::Slower {
                    ""
                } else {
                    ", though the noise could explain that"
                };
                Some(format!("{label} is {:.1}% slower{doubt}", 100.0 * (1.0 - ratio.value)))
            }
            Some(_) => None,
        };
        self.all.iter().filter_map(line).chain(self.missing.clone()).collect()
    }
}

pub(super) fn add_verdicts(table: &mut Table, lines: &[(Option<Ratio>, String)]) {
    table.right(
        "ratio",
        lines.iter().map(|(ratio, _)| or_absent(ratio.map(|it| format!("{:.3}", it.value)))),
    );
    table.right("interval", lines.iter().map(|(ratio, _)| or_absent(ratio.and_then(interval))));
    table.left("verdict", lines.iter().map(|(_, verdict)| verdict));
}

fn quality_fields(record: &Record, comparison: &Comparison, variant: usize) -> Value {
    let quality = comparison.variants[variant].quality;
    json!({
        "memory_bytes": comparison.variants[variant].memory(record),
        "kl_divergence": quality.map(|it| it.kl_divergence()),
        "top_token_agreement": quality.map(|it| it.top_agreement()),
        "perplexity": quality.map(|it| it.perplexity()),
        "scored_tokens": quality.map(|it| it.tokens),
        "beaten_by": comparison.beaten_by(record, variant).map(|it| it + 1),
    })
}

/// Test by test, each variant's index and its row, with its baseline's row.
fn lines(comparison: &Comparison) -> Vec<(usize, usize, usize)> {
    let variants = &comparison.variants;
    let line = |test: usize, it: usize| {
        (it, variants[it].rows[test], variants[variants[it].baseline.unwrap_or(it)].rows[test])
    };
    (0..comparison.rules.len())
        .flat_map(|test| (0..variants.len()).map(move |it| line(test, it)))
        .collect()
}

pub(super) fn live_cells(record: &Record) -> Option<Table> {
    record.comparison.as_ref().map(|it| live_table(record, it, &lines(it)))
}

fn add_setups(table: &mut Table, record: &Record, rows: &[&Row]) {
    table.left("model", rows.iter().map(|row| model_label(&record.models, row.model)));
    table.left("weights", rows.iter().map(|row| record.models[row.model].facts.types()));
    table.left("engine", rows.iter().map(|row| row.settings.engine));
    if rows.iter().any(|row| row.build.is_some()) {
        table.left(
            "binary",
            rows.iter().map(|row| if row.build.is_some() { "other" } else { "this" }),
        );
    }
    table.right("threads", rows.iter().map(|row| row.settings.n_threads));
    add_settings(table, rows);
}

/// Its number, and what sets it apart from its baseline.
fn variant_label(record: &Record, variant: usize, row: &Row, baseline: &Row) -> String {
    let mut table = Table::default();
    add_setups(&mut table, record, &[baseline, row]);
    match table.changes().join(", ") {
        changes if changes.is_empty() => format!("#{}", variant + 1),
        changes => format!("#{} ({changes})", variant + 1),
    }
}

fn live_table(record: &Record, comparison: &Comparison, lines: &[(usize, usize, usize)]) -> Table {
    let rows = Vec::from_iter(lines.iter().map(|&(_, row, _)| &record.rows[row]));
    let mut table = Table::default();
    table.right("#", lines.iter().map(|(variant, ..)| variant + 1));
    add_setups(&mut table, record, &rows);
    table.right("test", rows.iter().map(|row| row.test));
    table.right("t/s", rows.iter().map(|row| or_absent(row.estimate(None).map(|it| it.mean))));
    table.right("rounds", rows.iter().map(|row| row.passes.len()));
    let judged = lines.iter().map(|&(variant, row, baseline)| {
        let (rules, row, baseline) =
            (comparison.rules_of(row), &record.rows[row], &record.rows[baseline]);
        match (row.error(), comparison.variants[variant].baseline) {
            (Some(_), _) => (None, "failed".to_owned()),
            (_, None) => (None, "baseline".to_owned()),
            _ => (rules.ratio(row, baseline), rules.verdict(row, baseline).to_string()),
        }
    });
    add_verdicts(&mut table, &Vec::from_iter(judged));

    let variants = || lines.iter().map(|&(variant, ..)| &comparison.variants[variant]);
    table.sparse("memory", variants().map(|it| it.quality.and(it.memory(record))));
    table.sparse(
        "KL divergence",
        variants().map(|it| Some(format!("{:.5}", it.quality?.kl_divergence()))),
    );
    table.sparse(
        "same top token",
        variants().map(|it| Some(format!("{:.1}%", 100.0 * it.quality?.top_agreement()))),
    );
    table.sparse(
        "perplexity",
        variants().map(|it| Some(format!("{:.3}", it.quality?.perplexity()))),
    );
    table.sparse(
        "beaten by",
        lines.iter().map(|it| comparison.beaten_by(record, it.0).map(|it| format!("#{}", it + 1))),
    );
    table
}

pub fn live(record: &Record) -> Findings {
    let Some(comparison) = &record.comparison else {
        return Findings::default();
    };
    let (rules, lines) = (comparison.rules[0], lines(comparison));
    let baseline_of = |variant: usize| comparison.variants[variant].baseline.unwrap_or(variant);
    let side = |variant, row: usize| {
        let mut side = llama_bench::row_fields(record, &record.rows[row]);
        side.extend(fields(quality_fields(record, comparison, variant)));
        side
    };
    let finding = |&(variant, index, baseline): &(usize, usize, usize)| {
        let (rules, row, first) =
            (comparison.rules_of(index), &record.rows[index], &record.rows[baseline]);
        let mut details = fields(json!({
            "test": row.test.to_string(),
            "variant": variant + 1,
            "error": row.error().or(first.error()),
            "rounds": row.passes.len(),
            "confidence": 1.0 - rules.risk.0,
            "margin": rules.margin,
            "interleaved": rules.is_interleaved,
        }));
        details.extend(fields(quality_fields(record, comparison, variant)));
        details.extend(fields(
            json!({ "a": side(baseline_of(variant), baseline), "b": side(variant, index) }),
        ));
        let label = format!("{} at {}", variant_label(record, variant, row, first), row.test);
        Finding {
            label,
            ratio: rules.ratio(row, first),
            verdict: rules.verdict(row, first),
            details,
        }
    };
    let all =
        Vec::from_iter(lines.iter().filter(|(_, row, baseline)| row != baseline).map(finding));

    let other_builds = record.rows.iter().filter_map(|row| row.build.as_ref());
    let other_builds = other_builds
        .map(|it| format!("the other binary has {}: {}", it.version, it.instructions.join(" ")));
    let notes = [
        Some(format!("all intervals hold together with 99% confidence; `same` is within {}%", (1e4 * rules.margin).round() / 100.0)),
        (!rules.is_interleaved).then(|| "the variants cannot be loaded together, so whole loads took turns, which cancels less drift".into()),
        all.iter().any(|it| it.ratio.is_some() && it.verdict == Verdict::Inconclusive).then(|| "a larger --budget or -r narrows an inconclusive interval".into()),
        comparison.variants[0].quality.map(|it| format!("quality is over {} tokens", it.tokens)),
    ];
    let notes = notes.into_iter().flatten().chain(other_builds.collect::<BTreeSet<_>>()).collect();
    Findings {
        all,
        text: live_table(record, comparison, &lines).to_string(),
        notes,
        missing: Vec::new(),
    }
}
