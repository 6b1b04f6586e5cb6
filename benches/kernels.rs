//! Times single matmuls at the shapes of the default model, or of the model that `DYNO_MODEL` names.

use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, SamplingMode, Throughput};
use llm_dyno::internals::{Matmul, beyond_caches};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Progress, Source, Store};

const WEIGHT_TYPES: [&str; 6] = ["q4_0", "q4_k", "q6_k", "q8_0", "f16", "f32"];
/// The tokens in a matmul of decode, and in one of a prompt.
const DECODE_TOKENS: Tokens = Tokens(1);
const PROMPT_TOKENS: Tokens = Tokens(64);

/// The tensor library of one engine.
struct Library {
    name: &'static str,
    engine: EngineKind,
    /// The library has no kernel of its own for these weight types.
    missing_types: &'static [&'static str],
}

const LIBRARIES: [Library; 2] = [
    Library { name: "ggml", engine: EngineKind::Llama, missing_types: &[] },
    // candle widens f16 weights to f32.
    Library { name: "candle", engine: EngineKind::Candle, missing_types: &["f16"] },
];

fn main() -> llm_dyno::Result<()> {
    // This must come before any thread is started.
    llm_dyno::internals::set_thread_variables(llm_dyno::record::default_threads());
    let source = match std::env::var("DYNO_MODEL") {
        Ok(name) => name.parse()?,
        Err(_) => Source::Default,
    };
    let model = Store { progress: Progress::Shown, ..Store::default() }.get(&source)?;
    // Matrices of the same shape take the same time, so one of each shape is enough.
    let mut matrices = model.files.matrices()?;
    matrices.sort_by_key(|matrix| matrix.shape());
    matrices.dedup_by_key(|matrix| matrix.shape());
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(500))
        .configure_from_args();

    for (name, tokens) in [("matrix-vector", DECODE_TOKENS), ("matrix-matrix", PROMPT_TOKENS)] {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        for matrix in &matrices {
            // The output head, which is in no layer, takes only the last token of a prompt.
            if matrix.layer.is_some() || tokens == DECODE_TOKENS {
                bench_matrix(&mut group, matrix.name(), matrix.shape(), tokens);
            }
        }
    }
    criterion.final_summary();
    Ok(())
}

/// Times a matrix of one shape in every weight type, on every library.
fn bench_matrix(
    group: &mut BenchmarkGroup<WallTime>,
    matrix_name: &str,
    (columns, rows): (u64, u64),
    tokens: Tokens,
) {
    for weight_type in WEIGHT_TYPES {
        for library in &LIBRARIES {
            if library.missing_types.contains(&weight_type) {
                continue;
            }
            let matmul = Matmul {
                engine: library.engine,
                weight_type: weight_type.into(),
                columns,
                rows,
                tokens,
                working_set: beyond_caches(),
            };
            let id = BenchmarkId::new(
                format!("{}/{weight_type}", library.name),
                format!("{matrix_name}-{columns}x{rows}"),
            );
            bench_matmul(group, id, &matmul);
        }
    }
}

fn bench_matmul(group: &mut BenchmarkGroup<WallTime>, id: BenchmarkId, matmul: &Matmul) {
    // Not every type fits every shape. K-quants need rows whose length is a multiple of 256.
    let Ok(bytes) = matmul.bytes() else { return };
    // Memory bandwidth limits decode, and arithmetic limits a prompt.
    if matmul.tokens == DECODE_TOKENS {
        group.throughput(Throughput::BytesDecimal(bytes.0));
    } else {
        let operations = 2 * matmul.columns * matmul.rows * u64::from(matmul.tokens.0);
        group.throughput(Throughput::Elements(operations));
    }
    // The rig is opened on first use, so that a benchmark that is filtered out allocates nothing.
    let mut rig = None;
    group.bench_function(id, |bencher| {
        let rig = rig.get_or_insert_with(|| matmul.open().expect("the matmul runs"));
        bencher.iter_custom(|count| (0..count).map(|_| rig.time().expect("the matmul runs")).sum());
    });
}
