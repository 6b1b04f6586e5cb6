//! Tests of what is planned for GPUs, with a fake engine that has made-up devices.

use std::rc::Rc;

use llm_dyno::internals::{Device, Fake};
use llm_dyno::record::{DeviceMemory, Fate, Record, Sampling, Switch};
use llm_dyno::study::{Case, MemoryStudy, Runner, Sweep, TuneStudy};
use llm_dyno::telemetry::{self, Concern};
use llm_dyno::units::{Bytes, Nanos, Tokens};
use llm_dyno::worker::Placement;
use llm_dyno::{EngineKind, Settings, Test};

use crate::support::Sandbox;
use crate::sweeps::fake_sweep;

fn gib(size: f64) -> Bytes {
    Bytes((size * f64::from(1 << 30)) as u64)
}

/// A device with so many GiB free, on which the model has so many GiB of weights. On a GPU, 1,024
/// tokens of cache take 1 GiB.
fn device(name: &str, free: f64, weights: f64) -> (Device, DeviceMemory) {
    let is_gpu = name != "CPU";
    let device = Device {
        name: name.into(),
        is_gpu,
        is_unified: name.starts_with("MTL"),
        free_bytes: gib(free),
        total_bytes: gib(128.0),
        ..Device::cpu()
    };
    let kv_bytes = Some(Bytes(if is_gpu { 1 << 20 } else { 0 }));
    let needs = DeviceMemory {
        device: name.into(),
        weights_bytes: Some(gib(weights)),
        kv_bytes,
        ..DeviceMemory::default()
    };
    (device, needs)
}

fn runner(devices: &[(Device, DeviceMemory)]) -> Runner {
    let fake = Fake { devices: devices.to_vec(), ..Fake::default() };
    Runner {
        placement: Placement::InProcess(Rc::new(move |_, _| Box::new(fake.clone()))),
        ..Runner::default()
    }
}

/// Makes a case for each number, which `set` puts into the settings.
fn cases(sandbox: &Sandbox, numbers: &[u32], set: impl Fn(&mut Settings, u32)) -> Vec<Case> {
    let mut cases = Vec::new();
    for &number in numbers {
        let mut settings = Settings::new(EngineKind::Llama);
        set(&mut settings, number);
        cases.push(Case { model: sandbox.model("m.gguf"), settings });
    }
    cases
}

/// Returns the group of each cache in a plan, and the record with the rows that were refused.
fn plan(devices: &[(Device, DeviceMemory)], cases: &[Case], context: u32) -> (Vec<usize>, Record) {
    let test = Test::decode(1).at_depth(context - 1);
    let mut sweep = Sweep::new(cases, &[test], Sampling::default(), &[]).unwrap();
    let caches = sweep.plan(&runner(devices)).unwrap();
    (caches.iter().map(|cache| cache.group).collect(), sweep.record().clone())
}

#[test]
fn a_gpu_that_shares_main_memory_is_charged_to_it() {
    let sandbox = Sandbox::with_model();
    // The GPU calls its whole share of 128 GiB free, although other programs have left only 100.
    let mac = [device("CPU", 100.0, 1.0), device("MTL0", 120.0, 60.0)];
    let cases = cases(&sandbox, &[64, 128, 256], |settings, size| settings.n_ubatch = Tokens(size));
    assert_eq!(plan(&mac, &cases, 12 * 1024).0, [0, 0, 1]);

    let (groups, record) = plan(&mac, &cases[..1], 41 * 1024);
    assert!(groups.is_empty());
    assert!(
        record.rows[0].error().unwrap().contains("needs 101.00 GiB"),
        "{:?}",
        record.rows[0].status
    );
}

