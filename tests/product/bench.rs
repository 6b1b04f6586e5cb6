//! Tests of `bench`, as someone who knows llama-bench would use it.

use llm_dyno::record::Record;
use llm_dyno::units::Sha256;
use serde_json::{Value, json};

use crate::support::{Ran, Sandbox, split_gguf};

const QUICK: &str = "-p 16 -n 8 -r 2 -t 1";

#[test]
fn both_engines_give_rates_that_follow_from_the_stored_samples() {
    let sandbox = Sandbox::with_model();
    let ran = sandbox.run(&format!("bench -m m.gguf -e llama,candle {QUICK} -o json")).exits(0);
    assert_eq!(ran.column("engine"), ["llama", "llama", "candle", "candle"]);
    assert_eq!(ran.column("model_sha256")[0], Sha256::of(sandbox.read("m.gguf")).to_string());
    assert_eq!(ran.column("synthetic"), [true; 4]);

    let [path] = &sandbox.files("results")[..] else { panic!("one record, and nothing else") };
    let record = Record::read(path).unwrap();
    assert!(record.builds.iter().all(|build| !build.instructions.is_empty()));
    for (row, printed) in record.rows.iter().zip(ran.json().as_array().unwrap()) {
        let rate = |pass: &Vec<llm_dyno::record::Sample>| {
            f64::from(row.test.length().0)
                / pass.iter().map(|sample| sample.time_ns.seconds()).sum::<f64>()
        };
        let [mean, low, high] =
            ["avg_ts", "ts_ci_low", "ts_ci_high"].map(|field| printed[field].as_f64().unwrap());
        assert!((mean / rate(&row.passes[0]).midpoint(rate(&row.passes[1])) - 1.0).abs() < 1e-9);
        assert!(low < mean && mean < high && !row.warmup.is_empty());
    }
}

#[test]
fn a_line_from_a_forum_runs_unchanged() {
    let line = "-m m.gguf -ngl 99 -fa 1 -mmp 0 -ctk q8_0 -ctv q8_0 -b 64 -ub 32 -t 1 -p 8-16*2 -n 0 -pg 8,4 --n_depth 0,100 -r 1 \
        -sm layer -mg 0 -nkvo 0 -ts 0 -dev none -ot ffn_up=CPU -ncmoe 0 -nopo 0 --no-host 0 -embd 0 -C 0x0 --cpu-strict 0 --poll 50 \
        -lzm auto --repack 1 --prio 0 --delay 0 --no-warmup --progress -o json";
    let ran = Sandbox::with_model().run(line).exits(0);
    assert_eq!(ran.column("n_prompt"), [8, 16, 8, 8, 16, 8]);
    assert_eq!(ran.column("fill")[3], "fast");
    let row = &ran.json()[2];
    let expected = json!({ "n_gpu_layers": 99, "gpu_layers": 0, "backends": "CPU", "flash_attn": 1, "use_mmap": false, "type_v": "q8_0", "n_gen": 4 });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&row[field], value, "{field}");
    }
    // The times of the two phases of `-pg 8,4` must add up to the time of the whole test.
    let seconds = |tokens: f64, field: &str| tokens / row[field].as_f64().unwrap();
    assert!(
        ((seconds(8.0, "prefill_ts") + seconds(4.0, "decode_ts")) / seconds(12.0, "avg_ts") - 1.0)
            .abs()
            < 1e-9
    );
}

#[test]
fn each_less_common_setting_gives_a_rate_and_shows_in_its_row() {
    let sandbox = Sandbox::with_model();
    for (flags, field, expected) in [
        ("-embd 1", "embeddings", json!([true])),
        ("-fitt 256 -fitc 512", "fit_target", json!([256])),
        ("-lm mmap,none", "use_mmap", json!([true, false])),
        ("--repack 0", "repack", json!([false])),
        ("-C 0x1 --cpu-strict 1", "cpu_mask", json!(["0x1"])),
        ("--input text", "input", json!(["text"])),
    ] {
        let ran =
            sandbox.run(&format!("bench -m m.gguf -p 16 -n 0 -r 2 -t 1 {flags} -o json")).exits(0);
        assert_eq!(Value::from(ran.column(field)), expected, "{flags}");
        assert!(ran.column("avg_ts").iter().all(|rate| rate.as_f64() > Some(0.0)), "{flags}");
    }

    // llama-bench's rows have no fields for `--numa` and `--prio`, so those show only in the
    // record.
    let flags = "--numa distribute --prio -1 -lm dio -embd 1 --results other";
    sandbox.run(&format!("bench -m m.gguf {QUICK} {flags}")).exits(0);
    let record = Record::read(&sandbox.files("other")[0]).unwrap();
    assert_eq!(record.rows.len(), 2);
    for row in &record.rows {
        let settings = json!(row.settings);
        assert_eq!(settings["load"]["numa"], "distribute");
        assert_eq!(settings["load"]["load_mode"], "dio");
        assert_eq!(settings["scheduling"]["priority"], -1);
        assert_eq!(row.estimate(None).unwrap().pass_rates.len(), 2);
    }
}

