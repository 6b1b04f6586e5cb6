//! Rates, scatter and wall time beside llama-bench.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use llm_dyno::{Test, stats};
use serde::Deserialize;

use super::{pair, summary};

#[derive(Deserialize)]
struct Row {
    #[serde(flatten)]
    test: Test,
    avg_ts: f64,
}

struct Run {
    seconds: f64,
    rows: Vec<Row>,
}

fn run(program: &Path, flags: &[String], folder: &[&str]) -> Result<Run> {
    let clock = Instant::now();
    let output = Command::new(program).args(flags).args(["-o", "json"]).args(folder).output()?;
    let seconds = clock.elapsed().as_secs_f64();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(Run { seconds, rows: serde_json::from_slice(&output.stdout)? })
}

/// The coefficient of variation, in percent.
fn scatter(rates: &[f64]) -> f64 {
    stats::deviation(rates)
        .zip(stats::mean(rates))
        .map_or(f64::NAN, |(deviation, mean)| 100.0 * deviation / mean)
}

pub fn compare(pairs: usize, llama_bench: &Path, flags: &[String]) -> Result<()> {
    let results = tempfile::tempdir()?;
    let ours = || {
        run(
            env!("CARGO_BIN_EXE_llm-dyno").as_ref(),
            flags,
            &["--results", &results.path().to_string_lossy()],
        )
    };
    let runs = (0..pairs)
        .map(|_| pair(ours, || run(llama_bench, flags, &[])))
        .collect::<Result<Vec<_>>>()?;
    for (index, Row { test, .. }) in runs[0].0.rows.iter().enumerate() {
        ensure!(runs[0].1.rows[index].test == *test, "the rows are in different orders");
        let (ours, theirs): (Vec<_>, Vec<_>) = runs
            .iter()
            .map(|(ours, theirs)| (ours.rows[index].avg_ts, theirs.rows[index].avg_ts))
            .unzip();
        let ratios = ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        println!(
            "{test}: rate {}, scatter {:.1}% beside {:.1}%",
            summary(ratios),
            scatter(&ours),
            scatter(&theirs)
        );
    }
    println!("seconds, ours: {}", summary(runs.iter().map(|(ours, _)| ours.seconds).collect()));
    println!(
        "seconds, llama-bench: {}",
        summary(runs.iter().map(|(_, theirs)| theirs.seconds).collect())
    );
    println!(
        "sooner by: {}",
        summary(runs.iter().map(|(ours, theirs)| theirs.seconds / ours.seconds).collect())
    );
    Ok(())
}
