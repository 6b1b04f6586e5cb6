//! Compares our rates with those of another program, the peer, while the two take short turns.
//!
//! A machine's speed drifts within seconds, so two runs in a row differ by more than the programs
//! do. Here both programs are loaded at once, and each is stopped while the other runs. Two loads of
//! one model differ too, so each load gives one ratio for a test, and the interval is computed from
//! those ratios.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use llm_dyno::Test;

use crate::pairing::summary;
use crate::passes::{Dyno, LlamaBench, Pass};

/// The fewest loads from which `summary` can compute a 95% interval.
const LEAST_LOADS: usize = 6;

#[derive(clap::Args)]
pub struct Options {
    /// The path of the program to compare with: llama-bench, or another llm-dyno
    peer: PathBuf,
    /// The peer is another llm-dyno
    #[arg(long)]
    peer_is_dyno: bool,
    /// The path of the llm-dyno to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_llm-dyno"))]
    ours: PathBuf,
    /// The prompt length of the prefill test; 0 skips it
    #[arg(long, default_value_t = 512)]
    prompt: u32,
    /// The number of tokens in the decode test; 0 skips it
    #[arg(long, default_value_t = 64)]
    generation: u32,
    /// The depths at which to run both tests
    #[arg(long, value_delimiter = ',', default_value = "0,4096")]
    depths: Vec<u32>,
    /// How often to repeat each test in each load
    #[arg(long, default_value_t = 3)]
    passes: usize,
    /// The length of a turn, in milliseconds
    #[arg(long, default_value_t = 50)]
    turn_ms: u64,
    /// Stop early if another load would take the total time past this many seconds
    #[arg(long)]
    seconds: Option<u64>,
    /// Flags for both programs, such as -m and -fa
    #[arg(last = true)]
    flags: Vec<String>,
}

impl Options {
    /// Lists the tests in the order in which llama-bench runs them.
    fn tests(&self) -> Vec<Test> {
        let mut tests = Vec::new();
        for &depth in &self.depths {
            tests.push(Test::prefill(self.prompt).at_depth(depth));
            tests.push(Test::decode(self.generation).at_depth(depth));
        }
        tests.retain(|test| test.length().0 > 0);
        tests
    }

    /// Builds a command line that both programs accept.
    fn flags_for(&self, prompt: u32, generation: u32, depths: &[u32]) -> Vec<String> {
        let depths = Vec::from_iter(depths.iter().map(u32::to_string)).join(",");
        let own = format!("-p {prompt} -n {generation} -d {depths} -r {}", self.passes);
        self.flags.iter().cloned().chain(own.split(' ').map(str::to_owned)).collect()
    }

    fn flags_for_test(&self, test: Test) -> Vec<String> {
        self.flags_for(test.n_prompt.0, test.n_gen.0, &[test.n_depth.0])
    }

    fn turn(&self) -> Duration {
        Duration::from_millis(self.turn_ms)
    }
}

/// Our rate divided by the peer's. Only passes count whose midpoint lies in the period when both
/// programs were being timed. Returns `None` if either program has no such pass.
fn ratio(ours: &[Pass], theirs: &[Pass]) -> Option<f64> {
    let start = ours.first()?.span.start.max(theirs.first()?.span.start);
    let end = ours.last()?.span.end.min(theirs.last()?.span.end);
    let rate = |passes: &[Pass]| {
        let (mut tokens, mut time) = (0, Duration::ZERO);
        for pass in passes {
            let middle = pass.span.start + pass.span.end.duration_since(pass.span.start) / 2;
            if (start..end).contains(&middle) {
                tokens += pass.tokens;
                time += pass.time;
            }
        }
        (tokens > 0).then(|| f64::from(tokens) / time.as_secs_f64())
    };
    Some(rate(ours)? / rate(theirs)?)
}

/// Loads both programs once, and returns a ratio for each test.
///
/// llama-bench is held at the first pass of a test while llm-dyno loads and warms up. llm-dyno gives
/// no sign when it is ready, so it runs alone for as long as it needed in the previous load.
/// `head_starts` holds that time for each test, and is updated here.
fn ratios_to_llama_bench(
    options: &Options,
    head_starts: &mut [Duration],
) -> Result<Vec<Option<f64>>> {
    let tests = options.tests();
    let flags = options.flags_for(options.prompt, options.generation, &options.depths);
    let mut peer = LlamaBench::start(&options.peer, &flags)?;
    let mut our_passes = Vec::new();
    for (index, &test) in tests.iter().enumerate() {
        let has_begun = peer.has_begun(index * options.passes);
        let has_moved_on = peer.has_begun((index + 1) * options.passes);
        peer.program.run_until(has_begun)?;

        let mut ours = Dyno::start(&options.ours, &options.flags_for_test(test))?;
        ours.program.run_for(head_starts[index])?;
        while !ours.program.has_ended()? && !peer.program.has_ended()? && !has_moved_on() {
            peer.program.run_for(options.turn())?;
            ours.program.run_for(options.turn())?;
        }
        let passes = ours.finish()?;
        if let Some(first) = passes.first() {
            head_starts[index] =
                ours.program.turns.running_time(&(Timestamp::MIN..first.span.start));
        }
        our_passes.push(passes);
    }
    let their_passes = peer.finish(&tests)?;
    Ok(our_passes.iter().zip(&their_passes).map(|(ours, theirs)| ratio(ours, theirs)).collect())
}

/// Loads both builds of llm-dyno once for each test, and returns a ratio for each test.
fn ratios_to_dyno(options: &Options) -> Result<Vec<Option<f64>>> {
    let mut ratios = Vec::new();
    for test in options.tests() {
        let mut ours = Dyno::start(&options.ours, &options.flags_for_test(test))?;
        let mut peer = Dyno::start(&options.peer, &options.flags_for_test(test))?;
        while !ours.program.has_ended()? && !peer.program.has_ended()? {
            ours.program.run_for(options.turn())?;
            peer.program.run_for(options.turn())?;
        }
        ratios.push(ratio(&ours.finish()?, &peer.finish()?));
    }
    Ok(ratios)
}

/// Prints our rate divided by the peer's, for each test.
pub fn compare(options: &Options, loads: usize) -> Result<()> {
    let tests = options.tests();
    let mut ratios = vec![Vec::new(); tests.len()];
    let mut head_starts = vec![Duration::ZERO; tests.len()];
    let clock = Instant::now();
    for load in 1..=loads as u32 {
        let found = if options.peer_is_dyno {
            ratios_to_dyno(options)?
        } else {
            ratios_to_llama_bench(options, &mut head_starts)?
        };
        eprintln!("load {load}, after {:.0?}: {found:.3?}", clock.elapsed());
        for (ratios, ratio) in ratios.iter_mut().zip(found) {
            if let Some(ratio) = ratio {
                ratios.push(ratio);
            }
        }
        let elapsed_after_next_load = clock.elapsed() / load * (load + 1);
        if options.seconds.is_some_and(|limit| elapsed_after_next_load.as_secs() > limit) {
            break;
        }
    }
    for (test, ratios) in tests.iter().zip(ratios) {
        let count = ratios.len();
        ensure!(count > 0, "{test}: the programs were never timed together; raise --passes");
        let remark = if count < LEAST_LOADS { ", too few for a 95% interval" } else { "" };
        println!("{test}: {} over {count} loads{remark}", summary(ratios));
    }
    Ok(())
}
