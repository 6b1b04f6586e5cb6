//! Seeded damage to a parser's input, for the tests. A parser must answer, and never panic.
//!
//! `scripts/fuzz` runs the same tests for longer, with limits on time and memory.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

const CASES: usize = 300;
/// Damaged inputs that were accepted are damaged again, up to this many and this size.
const POOL: (usize, usize) = (200, 1 << 18);
const HANG: Duration = Duration::from_secs(5);

#[rustfmt::skip]
const PIECES: [&str; 34] = [
    "", "0", "-1", "1e308", "1e-320", "NaN", "inf", "2147483647", "4294967295", "18446744073709551616", "é", "\u{FEFF}",
    "\n", "\r", "\t", " ", "|", "\\", "\"", ",", ";", "=", ":", "/", "..", "-", "+", "*", "@", "(", ")", "{", "[", "\0",
];

/// Walks down at random, so that long lists of samples do not take every hit.
fn damage_json(value: &mut Value, rng: &mut StdRng) {
    let goes_deeper = rng.random_bool(0.9);
    let inner = match value {
        Value::Object(fields) if goes_deeper => fields.values_mut().choose(rng),
        Value::Array(items) if goes_deeper => items.iter_mut().choose(rng),
        _ => None,
    };
    if let Some(inner) = inner {
        return damage_json(inner, rng);
    }
    let odd = match value.take() {
        Value::Number(_) => {
            json!([0, 1, 2, 3, -1, 0.5, 1 << 24, u32::MAX, u64::MAX, 1e308, 1e-320, null])
        }
        Value::Array(items) => {
            json!([[], [items.first()], items.get(1..), ([&items[..], &items[..]].concat())])
        }
        Value::Object(mut fields) => {
            fields.keys().choose(rng).cloned().and_then(|key| fields.remove(&key));
            json!([fields])
        }
        _ => json!([null, PIECES.choose(rng), true, false, 0, [], {}]),
    };
    *value = odd.as_array().unwrap().choose(rng).unwrap().clone();
}

fn damage_bytes(bytes: &mut Vec<u8>, other: &[u8], rng: &mut StdRng) {
    let mut part = |of: &[u8]| {
        let (start, length) = (rng.random_range(0..=of.len()), 1 << rng.random_range(0..8));
        start..of.len().min(start + rng.random_range(0..=length))
    };
    let (ours, theirs) = (part(bytes), part(other));
    let (replaced, by) = match rng.random_range(0..20) {
        0 => (ours.start..bytes.len(), Vec::new()),
        // Long runs show what takes more than linear time.
        1 => (ours.clone(), bytes[ours].repeat(1 << rng.random_range(1..12))),
        2..5 => (ours, other[theirs].to_vec()),
        5..10 => {
            let odd = [0, 1, u8::MAX, 127, rng.random()].choose(rng).copied().unwrap();
            let ours = ours.start..ours.end.min(ours.start + 4);
            (ours.clone(), vec![odd; ours.len()])
        }
        _ => (ours, PIECES.choose(rng).unwrap().as_bytes().to_vec()),
    };
    bytes.splice(replaced, by);
}

fn damaged(pool: &[Vec<u8>], rng: &mut StdRng) -> Vec<u8> {
    let (mut bytes, times) = (pool.choose(rng).unwrap().clone(), rng.random_range(1..=3));
    if rng.random_bool(0.8)
        && let Ok(mut json) = serde_json::from_slice(&bytes)
    {
        (0..times).for_each(|_| damage_json(&mut json, rng));
        return json.to_string().into();
    }
    (0..times).for_each(|_| damage_bytes(&mut bytes, pool.choose(rng).unwrap(), rng));
    bytes
}

/// Writes each input to `path`, and asks `accepts`, which must take the seeds and refuse some damage.
pub fn survives(path: &Path, seeds: &[impl AsRef<[u8]>], accepts: impl Fn() -> bool) {
    let tried = |bytes: &[u8]| {
        std::fs::write(path, bytes).unwrap();
        accepts()
    };
    let mut pool = Vec::from_iter(seeds.iter().map(|seed| seed.as_ref().to_vec()));
    assert_eq!(pool.iter().position(|seed| !tried(seed)), None, "this seed is refused");
    let more = std::env::var_os("DYNO_FUZZ_SEEDS").into_iter().flat_map(walkdir::WalkDir::new);
    pool.extend(more.filter_map(|it| std::fs::read(it.ok()?.path()).ok()).filter(|it| tried(it)));

    let time =
        std::env::var("DYNO_FUZZ_SECONDS").ok().map(|it| Duration::from_secs(it.parse().unwrap()));
    let mut rng = StdRng::seed_from_u64(time.map_or(0, |_| rand::random()));
    let (start, seeds, mut cases, mut accepted) = (Instant::now(), pool.len(), 0, 0);
    let mut failures = BTreeMap::new();
    while time.map_or(cases < CASES, |time| start.elapsed() < time) {
        let from = if rng.random() { &pool[..seeds] } else { &pool };
        let (bytes, clock) = (damaged(from, &mut rng), Instant::now());
        cases += 1;
        let failure = match catch_unwind(AssertUnwindSafe(|| tried(&bytes))) {
            Err(panic) => panic.downcast::<String>().map_or("a panic".into(), |text| *text),
            Ok(_) if time.is_some() && clock.elapsed() > HANG => "a hang".into(),
            Ok(is_accepted) => {
                accepted += usize::from(is_accepted);
                pool.extend((is_accepted && bytes.len() < POOL.1).then_some(bytes));
                if pool.len() > seeds + POOL.0 {
                    pool.swap_remove(rng.random_range(seeds..pool.len()));
                }
                continue;
            }
        };
        failures.entry(failure.replace(char::is_numeric, "")).or_insert_with(|| {
            let kept = tempfile::NamedTempFile::with_prefix("fuzz-").unwrap().keep().unwrap().1;
            std::fs::write(&kept, bytes).map(|()| kept).unwrap()
        });
    }
    println!("{cases} cases from {seeds} seeds, {accepted} accepted");
    assert!(failures.is_empty(), "with the input of each: {failures:#?}");
    assert!(accepted < cases, "no damage was noticed");
}
