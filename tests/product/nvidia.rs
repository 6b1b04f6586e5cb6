//! Tests of GPU telemetry, with nvml-wrapper loading the mock library in tests/fixtures/nvml.rs.

use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use llm_dyno::Test;
use llm_dyno::internals::{Fake, Fields, bench_rows};
use llm_dyno::record::{CacheType, EnergySource, Placed, Record, Sampling};
use llm_dyno::study::{Runner, Sweep};
use llm_dyno::telemetry::{self, Concern, Energy};
use llm_dyno::units::Nanos;
use llm_dyno::worker::Placement;
use serde_json::Value;

use crate::support::{Ran, Sandbox};
use crate::sweeps::fake_sweep;

const GIB: u64 = 1 << 30;

/// Compiles the mock library. Each test gets its own copy, so that they share no state.
fn build_mock_nvml(sandbox: &Sandbox) -> PathBuf {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/nvml.rs");
    let library = sandbox.path("libnvml.so");
    let built = Command::new("rustc")
        .args(["--edition=2024", "--crate-type=cdylib", "-Dwarnings", source, "-o"])
        .arg(&library)
        .output();
    Ran::from(built.unwrap()).exits(0);
    library
}

/// Runs a decode test on a fake engine that claims to use the GPU in `slot`, under the name CUDA0.
/// The mock library says how each slot behaves. Returns the record and its one printed row.
fn run_on(slot: u8, repetitions: Option<u32>) -> (Record, Fields) {
    run_fake(fake_on(slot), repetitions)
}

fn fake_on(slot: u8) -> Fake {
    let gpu = Placed {
        pci_id: Some(format!("0000:{slot}a:00.0")),
        is_unified: slot == 4,
        ..Placed::on("CUDA0")
    };
    Fake { gpu: Some(gpu), pause: Duration::from_millis(20), ..Fake::default() }
}

fn run_fake(fake: Fake, repetitions: Option<u32>) -> (Record, Fields) {
    let sandbox = Sandbox::new();
    let sampling =
        Sampling { repetitions, budget_ns: Some(Nanos::from_millis(1)), ..Sampling::default() };
    let record = fake_sweep(&fake, &[Test::decode(8)], sampling, Some(build_mock_nvml(&sandbox)));
    let fields = bench_rows(&record).remove(0);
    (record, fields)
}

/// The mean power during the record's one row, and the sensor that it came from.
fn watts(record: &Record) -> (f64, EnergySource) {
    let energy = Energy::of(record, &record.rows[0]).unwrap();
    assert_eq!(energy.tokens, 8 * record.rows[0].passes.len() as u64);
    (energy.joules.0 / energy.window.seconds(), energy.source)
}

/// The reason that the record gives for a missing reading of this quantity.
fn reason(record: &Record, quantity: &str) -> String {
    let missing = &record.telemetry.as_ref().unwrap().absences;
    missing.iter().find(|reading| reading.quantity == quantity).unwrap().reason.clone()
}

#[test]
fn gpus_are_matched_by_slot_whatever_their_order() {
    for (slot, expected, is_hot) in [(1, 100.0, false), (2, 300.0, true)] {
        let (record, fields) = run_on(slot, None);
        let (watts, source) = watts(&record);
        assert!(
            (watts / expected - 1.0).abs() < 0.1 && source == EnergySource::NvmlCounter,
            "{watts}"
        );
        assert_eq!(
            (&fields["peak_vram_bytes"], &fields["vram_source"]),
            (&(2 * GIB).into(), &"process".into())
        );
        assert_eq!(
            fields["warnings"].to_string().contains("CUDA0 reported hw_thermal_slowdown"),
            is_hot
        );
        assert_eq!(fields["cpu_only"], false);
    }
}

#[test]
fn another_process_on_the_gpu_is_found_during_a_row_or_else_before_it() {
    let evidence = |slot| {
        let (record, _) = run_on(slot, Some(8));
        let warnings = telemetry::warnings(&record, &record.rows[0]);
        warnings.into_iter().find(|it| it.kind == Concern::GpuContention).map(|it| it.evidence)
    };
    assert_eq!(evidence(1), None);
    assert_eq!(evidence(2).unwrap(), "another process kept CUDA0 30% busy");
    assert_eq!(evidence(5).unwrap(), "CUDA0 was 97% busy before the model was loaded");
}

#[test]
fn rows_have_the_driver_and_the_power_limit() {
    let (_, fields) = run_on(1, Some(1));
    assert_eq!([&fields["gpu_driver"], &fields["gpu_power_limit"]], ["NVIDIA 580.65", "350 W"]);
}

#[test]
fn a_sweep_is_not_resumed_under_another_power_limit() {
    let sandbox = Sandbox::with_model();
    let (record, _) = run_on(1, Some(1));
    let placement = Placement::InProcess(Rc::new(|_, _| Box::new(fake_on(1))));
    let runner =
        Runner { placement, nvml_library: Some(build_mock_nvml(&sandbox)), ..Runner::default() };
    let resume_from = |watts: f64| {
        let mut earlier = record.clone();
        earlier.rows[0].effective.as_mut().unwrap().placement[0].power_limit_watts = Some(watts);
        let mut sweep = Sweep::of_record(&earlier, vec![sandbox.model("m.gguf")]).unwrap();
        sweep.resume(earlier).unwrap();
        sweep.run(&runner, &mut |_, _| Ok(()))
    };
    resume_from(350.0).unwrap();
    assert!(resume_from(250.0).unwrap_err().to_string().contains("power limit on CUDA0"));
}

