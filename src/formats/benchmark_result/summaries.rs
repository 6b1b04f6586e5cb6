//! The format's summaries from its raw runs, before rounding: for writing them, and for checking them.

use serde_json::{Value, json};

use crate::formats::Fields;
use crate::stats::{self, Summary};

pub fn places(field: &str) -> i32 {
    if field.ends_with("_per_second") || field.ends_with("_per_token_ms") { 9 } else { 3 }
}

fn numbers<'a>(list: impl IntoIterator<Item = &'a Value>, pointer: &str) -> Vec<f64> {
    list.into_iter().filter_map(|item| item.pointer(pointer)?.as_f64()).collect()
}

/// The generation's first token comes from the prompt, so its rate is over n - 1.
pub fn rates(timings: &Value) -> Value {
    let pace = |tokens: &str, less: f64, time: &str| {
        Some((timings[tokens].as_f64()? - less, timings[time].as_f64()?))
            .filter(|it| it.0 > 0.0 && it.1 > 0.0)
    };
    let (prompt, generation) =
        (pace("prompt_n", 0.0, "prompt_ms"), pace("predicted_n", 1.0, "predicted_ms"));
    json!({
        "prompt_per_token_ms": prompt.map(|(tokens, time)| time / tokens),
        "prompt_per_second": prompt.map(|(tokens, time)| 1e3 * tokens / time),
        "predicted_per_token_ms": generation.map(|(tokens, time)| time / tokens),
        "predicted_per_second": generation.map(|(tokens, time)| 1e3 * tokens / time),
    })
}

pub fn telemetry(samples: &[Value]) -> Value {
    let times = numbers(samples, "/monotonic_elapsed_milliseconds");
    let gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
    let most = |pointer| numbers(samples, pointer).into_iter().reduce(f64::max);
    let mut summary = json!({
        "sample_count": samples.len(),
        "peak_vram_used_mib": most("/gpu/vram_used_mib"),
        "minimum_vram_free_mib": numbers(samples, "/gpu/vram_free_mib").into_iter().reduce(f64::min),
        "peak_gpu_utilization_percent": most("/gpu/utilization_percent"),
        "peak_gpu_temperature_c": most("/gpu/temperature_c"),
        "peak_gpu_power_draw_w": most("/gpu/power_draw_w"),
        "peak_process_working_set_bytes": most("/process/working_set_bytes"),
        "peak_process_private_memory_bytes": most("/process/private_memory_bytes"),
        "peak_process_cpu_percent_of_machine": most("/process/cpu_percent_of_machine"),
    });
    // The format's forerunner has no such clock.
    if times.len() == samples.len() {
        summary["observed_span_milliseconds"] =
            json!((!gaps.is_empty()).then(|| gaps.iter().sum::<f64>()));
        summary["observed_mean_interval_milliseconds"] = json!(stats::mean(&gaps));
        summary["observed_minimum_interval_milliseconds"] =
            json!(gaps.iter().copied().reduce(f64::min));
        summary["observed_maximum_interval_milliseconds"] =
            json!(gaps.iter().copied().reduce(f64::max));
    }
    summary
}

pub fn counted(runs: &[Value]) -> impl Iterator<Item = &Value> + Clone {
    runs.iter().filter(|run| run["warmup"] == false && run["status"] == "completed")
}

fn statistics(values: &[f64]) -> Value {
    let Some(Summary { count, mean, sd, min, max, .. }) = Summary::of(values) else {
        return Value::Null;
    };
    let deviation = sd.unwrap_or(0.0);
    json!({
        "count": count,
        "mean": mean,
        "sample_standard_deviation": deviation,
        "coefficient_of_variation_percent": (mean != 0.0).then(|| 100.0 * deviation / mean),
        "minimum": min,
        "maximum": max,
    })
}

pub fn measured(runs: &[Value], methodology: &Value) -> Value {
    #[rustfmt::skip]
    const SOURCES: [(&str, &str); 14] = [
        ("time_to_first_content_token_ms", "/client_measurements/time_to_first_content_token_ms"),
        ("total_latency_ms", "/client_measurements/total_latency_ms"),
        ("server_prompt_tokens_per_second", "/server_measurements/timings/prompt_per_second"),
        ("server_generation_tokens_per_second", "/server_measurements/timings/predicted_per_second"),
        ("server_draft_tokens", "/server_measurements/timings/draft_n"),
        ("server_accepted_draft_tokens", "/server_measurements/timings/draft_n_accepted"),
        ("peak_vram_used_mib", "/telemetry_summary/peak_vram_used_mib"),
        ("minimum_vram_free_mib", "/telemetry_summary/minimum_vram_free_mib"),
        ("peak_gpu_utilization_percent", "/telemetry_summary/peak_gpu_utilization_percent"),
        ("peak_process_working_set_bytes", "/telemetry_summary/peak_process_working_set_bytes"),
        ("peak_process_private_memory_bytes", "/telemetry_summary/peak_process_private_memory_bytes"),
        ("peak_process_cpu_percent_of_machine", "/telemetry_summary/peak_process_cpu_percent_of_machine"),
        ("prompt_tokens", "/server_measurements/usage/prompt_tokens"),
        ("completion_tokens", "/server_measurements/usage/completion_tokens"),
    ];
    let acceptance = counted(runs).filter_map(|run| {
        let timings = &run["server_measurements"]["timings"];
        Some(
            100.0 * timings["draft_n_accepted"].as_f64()?
                / timings["draft_n"].as_f64().filter(|&it| it > 0.0)?,
        )
    });
    let (completed, warm_ups) =
        (counted(runs).count(), runs.iter().filter(|run| run["warmup"] == true).count());
    let is_whole = methodology["measured_repetitions"] == completed
        && methodology["warmup_runs"] == warm_ups
        && runs.iter().all(|run| run["status"] == "completed");
    let mut summary = Fields::new();
    summary.insert("expected_repetitions".into(), methodology["measured_repetitions"].clone());
    summary.insert("completed_repetitions".into(), completed.into());
    summary.extend(
        SOURCES
            .map(|(key, pointer)| (key.to_owned(), statistics(&numbers(counted(runs), pointer)))),
    );
    summary
        .insert("server_draft_acceptance_percent".into(), statistics(&Vec::from_iter(acceptance)));
    summary.insert("all_expected_runs_completed".into(), is_whole.into());
    summary.into()
}
