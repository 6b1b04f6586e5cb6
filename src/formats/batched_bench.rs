//! llama-batched-bench's rows, whose rates are totals over the streams.

use serde_json::Value;

use super::document::{Document, Outcome};
use super::entry::{Entry, Figure, Setup};
use super::{Fields, count, number, setup_of};
use crate::record::Test;
use crate::units::Tokens;

pub(super) const DECODE_HEADING: &str = "S_TG t/s";

/// The names of the prompt, the generation, the streams and the two rates.
fn entry(
    row: &Fields,
    [prompt, generation, streams, prefill, decode]: [&str; 5],
) -> Result<(Entry, Setup), String> {
    let whole = |key: &str| {
        count(row, key).and_then(|it| u32::try_from(it).ok()).ok_or(format!("{key} is not a count"))
    };
    let (test, streams) = (
        Test { n_prompt: Tokens(whole(prompt)?), ..Test::decode(whole(generation)?) },
        whole(streams)?,
    );
    let rate = |key: &str, tokens: Tokens| {
        let rate = || number(row, key).map(Figure::stated).ok_or(format!("{key} is not a rate"));
        (tokens > Tokens::ZERO).then(rate).transpose()
    };
    let decode = rate(decode, test.n_gen)?;
    let entry = Entry {
        format: "llama-batched-bench",
        model: row.get("model_name").and_then(Value::as_str).map(str::to_owned),
        test: Some(test),
        context_tokens: Some(test.n_prompt.0.into()),
        concurrency: Some(streams.into()),
        output_tokens: Some(test.n_gen.0.into()),
        prefill: rate(prefill, test.n_prompt)?,
        decode,
        decode_tok_s_per_stream: decode
            .filter(|_| streams > 0)
            .map(|it| it.mean / f64::from(streams)),
        samples: Some(1),
        remark: (count(row, "is_pp_shared") == Some(1))
            .then(|| "the streams shared one prompt".into()),
        ..Entry::default()
    };
    let mut setup = setup_of(row);
    setup.insert("engine", "llama".into());
    Ok((entry, setup))
}

pub(super) fn object(row: &Fields, document: &mut Document) -> Outcome {
    row.get("speed_tg")?;
    Some(
        entry(row, ["pp", "tg", "pl", "speed_pp", "speed_tg"])
            .map(|(entry, setup)| document.push(entry, setup)),
    )
}

pub(super) fn table_row(row: Fields) -> Result<(Entry, Setup), String> {
    entry(&row, ["PP", "TG", "B", "S_PP t/s", DECODE_HEADING])
}
