//! Tests of `show`, `export` and `report`, on samples of other tools' formats and on our own
//! records.

use serde_json::{Value, json};

use crate::support::Sandbox;

const ORIGIN: &str = "--origin a/b@0123456789012345678901234567890123456789";
/// A table as llama-batched-bench prints it.
pub const BATCHED_TABLE: &str =
    "| PP | TG | B | S_PP t/s | S_TG t/s |\n|-|-|-|-|-|\n| 128 | 32 | 4 | 900.0 | 80.0 |\n";
/// The text of a web page of the local-ai-registry.
pub const REGISTRY_PAGE: &str = "Recipe: r\nConcurrency\tContext\tPrefill\tDecode\n1\t8,256\t—\t1,067.6\nschema version: local-ai-registry/v1\n";

fn show(sandbox: &Sandbox, name: &str) -> Vec<Value> {
    serde_json::from_value(sandbox.run(&format!("show {name} -o json")).exits(0).json()).unwrap()
}

/// Shows a file with this content, and returns each row's context, streams, prefill rate and decode
/// rate.
fn figures(content: impl AsRef<[u8]>) -> Value {
    let sandbox = Sandbox::new();
    sandbox.write("f", content);
    let keys = ["context_tokens", "concurrency", "prefill_tok_s", "decode_tok_s"];
    show(&sandbox, "f")
        .iter()
        .map(|row| Value::from_iter(keys.map(|key| row[key].clone())))
        .collect()
}

/// Runs a command on `m.gguf`, and returns the path of the record that it saved in `folder`.
pub fn last_record(sandbox: &Sandbox, command: &str, folder: &str) -> String {
    sandbox.run(&format!("{command} -m m.gguf -t 1 --results {folder}")).exits(0);
    sandbox.files(folder)[0].display().to_string()
}

#[test]
fn llama_benchs_formats_give_the_same_rows_however_they_were_saved() {
    let expected = json!([[520, 1, 1024.5, null], [8, 1, null, 64.0]]);
    let row = |prompt: u32, generated: u32, rate: f64| json!({ "model_type": "m", "n_prompt": prompt, "n_gen": generated, "n_depth": 8, "avg_ns": 500_000_000, "avg_ts": rate });
    let (first, second) = (row(512, 0, 1024.5), row(0, 32, 64.0));
    let csv = "b,cpu_info,model_type,n_prompt,n_gen,n_depth,avg_ns,avg_ts\n\"1\",\"x\",\"m\",\"512\",\"0\",\"8\",\"500000000\",\"1024.5\"\n\
        load: a log line\n\"1\",\"x\",\"m\",\"0\",\"32\",\"8\",\"500000000\",\"64.0\"\n";
    let table = "init: 1 device\n| model | test | t/s |\n| --- | ---: | ---: |\n| m | pp512 @ d8 | 1024.50 ± 1.00 |\n\
        log\n| m | tg 32 @ d8 | 64.00 ┬▒ 0.10 |\n\nbuild: abc (1)\n";
    // The same two rows as JSON, among log lines, cut off by a crash, as CSV, as a spreadsheet in
    // another locale saves that, with a short header, with a row of totals, and as Markdown.
    let texts = [
        json!([first, second]).to_string(),
        format!("log: {{x}}\n{first}\nlog\n{second}\n"),
        format!("[\n{first:#},\n{second:#}Aborted (core dumped)\n"),
        format!("[\n{first:#},\n{second:#},\n{{\n  \"model_type\": \"m"),
        csv.to_owned(),
        format!(
            "My results\n\n{}",
            csv.replace('"', "").replace(',', ";").replace('.', ",").replace("500000000", "5E+08")
        ),
        csv.replacen("b,", "", 1),
        format!("{csv}Total,,,512,32,16,1000000000,1088.5\n"),
        table.to_owned(),
    ];
    for text in texts {
        let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
        assert_eq!(figures(&text), expected, "{text}");
        assert_eq!(
            figures(Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))),
            expected,
            "{text}"
        );
    }

    let sandbox = Sandbox::new();
    for (content, cause) in [
        (csv.replace("1024.5", "10245000"), "does not go with"),
        (table.replace("1024.50", "fast"), "line 4"),
        (format!("{{\"a\":{}", "[".repeat(100_000)), "recursion limit"),
        (json!({ "schema_version": "quality-1" }).to_string(), "quality-1"),
    ] {
        sandbox.write("bad", content);
        sandbox.run("show bad").refuses(&["bad", cause]);
    }
}