#[test]
fn a_slow_rewind_does_not_cost_a_row_its_energy() {
    let (record, _) = run_fake(Fake { rewind_pause: Duration::from_millis(3), ..fake_on(1) }, None);
    assert!(Energy::of(&record, &record.rows[0]).is_ok());
}

#[test]
fn a_row_that_can_get_no_energy_is_not_made_longer_for_it() {
    let (record, _) = run_fake(Fake { shares_with_cpu: true, ..fake_on(1) }, None);
    let row = &record.rows[0];
    // Whether the CPU's energy can be read depends on the machine.
    assert_eq!(row.passes.len() > 1, Energy::of(&record, row).is_ok());
}

#[test]
fn cache_types_without_a_cuda_kernel_are_flagged() {
    let (mut record, _) = run_on(1, Some(1));
    record.builds[0].instructions.push("FA_QUANTS = q8_0-q8_0,f16-f16".into());
    let mut is_flagged = |type_v| {
        let effective = record.rows[0].effective.as_mut().unwrap();
        (effective.flash_attn, effective.type_k, effective.type_v) =
            (true, CacheType::Q8_0, type_v);
        telemetry::warnings(&record, &record.rows[0])
            .iter()
            .any(|it| it.kind == Concern::CacheConversion)
    };
    assert_eq!([CacheType::Q8_0, CacheType::Q4_0].map(&mut is_flagged), [false, true]);
}

#[test]
fn power_is_integrated_where_there_is_no_counter() {
    let (record, _) = run_on(3, None);
    let timed: Vec<_> =
        record.rows[0].telemetry.iter().filter(|reading| reading.is_timed()).collect();
    let last = timed.last().unwrap();
    // The power climbs by 20 W each second, so its mean is its value halfway through the timed
    // period.
    let expected =
        last.gpus[0].power_watts.unwrap() - 20.0 * (last.at_ns - timed[0].start()).seconds() / 2.0;
    let (watts, source) = watts(&record);
    assert!(
        (watts / expected - 1.0).abs() < 0.02 && source == EnergySource::NvmlPower,
        "{watts} for {expected}"
    );
}

#[test]
fn a_window_too_short_for_the_sensor_gives_no_figure() {
    let (_, fields) = run_on(3, Some(1));
    assert!(
        fields["joules_per_token"].is_null()
            && fields["energy_absent"].as_str().unwrap().contains("too short")
    );
}

#[test]
fn unified_memory_is_labelled_and_is_no_vram() {
    let (record, fields) = run_on(4, None);
    assert!(fields["peak_vram_bytes"].is_null() && fields["joules_per_token"].is_f64());
    assert!(
        fields["unified_base_bytes"].as_u64() > Some(0)
            && fields["unified_increase_bytes"].is_u64()
    );
    assert!(reason(&record, "CUDA0 memory").contains("not available"));
}

#[test]
fn foreign_process_ids_give_the_devices_increase() {
    let (record, fields) = run_on(5, Some(1));
    assert_eq!(
        (&fields["peak_vram_bytes"], &fields["vram_source"]),
        (&(3 * GIB).into(), &"device increase".into())
    );
    assert!(reason(&record, "CUDA0 process memory").contains("container"));
}

#[test]
fn a_gpu_that_is_lost_or_unknown_leaves_the_rate_and_a_reason() {
    for (slot, cause) in [(6, "fell off the bus"), (9, "no GPU at 0000:9a:00.0")] {
        let (record, fields) = run_on(slot, Some(8));
        assert!(fields["avg_ts"].is_f64() && fields["joules_per_token"].is_null());
        assert!(
            fields["energy_absent"].as_str().unwrap().contains(cause),
            "{}",
            fields["energy_absent"]
        );
        let last_reading = record.rows[0].telemetry.last().unwrap();
        for gpu in &last_reading.gpus {
            assert!(gpu.power_watts.is_none() && gpu.energy_joules.is_none());
        }
    }
}

#[test]
fn devices_shows_each_gpus_reading_or_the_reason_for_none() {
    let mut sandbox = Sandbox::new();
    sandbox.variables.push(("DYNO_NVML_LIBRARY", "absent.so".into()));
    assert!(sandbox.run("devices").exits(0).stdout.contains("none: no NVIDIA driver"));
    sandbox.variables.push(("DYNO_NVML_LIBRARY", build_mock_nvml(&sandbox).display().to_string()));
    let gpus = sandbox.run("devices -o json").exits(0).json()["reading"]["gpus"].take();
    assert_eq!(gpus[1]["power_watts"], Value::from(300.0));
    assert_eq!(gpus[1]["core_mhz"], Value::from(1000));
    assert_eq!(gpus[5].get("used_bytes"), None);
}
