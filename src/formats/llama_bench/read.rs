//! llama-bench's rows of every age, and our own of the same shape.

use serde_json::{Value, json};

use crate::formats::audit::Places;
use crate::formats::document::{Document, Outcome};
use crate::formats::entry::{Entry, Figure, Setup};
use crate::formats::{Fields, count, number, setup_of};
use crate::record::{Status, Test};
use crate::stats::{self, Margin};
use crate::units::Tokens;

const FORMAT: &str = "llama-bench";

/// As llama-bench's table has them, so that its formats can be matched with each other.
fn add_model(setup: &mut Setup, row: &Fields) {
    let printed = |key, large: f64, units: [&str; 2], step: f64| match number(row, key) {
        Some(value) if value < large => Some(format!("{:.2} {}", value / large * step, units[0])),
        Some(value) => Some(format!("{:.2} {}", value / large, units[1])),
        None => Some(row.get(key)?.as_str()?.to_owned()),
    };
    setup.extend(
        printed("model_size", 1024f64.powi(3), ["MiB", "GiB"], 1024.0).map(|it| ("model_size", it)),
    );
    setup.extend(
        printed("model_n_params", 1e9, ["M", "B"], 1000.0).map(|it| ("model_n_params", it)),
    );
    let is_quant = |word: &&str| {
        let mut rests = ["Q", "IQ", "TQ", "F", "BF", "MXFP", "NVFP"]
            .iter()
            .filter_map(|it| word.strip_prefix(it));
        rests.any(|rest| rest.starts_with(|it: char| it.is_ascii_digit()))
    };
    let quant =
        row.get("model_type").and_then(Value::as_str).and_then(|it| it.split(' ').find(is_quant));
    setup.extend(quant.map(|quant| ("quant", quant.to_owned())));
}

fn test(row: &Fields) -> Result<Test, String> {
    let tokens = |key: &str| match row.get(key) {
        None if key == "n_depth" => Ok(Tokens::ZERO),
        _ => count(row, key)
            .and_then(|it| it.try_into().ok())
            .map(Tokens)
            .ok_or(format!("{key} is not a count")),
    };
    Ok(Test { n_prompt: tokens("n_prompt")?, n_gen: tokens("n_gen")?, n_depth: tokens("n_depth")? })
}

fn samples(row: &Fields, key: &str) -> Vec<f64> {
    let list = row.get(key).and_then(Value::as_array).into_iter().flatten();
    list.filter_map(Value::as_f64).collect()
}

/// A row under JSON's names. Its values may be text.
pub(in crate::formats) fn entry(row: &Fields) -> Result<(Entry, Setup), String> {
    let (test, streams) = (test(row)?, count(row, "n_parallel").unwrap_or(1).max(1));
    let text = |key: &str| row.get(key).and_then(Value::as_str).filter(|it| !it.is_empty());
    let error = text("error").or(text("status").filter(|it| *it == "failed"));
    let mean = number(row, "avg_ts");
    if mean.is_none() && error.is_none() && !row.contains_key("status") {
        return Err("avg_ts is not a rate".into());
    }
    // A spreadsheet can turn 132.052 into 132052, and a ragged row can shift.
    let implied =
        number(row, "avg_ns").map(|time| 1e9 * f64::from(test.length().0) * streams as f64 / time);
    if mean.zip(implied).is_some_and(|(mean, implied)| !(0.5..20.0).contains(&(mean / implied))) {
        return Err("avg_ts does not go with avg_ns and the tokens".into());
    }
    let rates = samples(row, "samples_ts");
    let stated = number(row, "ts_ci_high")
        .zip(number(row, "ts_ci_low"))
        .map(|(high, low)| Margin((high / low).ln() / 2.0));
    let (stated, sampled) = (stated.filter(|it| it.0.is_finite()), Figure::of(&rates));
    let margin = stated.or_else(|| sampled?.margin);
    // CSV and Markdown do not say how many passes gave their deviation, and two is the fewest.
    let from_deviation = || stats::relative_error(mean?, number(row, "stddev_ts")?, 2);
    let noise = sampled
        .and_then(|it| it.noise)
        .or_else(from_deviation)
        .or(stated.map(Margin::relative_error));
    let figure = mean.map(|mean| Figure { mean, margin, noise });
    let (has_prompt, generates) = (test.n_prompt > Tokens::ZERO, test.n_gen > Tokens::ZERO);
    let phase =
        |is_alone: bool, key| if is_alone { figure } else { number(row, key).map(Figure::stated) };
    let decode = phase(!has_prompt, "decode_ts");

    let mut setup = setup_of(row);
    setup.entry("engine").or_insert_with(|| "llama".into());
    add_model(&mut setup, row);
    let name = text("model_type").unwrap_or_default();
    let synthetic_mark = name.strip_suffix(')').and_then(|it| it.rsplit_once("(synthetic"));
    let entry = Entry {
        format: FORMAT,
        model: text("model_type").map(str::to_owned),
        test: Some(test),
        context_tokens: Some((test.n_depth + test.n_prompt).0.into()),
        concurrency: Some(streams),
        output_tokens: generates.then_some(test.n_gen.0.into()),
        prefill: phase(!generates, "prefill_ts"),
        decode,
        combined: figure.filter(|_| has_prompt && generates),
        decode_tok_s_per_stream: decode.map(|rate| rate.mean / streams as f64),
        samples: (!rates.is_empty()).then_some(rates.len() as u64),
        synthetic: synthetic_mark.is_some(),
        layer_cut: synthetic_mark.and_then(|(_, rest)| rest.strip_prefix(", ")).map(str::to_owned),
        interrupted: text("status") == Some(Status::INTERRUPTED),
        fast_fill: text("fill") == Some("fast"),
        error: error.map(str::to_owned),
        remark: text("concerns").map(|it| format!("doubts: {it}")),
        ..Entry::default()
    };
    Ok((entry, setup))
}

