//! Compares whole runs of llm-dyno and llama-bench: their rates, how much the rates vary from run
//! to run, and their wall time.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use llm_dyno::{Test, stats};
use serde::Deserialize;

use crate::pairing::{Pair, run_pair, summary};

/// A row of the JSON that both programs print.
#[derive(Deserialize)]
struct Row {
    #[serde(flatten)]
    test: Test,
    /// The average rate, in tokens per second.
    avg_ts: f64,
}

struct Run {
    seconds: f64,
    rows: Vec<Row>,
}

fn run(program: &Path, flags: &[String], more_flags: &[&str]) -> Result<Run> {
    let clock = Instant::now();
    let output =
        Command::new(program).args(flags).args(["-o", "json"]).args(more_flags).output()?;
    let seconds = clock.elapsed().as_secs_f64();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(Run { seconds, rows: serde_json::from_slice(&output.stdout)? })
}

/// The standard deviation of the rates, as a percentage of their mean.
fn scatter(rates: &[f64]) -> f64 {
    match (stats::deviation(rates), stats::mean(rates)) {
        (Some(deviation), Some(mean)) => 100.0 * deviation / mean,
        _ => f64::NAN,
    }
}

pub fn compare(pairs: usize, llama_bench: &Path, flags: &[String]) -> Result<()> {
    let dyno = Path::new(env!("CARGO_BIN_EXE_llm-dyno"));
    let results = tempfile::tempdir()?;
    let results = results.path().to_string_lossy();
    let mut runs = Vec::new();
    for _ in 0..pairs {
        let run_dyno = || run(dyno, flags, &["--results", &results]);
        runs.push(run_pair(run_dyno, || run(llama_bench, flags, &[]))?);
    }
    let of_each_pair = |figure: &dyn Fn(&Pair<Run>) -> f64| Vec::from_iter(runs.iter().map(figure));

    let first = &runs[0];
    for (index, Row { test, .. }) in first.ours.rows.iter().enumerate() {
        ensure!(first.baseline.rows[index].test == *test, "the rows are in different orders");
        let ours = of_each_pair(&|pair| pair.ours.rows[index].avg_ts);
        let theirs = of_each_pair(&|pair| pair.baseline.rows[index].avg_ts);
        let ratios = ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        println!(
            "{test}: rate {}, scatter {:.1}% beside {:.1}%",
            summary(ratios),
            scatter(&ours),
            scatter(&theirs)
        );
    }
    println!("seconds, ours: {}", summary(of_each_pair(&|pair| pair.ours.seconds)));
    println!("seconds, llama-bench: {}", summary(of_each_pair(&|pair| pair.baseline.seconds)));
    let speedups = of_each_pair(&|pair| pair.baseline.seconds / pair.ours.seconds);
    println!("sooner by: {}", summary(speedups));
    Ok(())
}
