//! Tests of how a sweep plans and orders its rows, on the fake engine.

use std::path::PathBuf;
use std::rc::Rc;

use llm_dyno::internals::{Fake, Fault};
use llm_dyno::record::{Record, Sampling, Status};
use llm_dyno::study::{Case, Runner, Sweep};
use llm_dyno::units::Tokens;
use llm_dyno::worker::Placement;
use llm_dyno::{EngineKind, Settings, Test};

use crate::support::Sandbox;

fn sweep(fake: &Fake, tests: &[Test]) -> Record {
    fake_sweep(
        fake,
        tests,
        Sampling { repetitions: Some(2), warm_up: false, ..Sampling::default() },
        None,
    )
}

pub fn fake_sweep(
    fake: &Fake,
    tests: &[Test],
    sampling: Sampling,
    nvml_library: Option<PathBuf>,
) -> Record {
    let sandbox = Sandbox::with_model();
    let case = Case { model: sandbox.model("m.gguf"), settings: Settings::new(EngineKind::Llama) };
    let fake = fake.clone();
    let placement = Placement::InProcess(Rc::new(move |_, _| Box::new(fake.clone())));
    let runner = Runner { placement, nvml_library, ..Runner::default() };
    let mut sweep = Sweep::new(&[case], tests, sampling, &[]).unwrap();
    sweep.run(&runner, &mut |_, _| Ok(())).unwrap();
    sweep.record().clone()
}

fn depths(depths: [u32; 3]) -> [Test; 3] {
    depths.map(|depth| Test::decode(10).at_depth(depth))
}

#[test]
fn depths_are_walked_once_upwards_and_the_first_row_is_repeated() {
    let fake = Fake::default();
    let record = sweep(&fake, &depths([2000, 0, 500]));
    // The depth of 2000 is computed only once. Three rows have two passes of 10 tokens, and the row
    // that ran first is repeated at the end to detect drift.
    assert_eq!(fake.computed.get(), 2000 + 3 * 2 * 10 + 10);
    let ended = |row: usize| record.rows[row].passes[1].last().unwrap().at_ns;
    assert!(ended(1) <= ended(2) && ended(2) <= ended(0));
    assert_eq!(Vec::from_iter(record.drift.iter().map(|probe| probe.row)), [1]);
}

#[test]
fn a_cache_too_large_to_allocate_fails_only_the_rows_that_need_it() {
    let record =
        sweep(&Fake { largest: Some(Tokens(1000)), ..Fake::default() }, &depths([0, 500, 2000]));
    let statuses = Vec::from_iter(record.rows.into_iter().map(|row| row.status));
    assert_eq!(
        statuses,
        [Status::Ok, Status::Ok, Status::Failed("no room for 2010 tokens".into())]
    );
}

#[test]
fn a_failed_check_leaves_its_row_without_a_rate() {
    let tests = [Test::decode(100), Test::decode(10), Test::prefill(20)];
    let record =
        sweep(&Fake { fault: Some(Fault::NotANumber(Tokens(90))), ..Fake::default() }, &tests);
    assert!(record.rows[0].error().unwrap().contains("not finite"));
    assert_eq!(
        Vec::from_iter(record.rows.iter().map(|row| row.estimate(None).is_some())),
        [false, true, true]
    );
}
