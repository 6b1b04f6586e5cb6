//! Tests of `bisect`, on a small checkout in which one commit makes every step many times slower.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::small_checkout::Behaviour::{self, Crashes, DoesNotCompile, Slow, Sound};
use crate::small_checkout::SmallCheckout;
use crate::support::Sandbox;

/// Makes a commit for each behaviour, with the tags `c0`, `c1` and so on. Returns their hashes.
fn history(checkout: &SmallCheckout, behaviours: &[Behaviour]) -> Vec<String> {
    let numbered = behaviours.iter().enumerate();
    numbered.map(|(index, &behaviour)| checkout.commit(&format!("c{index}"), behaviour)).collect()
}

fn bisect(range: &str) -> String {
    format!("bisect -m m.gguf -t 1 -p 0 -n 8 --budget 3 -o json --llama-cpp llama.cpp@{range}")
}

fn verdicts(result: &Value) -> Vec<&str> {
    let steps = result["steps"].as_array().unwrap();
    steps.iter().map(|step| step["verdict"].as_str().unwrap()).collect()
}

#[test]
fn it_skips_broken_commits_goes_on_after_a_kill_and_leaves_the_checkout_alone() {
    let sandbox = Sandbox::with_model();
    let checkout = SmallCheckout::new(&sandbox);
    let hashes = history(&checkout, &[Sound, Sound, Crashes, DoesNotCompile, Sound, Slow, Slow]);
    sandbox.write("llama.cpp/wrappers.cpp", "work that is not committed");
    let before = checkout.state();

    // The kill comes while the commit of the third step is being compiled.
    let mut first_run = sandbox.command(&bisect("c0..c6"));
    let mut first_run = first_run.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(first_run.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(
        log.any(|line| line.starts_with("step 2")) && log.any(|line| line.starts_with("compiling"))
    );
    first_run.kill().unwrap();
    first_run.wait().unwrap();

    let ran = sandbox.run(&bisect("c0..c6")).exits(0);
    assert!(ran.stderr.contains("going on with the unfinished bisection"), "{}", ran.stderr);
    let result = ran.json();
    assert_eq!(result["first_slow_commit"], hashes[5]);
    assert_eq!(verdicts(&result), ["slow", "skipped", "skipped", "fast", "slow", "slow"]);
    let last = &result["steps"][5];
    assert_eq!((&last["stage"], &last["baseline"]), (&json!("confirmation"), &json!(hashes[4])));
    let [low, ratio, high] =
        ["ratio_ci_low", "ratio", "ratio_ci_high"].map(|key| result[key].as_f64().unwrap());
    assert!(low < ratio && ratio < high && high < 1.0);
    assert!(checkout.state() == before);

    let records = sandbox.files("results");
    let record = records.iter().find(|path| path.extension().unwrap() == "json").unwrap();
    sandbox.run(&format!("show {}", record.display())).exits(0);
}

#[test]
fn it_names_no_commit_that_it_cannot_be_sure_of() {
    let sandbox = Sandbox::with_model();
    let checkout = SmallCheckout::new(&sandbox);
    let hashes = history(&checkout, &[Sound, DoesNotCompile, Slow, Sound]);

    let ambiguous = sandbox.run(&bisect("c0..c2")).exits(1).json();
    assert_eq!(ambiguous["first_slow_commit"], Value::Null);
    assert_eq!(ambiguous["suspects"], json!(hashes[1..3]));

    let faster = sandbox.run(&bisect("c2..c3")).exits(1).json();
    assert_eq!((&faster["status"], verdicts(&faster).len()), (&json!("no regression"), 1));

    sandbox.run(&bisect("c2..c0")).refuses(&["does not descend"]);
    sandbox.run(&bisect("c2")).refuses(&["GOOD..BAD"]);
    sandbox.run(&bisect("c1..c2")).refuses(&["does not compile"]);
    sandbox.run(&format!("{} -fa 0,1", bisect("c0..c2"))).refuses(&["one value of each setting"]);
}
