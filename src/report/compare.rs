//! The verdicts of `compare`, from a live record or from saved rows.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{SETTING_COLUMNS, Table, add_settings, interval, model_label, or_absent};
use crate::error::{Error, Result};
use crate::formats::{Fields, fields, llama_bench, saved};
use crate::record::{Comparison, Record, Test};
use crate::stats::{Ratio, Risk, Verdict};
use crate::units::{Rate, Tokens};

/// One row against its baseline.
pub struct Finding {
    pub label: String,
    pub ratio: Option<Ratio>,
    pub verdict: Verdict,
    /// Both rows as `bench` gives them, and what else there is to say.
    details: Fields,
}

#[derive(Default)]
pub struct Findings {
    pub all: Vec<Finding>,
    pub text: String,
    pub notes: Vec<String>,
    /// A line for each file that lacks some of the baseline's rows.
    missing: Vec<String>,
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

fn add_verdicts(table: &mut Table, lines: &[(Option<Ratio>, String)]) {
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

/// Each line is a variant's number and its row, with the baseline's row.
fn live_table(record: &Record, comparison: &Comparison, lines: &[(usize, usize, usize)]) -> Table {
    let rows = Vec::from_iter(lines.iter().map(|&(_, row, _)| &record.rows[row]));
    let mut table = Table::default();
    table.right("#", lines.iter().map(|(variant, ..)| variant + 1));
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
    add_settings(&mut table, &rows);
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
    let (rules, variants) = (comparison.rules[0], &comparison.variants);
    let baseline_of = |variant: usize| variants[variant].baseline.unwrap_or(variant);
    let lines = (0..variants[0].rows.len()).flat_map(|test| {
        (0..variants.len())
            .map(move |it| (it, variants[it].rows[test], variants[baseline_of(it)].rows[test]))
    });
    let lines = Vec::from_iter(lines);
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
        let label = format!("#{} at {}", variant + 1, row.test);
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

fn text_of(row: &Fields, key: &str) -> Option<String> {
    row.get(key)
        .filter(|it| !it.is_null())
        .map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned))
}

fn test_of(row: &Fields) -> Test {
    let count = |key| {
        Tokens(row.get(key).and_then(Value::as_u64).and_then(|it| it.try_into().ok()).unwrap_or(0))
    };
    Test { n_prompt: count("n_prompt"), n_gen: count("n_gen"), n_depth: count("n_depth") }
}

fn describe(row: &Fields) -> String {
    format!("{} at {}", or_absent(text_of(row, "model_type")), test_of(row))
}

/// Each line is a file's name, the baseline's row and that file's.
fn saved_table(lines: &[(&str, &Fields, &Fields)], findings: &[Finding]) -> Table {
    let mut table = Table::default();
    let varies = |cells: &Vec<String>| cells.iter().any(|cell| *cell != cells[0]);
    let files = Vec::from_iter(lines.iter().map(|(file, ..)| file.to_string()));
    if varies(&files) {
        table.left("file", files);
    }
    let cells = |key| Vec::from_iter(lines.iter().map(|(.., row)| or_absent(text_of(row, key))));
    table.left("model", cells("model_type"));
    let others = [("engine", "engine"), ("n_threads", "threads"), ("n_parallel", "np")];
    for (key, heading) in
        others.into_iter().chain(SETTING_COLUMNS).filter(|(key, _)| varies(&cells(key)))
    {
        table.right(heading, cells(key));
    }
    let rate = |row: &Fields| or_absent(row.get("avg_ts").and_then(Value::as_f64).map(Rate));
    table.right("test", lines.iter().map(|(.., row)| test_of(row)));
    table.right("baseline t/s", lines.iter().map(|(_, baseline, _)| rate(baseline)));
    table.right("t/s", lines.iter().map(|(.., row)| rate(row)));
    add_verdicts(
        &mut table,
        &Vec::from_iter(findings.iter().map(|it| (it.ratio, it.verdict.to_string()))),
    );
    table
}

/// Each file is its name and its rows. The first is the baseline, and each other must match some of it.
pub fn saved(files: &[(String, Vec<Fields>)], margin: f64) -> Result<Findings> {
    let [(first, baseline), others @ ..] = files else {
        return Err(Error::Usage("name two result files".into()));
    };
    let (mut lines, mut notes, mut missing) = (Vec::new(), Vec::new(), Vec::new());
    for (name, rows) in others {
        let matches = saved::matches(baseline, rows);
        let matched = matches.iter().flatten().count();
        if matched == 0 {
            let reason = rows.first().and_then(|row| saved::mismatch(baseline, row));
            let reason = reason
                .map_or("one holds no rows".into(), |it| format!("the nearest differ in {it}"));
            return Err(Error::Usage(format!(
                "no row of {name} has the model, test and settings of one of {first}; {reason}"
            )));
        }
        lines.extend(
            rows.iter()
                .zip(matches)
                .filter_map(|(row, it)| Some((name.as_str(), &baseline[it?], row))),
        );
        missing.extend(
            (matched < baseline.len()).then(|| {
                format!("{name} lacks {} of the baseline's rows", baseline.len() - matched)
            }),
        );
        for (file, count) in
            [(first, baseline.len()), (name, rows.len())].into_iter().filter(|it| it.1 > matched)
        {
            notes.push(format!(
                "{} of the {count} rows of {file} have no match, and were not compared",
                count - matched
            ));
        }
    }
    let risk = Risk::USUAL.shared_by(lines.len());
    let finding = |&(file, a, b): &(&str, &Fields, &Fields)| {
        let ratio = saved::ratio(a, b, risk);
        let details = json!({
            "test": test_of(b).to_string(),
            "file": file,
            "confidence": 1.0 - risk.0,
            "margin": margin,
            "interleaved": false,
            "other_differences": saved::other_differences(a, b),
            "a": a,
            "b": b,
        });
        let verdict = ratio.map_or(Verdict::Inconclusive, |ratio| ratio.verdict(margin));
        Finding { label: describe(b), ratio, verdict, details: fields(details) }
    };
    let all = Vec::from_iter(lines.iter().map(finding));
    let differences =
        BTreeSet::from_iter(lines.iter().flat_map(|(_, a, b)| saved::other_differences(a, b)));
    notes.extend(differences.into_iter().map(|it| format!("the runs also differ in {it}")));
    notes.push(
        "drift between the runs is not cancelled: the intervals cover only the noise within each"
            .into(),
    );
    // In the text too, since that is what a pull request gets.
    let remarks =
        String::from_iter(notes.iter().map(|note| format!("- {}\n", super::table::escape(note))));
    Ok(Findings { text: format!("{}\n{remarks}", saved_table(&lines, &all)), all, notes, missing })
}