#[test]
fn the_smaller_of_two_cards_limits_a_plan_and_a_budget() {
    let sandbox = Sandbox::with_model();
    let cards = [device("CPU", 64.0, 1.0), device("CUDA0", 24.0, 2.0), device("CUDA1", 8.0, 2.0)];
    // Each of these needs a process, and so weights, of its own. On the smaller card, two would
    // leave 4 GiB, of which four fifths are for their caches and for the second process's driver.
    let cases =
        cases(&sandbox, &[98, 99], |settings, layers| settings.load.n_gpu_layers = layers as i32);
    assert_eq!(plan(&cards, &cases, 1024).0, [0, 0]);
    assert_eq!(plan(&cards, &cases, 1536).0, [0, 1]);

    let device_budgets = vec![("CUDA0".into(), gib(24.0)), ("CUDA1".into(), gib(3.0))];
    let study = MemoryStudy { device_budgets, ..MemoryStudy::default() };
    let record = study.run(&cases[..1], &runner(&cards), &[]).unwrap();
    assert_eq!(record.memory[0].n_ctx, Tokens(1024));
}

#[test]
fn a_row_that_overfills_a_card_runs_with_a_warning() {
    let fake = Fake { devices: vec![device("CUDA0", 8.0, 7.5)], ..Fake::default() };
    let tests = [Test::decode(4), Test::decode(4).at_depth(1020)];
    let record =
        fake_sweep(&fake, &tests, Sampling { repetitions: Some(2), ..Sampling::default() }, None);
    let is_flagged =
        |row| telemetry::warnings(&record, row).iter().any(|it| it.kind == Concern::GpuMemory);
    assert_eq!(Vec::from_iter(record.rows.iter().map(is_flagged)), [false, true]);
}

#[test]
fn tune_pairs_its_candidates_beside_a_model_that_fills_nine_tenths_of_a_card() {
    let sandbox = Sandbox::with_model();
    let card = [device("CPU", 64.0, 1.0), device("CUDA0", 24.0, 21.6)];
    let candidates = cases(&sandbox, &[0, 1, 2, 3], |settings, number| {
        settings.n_threads = 1 + number % 2;
        settings.flash_attn = if number < 2 { Switch::Auto } else { Switch::Off };
    });
    assert_eq!(plan(&card, &candidates, 256).0, [0; 4]);

    let study =
        TuneStudy { budget: Nanos::from_millis(10), ..TuneStudy::new(vec![Test::decode(8)]) };
    let record = study.run(&candidates, &candidates[0], &runner(&card), &[]).unwrap();
    let tuning = &record.tunings[0];
    assert!(tuning.rules.is_interleaved);
    // The GPU does all the work, so the thread counts make no difference.
    assert_eq!(
        [&tuning.candidates[1].fate, &tuning.candidates[3].fate],
        [&Fate::SameAs(0), &Fate::SameAs(2)]
    );
}

#[test]
fn a_card_that_no_row_uses_is_not_asked_for_its_memory() {
    let sandbox = Sandbox::with_model();
    let fake = Fake { devices: vec![device("CUDA1", 8.0, 1.0)], ..Fake::default() };
    let asked = fake.asked_gpus.clone();
    let placement = Placement::InProcess(Rc::new(move |_, _| Box::new(fake.clone())));
    let cases = cases(&sandbox, &[0], |_, _| {});
    let mut sweep = Sweep::new(&cases, &[Test::decode(1)], Sampling::default(), &[]).unwrap();
    sweep.plan(&Runner { placement, ..Runner::default() }).unwrap();
    assert_eq!(*asked.borrow(), ["CUDA1"]);
}

#[test]
fn memory_that_the_firmware_sets_aside_for_an_integrated_gpu_is_not_main_memory() {
    let sandbox = Sandbox::with_model();
    let mut machine = [device("CPU", 28.0, 1.0), device("Vulkan0", 112.0, 60.0)];
    machine[0].0.total_bytes = gib(32.0);
    (machine[1].0.total_bytes, machine[1].0.is_unified) = (gib(112.0), true);
    let cases = cases(&sandbox, &[0], |_, _| {});
    assert_eq!(plan(&machine, &cases, 40 * 1024).0, [0]);
    assert!(plan(&machine, &cases, 48 * 1024).0.is_empty());
}