#[test]
fn totals_stay_totals_and_a_cached_prompt_gives_no_prefill_rate() {
    assert_eq!(figures(BATCHED_TABLE), json!([[128, 4, 900.0, 80.0]]));

    let row = |hits: u32| json!({ "concurrency": 1, "context_tokens": 9, "prefill_tok_s": 5.0, "decode_tok_s": 2.0, "prompt_cache_hit_tokens": hits });
    let sweep = json!({ "schema_version": "local-ai-registry/v1", "recipe_id": "r", "rows": [row(0), row(8)] });
    assert_eq!(
        figures(json!({ "data": sweep }).to_string()),
        json!([[9, 1, 5.0, 2.0], [9, 1, null, 2.0]])
    );
    assert_eq!(figures(REGISTRY_PAGE), json!([[8256, 1, null, 1067.6]]));

    let run = json!({ "eval_count": 11, "eval_duration_ns": 1e9, "prompt_eval_count": 7, "prefill_tok_s_CACHE_ARTIFACT": 9e3 });
    assert_eq!(
        figures(json!({ "arm_label": "a", "num_thread": 1, "runs": [run] }).to_string()),
        json!([[7, 1, null, 10.0]])
    );
}

#[test]
fn exports_read_back_to_the_same_figures_and_stay_marked() {
    let sandbox = Sandbox::with_model();
    let sweep = last_record(&sandbox, "bench -p 8 -n 4 -d 0,300 -r 2", "a");
    let run = last_record(&sandbox, "run -n 8", "b");
    // An export needs llm-dyno's commit, which a build outside a git checkout lacks.
    let mut record: Value = serde_json::from_slice(&sandbox.read(&run)).unwrap();
    record["dyno_commit"] = "1".repeat(40).into();
    sandbox.write(&run, record.to_string());
    for (record, target) in
        [(&sweep, "registry"), (&run, "registry"), (&run, "benchmark-result"), (&run, "thread-arm")]
    {
        let paths =
            sandbox.run(&format!("export {record} --to {target} {ORIGIN} -o json")).exits(0).json();
        let path = paths.as_array().unwrap().last().unwrap().as_str().unwrap();
        let (ours, theirs) = (show(&sandbox, record), show(&sandbox, path));
        assert_eq!(ours.len(), theirs.len());
        for (ours, theirs) in ours.iter().zip(&theirs) {
            for key in ["context_tokens", "prefill_tok_s", "decode_tok_s", "synthetic", "fast_fill"]
            {
                let is_close = match (ours[key].as_f64(), theirs[key].as_f64()) {
                    (Some(ours), Some(theirs)) => (ours - theirs).abs() < 1e-3,
                    _ => false,
                };
                assert!(is_close || ours[key] == theirs[key], "{target} {key}: {ours} {theirs}");
            }
        }
        if target != "registry" {
            assert!(
                sandbox
                    .run(&format!("show --check {path}"))
                    .exits(0)
                    .stderr
                    .contains("figures agree")
            );
            let mut edited: Value = serde_json::from_slice(&sandbox.read(path)).unwrap();
            let pointer = if target == "thread-arm" {
                "/derived/decode_tok_s/mean"
            } else {
                "/measured_summary/total_latency_ms/mean"
            };
            let mean = edited.pointer_mut(pointer).unwrap();
            *mean = json!(mean.as_f64().unwrap() + 0.002);
            sandbox.write("edited.json", edited.to_string());
            assert_eq!(
                sandbox.run("show --check edited.json").exits(1).stderr.matches("error:").count(),
                1
            );
        }
    }
    sandbox.run(&format!("export {sweep} --to thread-arm --out no")).refuses(&["llm-dyno run"]);
    sandbox
        .run(&format!("export {run} --to registry,benchmark-result --out no"))
        .refuses(&["-hf", "--origin"]);
    assert!(!sandbox.path("no").exists());
}

