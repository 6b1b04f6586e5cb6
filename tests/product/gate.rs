//! Tests that `--fail-if-slower` fails only when a slowdown is proven, and warns when the results
//! cannot tell.

use llm_dyno::internals::compare_live;
use serde_json::{Value, json};

use crate::crafted::{Crafted, comparison};
use crate::support::Sandbox;

/// The rates of four runs of the same benchmark on a machine whose speed drifts by 30%.
const SPEEDS: [f64; 4] = [100.0, 104.0, 117.0, 130.0];

/// Checks that each run passes against every other, and fails once its rate is halved. `write`
/// saves a result file with a given name and rate.
fn check_all_pairs(sandbox: &Sandbox, write: impl Fn(&str, f64)) {
    for (number, speed) in SPEEDS.iter().enumerate() {
        write(&format!("run{number}"), *speed);
        write(&format!("half{number}"), speed / 2.0);
    }
    for a in 0..SPEEDS.len() {
        for b in (0..SPEEDS.len()).filter(|&b| b != a) {
            let gate = |kind| {
                sandbox.run(&format!("compare run{a} {kind}{b} --fail-if-slower 3% -o json"))
            };
            let same = gate("run").exits(0);
            assert_eq!(same.column("verdict"), ["inconclusive"]);
            assert!(same.stderr.contains("cannot tell"), "{}", same.stderr);
            assert_eq!(gate("half").exits(1).column("verdict"), ["slower"]);
        }
    }
}

#[test]
fn drift_between_records_passes_and_a_halved_rate_fails() {
    let crafted = Crafted::new();
    // Two passes that disagree have a very wide interval of their own, and five that agree a narrow one.
    for passes in [&[0.96, 1.04][..], &[0.999, 1.0, 1.001, 1.0, 1.0]] {
        check_all_pairs(&crafted.sandbox, |name, speed| {
            let rates = Vec::from_iter(passes.iter().map(|share| share * speed));
            crafted.write(name, "bench", json!({ "rows": [crafted.row(1, "ok", &rates)] }));
        });
    }
}

/// Writes llama-bench's Markdown table with this text as its only rate.
fn table(cell: &str) -> String {
    format!("| model | test | t/s |\n|-|-|-|\n| m | tg8 | {cell} |\n")
}

#[test]
fn drift_between_llama_benchs_files_passes_and_a_halved_rate_fails() {
    let sandbox = Sandbox::new();
    let formats: [fn(f64) -> String; 3] = [
        |rate| {
            json!({ "n_prompt": 0, "n_gen": 8, "avg_ts": rate, "samples_ts": [0.99 * rate, rate, 1.01 * rate] }).to_string()
        },
        |rate| format!("n_prompt,n_gen,avg_ts,stddev_ts\n0,8,{rate},{}\n", 0.02 * rate),
        |rate| table(&format!("{rate:.2} ± {:.2}", 0.02 * rate)),
    ];
    for format in formats {
        check_all_pairs(&sandbox, |name, speed| sandbox.write(name, format(speed)));
    }
}

#[test]
fn a_steady_machine_tells_small_changes_only_from_files_that_give_their_noise() {
    let sandbox = Sandbox::new();
    let gate = |before: &str, after: &str, flags: &str| {
        sandbox.write("a.md", table(before));
        sandbox.write("b.md", table(after));
        sandbox.run(&format!("compare a.md b.md --fail-if-slower 3% -o json {flags}"))
    };
    let (before, after) = ("100.00 ± 0.20", "90.00 ± 0.20");
    assert_eq!(gate(before, after, "").exits(0).column("gate"), ["undecided"]);
    assert_eq!(gate(before, after, "--drift 1%").exits(1).column("gate"), ["failed"]);
    assert_eq!(gate(before, before, "--drift 1%").exits(0).column("gate"), ["passed"]);
    assert_eq!(gate(before, "60.00 ± 30.00", "").exits(0).column("gate"), ["undecided"]);

    // llama-bench prints a deviation of zero for one pass.
    let single = gate("100.00 ± 0.00", "90.00 ± 0.00", "--drift 1%").exits(0);
    assert!(single.stderr.contains("cannot tell") && single.stderr.contains("no samples"));
    gate("100.00", "50.00", "").exits(1);
    sandbox.run("compare -m m.gguf -t 1,2 --drift 1%").refuses(&["FILE"]);
}

#[test]
fn a_live_gate_rests_on_the_interval() {
    let crafted = Crafted::new();
    let rows = [
        crafted.row(1, "ok", &[100.0, 100.0, 100.0, 100.0]),
        crafted.row(2, "ok", &[80.0, 110.0, 85.0, 105.0]),
        crafted.row(3, "ok", &[90.0, 90.1, 89.9, 90.0]),
        crafted.row(4, "ok", &[100.0, 100.1, 99.9]),
    ];
    crafted.write("c.json", "compare", json!({ "rows": rows, "comparison": comparison(4) }));
    let findings = compare_live(&crafted.read("c.json"));
    let gates =
        Vec::from_iter(findings.rows(Some(0.03)).into_iter().map(|row| row["gate"].clone()));
    assert_eq!(Value::from(gates), json!(["undecided", "failed", "passed"]));
    let regressions = findings.regressions(0.03);
    assert!(regressions.len() == 1 && regressions[0].starts_with("#3"), "{regressions:?}");
    assert!(findings.undecided(0.03).unwrap().contains("#2"));
}

#[test]
fn a_variant_that_ended_early_is_shown_beside_the_baselines_rate_of_that_time() {
    let crafted = Crafted::new();
    let rows = [
        crafted.row(1, "ok", &[100.0, 100.0, 100.0, 60.0, 60.0]),
        crafted.row(2, "ok", &[90.0, 90.1, 89.9]),
    ];
    crafted.write("c.json", "compare", json!({ "rows": rows, "comparison": comparison(2) }));
    let text = compare_live(&crafted.read("c.json")).text;
    let line = text.lines().find(|line| line.contains("slower")).unwrap();
    assert!(line.contains("90.00") && line.contains("100.00"), "{text}");
}