#[test]
fn a_dry_run_of_the_preset_loads_no_weights() {
    let sandbox = Sandbox::with_model();
    let ran = sandbox.run("bench -m m.gguf -t 1 --preset registry --dry-run -v -o json").exits(0);
    assert_eq!(ran.column("status"), ["planned"; 5]);
    // The engine's log names the mapped file's buffer only when it really loads the weights.
    assert!(!ran.stderr.contains("CPU_Mapped") && !ran.stderr.contains("short trial"));
    assert!(
        sandbox.run(&format!("bench -m m.gguf {QUICK} -v")).exits(0).stderr.contains("CPU_Mapped")
    );
}

#[test]
fn a_context_that_candle_could_not_hold_is_refused_before_it_is_allocated() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "checkpoint");
    // The caches alone would take 4 TB.
    let huge = "-m checkpoint -e candle -t 1 -np 256 -o json";
    let planned = sandbox.run(&format!("bench {huge} -p 0 -n 1 -d 10,16000000 --dry-run")).exits(1);
    assert_eq!(planned.column("status"), ["planned", "failed"]);
    assert!(planned.stderr.contains("TiB of memory"), "{planned:?}");
    assert!(
        sandbox
            .run(&format!("memory {huge} -c 16000000"))
            .exits(1)
            .stderr
            .contains("TiB of memory")
    );
    sandbox
        .run(&format!("run {huge} --prompt Hello -n 15000000 -c 16000000"))
        .refuses(&["TiB of memory"]);
}

#[test]
fn sequences_share_a_total_rate_and_each_have_a_cache() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "checkpoint");
    let ran = sandbox
        .run("bench -m checkpoint -e llama,candle -p 0 -n 4 -d 100 -np 1,3 -r 1 -t 1 -o json")
        .exits(0);
    for rows in ran.json().as_array().unwrap().chunks(2) {
        assert_eq!(rows[1]["kv_bytes"], 3 * rows[0]["kv_bytes"].as_u64().unwrap());
        assert_eq!(rows[1]["per_stream_ts"], rows[1]["avg_ts"].as_f64().unwrap() / 3.0);
    }
}

#[test]
fn a_failing_case_costs_only_its_row() {
    let ran = Sandbox::with_model()
        .run("bench -m m.gguf -fa 0 -ctv q8_0,f16 -p 0 -n 4 -r 1 -t 1 -o json")
        .exits(1);
    assert_eq!(ran.column("status"), ["failed", "ok"]);
    assert!(
        ran.column("error")[0].as_str().unwrap().contains("quantized V cache requires flash_attn")
    );
    assert_eq!(ran.column("avg_ts")[0], Value::Null);
}

#[test]
fn what_candle_cannot_do_is_refused_by_name() {
    let sandbox = Sandbox::with_model();
    for (flags, word) in [
        ("-fa on", "flash attention"),
        ("-ctk q8_0", "-ctk"),
        ("-d 5000", "4096 positions"),
        ("-mmp 0", "-mmp"),
    ] {
        sandbox
            .run(&format!("bench -m m.gguf -e candle {QUICK} {flags}"))
            .refuses(&["candle", word]);
    }
    let ran =
        sandbox.run(&format!("bench -m m.gguf -e candle {QUICK} -d 100 --fill fast")).exits(1);
    assert!(ran.stderr.contains("no fast fill"), "{ran:?}");
}

#[test]
fn candle_runs_or_refuses_by_name_but_never_just_fails() {
    for family in crate::tiny::CANDLE_FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F16", "checkpoint");
        sandbox.synth(family, "Q4_0", "m.gguf");
        let models = if family == "gemma3" { "checkpoint" } else { "checkpoint,m.gguf" };
        let ran = sandbox.run(&format!("bench -m {models} -e candle -p 8 -n 2 -pg 4,16 -d 0,17,100 -ub 16 -np 1,2 -r 2 -t 1 -o json"));
        for row in ran.json().as_array().unwrap() {
            let is_past_window = family == "gemma3" && row["n_depth"] == 100;
            // A plain row must run. Any other row may be refused, but only with a message from our
            // own check, which starts with "candle".
            let is_plain = row["n_parallel"] == 1
                && (row["n_depth"] == 0 || row["n_prompt"] == 0)
                && !is_past_window;
            let error = row["error"].as_str();
            assert!(
                error.is_none_or(|error| !is_plain && error.starts_with("candle")),
                "{family}: {row}"
            );
        }
    }
}

