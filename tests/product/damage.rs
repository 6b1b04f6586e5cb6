//! Seeded damage to each kind of JSON that the product reads. It must answer, and never panic.

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::support::{Ran, Sandbox};
use crate::tiny;

/// Walks down at random, so that long lists of samples do not take every hit.
fn damage(value: &mut Value, rng: &mut StdRng) {
    let goes_deeper = rng.random_bool(0.9);
    let inner = match value {
        Value::Object(fields) if goes_deeper => fields.values_mut().choose(rng),
        Value::Array(items) if goes_deeper => items.iter_mut().choose(rng),
        _ => None,
    };
    if let Some(inner) = inner {
        return damage(inner, rng);
    }
    let odd = match &*value {
        Value::Number(_) => json!([0, 1, 3, -1, 0.5, u32::MAX, u64::MAX, null]),
        Value::Array(items) => json!([[], [items.first()], ([&items[..], &items[..]].concat())]),
        _ => json!([null, "", "é", true, 0, [], {}]),
    };
    *value = odd.as_array().unwrap().choose(rng).unwrap().clone();
}

/// `command` reads the file `f`.
fn survives(sandbox: &Sandbox, whole: &Value, command: &str) {
    sandbox.write("f", whole.to_string());
    sandbox.run(command).exits(0);
    let mut rng = StdRng::seed_from_u64(10);
    let mut refusals = 0;
    for _ in 0..60 {
        let mut damaged = whole.clone();
        damage(&mut damaged, &mut rng);
        sandbox.write("f", damaged.to_string());
        let output = sandbox.command(command).output().unwrap();
        match output.status.code() {
            Some(0) => {}
            Some(1) => refusals += 1,
            _ => {
                Ran::from(output).exits(2);
                refusals += 1;
            }
        }
    }
    assert!(refusals > 0, "`{command}` noticed no damage");
}

#[test]
fn a_damaged_record_is_drawn_or_refused() {
    let sandbox = Sandbox::with_model();
    for (folder, flags) in [
        ("bench", "-p 8 -n 4 -r 2"),
        ("run", "--prompt hi -n 4 -r 2"),
        ("profile", "--budget 0.1"),
        ("compare", "-p 0 -n 8 -r 2 -fa 0,1"),
    ] {
        sandbox.run(&format!("{folder} -m m.gguf -t 1 {flags} --results {folder}")).exits(0);
        let record = std::fs::read(&sandbox.files(folder)[0]).unwrap();
        let record = serde_json::from_slice(&record).unwrap();
        survives(&sandbox, &record, "report f --out r.html --force");
    }
}

#[test]
fn a_damaged_manifest_is_verified_or_refused() {
    let sandbox = Sandbox::with_model();
    sandbox.run("manifest m.gguf --tensors --out m.json").exits(0);
    survives(&sandbox, &serde_json::from_slice(&sandbox.read("m.json")).unwrap(), "verify f");
}

#[test]
fn a_damaged_config_gives_a_model_or_is_refused() {
    let sandbox = Sandbox::new();
    for family in ["gemma3", "qwen3_5", "nemotron_h_moe"] {
        survives(&sandbox, &tiny::config(family), "synth f --quant Q8_0 --out o.gguf --force");
    }
}
