//! Tests of what `tune` concludes from its samples, in each of its outputs.

use llm_dyno::internals::{tune_json, tune_text};
use serde_json::{Value, json};

use crate::crafted::{Crafted, rules};

const STEADY: [f64; 4] = [44.0, 44.0, 44.0, 44.0];

/// Makes a record of `tune` on a machine that was faster during screening than during the final
/// comparison. The defaults have 2 threads, and the other finalist 3, with the rates `rival`. The
/// candidate with 1 thread was dropped in screening, at a rate above any in the final.
fn tuned(rival: &[f64]) -> Crafted {
    let crafted = Crafted::new();
    let rows = [
        crafted.row(1, "ok", &[48.7]),
        crafted.row(2, "ok", &[59.1]),
        crafted.row(3, "ok", &[60.3]),
        crafted.row(2, "ok", &STEADY),
        crafted.row(3, "ok", rival),
    ];
    let candidates = json!([
        { "row": 0, "fate": { "slower": 0.808 } },
        { "row": 1, "fate": { "finalist": 3 } },
        { "row": 2, "fate": { "finalist": 4 } },
    ]);
    let tuning = json!({ "rules": rules(), "candidates": candidates, "defaults": 3 });
    crafted.write("t.json", "tune", json!({ "rows": rows, "tunings": [tuning] }));
    crafted
}

/// Lists each row's thread count and its rate, rounded to a tenth. `threads` is a JSON pointer, and
/// `rate` a field's name.
fn rates(rows: &Value, threads: &str, rate: &str) -> Vec<(String, Option<f64>)> {
    let pair = |row: &Value| {
        let threads = row.pointer(threads).unwrap().to_string().replace('"', "");
        (threads, row[rate].as_f64().map(|rate| (rate * 10.0).round() / 10.0))
    };
    rows.as_array().unwrap().iter().map(pair).collect()
}

#[test]
fn every_output_gives_a_candidate_one_rate_and_none_from_screening() {
    let crafted = tuned(&[47.0, 47.1, 46.9, 47.0]);
    let expected = [("3".into(), Some(47.0)), ("2".into(), Some(44.0)), ("1".into(), None)];
    let shown = crafted.sandbox.run("show t.json -o json").exits(0).json();
    assert_eq!(rates(&shown, "/setup/n_threads", "decode_tok_s"), expected);

    let record = crafted.read("t.json");
    let printed = tune_json(&record);
    assert_eq!(rates(&printed["candidates"], "/n_threads", "avg_ts"), expected);
    assert_eq!(printed["llama_cpp_flags"].as_str().unwrap()[..4], *"-t 3");
    for text in [tune_text(&record), crafted.page("t.json")] {
        assert!(
            ["47.00", "44.00", "0.808", "+6.8%"].iter().all(|figure| text.contains(figure)),
            "{text}"
        );
        assert!(!["48.70", "59.10", "60.30"].iter().any(|figure| text.contains(figure)), "{text}");
    }
}

#[test]
fn a_tie_keeps_the_defaults() {
    let crafted = tuned(&[47.0, 42.0, 46.0, 43.8]);
    let page = crafted.page("t.json");
    assert!(page.contains("Keep the defaults") && !page.contains("-t 3"), "{page}");

    let record = crafted.read("t.json");
    let (printed, text) = (tune_json(&record), tune_text(&record));
    assert!(printed["defaults_are_best"] == true && printed["best"]["n_threads"] == 2);
    assert_eq!(printed["candidates"][0]["standing"], "best");
    assert_eq!(printed["candidates"][0]["n_threads"], 2);
    assert!(text.contains("Keep the defaults") && text.contains("llama.cpp: -t 2"), "{text}");
}

#[test]
fn candidates_that_are_all_slower_than_the_defaults_are_not_recommended() {
    let crafted = Crafted::new();
    let rows = [
        crafted.row(1, "ok", &[30.0]),
        crafted.row(1, "ok", &[30.0, 30.1, 29.9, 30.0]),
        crafted.row(2, "ok", &STEADY),
    ];
    let candidates = json!([{ "row": 0, "fate": { "finalist": 1 } }]);
    let tuning = json!({ "rules": rules(), "candidates": candidates, "defaults": 2 });
    crafted.write("t.json", "tune", json!({ "rows": rows, "tunings": [tuning] }));
    assert!(crafted.page("t.json").contains("Keep the defaults"));
    let text = tune_text(&crafted.read("t.json"));
    assert!(
        text.contains("best (the defaults)") && text.contains("slower: in the final"),
        "{text}"
    );
}

#[test]
fn a_test_that_was_interrupted_shows_what_was_measured_and_recommends_nothing() {
    let crafted = Crafted::new();
    let mut rows = vec![
        crafted.row(1, "ok", &[48.7]),
        crafted.row(2, "ok", &[59.1]),
        crafted.row(3, "pending", &[]),
        crafted.row(2, "pending", &[44.0]),
    ];
    rows[2]["passes"] = json!([[]]);
    crafted.write("t.json", "tune", json!({ "rows": rows }));
    let shown = crafted.sandbox.run("show t.json -o json").exits(0);
    assert_eq!(shown.column("interrupted"), [true, true]);
    assert!(crafted.page("t.json").contains("59.10"));
    crafted.sandbox.run("compare t.json t.json").exits(0);
    let text = tune_text(&crafted.read("t.json"));
    assert!(text.contains("59.10") && text.contains("interrupted") && !text.contains("llama.cpp:"));
}
