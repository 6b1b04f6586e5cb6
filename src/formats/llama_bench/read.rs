//! Reads the JSON rows of any version of llama.cpp's `llama-bench`, and those of `llm-dyno bench`. The
//! readers of CSV and of Markdown turn their rows into the same fields, and then call `entry`.
//!
//! In the field names, `ts` stands for tokens per second.

use serde_json::{Value, json};

use crate::formats::audit::{Audit, Places};
use crate::formats::document::{Document, Outcome};
use crate::formats::entry::{Entry, Figure};
use crate::formats::json::{Fields, count, number, required_count, string};
use crate::formats::setup::{Setup, setup_of};
use crate::record::{Status, Test};
use crate::stats::{self, Margin};
use crate::units::{Bytes, Tokens};

/// The name of a quant type is one of these prefixes followed by a digit, as in `Q4_K` or `BF16`.
const QUANT_PREFIXES: [&str; 7] = ["Q", "IQ", "TQ", "F", "BF", "MXFP", "NVFP"];

pub fn read_object(row: &Fields, document: &mut Document) -> Result<Outcome, String> {
    if !row.contains_key("avg_ts") || !row.contains_key("n_gen") {
        return Ok(Outcome::OtherFormat);
    }
    let (entry, setup) = entry(row)?;
    if let Some(audit) = &mut document.audit {
        check_means(audit, document.entries.len() + 1, row, &entry);
    }
    document.push(entry, setup);
    Ok(Outcome::Read)
}

/// Checks a row's means against its samples. The standard deviations are not checked, because
/// llama-bench's formula for them loses digits.
fn check_means(audit: &mut Audit, row_number: usize, row: &Fields, entry: &Entry) {
    let times = samples(row, "samples_ns");
    if times.is_empty() {
        return;
    }
    let tokens_per_stream = entry.test.map_or(0.0, |test| f64::from(test.length().0));
    let tokens = tokens_per_stream * entry.concurrency.unwrap_or(1) as f64;
    let rates = Vec::from_iter(times.iter().map(|time| 1e9 * tokens / time));
    let derived = json!({ "avg_ts": stats::mean(&rates), "avg_ns": stats::mean(&times) });
    // llama-bench truncates its mean time, so that is checked only to tens of nanoseconds. Rates are
    // checked to six decimals, or to two in a row of llm-dyno's.
    let is_from_llm_dyno = row.contains_key("ts_ci_low");
    let places: Places = match is_from_llm_dyno {
        true => |field| if field == "avg_ns" { -1 } else { 2 },
        false => |field| if field == "avg_ns" { -1 } else { 6 },
    };
    audit.compare(&format!("row {row_number}"), &row.clone().into(), &derived, places);
}

/// Converts a row whose keys are llama-bench's field names. Its numbers may be given as text.
pub fn entry(row: &Fields) -> Result<(Entry, Setup), String> {
    let test = test(row)?;
    let streams = count(row, "n_parallel").unwrap_or(1).max(1);
    let text = |key: &str| string(row, key).filter(|text| !text.is_empty());
    let error = text("error").or(text("status").filter(|status| *status == "failed"));
    let mean = number(row, "avg_ts");
    // Only a row of llm-dyno's may lack a rate, and such a row has a status or an error.
    if mean.is_none() && error.is_none() && !row.contains_key("status") {
        return Err("avg_ts is not a rate".into());
    }
    if let (Some(mean), Some(time_ns)) = (mean, number(row, "avg_ns")) {
        check_rate_against_time(mean, time_ns, test, streams)?;
    }
    let rates = samples(row, "samples_ts");
    let overall = mean.map(|mean| figure(row, mean, &rates));

    // If a test has both phases, `avg_ts` covers both, and only llm-dyno adds each phase's own rate.
    let has_prompt = test.n_prompt > Tokens::ZERO;
    let generates = test.n_gen > Tokens::ZERO;
    let prefill = if generates { number(row, "prefill_ts").map(Figure::stated) } else { overall };
    let decode = if has_prompt { number(row, "decode_ts").map(Figure::stated) } else { overall };
    let combined = if has_prompt && generates { overall } else { None };

    let model = text("model_type");
    let synthetic_note = model.and_then(synthetic_note);
    let entry = Entry {
        format: "llama-bench",
        model: model.map(str::to_owned),
        test: Some(test),
        context_tokens: Some((test.n_depth + test.n_prompt).0.into()),
        concurrency: Some(streams),
        output_tokens: generates.then_some(test.n_gen.0.into()),
        prefill,
        decode,
        combined,
        decode_tok_s_per_stream: decode.map(|rate| rate.mean / streams as f64),
        samples: (!rates.is_empty()).then_some(rates.len() as u64),
        synthetic: synthetic_note.is_some(),
        layer_cut: synthetic_note.and_then(|note| note.strip_prefix(", ")).map(str::to_owned),
        interrupted: text("status") == Some(Status::INTERRUPTED),
        fast_fill: text("fill") == Some("fast"),
        error: error.map(str::to_owned),
        remark: text("concerns").map(|kinds| format!("warnings: {kinds}")),
        ..Entry::default()
    };
    Ok((entry, setup(row)))
}