pub(in crate::formats) fn object(row: &Fields, document: &mut Document) -> Outcome {
    row.get("avg_ts").and(row.get("n_gen"))?;
    Some(entry(row).map(|(entry, setup)| {
        let times = samples(row, "samples_ns");
        if let Some(audit) = document.audit.as_mut().filter(|_| !times.is_empty()) {
            let tokens = entry.test.map_or(0.0, |it| f64::from(it.length().0));
            let tokens = tokens * entry.concurrency.unwrap_or(1) as f64;
            let rates = Vec::from_iter(times.iter().map(|time| 1e9 * tokens / time));
            // Its deviations lose digits to cancellation, so they are not checked.
            let derived = json!({ "avg_ts": stats::mean(&rates), "avg_ns": stats::mean(&times) });
            // Its mean time is cut, not rounded, and our own rates have two decimals.
            let places: Places = match row.contains_key("ts_ci_low") {
                true => |field| if field == "avg_ns" { -1 } else { 2 },
                false => |field| if field == "avg_ns" { -1 } else { 6 },
            };
            let name = format!("row {}", document.entries.len() + 1);
            audit.compare(&name, &row.clone().into(), &derived, places);
        }
        document.push(entry, setup);
    }))
}

fn is_header<'a>(mut cells: impl Iterator<Item = &'a str> + Clone) -> bool {
    cells.clone().any(|it| it.trim() == "avg_ts") && cells.any(|it| it.trim() == "n_gen")
}

