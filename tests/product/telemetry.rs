//! Tests of the sensor readings on every row, and of the warnings that follow from them.

use llm_dyno::record::{Activity, DriftProbe, Reading, Record, Sample};
use llm_dyno::telemetry::{self, Concern, Energy};
use llm_dyno::units::{Joules, Nanos};
use serde_json::Value;

use crate::support::Sandbox;

fn measure(flags: &str) -> (Record, Value) {
    let sandbox = Sandbox::with_model();
    let rows = sandbox.run(&format!("bench -m m.gguf -t 1 {flags} -o json")).exits(0).json();
    (Record::read(&sandbox.files("results")[0]).unwrap(), rows)
}

#[test]
fn every_span_lies_in_readings_of_its_own_row_and_phase() {
    let (record, rows) = measure("-e llama,candle -p 8 -n 4 -pg 8,4 -d 100 -r 2");
    assert_eq!(record.rows[0].telemetry[0].phase, Activity::Load);
    for (row, printed) in record.rows.iter().zip(rows.as_array().unwrap()) {
        let phase_at = |span: &Sample| {
            row.telemetry
                .iter()
                .find(|reading| reading.start() < span.at_ns && span.at_ns <= reading.at_ns)
                .unwrap()
                .phase
        };
        assert!(row.warmup.iter().all(|span| phase_at(span) == Activity::WarmUp));
        for span in row.passes.iter().flatten() {
            // `Activity` and `Phase` are different types, so their variants are compared by name.
            assert_eq!(format!("{:?}", phase_at(span)), format!("{:?}", span.phase));
        }
        assert!(
            printed["cpu_ns"].is_u64() && printed["peak_resident_bytes"].as_u64() > Some(1 << 20)
        );
        assert!(printed["joules_per_token"].is_f64() != printed["energy_absent"].is_string());
        assert_eq!(
            (&printed["cpu_only"], &printed["placement"][0]["layers"]),
            (&true.into(), &3.into())
        );
    }
}

#[test]
fn without_telemetry_nothing_is_claimed() {
    let (record, rows) = measure("-p 8 -n 0 -r 1 --telemetry 0");
    assert!(record.rows[0].telemetry.is_empty() && rows[0]["contention_suspected"].is_null());
    assert_eq!(rows[0]["energy_absent"], "telemetry was off");
}

/// Makes a record that deserves no warning: six equally long passes of 8 tokens, by two threads
/// that have two cores to themselves.
fn quiet_record() -> Record {
    let (mut record, _) = measure("-p 8 -n 0 -r 6");
    let window = Nanos::from_millis(1200);
    record.machine.allowed_cores = 2;
    record.machine.usable_cpus = 2;
    record.machine.instructions.clear();
    let row = &mut record.rows[0];
    row.settings.n_threads = 2;
    for (pass, number) in row.passes.iter_mut().zip(1..) {
        pass[0].time_ns = Nanos::from_millis(200);
        pass[0].at_ns = Nanos::from_millis(200 * number);
    }
    let mut reading = Reading {
        at_ns: window,
        interval_ns: window,
        phase: Activity::Prefill,
        ..Reading::default()
    };
    reading.process.cpu_ns = Some(window + window);
    reading.host.busy_ns = Some(window + window);
    row.telemetry = vec![reading];
    record
}

#[test]
fn each_warning_needs_its_own_evidence() {
    let quiet = quiet_record();
    let warnings_after = |change: fn(&mut Record)| {
        let mut record = quiet.clone();
        change(&mut record);
        Vec::from_iter(
            telemetry::warnings(&record, &record.rows[0]).into_iter().map(|warning| warning.kind),
        )
    };
    assert_eq!(warnings_after(|_| {}), []);
    assert_eq!(
        warnings_after(
            |record| record.rows[0].telemetry[0].process.cpu_ns = Some(Nanos::from_millis(1600))
        ),
        [Concern::Contention]
    );
    assert_eq!(
        warnings_after(
            |record| record.rows[0].telemetry[0].host.steal_ns = Some(Nanos::from_millis(600))
        ),
        [Concern::Contention]
    );
    assert_eq!(
        warnings_after(
            |record| record.rows[0].telemetry[0].host.throttled_ns = Some(Nanos::from_millis(100))
        ),
        [Concern::Throttling]
    );
    assert_eq!(
        warnings_after(|record| record.rows[0].telemetry[0].process.major_faults = Some(5000)),
        [Concern::Swapping]
    );
    assert_eq!(
        warnings_after(|record| record.rows[0].settings.n_threads = 3),
        [Concern::TooManyThreads]
    );
    assert_eq!(
        warnings_after(|record| record.machine.instructions.push("AVX1024".into())),
        [Concern::WeakBuild]
    );
    let slowed_down = warnings_after(|record| {
        for pass in &mut record.rows[0].passes[4..] {
            pass[0].time_ns = Nanos::from_millis(260);
        }
    });
    assert_eq!(slowed_down, [Concern::NoSteadyState]);
    assert_eq!(
        warnings_after(|record| record.rows[0].passes[0][0].time_ns = Nanos::from_millis(400)),
        [Concern::NoSteadyState]
    );
    let drifted = warnings_after(|record| {
        let pass = vec![Sample { time_ns: Nanos::from_millis(260), ..record.rows[0].passes[0][0] }];
        record.drift.push(DriftProbe { row: 0, pass });
    });
    assert_eq!(drifted, [Concern::Drift]);
}

#[test]
fn cpu_energy_is_divided_by_the_tokens_of_its_window() {
    let mut record = quiet_record();
    record.rows[0].telemetry[0].host.energy_joules = Some(Joules(96.0));
    assert_eq!(Energy::of(&record, &record.rows[0]).unwrap().per_token(), Joules(2.0));
}

#[test]
#[cfg(not(any(feature = "cuda", feature = "rocm", feature = "vulkan", target_os = "macos")))]
fn a_device_that_the_build_lacks_names_its_feature() {
    let sandbox = Sandbox::with_model();
    for (engine, device, feature) in [
        ("llama", "CUDA0", "cuda"),
        ("candle", "CUDA0", "cuda"),
        ("candle", "MTL0", "metal"),
        ("llama", "Vulkan0", "vulkan"),
        ("llama", "ROCm1", "rocm"),
    ] {
        sandbox
            .run(&format!("bench -m m.gguf -e {engine} -dev {device}"))
            .refuses(&[&format!("--features {feature}")]);
    }
    sandbox.run("gpu-check").refuses(&["no GPU"]);
}
