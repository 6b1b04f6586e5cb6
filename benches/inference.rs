//! Criterion benchmarks of prefill, decode and KV cache size. They run the default model, or the
//! one that the environment variable `DYNO_MODEL` names. `DYNO_LLAMA_CPP` names a build of llama.cpp
//! to run in place of the bundled one.

use std::time::Duration;

use criterion::measurement::{Measurement, ValueFormatter};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use llm_dyno::builds::Builder;
use llm_dyno::record::BuildName;
use llm_dyno::study::Case;
use llm_dyno::units::Bytes;
use llm_dyno::worker::Placement;
use llm_dyno::{EngineKind, Progress, Rig, Settings, Source, Store, Test};

/// candle does not report its memory, so its cache is measured by counting allocations.
#[global_allocator]
static ALLOCATOR: llm_dyno::CountingAllocator = llm_dyno::CountingAllocator;

const PROMPT: u32 = 512;
const GENERATION: u32 = 128;

/// Loads the build that `DYNO_LLAMA_CPP` names, if it names one, and returns its name.
fn load_llama_cpp() -> llm_dyno::Result<Option<BuildName>> {
    let value = std::env::var("DYNO_LLAMA_CPP").unwrap_or_default();
    if value.is_empty() {
        return Ok(None);
    }
    let program = env!("CARGO_BIN_EXE_llm-dyno").into();
    let builder = Builder::new(Placement::Workers { program, verbose: false });
    let builder = Builder { progress: Progress::Shown, ..builder };
    let Some(build) = builder.open_all(&[value])?.remove(0) else { return Ok(None) };
    build.load_into_this_process()?;
    Ok(Some(build.name().clone()))
}

fn main() -> llm_dyno::Result<()> {
    // This must come before any thread is started.
    llm_dyno::internals::set_thread_variables(llm_dyno::record::default_threads());
    let llama_cpp = load_llama_cpp()?;
    let source = match std::env::var("DYNO_MODEL") {
        Ok(name) => name.parse()?,
        Err(_) => Source::Default,
    };
    let store = Store { progress: Progress::Shown, ..Store::default() };
    let mut times =
        brief(Criterion::default()).measurement_time(Duration::from_secs(5)).configure_from_args();
    let mut sizes = brief(Criterion::default().with_measurement(CacheSize)).configure_from_args();

    // With no engines named, the default model runs on both, and any other on its usual one.
    let engines: &[_] = if llama_cpp.is_some() { &[EngineKind::Llama] } else { &[] };
    let settings = Settings { llama_cpp, ..Settings::new(EngineKind::Llama) };
    let cases = Case::all(&store, &source, engines, &[settings], &[])?;
    for Case { model, settings } in cases {
        let mut rig = Rig::open(&model, &settings, Test::prefill(PROMPT).context())?;
        // Criterion compares a benchmark with earlier results of the same name. The hash in the name
        // keeps it from comparing different weights.
        let mark = if model.info.facts.synthetic { "-synthetic" } else { "" };
        let name = format!("{}-{}{mark}", settings.engine, model.info.sha256.short());
        bench_rates(&mut times, &name, &mut rig);
        bench_cache_size(&mut sizes, &name, &mut rig);
    }
    times.final_summary();
    Ok(())
}

fn bench_rates(criterion: &mut Criterion, name: &str, rig: &mut Rig) {
    for (phase, test) in [("prefill", Test::prefill(PROMPT)), ("decode", Test::decode(GENERATION))]
    {
        let mut group = criterion.benchmark_group(phase);
        group.sampling_mode(SamplingMode::Flat);
        group.throughput(Throughput::Elements(test.length().0.into()));
        group.bench_function(BenchmarkId::new(name, test), |bencher| {
            bencher.iter_custom(|passes| {
                (0..passes).map(|_| rig.time(test).expect("the engine runs")).sum()
            });
        });
    }
}

fn bench_cache_size(criterion: &mut Criterion<CacheSize>, name: &str, rig: &mut Rig) {
    // The size never varies, so it is measured once, and only if this benchmark is selected.
    let mut measured = None;
    let mut group = criterion.benchmark_group("kv_memory");
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function(BenchmarkId::new(name, PROMPT), |bencher| {
        let Bytes(size) = *measured.get_or_insert_with(|| cache_after_prompt(rig));
        bencher.iter_custom(|iterations| {
            // Criterion adds iterations until enough wall time has passed, so each must take some.
            std::thread::sleep(Duration::from_millis(iterations));
            size * iterations
        });
    });
}

/// Shortens criterion's defaults, which are meant for far faster functions.
fn brief<M: Measurement>(criterion: Criterion<M>) -> Criterion<M> {
    criterion
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_millis(100))
}

fn cache_after_prompt(rig: &mut Rig) -> Bytes {
    rig.time(Test::prefill(PROMPT)).expect("the engine runs");
    let memory = rig.memory().expect("the engine runs").expect("the allocator counts");
    memory.devices.iter().map(|device| device.cache()).sum()
}

/// A criterion measurement in bytes. A size is not measured from a start to an end, so it works
/// only with `iter_custom`, and not with `Bencher::iter`.
struct CacheSize;

impl Measurement for CacheSize {
    type Intermediate = ();
    type Value = u64;

    fn start(&self) {}

    fn end(&self, (): ()) -> u64 {
        unreachable!("sizes come from iter_custom")
    }

    fn add(&self, a: &u64, b: &u64) -> u64 {
        a + b
    }

    fn zero(&self) -> u64 {
        0
    }

    fn to_f64(&self, bytes: &u64) -> f64 {
        *bytes as f64
    }

    fn formatter(&self) -> &dyn ValueFormatter {
        self
    }
}

impl ValueFormatter for CacheSize {
    fn scale_values(&self, _: f64, values: &mut [f64]) -> &'static str {
        for bytes in values {
            *bytes /= f64::from(1 << 20);
        }
        "MiB"
    }

    fn scale_throughputs(&self, typical: f64, _: &Throughput, values: &mut [f64]) -> &'static str {
        self.scale_values(typical, values)
    }

    fn scale_for_machines(&self, _: &mut [f64]) -> &'static str {
        "B"
    }
}