/// As llama-bench writes it, or as a spreadsheet saves it again.
pub(in crate::formats) fn csv(text: &str, document: &mut Document) -> Outcome {
    let found = text.find("avg_ts")?;
    let start = text[..found].rfind('\n').map_or(0, |end| end + 1);
    let delimiter = text[start..found]
        .trim_end_matches(['"', ' '])
        .bytes()
        .last()
        .filter(|it| b",;\t".contains(it))?;
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter);
    let (mut header, mut first_cell) = (Vec::<String>::new(), String::new());
    let read = |cells: csv::Result<csv::StringRecord>| {
        let cells = cells.map_err(|cause| cause.to_string())?;
        let used = cells.len() - cells.iter().rev().take_while(|it| it.trim().is_empty()).count();
        if is_header(Vec::from_iter(&cells).into_iter()) {
            header = cells.iter().take(used).map(|it| it.trim().to_owned()).collect();
            return Ok(());
        }
        let position = cells.position().expect("a reader gives positions");
        let line = || position.line() as usize + text[..start].matches('\n').count();
        let rate_column =
            header.iter().position(|it| it == "avg_ts").ok_or("the header lacks n_gen")?;
        if used <= rate_column || cells.len() < header.len() {
            // Anything else this short is a line of the log.
            if used > 0 && cells[0] == first_cell {
                document.note(format!("the row on line {} is cut short, and is left out", line()));
            }
            return Ok(());
        }
        // One version's header lacked columns near its start, so longer rows are read from their end.
        let extra = used.saturating_sub(header.len());
        let trusted =
            if extra > 0 { header.iter().position(|it| it == "cpu_info").unwrap_or(0) } else { 0 };
        if extra > 0 {
            document.note("its rows are longer than its header, and were read from their end");
        }
        let value = |cell: &str| match cell.trim() {
            number if delimiter != b',' && number.replace(',', ".").parse::<f64>().is_ok() => {
                number.replace(',', ".").into()
            }
            text => Value::from(text),
        };
        let row = header.iter().cloned().zip(cells.iter().skip(extra).map(value)).skip(trusted);
        let row = Fields::from_iter(row);
        if row.get("model_type").is_some_and(|model| model == "") {
            document.note(format!(
                "line {} names no model, as a line of totals would, and is left out",
                line()
            ));
            return Ok(());
        }
        let (entry, setup) =
            entry(&row).map_err(|problem| format!("line {}: {problem}", line()))?;
        cells[0].clone_into(&mut first_cell);
        document.push(entry, setup);
        Ok(())
    };
    Some(builder.from_reader(&text.as_bytes()[start..]).records().try_for_each(read))
}

/// `pp512`, `tg 128` or `pp512+tg128 @ d4096`, as counts under JSON's names.
fn test_fields(label: &str) -> Option<[(&'static str, u32); 3]> {
    let (mut counts, label) =
        ([("n_prompt", 0), ("n_gen", 0), ("n_depth", 0)], label.replace(' ', ""));
    for part in label.split(['+', '@']) {
        let mut kinds = ["pp", "tg", "d"].iter().zip(&mut counts);
        let (digits, count) =
            kinds.find_map(|(kind, (_, count))| Some((part.strip_prefix(kind)?, count)))?;
        *count = digits.parse().ok()?;
    }
    Some(counts)
}

/// A row of a Markdown table, under its headings.
pub(in crate::formats) fn table_row(cells: Fields) -> Result<(Entry, Setup), String> {
    const OTHERS: [(&str, &str); 11] = [
        ("model_type", "model"),
        ("model_size", "size"),
        ("model_n_params", "params"),
        ("backends", "backend"),
        ("n_threads", "threads"),
        ("use_mmap", "mmap"),
        ("use_direct_io", "dio"),
        ("n_parallel", "np"),
        ("prefill_ts", "prefill t/s"),
        ("decode_ts", "decode t/s"),
        ("concerns", "doubts"),
    ];
    let text = |key: &str| cells.get(key).and_then(Value::as_str).unwrap_or_default();
    let counts =
        test_fields(text("test")).ok_or_else(|| format!("{:?} is not a test", text("test")))?;
    // A wrong code page spells ± in many ways.
    let rate = text("t/s").split(' ').next().unwrap_or_default();
    let outcome = if rate == "failed" { ("status", rate) } else { ("avg_ts", rate) };
    let deviation = text("t/s").rsplit_once(' ').map(|(_, deviation)| ("stddev_ts", deviation));
    let engine =
        text("engine").split(' ').next().filter(|it| !it.is_empty()).map(|it| ("engine", it));
    let own = Vec::from_iter(
        [outcome]
            .into_iter()
            .chain(deviation)
            .chain(engine)
            .map(|(key, value)| (key.to_owned(), Value::from(value))),
    );

    let key = |heading: String| {
        let known = super::HEADINGS.iter().chain(&OTHERS).find(|(_, it)| *it == heading);
        known.map_or(heading, |(key, _)| (*key).to_owned())
    };
    let given = cells
        .into_iter()
        .filter(|(_, cell)| cell != "-")
        .map(|(heading, cell)| (key(heading), cell));
    entry(
        &given
            .chain(own)
            .chain(counts.map(|(key, count)| (key.to_owned(), count.into())))
            .collect(),
    )
}