#[test]
fn each_thread_count_of_candle_gets_a_process() {
    let ran = Sandbox::with_model()
        .run("bench -m m.gguf -e candle -p 4 -n 0 -r 1 -t 1,2 -o json")
        .exits(0);
    assert_eq!(ran.column("n_threads"), [1, 2]);
}

#[test]
fn safetensors_run_on_candle_and_as_f16_on_llama_cpp() {
    let sandbox = Sandbox::new();
    sandbox.synth("qwen3", "BF16", "checkpoint");
    assert_eq!(
        sandbox.run(&format!("bench -m checkpoint {QUICK} -o json")).exits(0).column("engine"),
        ["candle"; 2]
    );
    let both = format!("bench -m checkpoint -e llama,candle {QUICK} -o json");
    let first = sandbox.run(&both).exits(0);
    assert_eq!(first.column("weight_types"), ["f16", "f16", "bf16", "bf16"]);
    assert_eq!(first.column("synthetic"), [true; 4]);
    assert!(
        first.stderr.contains("converting")
            && !sandbox.run(&both).exits(0).stderr.contains("converting")
    );
}

#[test]
fn any_shard_names_the_whole_model() {
    let sandbox = Sandbox::with_model();
    split_gguf(&sandbox.path("m.gguf"), &sandbox.path("s"));
    let ran = sandbox.run("bench -m m.gguf,s-00001-of-00002.gguf,s-00002-of-00002.gguf -p 4 -n 0 -r 1 -t 1 -o json").exits(0);
    let (sizes, hashes) = (ran.column("model_size"), ran.column("model_sha256"));
    assert!(sizes[0] == sizes[1] && sizes[1] == sizes[2] && hashes[1] == hashes[2]);
    std::fs::remove_file(sandbox.path("s-00002-of-00002.gguf")).unwrap();
    sandbox.run("bench -m s-00001-of-00002.gguf").refuses(&["s-00002-of-00002.gguf", "missing"]);
}

#[test]
fn ollamas_blob_is_used_in_place_and_verified() {
    let sandbox = Sandbox::with_model();
    let weights = sandbox.read("m.gguf");
    let sha256 = Sha256::of(&weights);
    let layer = json!({ "mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{sha256}"), "size": weights.len() });
    let manifest = "ollama/manifests/registry.ollama.ai/library/tiny/latest";
    sandbox.write(manifest, json!({ "layers": [layer] }).to_string());
    sandbox.write(&format!("ollama/blobs/sha256-{sha256}"), &weights);
    let ran = sandbox.run(&format!("bench -m ollama:tiny {QUICK} -o json")).exits(0);
    assert_eq!(ran.column("model_sha256")[0], sha256.to_string());
    assert_eq!(
        sandbox.run(&format!("verify {manifest} -o json")).exits(0).column("status"),
        ["ok"]
    );
    sandbox.run("bench -m ollama:tiny:7b").refuses(&["tiny:7b"]);
}

#[test]
#[cfg(unix)]
fn an_awkward_name_stays_text_in_csv_and_sql() {
    let sandbox = Sandbox::with_model();
    let name = "=1+2 \"a\",'b');\nDROP TABLE llama_bench;--.gguf";
    sandbox.write(name, sandbox.read("m.gguf"));
    let ran = Ran::from(
        sandbox
            .command(&format!("bench {QUICK} -dev none -o csv -oe sql -m"))
            .arg(name)
            .output()
            .unwrap(),
    )
    .exits(0);
    let mut table = csv::Reader::from_reader(ran.stdout.as_bytes());
    let column =
        table.headers().unwrap().iter().position(|field| field == "model_filename").unwrap();
    assert_eq!(table.records().next().unwrap().unwrap()[column], format!("'{name}"));

    sandbox.write("rows.sql", ran.stderr + "SELECT model_filename, typeof(avg_ts), typeof(error) FROM llama_bench WHERE n_gen = 8;");
    let script = std::fs::File::open(sandbox.path("rows.sql")).unwrap();
    let loaded = Ran::from(
        std::process::Command::new("sqlite3")
            .arg("-json")
            .stdin(script)
            .output()
            .expect("sqlite3 is installed"),
    )
    .exits(0);
    assert_eq!(
        loaded.json(),
        json!([{ "model_filename": name, "typeof(avg_ts)": "real", "typeof(error)": "null" }])
    );
}

