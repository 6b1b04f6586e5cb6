//! Compares the rates that two llm-dyno command lines report, running each as a process of its own.

use std::process::Command;

use anyhow::{Context, Result};

use crate::pairing::{run_pair, summary};

/// Runs llm-dyno with these arguments, and returns the rate of its first row.
fn rate_of(arguments: &str) -> Result<f64> {
    let results = tempfile::tempdir()?;
    let output = Command::new(env!("CARGO_BIN_EXE_llm-dyno"))
        .args(arguments.split(' '))
        .args(["-o", "json", "--results"])
        .arg(results.path())
        .output()?;
    let rows: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let rate_of_run = rows[0]["engine_decode_tok_s"].as_f64();
    let rate_of_bench = rows[0]["avg_ts"].as_f64();
    rate_of_run.or(rate_of_bench).with_context(|| format!("`{arguments}` gave no rate"))
}

/// Prints the rate of `ours` divided by that of `baseline`.
pub fn compare(pairs: usize, ours: &str, baseline: &str) -> Result<()> {
    let mut ratios = Vec::new();
    for _ in 0..pairs {
        let rates = run_pair(|| rate_of(ours), || rate_of(baseline))?;
        ratios.push(rates.ours / rates.baseline);
    }
    println!("{}", summary(ratios));
    Ok(())
}
