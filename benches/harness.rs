//! Measures the overhead of llm-dyno's timing loop for each token, by timing a fake engine that
//! does nothing.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use llm_dyno::internals::{Fake, Loader};
use llm_dyno::record::Input;
use llm_dyno::{EngineKind, Rig, Settings, Test};

fn harness(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("harness");
    group
        .warm_up_time(std::time::Duration::from_millis(200))
        .measurement_time(std::time::Duration::from_secs(1));
    for test in [Test::prefill(512), Test::decode(128), Test::decode(1)] {
        let engine = Fake::default().open(&Settings::new(EngineKind::Llama), test.context());
        let mut rig =
            engine.and_then(|engine| Rig::new(engine, Input::Random)).expect("the fake opens");
        group.throughput(Throughput::Elements(test.length().0.into()));
        // This times the whole call, including the cache reset and the checks that `Rig::time`
        // leaves out of the time that it reports.
        group.bench_function(test.to_string(), |bencher| {
            bencher.iter(|| rig.time(test).expect("the fake runs"))
        });
    }
}

criterion_group!(benches, harness);
criterion_main!(benches);