#[test]
fn a_dry_run_plans_and_stores_nothing() {
    let sandbox = Sandbox::with_model();
    let ran = sandbox.run("bench -m m.gguf -fa 0,1 -n 0 -d 0,512 --dry-run -o json").exits(0);
    assert_eq!(ran.column("cache"), [1, 1, 2, 2]);
    assert!(ran.column("avg_ts").iter().all(Value::is_null) && !sandbox.path("results").exists());
}

#[test]
fn a_record_holds_no_token_and_no_user_name() {
    let mut sandbox = Sandbox::with_model();
    sandbox.write("home/ada/ada-m.gguf", sandbox.read("m.gguf"));
    sandbox.variables =
        vec![("HOME", sandbox.path("home/ada").display().to_string()), ("USER", "ada".into())];
    let model = sandbox.path("home/ada/ada-m.gguf");
    sandbox.run(&format!("bench -m {} -hft hf_secret {QUICK}", model.display())).exits(0);
    let record = std::fs::read_to_string(&sandbox.files("results")[0]).unwrap();
    assert!(
        record.contains("~/USER-m.gguf")
            && !record.contains("hf_secret")
            && !record.contains("/ada"),
        "{record}"
    );
}

#[test]
fn sql_is_appended_to_the_table_of_any_llama_bench_and_leaves_it_as_it_was() {
    let sandbox = Sandbox::with_model();
    let ran = sandbox.run(&format!("bench -m m.gguf {QUICK} -o sql -oe json")).exits(0);
    let rows: Value = serde_json::from_str(&ran.stderr).unwrap();
    let sqlite = |database: &str, script: &str| {
        sandbox.write("script.sql", script);
        let mut command = std::process::Command::new("sqlite3");
        command.arg(sandbox.path(database));
        command.stdin(std::fs::File::open(sandbox.path("script.sql")).unwrap());
        Ran::from(command.output().expect("sqlite3 is installed")).exits(0).stdout
    };

    // These are the tables of an old and a new llama-bench. Each lacks most of our columns, and has
    // the column `mine`, which we lack.
    for (database, column, ours) in [("old.db", "use_mmap", "1"), ("new.db", "load_mode", "auto")] {
        sqlite(
            database,
            &format!(
                "CREATE TABLE llama_bench (avg_ts REAL, mine TEXT, {column}, n_gen INTEGER);
                 CREATE INDEX by_test ON llama_bench (n_gen);
                 INSERT INTO llama_bench VALUES ('7.5', 'kept', 'theirs', '128');"
            ),
        );
        sqlite(database, &ran.stdout.repeat(2));
        let appended = format!("0||{ours}\n8||{ours}\n").repeat(2);
        assert_eq!(
            sqlite(
                database,
                &format!("SELECT n_gen, mine, {column} FROM llama_bench ORDER BY rowid;")
            ),
            format!("128|kept|theirs\n{appended}")
        );
        let rate = sqlite(database, "SELECT avg_ts FROM llama_bench WHERE rowid = 2;");
        let share = rate.trim().parse::<f64>().unwrap() / rows[0]["avg_ts"].as_f64().unwrap();
        assert!((share - 1.0).abs() < 1e-9);
        assert_eq!(sqlite(database, ".indexes"), "by_test\n");
        assert_eq!(sqlite(database, "SELECT engine FROM llm_dyno;"), "llama\n".repeat(4));
    }

    sqlite("ours.db", &ran.stdout);
    // A later run can have fields that the first one lacked.
    let later = sandbox.run("bench -m m.gguf -p 0 -n 1 -r 1 -t 1 --set swa_full=1 -o sql").exits(0);
    sqlite("later.db", &(ran.stdout.clone() + &later.stdout));
    assert_eq!(sqlite("later.db", "SELECT max(set_fields) FROM llm_dyno;"), "swa_full=1\n");
    sqlite(
        "ours.db",
        "INSERT INTO llama_bench (use_mmap, load_mode, repack) VALUES (1, 'auto', 1);",
    );
    assert_eq!(
        sqlite("ours.db", "SELECT engine, synthetic FROM llama_bench;"),
        "llama|1\nllama|1\n|\n"
    );
}
