//! Writes each series (the repetitions of one request) of a record of `run` as a `benchmark-result`
//! file, as the llama-server harness that `mod.rs` names would. A result refers to five more files,
//! which are written with it: the machine, the runtime, the model, the prompt suite and the config.

use serde_json::{Value, json};

use super::keys::{INTERRUPTED, SETTINGS, VERSION};
use super::runs::{LEAST_INTERVAL, count_warm_ups, runs};
use super::summaries;
use crate::formats::audit::rounded;
use crate::formats::export::{Export, required_series, slug};
use crate::formats::json::{Fields, merged};
use crate::formats::llama_bench;
use crate::record::{EngineBuild, ModelInfo, Origin, Record, Row, Series, Speculation};
use crate::units::{Bytes, Sha256};

/// The source of a bundled engine. The format requires the engine's git commit.
struct EngineSource {
    /// The end of the version that a record stores for this engine.
    version_suffix: &'static str,
    name: &'static str,
    /// The commit that the engine's crate was published from.
    commit: &'static str,
}

const ENGINE_SOURCES: [EngineSource; 2] = [
    EngineSource {
        version_suffix: "llama-cpp-sys-2 0.1.161",
        name: "llama.cpp (llama-cpp-rs)",
        // This commit is llama-cpp-rs's. It fixes the commit of its llama.cpp submodule.
        commit: "e7af607ebd5ec2932709ef918c17cca2f9b0fce4",
    },
    EngineSource {
        version_suffix: "candle 0.11.1",
        name: "candle",
        commit: "59f8e903ca80a32ea7f8514b39748fc979e69e82",
    },
];

pub fn add_files(record: &Record, export: &mut Export) -> Result<(), String> {
    for (series, row) in required_series(record)? {
        Exportable::new(record, series, row, export.origin.as_ref())?.add_files(export);
    }
    Ok(())
}

/// A series, with everything that the format requires and that a record might lack.
struct Exportable<'a> {
    record: &'a Record,
    series: &'a Series,
    /// A row that has the series' settings.
    row: &'a Row,
    model: &'a ModelInfo,
    model_bytes: Bytes,
    origin: Origin,
    telemetry_interval_ms: u64,
    dyno_commit: &'a str,
    build: &'a EngineBuild,
    engine: &'static EngineSource,
}

impl<'a> Exportable<'a> {
    /// `given_origin` is the value of `--origin`. An error says how to get what is missing.
    fn new(
        record: &'a Record,
        series: &'a Series,
        row: &'a Row,
        given_origin: Option<&Origin>,
    ) -> Result<Self, String> {
        let mut transcripts = series.runs.iter().flat_map(|run| &run.transcript);
        let used_cache = transcripts.any(|transcript| transcript.cached_tokens.0 > 0);
        if row.settings.n_parallel > 1 || used_cache {
            return Err("the format holds single, cold requests; `llm-dyno run` without -np and --cached-prefix measures those".into());
        }
        let interval = series.telemetry_ns.filter(|&interval| interval >= LEAST_INTERVAL).ok_or(
            "the format needs readings 100 ms or more apart; `llm-dyno run --telemetry 250` takes them",
        )?;
        let model = &record.models[row.model];
        let origin = model.origin.as_ref().or(given_origin).ok_or(
            "the format needs the model's hub repository and commit; `llm-dyno run -hf OWNER/REPO` records them, or give --origin",
        )?;
        let dyno_commit = record.dyno_commit.as_ref().ok_or(
            "the format needs llm-dyno's commit; run again with one built from git or a package",
        )?;
        let build = record.build_for(row).ok_or("the record names no engine build")?;
        let version = &build.version;
        let engine = ENGINE_SOURCES.iter().find(|known| version.ends_with(known.version_suffix));
        let Some(engine) = engine else {
            return Err(format!(
                "the commit of {version} is not known; run again with this llm-dyno"
            ));
        };
        let model_bytes =
            model.file_bytes.ok_or("the record lacks the model's file size; run again")?;
        Ok(Self {
            record,
            series,
            row,
            model,
            model_bytes,
            origin: origin.clone(),
            telemetry_interval_ms: interval.millis() as u64,
            dyno_commit,
            build,
            engine,
        })
    }

    fn add_files(&self, export: &mut Export) {
        let record = self.record;
        let id = self.run_id();
        let configuration = self.configuration();

        let mut add_file = |folder: &str, kind: &str, content: Value| {
            let path = format!("{folder}/{id}-{kind}.json");
            export.files.push((path.clone(), content));
            path
        };
        let runtime = json!({ "build": self.build, "effective": self.row.effective });
        let config = json!({ "command": record.command, "configuration": configuration });
        let machine_path = add_file("environment", "machine", json!(record.machine));
        let runtime_path = add_file("environment", "runtime", runtime);
        let manifest_path = add_file("environment", "model", self.model_manifest());
        let suite_path = add_file("prompts", "suite", self.prompt_suite());
        let config_path = add_file("configs", "config", config);

        let runs = runs(record, self.series, self.telemetry_interval_ms);
        let methodology = self.methodology();
        // In the summary, even rates are rounded to three places.
        let summary = rounded(summaries::measured(&runs, &methodology), |_| 3);
        let is_synthetic = self.model.facts.synthetic;
        let result = json!({
            "schema_version": VERSION,
            "run_id": id,
            "timestamp": record.created,
            "git_commit": self.dyno_commit,
            "classification":
                if is_synthetic { "llm_dyno_run_synthetic_model" } else { "llm_dyno_run" },
            "hardware_snapshot": machine_path,
            "runtime_record": runtime_path,
            "model_manifest": manifest_path,
            "prompt_suite": suite_path,
            "benchmark_config": config_path,
            // The format requires this object, because its own harness is written in Python.
            "python_runtime": {
                "implementation": "none (llm-dyno, in Rust)",
                "version": record.dyno_version,
                "isolated_environment": false,
                "runtime_dependencies": [],
            },
            "runtime": self.runtime(),
            "model": self.model_object(),
            "configuration": configuration,
            "methodology": methodology,
            "server_preflight": {
                "status": "passed",
                "checks": { "context_holds_prompt_and_output": true },
                "served_model_alias": null,
            },
            "runs": runs,
            "measured_summary": summary,
            "outcome": self.outcome(&summary),
        });
        export.files.push((format!("results/raw/{id}.json"), result));
    }

