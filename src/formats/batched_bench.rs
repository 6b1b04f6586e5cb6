//! Reads the results of llama.cpp's `llama-batched-bench`, which times several sequences at once.
//! That tool prints a Markdown table or JSON lines. Its rates are totals over all streams.

use super::document::{Document, Outcome};
use super::entry::{Entry, Figure};
use super::json::{Fields, count, number, required_count, string};
use super::setup::{Setup, setup_of};
use crate::record::Test;
use crate::units::Tokens;

/// The heading of the decode rate, by which the tool's table is recognised.
pub const DECODE_HEADING: &str = "S_TG t/s";

/// What the values of a row are called. The table and the JSON use different names.
struct Names {
    prompt_tokens: &'static str,
    generated_tokens: &'static str,
    streams: &'static str,
    prefill_rate: &'static str,
    decode_rate: &'static str,
}

const JSON_NAMES: Names = Names {
    prompt_tokens: "pp",
    generated_tokens: "tg",
    streams: "pl",
    prefill_rate: "speed_pp",
    decode_rate: "speed_tg",
};

const TABLE_NAMES: Names = Names {
    prompt_tokens: "PP",
    generated_tokens: "TG",
    streams: "B",
    prefill_rate: "S_PP t/s",
    decode_rate: DECODE_HEADING,
};

pub fn read_object(row: &Fields, document: &mut Document) -> Result<Outcome, String> {
    if !row.contains_key(JSON_NAMES.decode_rate) {
        return Ok(Outcome::OtherFormat);
    }
    let (entry, setup) = entry(row, &JSON_NAMES)?;
    document.push(entry, setup);
    Ok(Outcome::Read)
}

/// Converts a row of the Markdown table, whose keys are the table's headings.
pub fn table_entry(row: &Fields) -> Result<(Entry, Setup), String> {
    entry(row, &TABLE_NAMES)
}

fn entry(row: &Fields, names: &Names) -> Result<(Entry, Setup), String> {
    let n_prompt = required_count(row, names.prompt_tokens)?;
    let n_gen = required_count(row, names.generated_tokens)?;
    let streams = required_count(row, names.streams)?;
    let decode = rate(row, names.decode_rate, n_gen)?;
    let prefill = rate(row, names.prefill_rate, n_prompt)?;
    let mut entry = Entry {
        format: "llama-batched-bench",
        model: string(row, "model_name").map(str::to_owned),
        test: Some(Test { n_prompt: Tokens(n_prompt), ..Test::decode(n_gen) }),
        context_tokens: Some(n_prompt.into()),
        concurrency: Some(streams.into()),
        output_tokens: Some(n_gen.into()),
        prefill,
        decode,
        samples: Some(1),
        ..Entry::default()
    };
    if streams > 0 {
        entry.decode_tok_s_per_stream = decode.map(|rate| rate.mean / f64::from(streams));
    }
    if count(row, "is_pp_shared") == Some(1) {
        entry.add_remark("the streams shared one prompt".into());
    }
    let mut setup = setup_of(row);
    setup.insert("engine", "llama".into());
    Ok((entry, setup))
}

/// Reads the rate of a phase. A phase of no tokens has no rate, whatever the tool printed for it.
fn rate(row: &Fields, key: &str, tokens: u32) -> Result<Option<Figure>, String> {
    if tokens == 0 {
        return Ok(None);
    }
    match number(row, key) {
        Some(rate) => Ok(Some(Figure::stated(rate))),
        None => Err(format!("{key} is not a rate")),
    }
}
