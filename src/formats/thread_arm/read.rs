//! Reads a `thread-arm` file as one entry. Such a file holds the runs of one request on Ollama at one
//! thread count, and comes from the experiment that `mod.rs` describes, or from `llm-dyno export`.

use serde_json::{Value, json};

use super::summaries::{self, COLD_PREFILL, COLD_TTFT, derived_places, numbers, places};
use crate::formats::audit::Audit;
use crate::formats::document::{Document, Outcome};
use crate::formats::entry::{Entry, Figure};
use crate::formats::json::{Fields, count, fields, minimum, string};
use crate::formats::setup::setup_of;
use crate::stats;
use crate::units::Bytes;

pub fn read_object(arm: &Fields, document: &mut Document) -> Result<Outcome, String> {
    if !arm.contains_key("arm_label") || !arm.contains_key("num_thread") {
        return Ok(Outcome::OtherFormat);
    }
    let Some(Value::Array(runs)) = arm.get("runs") else {
        return Err("the arm has no list of runs".into());
    };
    if let Some(audit) = &mut document.audit {
        check(audit, arm, runs);
    }
    let setup = fields(json!({
        "model_name": arm.get("model_tag"),
        "quant": arm.get("quantization"),
        "n_threads": arm.get("num_thread"),
        "build_commit": arm.get("ollama_version"),
        "cpu_info": arm.get("box_class"),
    }));
    document.push(entry(arm, runs), setup_of(&setup));
    Ok(Outcome::Read)
}

/// For `show --check`, compares the rates and summaries in the file with those that its runs imply.
fn check(audit: &mut Audit, arm: &Fields, runs: &[Value]) {
    for (index, run) in runs.iter().enumerate() {
        check_run(audit, &format!("runs[{index}]"), run);
    }
    if let Some(warm_up) = arm.get("warmup_discarded") {
        check_run(audit, "warmup_discarded", warm_up);
    }
    let stated = arm.get("derived").unwrap_or(&Value::Null);
    audit.compare("derived", stated, &summaries::derived(runs), derived_places);
}

fn check_run(audit: &mut Audit, path: &str, run: &Value) {
    if run.is_object() {
        let derived = json!({ "decode_tok_s": summaries::their_decode_rate(run) });
        audit.compare(path, run, &derived, places);
    }
}

fn entry(arm: &Fields, runs: &[Value]) -> Entry {
    let is_true = |key: &str| arm.get(key) == Some(&Value::Bool(true));
    // An entry has room for only one token count, but runs can differ, as when a reply ends early.
    // The smallest count is the one that every run reached.
    let least_count = |key: &str| minimum(&numbers(runs, key)).map(|count| count as u64);
    let decode = Figure::of(&Vec::from_iter(runs.iter().filter_map(summaries::our_decode_rate)));
    let mut entry = Entry {
        format: "thread-arm",
        model: string(arm, "model_tag").map(str::to_owned),
        context_tokens: least_count("prompt_eval_count"),
        concurrency: Some(1),
        output_tokens: least_count("eval_count"),
        decode,
        decode_tok_s_per_stream: decode.map(|rate| rate.mean),
        ttft_ms: stats::median(&numbers(runs, COLD_TTFT)),
        memory_bytes: count(arm, "size_total").map(Bytes),
        samples: Some(runs.len() as u64),
        synthetic: is_true("synthetic_model"),
        layer_cut: string(arm, "layer_cut").map(str::to_owned),
        interrupted: is_true("interrupted"),
        ..Entry::default()
    };
    if decode.is_none() {
        entry.error = Some("no run has a rate".into());
    }
    if is_true("contention_suspected") {
        entry.add_remark("warnings: contention".into());
    }
    // `COLD_TTFT` is set only in runs that computed their whole prompt. If no run has it, the
    // prompt came from a cache, and the file's prompt timings would look far too good.
    if entry.ttft_ms.is_some() {
        entry.prefill = Figure::of(&numbers(runs, COLD_PREFILL));
    } else {
        let remark = "its prompt was cached, so its time to the first token is left out, and its prefill rate too";
        entry.add_remark(remark.into());
    }
    entry
}
