//! The paired measurements behind docs/performance.md. Both sides of a pair run in random order.

mod bare;
mod own_time;
mod passes;
mod peer;
mod program;
mod turns;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use llm_dyno::internals::{Clock, Sampler, Subject};
use llm_dyno::record::{Activity, CacheType, Fill, Phase, Switch};
use llm_dyno::units::{Nanos, Tokens};
use llm_dyno::{EngineKind, Rig, Settings, Source, Store, Test};
use statrs::distribution::{Binomial, DiscreteCDF};

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value_t = 40)]
    pairs: usize,
    /// Two loads of one model can differ by several percent, so the pairs are spread over this many
    #[arg(long, default_value_t = 10)]
    loads: usize,
    #[command(subcommand)]
    study: Study,
}

#[derive(clap::Subcommand)]
enum Study {
    /// Our command line beside llama-bench's, with the same flags
    Peer {
        llama_bench: PathBuf,
        #[arg(allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Our rates beside llama-bench's or another llm-dyno's, with the two programs taking short turns
    Turns(turns::Options),
    /// The rates of two of our command lines, each `run` without sampling or `bench`, as separate runs
    Commands { ours: String, baseline: String },
    /// The seconds of one of our command lines, run in an empty folder, and the engine's part of them
    Time {
        #[arg(allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// The seconds of the library's calls
    Library { model: Source },
    /// A fast-filled cache beside a computed one
    Fill {
        model: Source,
        depth: u32,
        #[arg(long, default_value = "on")]
        fa: Switch,
        #[arg(long, default_value = "f16")]
        cache: CacheType,
        #[arg(long, default_value_t = 1)]
        np: u32,
    },
    /// With the sensors read at this interval, beside without
    Telemetry { model: PathBuf, millis: u64 },
    /// One model beside another
    Models { ours: PathBuf, baseline: PathBuf },
    /// candle beside a bare loop over its `forward`, on a llama GGUF
    Candle { model: PathBuf },
    /// Several sequences beside a bare batched loop
    Batch { model: PathBuf, sequences: u32 },
}

/// Runs both in random order.
fn pair<T>(
    mut ours: impl FnMut() -> Result<T>,
    mut baseline: impl FnMut() -> Result<T>,
) -> Result<(T, T)> {
    if rand::random() {
        Ok((ours()?, baseline()?))
    } else {
        baseline().and_then(|baseline| Ok((ours()?, baseline)))
    }
}

/// The median, with its distribution-free 95% interval from six values on and their range below.
fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let count = values.len();
    let heads = Binomial::new(0.5, count as u64).expect("a half is a probability");
    let outside =
        (0..count).take_while(|&rank| heads.cdf(rank as u64) <= 0.025).last().unwrap_or(0);
    let median = values[count / 2].midpoint(values[(count - 1) / 2]);
    format!("{median:.3} ({:.3} to {:.3})", values[outside], values[count - 1 - outside])
}

type Timer = Box<dyn FnMut(Test) -> Result<Duration>>;

impl Arguments {
    /// Prints our rate over the baseline's for each test.
    fn race(
        &self,
        tests: [Test; 2],
        ours: impl Fn() -> Result<Timer>,
        baseline: impl Fn() -> Result<Timer>,
    ) -> Result<()> {
        let mut ratios = tests.map(|test| (test, Vec::new()));
        for _ in 0..self.loads {
            let (mut ours, mut baseline) = pair(&ours, &baseline)?;
            for (test, ratios) in &mut ratios {
                for round in 0..=self.pairs.div_ceil(self.loads) {
                    let (ours, baseline) = pair(|| ours(*test), || baseline(*test))?;
                    // The first round is the warm-up.
                    ratios.extend((round > 0).then(|| baseline.div_duration_f64(ours)));
                }
            }
        }
        ratios.into_iter().for_each(|(test, ratios)| println!("{test}: {}", summary(ratios)));
        Ok(())
    }
}

fn time(rig: &mut Rig, test: Test, fill: Fill) -> Result<Duration> {
    rig.reach(test.n_depth, Some(fill))?;
    Ok(rig.sample(Phase::Prefill, test.n_prompt)? + rig.sample(Phase::Decode, test.n_gen)?)
}

fn plain(path: &Path, settings: &Settings) -> Result<Timer> {
    let mut rig =
        Rig::open(&Store::default().get(&Source::Path(path.to_owned()))?, settings, Tokens(256))?;
    Ok(Box::new(move |test| time(&mut rig, test, Fill::Computed)))
}

/// Two rigs swap their fills halfway, which cancels what one allocation has over the other.
fn fill(pairs: usize, source: &Source, settings: &Settings, depth: u32) -> Result<()> {
    let model = Store::default().get(source)?;
    let open = || Rig::open(&model, settings, Tokens(depth + 256));
    let (mut fast, mut computed) = (open()?, open()?);
    let mut halves =
        [Test::prefill(64), Test::decode(4)].map(|test| (test.at_depth(depth), Vec::new()));
    for _ in 0..2 {
        for (test, ratios) in &mut halves {
            let mut ratio = |_| {
                let times = pair(
                    || time(&mut fast, *test, Fill::Fast),
                    || time(&mut computed, *test, Fill::Computed),
                );
                times.map(|(fast, computed)| computed.div_duration_f64(fast))
            };
            ratio(0)?;
            // Decode is cheap and noisy, and so gets more pairs.
            let count = if test.n_gen > Tokens::ZERO { 4 * pairs } else { pairs / 2 };
            ratios.push((0..count).map(ratio).collect::<Result<Vec<_>>>()?);
        }
        std::mem::swap(&mut fast, &mut computed);
    }
    for (test, ratios) in halves {
        println!(
            "{test}: {}",
            summary(
                ratios[0]
                    .iter()
                    .zip(&ratios[1])
                    .map(|(before, after)| (before * after).sqrt())
                    .collect()
            )
        );
    }
    Ok(())
}

/// Both sides are one rig. Each span is long enough to hold a reading.
fn telemetry(pairs: usize, timer: Timer, interval: Nanos) -> Result<()> {
    let (timer, sampler) =
        (RefCell::new(timer), Sampler::start(interval, Clock::starting_at(Nanos::ZERO), None));
    let subject =
        Subject { row: 0, phase: Activity::Decode, process: std::process::id(), gpus: Vec::new() };
    let per_token = timer.borrow_mut()(Test::decode(32))?.as_secs_f64() / 32.0;
    let test = Test::decode((1.2 * interval.seconds() / per_token).ceil().min(256.0) as u32);
    let time = |subject: Option<&Subject>| {
        sampler.enter(subject.cloned());
        timer.borrow_mut()(test).inspect(|_| sampler.enter(None))
    };
    let ratio =
        |_| pair(|| time(Some(&subject)), || time(None)).map(|(on, off)| off.div_duration_f64(on));
    println!("{test}: {}", summary((0..pairs).map(ratio).collect::<Result<_>>()?));
    println!(
        "{:.1} readings for each span, with the one at its end",
        sampler.take_readings().len() as f64 / pairs as f64
    );
    Ok(())
}

fn rate_of(words: &str) -> Result<f64> {
    let results = tempfile::tempdir()?;
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_llm-dyno"));
    let output = command
        .args(words.split(' '))
        .args(["-o", "json", "--results"])
        .arg(results.path())
        .output()?;
    let rows: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let rate = rows[0]["engine_decode_tok_s"].as_f64().or(rows[0]["avg_ts"].as_f64());
    rate.ok_or_else(|| anyhow::anyhow!("`{words}` gave no rate"))
}

fn main() -> Result<()> {
    let arguments = Arguments::parse_from(std::env::args().filter(|word| word != "--bench"));
    let llama = Settings::new(EngineKind::Llama);
    let short = [Test::prefill(32), Test::decode(4)];
    match &arguments.study {
        Study::Peer { llama_bench, flags } => peer::compare(arguments.pairs, llama_bench, flags),
        Study::Turns(options) => turns::compare(options, arguments.loads),
        Study::Commands { ours, baseline } => {
            let ratio = |_| {
                pair(|| rate_of(ours), || rate_of(baseline)).map(|(ours, theirs)| ours / theirs)
            };
            println!("{}", summary((0..arguments.pairs).map(ratio).collect::<Result<_>>()?));
            Ok(())
        }
        Study::Time { words } => own_time::of_command(arguments.pairs, words),
        Study::Library { model } => own_time::of_library(arguments.pairs, model),
        &Study::Fill { ref model, depth, fa, cache, np } => {
            let settings = Settings {
                flash_attn: fa,
                type_k: Some(cache),
                type_v: Some(cache),
                n_parallel: np,
                ..llama
            };
            fill(arguments.pairs, model, &settings, depth)
        }
        Study::Telemetry { model, millis } => {
            telemetry(arguments.pairs, plain(model, &llama)?, Nanos::from_millis(*millis))
        }
        Study::Models { ours, baseline } => {
            arguments.race(short, || plain(ours, &llama), || plain(baseline, &llama))
        }
        Study::Candle { model } => arguments.race(
            short,
            || plain(model, &Settings::new(EngineKind::Candle)),
            || bare::candle(model),
        ),
        Study::Batch { model, sequences } => {
            let settings = Settings { n_parallel: *sequences, ..llama };
            let mut backend = llama_cpp_2::llama_backend::LlamaBackend::init()?;
            backend.void_logs();
            llm_dyno::internals::fix_scratch_buffers()?;
            arguments.race(
                short,
                || plain(model, &settings),
                || bare::llama(&backend, model, &settings),
            )
        }
    }
}