fn test(row: &Fields) -> Result<Test, String> {
    let n_prompt = required_count(row, "n_prompt")?;
    let n_gen = required_count(row, "n_gen")?;
    // Older versions of llama-bench have no depth.
    let n_depth = if row.contains_key("n_depth") { required_count(row, "n_depth")? } else { 0 };
    Ok(Test { n_prompt: Tokens(n_prompt), n_gen: Tokens(n_gen), n_depth: Tokens(n_depth) })
}

/// Refuses a rate that is far from what the row's time implies. A spreadsheet can turn 132.052 into
/// 132052, and a missing cell can shift a row's values into the wrong columns.
fn check_rate_against_time(
    rate: f64,
    time_ns: f64,
    test: Test,
    streams: u64,
) -> Result<(), String> {
    let implied_rate = 1e9 * f64::from(test.length().0) * streams as f64 / time_ns;
    // One slow pass can put the mean of the rates far above the rate of the mean time.
    let plausible_ratios = 0.5..20.0;
    if !plausible_ratios.contains(&(rate / implied_rate)) {
        return Err("avg_ts does not go with avg_ns and the tokens".into());
    }
    Ok(())
}

fn samples(row: &Fields, key: &str) -> Vec<f64> {
    match row.get(key) {
        Some(Value::Array(samples)) => samples.iter().filter_map(Value::as_f64).collect(),
        _ => Vec::new(),
    }
}

/// Gives a mean rate its uncertainty, from the best that the row offers: samples, an interval or a
/// standard deviation.
fn figure(row: &Fields, mean: f64, sampled_rates: &[f64]) -> Figure {
    let sampled = Figure::of(sampled_rates).unwrap_or(Figure::stated(mean));
    let stated_margin = stated_margin(row);
    let mut noise = sampled.noise;
    if noise.is_none()
        && let Some(deviation) = number(row, "stddev_ts")
    {
        // CSV and Markdown do not say how many passes there were, so we assume the fewest: two.
        noise = stats::relative_error(mean, deviation, 2);
    }
    Figure {
        mean,
        margin: stated_margin.or(sampled.margin),
        noise: noise.or(stated_margin.map(Margin::relative_error)),
    }
}

/// Reads the interval of a row of llm-dyno's. A margin is half its width on a logarithmic scale.
fn stated_margin(row: &Fields) -> Option<Margin> {
    let half_width = (number(row, "ts_ci_high")? / number(row, "ts_ci_low")?).ln() / 2.0;
    half_width.is_finite().then_some(Margin(half_width))
}

/// llm-dyno ends the name of a synthetic model with `(synthetic)` or `(synthetic, 2 of 80 layers)`.
/// Returns the text between `synthetic` and the closing parenthesis, or `None` for a real model.
fn synthetic_note(model_type: &str) -> Option<&str> {
    let (_, note) = model_type.strip_suffix(')')?.rsplit_once("(synthetic")?;
    Some(note)
}

fn setup(row: &Fields) -> Setup {
    let mut setup = setup_of(row);
    setup.entry("engine").or_insert_with(|| "llama".into());
    // llama-bench's table has only rounded sizes. Exact ones are rounded in the same way, so that a
    // row of JSON or CSV can be matched with a row of a table.
    let mut add_rounded = |key, as_in_table: fn(f64) -> String| {
        if let Some(exact) = number(row, key) {
            setup.insert(key, as_in_table(exact));
        } else if let Some(already_rounded) = string(row, key) {
            setup.insert(key, already_rounded.to_owned());
        }
    };
    add_rounded("model_size", size_as_in_table);
    add_rounded("model_n_params", parameters_as_in_table);
    if let Some(model_type) = string(row, "model_type")
        && let Some(quant) = model_type.split(' ').find(|word| is_quant_type(word))
    {
        setup.insert("quant", quant.to_owned());
    }
    setup
}

fn size_as_in_table(bytes: f64) -> String {
    let gib = bytes / Bytes::GIB;
    if gib < 1.0 { format!("{:.2} MiB", gib * 1024.0) } else { format!("{gib:.2} GiB") }
}

fn parameters_as_in_table(parameters: f64) -> String {
    let billions = parameters / 1e9;
    if parameters < 1e9 {
        format!("{:.2} M", billions * 1000.0)
    } else {
        format!("{billions:.2} B")
    }
}

fn is_quant_type(word: &str) -> bool {
    let mut after_prefixes = QUANT_PREFIXES.iter().filter_map(|prefix| word.strip_prefix(prefix));
    after_prefixes.any(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
}