#[test]
fn the_registrys_preset_fills_every_metric() {
    let sandbox = Sandbox::new();
    let tiny = json!({ "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 40960 });
    sandbox.synth_from(&crate::tiny::merged(crate::tiny::config("llama"), tiny), "Q8_0", "m.gguf");
    assert!(
        sandbox
            .run("bench -m m.gguf -t 1 --preset registry")
            .exits(0)
            .stderr
            .contains("should take")
    );
    let record = sandbox.files("results")[0].display().to_string();
    let path = sandbox.run(&format!("export {record} --to registry")).exits(0).stdout;
    let sweep: Value = serde_json::from_slice(&sandbox.read(path.trim())).unwrap();
    assert!(
        sweep["metrics"].as_object().unwrap().values().all(|value| !value.is_null()),
        "{sweep:#}"
    );
    assert_eq!(sweep["metrics"]["decode_max_context_tokens"], 40960 - 64);
    assert!(sweep["metrics"]["memory8k_bytes"].is_string());
}

#[test]
fn every_kind_of_record_fits_the_schema_and_is_drawn_with_its_names_as_text() {
    let sandbox = Sandbox::with_model();
    let schema: Value =
        serde_json::from_str(include_str!("../../docs/record.schema.json")).unwrap();
    let validator = jsonschema::validator_for(&schema).unwrap();
    let commands = [
        "bench -p 8 -n 4 -d 0,300 -np 1,2 -r 2",
        "memory -c 256,512",
        "run -n 8 --speculate ngram",
        "profile --budget 0",
        "compare -fa 0,1 -p 0 -n 8 -r 2 --quality -c 64 --chunks 1",
        "tune -p 0 -n 4 --budget 0",
    ];
    let mut records = Vec::new();
    for (number, command) in commands.iter().enumerate() {
        records.push(last_record(&sandbox, command, &format!("r{number}")));
    }
    let released = llm_dyno::internals::list_files(
        concat!(env!("CARGO_MANIFEST_DIR"), "/results/reference").as_ref(),
    )
    .unwrap();
    sandbox.write("released.json", std::fs::read(&released[0]).unwrap());
    records.push("released.json".into());
    for record in &records {
        validator.validate(&serde_json::from_slice(&sandbox.read(record)).unwrap()).unwrap();
        assert!(!show(&sandbox, record).is_empty());
    }
    let name = "</script><img src=x onerror=alert(1)>";
    sandbox.write(
        "odd.json",
        json!({ "model_type": name, "n_prompt": 0, "n_gen": 1, "avg_ts": 9e9 }).to_string(),
    );
    sandbox.run(&format!("report odd.json {}", records.join(" "))).exits(0);
    let page = String::from_utf8(sandbox.read("report.html")).unwrap();
    assert!(!page.contains("<img src=x") && page.contains("&lt;img src=x"));
    for title in [
        "Decode against context",
        "Memory against",
        "against streams",
        "Roofline",
        "Verdicts",
        "Speed against quality",
        "over time",
    ] {
        assert!(page.contains(title), "{title}");
    }
    sandbox.run("report odd.json").refuses(&["--force"]);
    sandbox.run("report odd.json --out odd.json --force").refuses(&["an input"]);
}

#[test]
fn another_tools_file_loses_user_and_host_names_in_a_report() {
    let mut sandbox = Sandbox::new();
    sandbox.variables.push(("USER", "adalovelace".into()));
    let row = json!({ "model_filename": "/home/adalovelace/m.gguf", "tensor_buft_overrides": "exps=RPC0[box.lan:50052]", "n_prompt": 0, "n_gen": 8, "avg_ts": 5.0 });
    sandbox.write("theirs.json", row.to_string());
    sandbox.run("report theirs.json").exits(0);
    let page = String::from_utf8(sandbox.read("report.html")).unwrap();
    assert!(page.contains("m.gguf") && !page.contains("adalovelace") && !page.contains("box.lan"));
}
