//! Tests that a result which Ctrl-C cut short never looks finished.

use llm_dyno::internals::{bench_rows, bench_table, compare_live, csv};
use serde_json::{Value, json};

use crate::crafted::{Crafted, comparison, page};
use crate::results::last_record;
use crate::support::Sandbox;

#[test]
fn a_row_of_a_sweep_is_marked_wherever_it_goes() {
    let crafted = Crafted::new();
    let sandbox = &crafted.sandbox;
    let rows = [
        crafted.row(1, "ok", &[50.0, 50.1]),
        crafted.row(2, "pending", &[70.0, 70.1]),
        crafted.row(3, "pending", &[]),
    ];
    crafted.write("r.json", "bench", json!({ "rows": rows }));
    let is_marked = |text: &str| {
        let marks =
            |rate| text.lines().any(|line| line.contains(rate) && line.contains("interrupted"));
        marks("70.05") && !marks("50.05")
    };
    let shown = sandbox.run("show r.json").exits(0);
    assert!(is_marked(&shown.stdout), "{}", shown.stdout);
    assert!(shown.stderr.contains("1 of its 3 rows have no result"));
    assert!(is_marked(&sandbox.run("compare r.json r.json").exits(0).stdout));
    assert!(crafted.page("r.json").lines().any(|line| line.starts_with("<tr>") && is_marked(line)));
    let gated = sandbox.run("compare r.json r.json --drift 0 --fail-if-slower 3% -o json").exits(0);
    assert_eq!(gated.column("gate"), ["passed", "undecided"]);
    assert_eq!(gated.column("status"), ["ok", "interrupted"]);

    // What `bench` prints keeps the mark when it is read again.
    let record = crafted.read("r.json");
    let printed = bench_rows(&record);
    for text in [bench_table(&record).to_string(), csv(&printed), json!(printed).to_string()] {
        sandbox.write("printed", &text);
        let shown = sandbox.run("show printed -o json").exits(0);
        assert_eq!(shown.column("interrupted"), [false, true], "{text}");
    }

    let exported = sandbox.run("export r.json --to registry").exits(0);
    assert!(exported.stdout.lines().count() == 1 && exported.stderr.contains("interrupted"));
}

#[test]
fn a_comparison_that_was_saved_in_mid_run_opens_and_has_no_final_verdict() {
    let crafted = Crafted::new();
    for rounds in [&[][..], &[50.0], &[50.0, 50.1, 49.9]] {
        let mut rows = [crafted.row(1, "pending", rounds), crafted.row(2, "pending", rounds)];
        // The round that was under way has no sample yet.
        rows[0]["passes"].as_array_mut().unwrap().push(json!([]));
        crafted.write("c.json", "compare", json!({ "rows": rows, "comparison": comparison(2) }));
        let marks = crafted.sandbox.run("show c.json -o json").exits(0).column("interrupted");
        assert_eq!(marks, vec![true; if rounds.is_empty() { 0 } else { 2 }]);
        assert!(crafted.page("c.json").contains("interrupted"));

        let findings = compare_live(&crafted.read("c.json"));
        assert_eq!(findings.rows(None)[0]["status"], "interrupted");
        assert_eq!(findings.text.matches("interrupted").count(), 2, "{}", findings.text);
    }
}

#[test]
fn a_series_with_fewer_runs_than_planned_is_marked_in_its_exports() {
    let sandbox = Sandbox::with_model();
    let path = last_record(&sandbox, "run -n 4 -r 2", "r");
    let is_marked =
        |name: &str| sandbox.run(&format!("show {name} -o json")).exits(0).column("interrupted");
    assert_eq!(is_marked(&path), [false]);

    let mut record: Value = serde_json::from_slice(&sandbox.read(&path)).unwrap();
    record["series"][0]["repetitions"] = 5.into();
    record["dyno_commit"] = "1".repeat(40).into();
    sandbox.write("r.json", record.to_string());
    assert_eq!(is_marked("r.json"), [true]);
    assert!(page(&sandbox, "r.json").contains("interrupted"));
    for target in ["thread-arm", "benchmark-result"] {
        let command = format!("export r.json --to {target} --origin a/b@{}", "1".repeat(40));
        let paths = sandbox.run(&command).exits(0).stdout;
        assert_eq!(is_marked(paths.lines().last().unwrap()), [true], "{target}");
    }
    sandbox.run("export r.json --to registry").refuses(&["no finished row"]);
}
