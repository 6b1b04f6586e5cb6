//! The measurements behind docs/performance.md, which `scripts/figures` runs. Most compare two
//! things by running them as a pair, in random order, many times over.

mod bare;
mod commands;
mod in_process;
mod own_time;
mod pairing;
mod passes;
mod peer;
mod program;
mod turns;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use llm_dyno::record::{CacheType, Switch};
use llm_dyno::units::Nanos;
use llm_dyno::{EngineKind, Settings, Source};

use in_process::load;

#[derive(Parser)]
struct Arguments {
    /// The number of pairs to measure, or of runs for `time` and `library`
    #[arg(long, default_value_t = 40)]
    pairs: usize,
    /// Spread the pairs over this many loads, since two loads of one model can differ by several
    /// percent
    #[arg(long, default_value_t = 10)]
    loads: usize,
    #[command(subcommand)]
    study: Study,
}

#[derive(clap::Subcommand)]
enum Study {
    /// Compare the rates and wall time of llm-dyno and llama-bench, in whole runs with the same
    /// flags
    Peer {
        llama_bench: PathBuf,
        #[arg(allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Compare rates with llama-bench or another llm-dyno, with the two programs taking short turns
    Turns(turns::Options),
    /// Compare the rates of two llm-dyno command lines, each a `bench` or a `run`
    Commands { ours: String, baseline: String },
    /// Time an llm-dyno command line in an empty folder, and show how much of that is the engine's
    /// work
    Time {
        #[arg(allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// Time the library's main calls
    Library { model: Source },
    /// Compare the rates on a fast-filled cache and on a computed one
    Fill {
        model: Source,
        depth: u32,
        /// Flash attention
        #[arg(long, default_value = "on")]
        fa: Switch,
        /// The type of the KV cache
        #[arg(long, default_value = "f16")]
        cache: CacheType,
        /// The number of sequences
        #[arg(long, default_value_t = 1)]
        np: u32,
    },
    /// Compare the decode rate with and without reading the sensors every MILLIS milliseconds
    Telemetry { model: PathBuf, millis: u64 },
    /// Compare the rates of two models
    Models { ours: PathBuf, baseline: PathBuf },
    /// Compare our candle engine with a bare loop over candle's `forward`, on a llama GGUF
    Candle { model: PathBuf },
    /// Compare our batching of several sequences with a bare loop over llama.cpp's `decode`
    Batch { model: PathBuf, sequences: u32 },
}

fn main() -> Result<()> {
    // `cargo bench` adds `--bench` to the arguments.
    let Arguments { pairs, loads, study } =
        Arguments::parse_from(std::env::args().filter(|word| word != "--bench"));
    let llama = Settings::new(EngineKind::Llama);
    match study {
        Study::Peer { llama_bench, flags } => peer::compare(pairs, &llama_bench, &flags),
        Study::Turns(options) => turns::compare(&options, loads),
        Study::Commands { ours, baseline } => commands::compare(pairs, &ours, &baseline),
        Study::Time { words } => own_time::of_command(pairs, &words),
        Study::Library { model } => own_time::of_library(pairs, &model),
        Study::Fill { model, depth, fa, cache, np } => {
            let settings = Settings {
                flash_attn: fa,
                type_k: Some(cache),
                type_v: Some(cache),
                n_parallel: np,
                ..llama
            };
            in_process::fill(pairs, &model, &settings, depth)
        }
        Study::Telemetry { model, millis } => {
            in_process::telemetry(pairs, load(&model, &llama)?, Nanos::from_millis(millis))
        }
        Study::Models { ours, baseline } => {
            in_process::compare(pairs, loads, || load(&ours, &llama), || load(&baseline, &llama))
        }
        Study::Candle { model } => {
            let candle = Settings::new(EngineKind::Candle);
            in_process::compare(pairs, loads, || load(&model, &candle), || bare::candle(&model))
        }
        Study::Batch { model, sequences } => {
            let settings = Settings { n_parallel: sequences, ..llama };
            let mut backend = llama_cpp_2::llama_backend::LlamaBackend::init()?;
            backend.void_logs();
            // The alignment of llama.cpp's scratch buffer changes its prefill rate. This gives the
            // bare loop the same alignment that our contexts have.
            llm_dyno::internals::fix_scratch_buffers()?;
            let load_bare = || bare::llama(&backend, &model, &settings);
            in_process::compare(pairs, loads, || load(&model, &settings), load_bare)
        }
    }
}
