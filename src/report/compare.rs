//! The verdicts of `compare`, and those of a live record.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Table, add_settings, interval, model_label, or_absent};
use crate::formats::{Fields, fields, llama_bench};
use crate::record::{Comparison, Record, Row, Status};
use crate::stats::{Ratio, Verdict};
use crate::units::Rate;

/// One row against its baseline.
pub struct Finding {
    pub label: String,
    pub ratio: Option<Ratio>,
    pub verdict: Verdict,
    /// A side lacks some of its passes or rounds, because its run was stopped.
    pub is_interrupted: bool,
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

/// What `--fail-if-slower` makes of one row.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Gate {
    Passed,
    Failed,
    Undecided,
}

impl Finding {
    /// Only the interval is evidence. A row without a rate fails, since the check could not be made.
    fn gate(&self, share: f64) -> Gate {
        match self.ratio.map(|ratio| ratio.is_slower_by(share)) {
            None | Some(Some(true)) => Gate::Failed,
            Some(Some(false)) if !self.is_interrupted => Gate::Passed,
            Some(_) => Gate::Undecided,
        }
    }

    fn status(&self) -> &'static str {
        match self.ratio {
            _ if self.is_interrupted => Status::INTERRUPTED,
            Some(_) => "ok",
            None => "failed",
        }
    }

    /// For tables and sentences.
    pub(super) fn verdict_text(&self) -> String {
        marked(&self.verdict.to_string(), self.is_interrupted)
    }

    /// `0.950 (0.900 to 1.003)`.
    fn ratio_text(&self) -> Option<String> {
        let ratio = self.ratio?;
        let range = interval(ratio).unwrap_or("no interval".into());
        Some(format!("{:.3} ({})", ratio.value, marked(&range, self.is_interrupted)))
    }
}

fn marked(text: &str, is_interrupted: bool) -> String {
    if is_interrupted { format!("{text}, {}", Status::INTERRUPTED) } else { text.to_owned() }
}

pub(super) fn percent(share: f64) -> String {
    format!("{}%", (1e4 * share).round() / 100.0)
}

impl Findings {
    /// `fail_if_slower` is the gate's share, if there is a gate.
    pub fn rows(&self, fail_if_slower: Option<f64>) -> Vec<Fields> {
        let row = |finding: &Finding| {
            let (low, high) = finding.ratio.and_then(|ratio| ratio.interval).unzip();
            let own = json!({
                "ratio": finding.ratio.map(|ratio| ratio.value),
                "ratio_ci_low": low,
                "ratio_ci_high": high,
                "verdict": finding.verdict,
                "gate": fail_if_slower.map(|share| finding.gate(share)),
                "status": finding.status(),
            });
            fields(own).into_iter().chain(finding.details.clone()).collect()
        };
        self.all.iter().map(row).collect()
    }

    /// A line for each row that is known to be slower by more than `share`, or has no rate.
    pub fn regressions(&self, share: f64) -> Vec<String> {
        let mut lines = Vec::new();
        for finding in self.all.iter().filter(|finding| finding.gate(share) == Gate::Failed) {
            let label = &finding.label;
            lines.push(match finding.ratio_text() {
                Some(ratio) => {
                    format!("{label} is more than {} slower: its ratio is {ratio}", percent(share))
                }
                None => format!("{label} has no rate to compare"),
            });
        }
        lines.extend(self.missing.clone());
        lines
    }

    /// A line about the rows that may or may not be slower by more than `share`, with the lowest of them.
    pub fn undecided(&self, share: f64) -> Option<String> {
        let open = Vec::from_iter(self.all.iter().filter(|it| it.gate(share) == Gate::Undecided));
        let value = |finding: &Finding| finding.ratio.map_or(0.0, |ratio| ratio.value);
        let lowest = open.iter().min_by(|a, b| value(a).total_cmp(&value(b)))?;
        Some(format!(
            "these results cannot tell whether {} of {} rates are more than {} slower, so those do not fail the gate; the lowest is {}, with a ratio of {}",
            open.len(),
            self.all.len(),
            percent(share),
            lowest.label,
            lowest.ratio_text()?
        ))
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

/// The baseline's rate in the rounds of a variant that had its verdict early. The machine may have
/// drifted since, so the baseline's rate over all rounds is not the one to set beside that variant's.
fn baseline_meanwhile(row: &Row, baseline: &Row) -> Option<Rate> {
    if row.error().is_some() || row.rounds() >= baseline.rounds() {
        return None;
    }
    let shared = Row { passes: baseline.passes[..row.rounds()].to_vec(), ..baseline.clone() };
    shared.estimate(None).map(|estimate| estimate.mean)
}

fn live_table(record: &Record, comparison: &Comparison, lines: &[(usize, usize, usize)]) -> Table {
    let rows = Vec::from_iter(lines.iter().map(|&(_, row, _)| &record.rows[row]));
    let mut table = Table::default();
    table.right("#", lines.iter().map(|(variant, ..)| variant + 1));
    add_setups(&mut table, record, &rows);
    table.right("test", rows.iter().map(|row| row.test));
    table.right("t/s", rows.iter().map(|row| or_absent(row.estimate(None).map(|it| it.mean))));
    table.sparse(
        "baseline t/s in its rounds",
        lines.iter().map(|&(_, row, baseline)| {
            baseline_meanwhile(&record.rows[row], &record.rows[baseline])
        }),
    );
    table.right("rounds", rows.iter().map(|row| row.rounds()));
    let judged = lines.iter().map(|&(variant, row, baseline)| {
        let (rules, row, baseline) =
            (comparison.rules_of(row), &record.rows[row], &record.rows[baseline]);
        match (row.error(), comparison.variants[variant].baseline) {
            (Some(_), _) => (None, "failed".to_owned()),
            (_, None) => (None, marked("baseline", row.is_interrupted())),
            _ => {
                let verdict = rules.verdict(row, baseline).to_string();
                (rules.ratio(row, baseline), marked(&verdict, row.is_interrupted()))
            }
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
            "rounds": row.rounds(),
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
            is_interrupted: row.is_interrupted() && first.error().is_none(),
            details,
        }
    };
    let all =
        Vec::from_iter(lines.iter().filter(|(_, row, baseline)| row != baseline).map(finding));

    let other_builds = record.rows.iter().filter_map(|row| row.build.as_ref());
    let other_builds = other_builds
        .map(|it| format!("the other binary has {}: {}", it.version, it.instructions.join(" ")));
    let notes = [
        Some(format!("all intervals hold together with 99% confidence; `same` is within {}", percent(rules.margin))),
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
