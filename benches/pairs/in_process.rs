//! The comparisons that run within this process, through the library.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use llm_dyno::internals::{Clock, Sampler, Subject};
use llm_dyno::record::{Activity, Fill, Phase};
use llm_dyno::units::{Nanos, Tokens};
use llm_dyno::{Rig, Settings, Source, Store, Test};

use crate::pairing::{Pair, Timer, run_pair, summary};

/// The most tokens that a test here adds to the cache.
const MOST_TOKENS: u32 = 256;

fn time(rig: &mut Rig, test: Test, fill: Fill) -> Result<Duration> {
    rig.reach(test.n_depth, Some(fill))?;
    Ok(rig.sample(Phase::Prefill, test.n_prompt)? + rig.sample(Phase::Decode, test.n_gen)?)
}

/// Loads a model as llm-dyno does.
pub fn load(path: &Path, settings: &Settings) -> Result<Timer> {
    let model = Store::default().get(&Source::Path(path.to_owned()))?;
    let mut rig = Rig::open(&model, settings, Tokens(MOST_TOKENS))?;
    Ok(Box::new(move |test| time(&mut rig, test, Fill::Computed)))
}

/// Prints our rate divided by the baseline's, for a short prefill and a short decode. The pairs are
/// spread evenly over `loads` loads of both sides.
pub fn compare(
    pairs: usize,
    loads: usize,
    load_ours: impl Fn() -> Result<Timer>,
    load_baseline: impl Fn() -> Result<Timer>,
) -> Result<()> {
    let mut ratios_by_test = [(Test::prefill(32), Vec::new()), (Test::decode(4), Vec::new())];
    for _ in 0..loads {
        let Pair { mut ours, mut baseline } = run_pair(&load_ours, &load_baseline)?;
        for (test, ratios) in &mut ratios_by_test {
            let mut time_both = || run_pair(|| ours(*test), || baseline(*test));
            let _warm_up = time_both()?;
            for _ in 0..pairs.div_ceil(loads) {
                ratios.push(time_both()?.rate_ratio());
            }
        }
    }
    for (test, ratios) in ratios_by_test {
        println!("{test}: {}", summary(ratios));
    }
    Ok(())
}

/// Prints the rate on a fast-filled cache divided by the rate on a computed one.
///
/// One rig can be faster than another just by where its memory lies. To cancel that, the two rigs
/// swap roles halfway, and each ratio is the geometric mean of one from each half.
pub fn fill(pairs: usize, source: &Source, settings: &Settings, depth: u32) -> Result<()> {
    let model = Store::default().get(source)?;
    let mut first = Rig::open(&model, settings, Tokens(depth + MOST_TOKENS))?;
    let mut second = Rig::open(&model, settings, Tokens(depth + MOST_TOKENS))?;
    let tests = [Test::prefill(64).at_depth(depth), Test::decode(4).at_depth(depth)];

    let mut first_half = Vec::new();
    for test in tests {
        first_half.push(fill_ratios(pairs, test, &mut first, &mut second)?);
    }
    for (test, before) in tests.into_iter().zip(first_half) {
        let after = fill_ratios(pairs, test, &mut second, &mut first)?;
        let means = before.iter().zip(after).map(|(before, after)| (before * after).sqrt());
        println!("{test}: {}", summary(means.collect()));
    }
    Ok(())
}

/// Measures one half of `fill` for one test.
fn fill_ratios(pairs: usize, test: Test, fast: &mut Rig, computed: &mut Rig) -> Result<Vec<f64>> {
    let mut time_both =
        || run_pair(|| time(fast, test, Fill::Fast), || time(computed, test, Fill::Computed));
    let _warm_up = time_both()?;
    // Decode is cheap and noisy, so it gets more pairs.
    let count = if test.n_gen > Tokens::ZERO { 4 * pairs } else { pairs / 2 };
    let mut ratios = Vec::new();
    for _ in 0..count {
        ratios.push(time_both()?.rate_ratio());
    }
    Ok(ratios)
}

/// Prints the decode rate while the sensors are being read, divided by the rate while they are not.
/// Both are measured on the same loaded model.
pub fn telemetry(pairs: usize, mut timer: Timer, interval: Nanos) -> Result<()> {
    let sampler = Sampler::start(interval, Clock::starting_at(Nanos::ZERO), None);
    let subject =
        Subject { row: 0, phase: Activity::Decode, process: std::process::id(), gpus: Vec::new() };

    // The test lasts a fifth longer than the interval, so that a reading falls within it.
    let seconds_per_token = timer(Test::decode(32))?.as_secs_f64() / 32.0;
    let tokens = (1.2 * interval.seconds() / seconds_per_token).ceil() as u32;
    let test = Test::decode(tokens.min(MOST_TOKENS));

    // Both sides of a pair borrow the timer. The sampler reads only while it has a subject.
    let timer = RefCell::new(timer);
    let time_with = |subject: Option<Subject>| -> Result<Duration> {
        sampler.enter(subject);
        let time = timer.borrow_mut()(test)?;
        sampler.enter(None);
        Ok(time)
    };
    let mut ratios = Vec::new();
    for _ in 0..pairs {
        let times = run_pair(|| time_with(Some(subject.clone())), || time_with(None))?;
        ratios.push(times.rate_ratio());
    }
    println!("{test}: {}", summary(ratios));
    let readings = sampler.take_readings().len() as f64 / pairs as f64;
    println!("{readings:.1} readings for each span, with the one at its end");
    Ok(())
}
