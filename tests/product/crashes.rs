//! Tests of a worker that dies during one rig's call, while it holds other rigs too.

use std::os::unix::fs::PermissionsExt;

use llm_dyno::record::{CacheType, Record, Request, Speculation, Status, Switch, Workload};
use llm_dyno::study::{Case, ProfileStudy, RequestStudy, Runner, TuneStudy};
use llm_dyno::units::{Nanos, Tokens};
use llm_dyno::worker::Placement;
use llm_dyno::{EngineKind, Settings, Test};

use crate::support::{Sandbox, settings};

/// Makes a runner whose workers sit behind a script that cuts them off at any call whose JSON
/// starts with `call`. The first `spared` such calls, counted over all workers, are let through.
fn runner_that_crashes(sandbox: &Sandbox, call: &str, spared: u32) -> Runner {
    let (count, binary) = (sandbox.path("count"), env!("CARGO_BIN_EXE_llm-dyno"));
    let count = count.display();
    let script = format!(
        r#"#!/bin/sh
while read -r line; do
    case $line in '{call}'*) echo >>{count}; [ "$(wc -l <{count})" -le {spared} ] || exit ;; esac
    printf '%s\n' "$line"
done | DYNO_CACHE={cache} {binary} worker
"#,
        cache = sandbox.path("cache").display()
    );
    sandbox.write("script", script);
    // Linux refuses to run a file that is open for writing, and a process that another test forks
    // just now could inherit our handle. So `cp` writes the copy that is run.
    let program = sandbox.path("crashing");
    std::process::Command::new("cp").arg(sandbox.path("script")).arg(&program).status().unwrap();
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    Runner { placement: Placement::Workers { program, verbose: false }, ..Runner::default() }
}

fn case(sandbox: &Sandbox, settings: Settings) -> Case {
    Case { model: sandbox.model("m.gguf"), settings }
}

/// Makes one warm-up run and two measured runs, with speculation as rig 0 and plain decoding as rig
/// 1.
fn run_two_modes(sandbox: &Sandbox, runner: &Runner) -> Record {
    let request = Request { max_tokens: Tokens(16), ..Request::new("Hello") };
    let workload = Workload { name: "test".into(), request, acceptance: Default::default() };
    let study = RequestStudy {
        modes: vec![Speculation::Ngram, Speculation::None],
        repetitions: 2,
        ..RequestStudy::new(vec![workload])
    };
    study.run(&[case(sandbox, settings(EngineKind::Llama))], runner, &[], &mut |_| Ok(())).unwrap()
}

/// Whether each run of a series succeeded. The series 0 is speculation, and 1 is plain decoding.
fn outcomes(record: &Record, series: usize) -> Vec<bool> {
    record.series[series].runs.iter().map(|run| record.rows[run.row].status == Status::Ok).collect()
}

#[test]
fn a_crash_in_one_mode_of_run_costs_that_mode_alone() {
    let sandbox = Sandbox::with_model();
    // `Advance` generates tokens. By its first call, both modes have processed their prompt.
    let record =
        run_two_modes(&sandbox, &runner_that_crashes(&sandbox, r#"{"Advance":{"rig":0"#, 0));
    assert_eq!((outcomes(&record, 0), outcomes(&record, 1)), (vec![false; 3], vec![true; 3]));
    let plain =
        Vec::from_iter(record.series[1].runs.iter().map(|run| run.transcript.as_ref().unwrap()));
    assert!(plain.iter().all(|run| run.streams[0].text == plain[0].streams[0].text));
}

#[test]
fn a_mode_that_crashes_while_it_loads_costs_that_mode_alone() {
    let sandbox = Sandbox::with_model();
    let record =
        run_two_modes(&sandbox, &runner_that_crashes(&sandbox, r#"{"Assign":{"rig":0"#, 0));
    assert_eq!((outcomes(&record, 0), outcomes(&record, 1)), (vec![false], vec![true; 3]));
    assert!(!record.series[0].runs[0].is_warm_up);
}

#[test]
fn run_warms_an_engine_up_again_after_a_crash() {
    let sandbox = Sandbox::with_model();
    // Rig 0 gets through its warm-up. In the first measured run it crashes the worker, before
    // either mode has generated anything.
    let record = run_two_modes(&sandbox, &runner_that_crashes(&sandbox, r#"{"Reset":{"rig":0"#, 1));
    assert_eq!(outcomes(&record, 1), [true; 3]);
    let first_measured = &record.rows[record.series[1].runs[1].row];
    let warmed_up = first_measured.warmup.last().unwrap().at_ns;
    assert!(first_measured.passes.len() == 1 && warmed_up < first_measured.passes[0][0].at_ns);
}

#[test]
fn tune_warms_candidates_up_again_after_another_has_crashed_their_worker() {
    let sandbox = Sandbox::with_model();
    let mut cases = Vec::new();
    for flash_attn in [Switch::On, Switch::Off] {
        for type_k in [CacheType::F16, CacheType::F32] {
            let settings =
                Settings { flash_attn, type_k: Some(type_k), ..settings(EngineKind::Llama) };
            cases.push(case(&sandbox, settings));
        }
    }
    // The first candidate passes its warm-up, and crashes in its first timed turn.
    let runner = runner_that_crashes(&sandbox, r#"{"Slice":{"rig":0,"#, 1);
    let study = TuneStudy { budget: Nanos::ZERO, ..TuneStudy::new(vec![Test::decode(8)]) };
    let record = study.run(&cases, &cases[1], &runner, &[]).unwrap();
    assert!(record.rows[0].error().is_some());
    for row in &record.rows[1..4] {
        assert_eq!((&row.status, row.warmup.len()), (&Status::Ok, 2));
    }
}

#[test]
fn a_profile_keeps_its_rounds_when_another_crashes_their_worker() {
    let sandbox = Sandbox::with_model();
    let runner = runner_that_crashes(&sandbox, r#"{"Burst":{"rig":1"#, 1);
    let depths = vec![Tokens::ZERO, Tokens(100)];
    let study = ProfileStudy { depths, budget: Nanos::ZERO, ..ProfileStudy::default() };
    let record = study.run(&[case(&sandbox, settings(EngineKind::Llama))], &runner, &[]).unwrap();
    let [survivor, crashed] = &record.rows[..] else { panic!("two rows") };
    assert_eq!((&survivor.status, survivor.passes.len()), (&Status::Ok, 3));
    assert!(crashed.error().is_some() && survivor.passes[0][0].at_ns < crashed.passes[0][0].at_ns);
}