    /// The format's id is a name, a time and eight random hex digits. We take the digits from a hash
    /// instead, so that exporting a record again gives the same files.
    fn run_id(&self) -> String {
        let Self { record, series, row, model, .. } = self;
        let name = format!("{} {} {}", model.short_name(), series.workload, series.drafting.mode);
        let time = record.created.strftime("%Y%m%dT%H%M%S%6fZ");
        let hashed = format!("{}{}{}", json!(row.settings), model.sha256, series.user_sha256);
        format!("{}-{time}-{}", slug(&name), &Sha256::of(hashed).short()[..8])
    }

    fn configuration(&self) -> Fields {
        let Self { series, row, model, .. } = self;
        let our_settings = llama_bench::settings(row);
        let mut their_settings = json!({});
        for (their_key, our_key) in SETTINGS {
            their_settings[their_key] = our_settings[our_key].clone();
        }
        // Six places hide the error of an f32, which would print 0.6 as 0.6000000238.
        let samplers = rounded(json!(series.samplers), |_| 6);
        let others = json!({
            "flash_attention": if our_settings["flash_attn"] == 1 { "on" } else { "off" },
            "context_size": row.effective.as_ref().and_then(|effective| effective.n_ctx),
            "parallel_slots": 1,
            "max_output_tokens": series.max_tokens,
            "thinking_mode": series.thinking,
            "prompt_cache": false,
            "mtp_enabled": series.drafting.mode == Speculation::Mtp,
            "speculative_draft_n_max": series.drafting.most,
            "llm_dyno_speculate": series.drafting.mode,
            "workload": series.workload,
            "synthetic_model": model.facts.synthetic,
            "layer_cut": model.facts.cut_text(),
        });
        merged([their_settings, samplers, others])
    }

    fn methodology(&self) -> Value {
        json!({
            "warmup_runs": count_warm_ups(self.series),
            "measured_repetitions": self.series.repetitions,
            "streaming": true,
            "ttft_definition": "In-process time from before templating until the first content token is sampled.",
            "total_latency_definition": "In-process time from before templating until the last token is sampled.",
            "prompt_cache_disabled": true,
            "telemetry_target_interval_milliseconds": self.telemetry_interval_ms,
            "telemetry_scope": "The engine's process and its first GPU, also read whenever a phase or a turn ends",
            "inter_run_delay_seconds": self.series.delay_ns.seconds(),
        })
    }

    fn runtime(&self) -> Value {
        let row_fields = llama_bench::row_fields(self.record, self.row);
        json!({
            "name": self.engine.name,
            "release_tag": self.build.version,
            "commit": self.engine.commit,
            "backend": row_fields["backends"].as_str().unwrap_or("unknown"),
            "system_fingerprint": null,
        })
    }

    fn model_object(&self) -> Value {
        json!({
            "repository": self.origin.repository,
            "revision": self.origin.revision,
            "filename": self.model.short_name(),
            "quantization": self.model.facts.quant,
            "file_size_bytes": self.model_bytes,
            "sha256": self.model.sha256,
            "served_alias": self.model.short_name(),
        })
    }

    fn model_manifest(&self) -> Value {
        json!({
            "repository": self.origin.repository,
            "repository_commit": self.origin.revision,
            "filename": self.model.short_name(),
            "relative_local_path": format!("models/{}", self.model.short_name()),
            "sha256": self.model.sha256,
            "size_bytes": self.model_bytes,
            "synthetic": self.model.facts.synthetic,
            "layer_cut": self.model.facts.cut_text(),
            "notes": ["The hash and size are of the file that ran, which llm-dyno may have converted from this repository's."],
        })
    }

    fn prompt_suite(&self) -> Value {
        json!({
            "suite_id": self.series.workload,
            "user_utf8_bytes": self.series.user_bytes,
            "user_sha256": self.series.user_sha256,
            "acceptance": self.series.acceptance,
            "notes": ["llm-dyno's records hold a prompt's hash, not its text."],
        })
    }

    fn outcome(&self, measured_summary: &Value) -> Value {
        let first_error = self.series.runs.iter().find_map(|run| run.row(self.record).error());
        let message = match first_error {
            Some(error) => error,
            None if measured_summary["all_expected_runs_completed"] != true => INTERRUPTED,
            None => {
                return json!({ "status": "completed", "error_type": null, "error_message": null });
            }
        };
        json!({ "status": "failed_run", "error_type": "RunFailed", "error_message": message })
    }
}
