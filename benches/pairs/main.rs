//! The paired measurements behind docs/performance.md. Both sides of a pair run in random order.

mod bare;
mod peer;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use llm_dyno::record::{CacheType, Fill, Phase, Switch};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Model, Rig, Settings, Source, Store, Test};
use statrs::distribution::{Binomial, DiscreteCDF};

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value_t = 40)]
    pairs: usize,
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
    /// One model beside another
    Models { ours: Source, baseline: Source },
    /// candle beside a bare loop over its `forward`, on a llama GGUF
    Candle { model: Source },
    /// Several sequences beside a bare batched loop
    Batch { model: Source, sequences: u32 },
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

/// Prints our rate over the baseline's for each test.
fn race(
    pairs: usize,
    tests: &[Test],
    mut ours: impl FnMut(Test) -> Result<Duration>,
    mut baseline: impl FnMut(Test) -> Result<Duration>,
) -> Result<()> {
    for &test in tests {
        let mut ratio = || {
            pair(|| ours(test), || baseline(test))
                .map(|(ours, baseline)| baseline.div_duration_f64(ours))
        };
        ratio()?;
        println!("{test}: {}", summary((0..pairs).map(|_| ratio()).collect::<Result<_>>()?));
    }
    Ok(())
}

fn timer(
    model: &Model,
    settings: &Settings,
    depth: u32,
    fill: Fill,
) -> Result<impl FnMut(Test) -> Result<Duration> + use<>> {
    let mut rig = Rig::open(model, settings, Tokens(depth + 256))?;
    Ok(move |test: Test| {
        rig.reach(test.n_depth, Some(fill))?;
        Ok(rig.sample(Phase::Prefill, test.n_prompt)? + rig.sample(Phase::Decode, test.n_gen)?)
    })
}

fn main() -> Result<()> {
    let Arguments { pairs, study } =
        Arguments::parse_from(std::env::args().filter(|word| word != "--bench"));
    let (store, llama) = (Store::default(), Settings::new(EngineKind::Llama));
    let short = [Test::prefill(64), Test::decode(8)];
    match study {
        Study::Peer { llama_bench, flags } => peer::compare(pairs, &llama_bench, &flags),
        Study::Fill { model, depth, fa, cache, np } => {
            let settings = Settings {
                flash_attn: fa,
                type_k: Some(cache),
                type_v: Some(cache),
                n_parallel: np,
                ..llama
            };
            let (model, tests) = (
                store.get(&model)?,
                [Test::prefill(64), Test::decode(2)].map(|test| test.at_depth(depth)),
            );
            race(
                pairs,
                &tests,
                timer(&model, &settings, depth, Fill::Fast)?,
                timer(&model, &settings, depth, Fill::Computed)?,
            )
        }
        Study::Models { ours, baseline } => race(
            pairs,
            &short,
            timer(&store.get(&ours)?, &llama, 0, Fill::Computed)?,
            timer(&store.get(&baseline)?, &llama, 0, Fill::Computed)?,
        ),
        Study::Candle { model } => {
            let model = store.get(&model)?;
            let ours = timer(&model, &Settings::new(EngineKind::Candle), 0, Fill::Computed)?;
            race(pairs, &short, ours, bare::candle(model.files.path())?)
        }
        Study::Batch { model, sequences } => {
            let settings = Settings { n_parallel: sequences, ..llama };
            let model = store.get(&model)?;
            bare::with_llama(model.files.path(), &settings, |baseline| {
                race(pairs, &short, timer(&model, &settings, 0, Fill::Computed)?, baseline)
            })
        }
    }
}
