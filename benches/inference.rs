//! Prefill, decode and KV memory of the default model, or of `DYNO_MODEL`.

use std::time::Duration;

use criterion::measurement::{Measurement, ValueFormatter};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use llm_dyno::study::Case;
use llm_dyno::units::Bytes;
use llm_dyno::{EngineKind, Progress, Rig, Settings, Source, Store, Test};

#[global_allocator]
static ALLOCATOR: llm_dyno::CountingAllocator = llm_dyno::CountingAllocator;

const PROMPT: u32 = 512;
const GENERATION: u32 = 128;

fn main() -> llm_dyno::Result<()> {
    let source = std::env::var("DYNO_MODEL").map_or(Ok(Source::Default), |name| name.parse())?;
    let store = Store { progress: Progress::Shown, ..Store::default() };
    let mut times =
        brief(Criterion::default()).measurement_time(Duration::from_secs(5)).configure_from_args();
    let mut sizes = brief(Criterion::default().with_measurement(CacheSize)).configure_from_args();

    for Case { model, settings } in
        Case::all(&store, &source, &[], &[Settings::new(EngineKind::Llama)], &[])?
    {
        let mut rig = Rig::open(&model, &settings, Test::prefill(PROMPT).context())?;
        // With the hash in its name, a baseline is only ever compared with the same weights.
        let mark = if model.info.facts.synthetic { "-synthetic" } else { "" };
        let subject = format!("{}-{}{mark}", settings.engine, model.info.sha256.short());

        for (name, test) in
            [("prefill", Test::prefill(PROMPT)), ("decode", Test::decode(GENERATION))]
        {
            let mut group = times.benchmark_group(name);
            group
                .sampling_mode(SamplingMode::Flat)
                .throughput(Throughput::Elements(test.length().0.into()));
            group.bench_function(BenchmarkId::new(&subject, test), |bencher| {
                bencher.iter_custom(|passes| {
                    (0..passes).map(|_| rig.time(test).expect("the engine runs")).sum()
                });
            });
        }

        let mut measured = None;
        let mut group = sizes.benchmark_group("kv_memory");
        group.sampling_mode(SamplingMode::Flat).bench_function(
            BenchmarkId::new(&subject, PROMPT),
            |bencher| {
                let Bytes(size) = *measured.get_or_insert_with(|| cache_after_prompt(&mut rig));
                // The size does not vary. The pause lets criterion, which plans by wall time, finish.
                bencher.iter_custom(|count| {
                    std::thread::sleep(Duration::from_millis(count));
                    size * count
                });
            },
        );
    }
    times.final_summary();
    Ok(())
}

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

/// Bytes that `iter_custom` reports. No span has them, so `Bencher::iter` does not apply.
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
        values.iter_mut().for_each(|bytes| *bytes /= f64::from(1 << 20));
        "MiB"
    }

    fn scale_throughputs(&self, typical: f64, _: &Throughput, values: &mut [f64]) -> &'static str {
        self.scale_values(typical, values)
    }

    fn scale_for_machines(&self, _: &mut [f64]) -> &'static str {
        "B"
    }
}
