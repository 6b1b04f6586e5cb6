//! Matrix products at the shapes of the default model, or of `DYNO_MODEL`.

use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use llm_dyno::internals::{Product, beyond_caches};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Progress, Source, Store};

const TYPES: [&str; 6] = ["q4_0", "q4_k", "q6_k", "q8_0", "f16", "f32"];
const PROMPT: u32 = 64;

fn main() -> llm_dyno::Result<()> {
    let source = std::env::var("DYNO_MODEL").map_or(Ok(Source::Default), |name| name.parse())?;
    let model = Store { progress: Progress::Shown, ..Store::default() }.get(&source)?;
    let mut matrices = model.files.matrices()?;
    matrices.sort_by_key(|matrix| matrix.shape());
    matrices.dedup_by_key(|matrix| matrix.shape());
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(500))
        .configure_from_args();

    for (name, tokens) in [("matrix-vector", 1), ("matrix-matrix", PROMPT)] {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        // The output head takes only a prompt's last token.
        for matrix in matrices.iter().filter(|matrix| tokens == 1 || matrix.layer.is_some()) {
            let (columns, rows) = matrix.shape();
            for (weight_type, engine) in TYPES.iter().flat_map(|kind| {
                [EngineKind::Llama, EngineKind::Candle].map(|engine| (*kind, engine))
            }) {
                let product = Product {
                    engine,
                    weight_type: weight_type.into(),
                    columns,
                    rows,
                    tokens: Tokens(tokens),
                    rotation: beyond_caches(),
                };
                // K-quants need rows of a multiple of 256, and candle widens f16 to f32.
                let Ok(bytes) = product.bytes() else { continue };
                if (engine, weight_type) == (EngineKind::Candle, "f16") {
                    continue;
                }
                group.throughput(match tokens {
                    1 => Throughput::BytesDecimal(bytes.0),
                    _ => Throughput::Elements(2 * columns * rows * u64::from(tokens)),
                });
                let library = if engine == EngineKind::Llama { "ggml" } else { "candle" };
                let id = BenchmarkId::new(
                    format!("{library}/{weight_type}"),
                    format!("{}-{columns}x{rows}", matrix.name()),
                );
                let mut rig = None;
                group.bench_function(id, |bencher| {
                    let rig = rig.get_or_insert_with(|| product.open().expect("the product runs"));
                    bencher.iter_custom(|count| {
                        (0..count).map(|_| rig.time().expect("the product runs")).sum()
                    });
                });
            }
        }
    }
    criterion.final_summary();
    Ok(())
}
