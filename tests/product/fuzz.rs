//! Fuzzes each kind of file that users give to llm-dyno. A mutated file that can still be read is
//! also put through everything else that is done with such a file.

use llm_dyno::Progress;
use llm_dyno::internals::{Document, Export, RunConfig, compare_saved, page, read_suite};
use llm_dyno::model::ModelFiles;
use llm_dyno::model::manifest::{self, Listing};
use llm_dyno::record::{Origin, Target};
use llm_dyno::units::Sha256;
use serde_json::json;

use crate::fuzzer::survives;
use crate::support::Sandbox;
use crate::{results, run};

const SWEEP: &str = "bench -m m.gguf -t 1 -p 8 -n 4 -pg 4,4 -d 0,80 -r 2";
const REQUEST: &str = "run -m m.gguf -t 1 --prompt hi -n 4 -r 2 --speculate ngram";

fn read_all(sandbox: &Sandbox, folder: &str) -> Vec<Vec<u8>> {
    sandbox.files(folder).iter().map(|path| std::fs::read(path).unwrap()).collect()
}

fn printed(sandbox: &Sandbox, format: &str) -> String {
    sandbox.run(&format!("{SWEEP} -o {format}")).exits(0).stdout
}

/// Fuzzes the readers of result files. `is_intended_format` tells whether an input is in the format
/// under test, so that seeds in other formats are not used.
fn results_survive(
    sandbox: &Sandbox,
    seeds: &[impl AsRef<[u8]>],
    is_intended_format: fn(&str, &Document) -> bool,
) {
    let path = sandbox.path("f");
    survives(&path, seeds, || {
        let Ok(document) = Document::read_and_check(&path) else { return false };
        let all = [document];
        drop(page(&all));
        drop(compare_saved(&all[0], &all, 0.02, 0.3));
        for target in [Target::Registry, Target::BenchmarkResult, Target::ThreadArm] {
            let origin = Some(Origin { repository: "a/b".into(), revision: "0".repeat(40) });
            let mut export = Export { origin, ..Export::default() };
            if let Some(record) = &all[0].record {
                drop(export.add(record, &path, target));
            }
        }
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        !all[0].entries.is_empty() && is_intended_format(text.trim_start(), &all[0])
    });
}

#[test]
fn records() {
    let sandbox = Sandbox::with_model();
    for command in [
        SWEEP,
        REQUEST,
        "profile -m m.gguf -t 1 --budget 0.01",
        "compare -m m.gguf -t 1 -p 0 -n 8 -r 2 -fa 0,1 --quality -c 16 --chunks 1",
        "tune -m m.gguf -t 1 -p 0 -n 8 -ub 64,128 -fa 0,1 --budget 0.01",
        "memory -m m.gguf -c 256",
    ] {
        sandbox.run(command).exits(0);
    }
    results_survive(&sandbox, &read_all(&sandbox, "results"), |_, document| {
        document.record.is_some()
    });
}

#[test]
fn json_results() {
    let sandbox = Sandbox::with_model();
    let record = results::last_record(&sandbox, REQUEST, "run");
    let to = "--to registry,thread-arm --out e";
    sandbox.run(&format!("export {record} {to}")).exits(0);
    let batched = json!({ "pp": 8, "tg": 4, "pl": 2, "speed_pp": 9.5, "speed_tg": 2.5 });
    let timings = json!({ "prompt_n": 9, "prompt_ms": 3.5, "predicted_n": 4, "predicted_ms": 8.5 });
    let run = json!({ "warmup": false, "status": "completed", "server_measurements": { "timings": timings } });
    let result = json!({ "schema_version": "benchmark-result-1.0.0", "runs": [run, run] });
    let mut seeds = read_all(&sandbox, "e");
    let texts = [
        printed(&sandbox, "json"),
        printed(&sandbox, "jsonl"),
        batched.to_string(),
        result.to_string(),
    ];
    seeds.extend(texts.map(Vec::from));
    results_survive(&sandbox, &seeds, |text, document| {
        text.starts_with(['[', '{']) && document.record.is_none()
    });
}

#[test]
fn csv() {
    let sandbox = Sandbox::with_model();
    let csv = printed(&sandbox, "csv");
    results_survive(&sandbox, &[csv.replace(',', ";"), csv], |text, _| {
        text.contains("avg_ts") && !text.contains("\":")
    });
}

#[test]
fn markdown() {
    let sandbox = Sandbox::with_model();
    let seeds = [
        printed(&sandbox, "md") + "\nbuild: 0a1b2c3 (1234)\n",
        format!("## m\nmain: n_batch = 8, n_threads = 2\n{}", results::BATCHED_TABLE),
    ];
    results_survive(&sandbox, &seeds, |text, _| text.contains("t/s"));
}

#[test]
fn registry_pages() {
    results_survive(&Sandbox::new(), &[results::REGISTRY_PAGE], |text, _| {
        text.contains("schema version:")
    });
}

fn manifests_survive(sandbox: &Sandbox, seeds: &[String], is_intended_format: fn(&[u8]) -> bool) {
    let path = sandbox.path("f.sha256");
    survives(&path, seeds, || {
        let Ok(mut listing) = Listing::read(&path) else { return false };
        // A mutated path could name any file on this machine, so only those in the sandbox are
        // read.
        listing.files.retain(|file| {
            file.path.canonicalize().is_ok_and(|real| real.starts_with(sandbox.path("")))
        });
        drop(manifest::verify(&listing.files[..listing.files.len().min(1)], Progress::Hidden));
        is_intended_format(&sandbox.read("f.sha256"))
    });
}

#[test]
fn checksums() {
    let (hex, base64) = (Sha256::of(""), "47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=");
    let seeds = [
        format!("# sums\n{hex}  a b.gguf\n\\{hex} *c\\\\d\\ne\n"),
        format!("SHA256 (a.gguf) = {base64}\nSIZE (a.gguf) = 0\nMD5 (a.gguf) = 00\n"),
        hex.to_string(),
    ];
    manifests_survive(&Sandbox::new(), &seeds, |text| !text.starts_with(b"{"));
}

#[test]
fn manifests() {
    let (sandbox, sha256) = (Sandbox::with_model(), Sha256::of(""));
    sandbox.run("quantize -m m.gguf --quant Q4_0 --allow-requantize --out q.gguf").exits(0);
    let layer = json!({ "mediaType": "a", "digest": format!("sha256:{sha256}"), "size": 0 });
    let seeds = [
        sandbox.run("manifest m.gguf --tensors").exits(0).stdout,
        String::from_utf8(sandbox.read("q.gguf.manifest.json")).unwrap(),
        json!({ "config": layer, "layers": [layer] }).to_string(),
        json!({ "filename": "m.gguf", "relative_local_path": "a/m.gguf", "sha256": sha256, "size_bytes": 0 }).to_string(),
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize 0\n"),
    ];
    manifests_survive(&sandbox, &seeds, |text| {
        text.starts_with(b"{") || text.starts_with(b"version")
    });
}

#[test]
fn suites_and_their_configs() {
    let (sandbox, context) =
        (Sandbox::new(), json!({ "generator": "numbered-records-v1", "record_count": 2 }));
    let bounds = json!({ "minimum_completion_tokens": 2, "maximum_prompt_tokens": 99 });
    let whole =
        run::suite(json!({ "synthetic_context": context, "acceptance": bounds })).to_string();
    sandbox.write("p/s.json", &whole);
    let path = sandbox.path("f");
    survives(&path, &[whole, run::config().to_string()], || {
        read_suite(&path).is_ok() || RunConfig::read(&path).is_ok()
    });
}

#[test]
fn headers_of_models() {
    let sandbox = Sandbox::new();
    let narrow = json!({ "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 260 });
    let config = crate::tiny::merged(crate::tiny::config("llama"), narrow);
    sandbox.synth_from(&config, "Q4_0", "m.gguf");
    sandbox.synth_from(&config, "F16", "m");
    let path = sandbox.path("m/f");
    survives(&path, &[sandbox.read("m.gguf"), sandbox.read("m/model.safetensors")], || {
        ModelFiles::find(&path).and_then(|files| files.facts().and(files.matrices())).is_ok()
    });
}
