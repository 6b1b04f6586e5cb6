//! A small fuzzer for the tests. It mutates valid inputs of a parser at random. The parser may
//! accept or refuse each result, but it must never panic.
//!
//! An ordinary test run tries a fixed, repeatable set of inputs. `scripts/fuzz` runs the same tests
//! for longer, and these variables control that:
//!
//! - `DYNO_FUZZ_SECONDS` is how long each test goes on, with new random inputs.
//! - `DYNO_FUZZ_SEEDS` names a folder with more valid inputs to start from.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

/// The number of mutated inputs that an ordinary test run tries.
const USUAL_INPUTS: usize = 300;
/// Mutated inputs that the parser accepted are kept, to be mutated further. These limit their number
/// and the size of each.
const MOST_KEPT_INPUTS: usize = 200;
const MOST_KEPT_BYTES: usize = 256 << 10;
/// With `DYNO_FUZZ_SECONDS`, an input that takes longer than this counts as a hang.
const HANG: Duration = Duration::from_secs(5);

/// Texts that parsers often get wrong: extreme numbers, multi-byte characters and separators.
#[rustfmt::skip]
const TRICKY_TEXTS: [&str; 34] = [
    "", "0", "-1", "1e308", "1e-320", "NaN", "inf", "2147483647", "4294967295", "18446744073709551616",
    "é", "\u{FEFF}", "\n", "\r", "\t", " ",
    "|", "\\", "\"", ",", ";", "=", ":", "/", "..", "-", "+", "*", "@", "(", ")", "{", "[", "\0",
];

/// Fuzzes a parser, and fails the test if the parser panics or hangs.
///
/// `seeds` are valid inputs to start from. Each input is written to `path`, and then `accepts` must
/// parse that file and say whether it was valid. It must accept every seed, and it must refuse at
/// least one mutated input, or else it cannot be reading the file.
pub fn survives(path: &Path, seeds: &[impl AsRef<[u8]>], accepts: impl Fn() -> bool) {
    let parse = |input: &[u8]| {
        std::fs::write(path, input).unwrap();
        accepts()
    };
    let mut seeds = Vec::from_iter(seeds.iter().map(|seed| seed.as_ref().to_vec()));
    for (index, seed) in seeds.iter().enumerate() {
        assert!(parse(seed), "the seed with index {index} is refused");
    }
    // The folder may also hold inputs that are meant for other parsers.
    seeds.extend(seeds_from_folder().into_iter().filter(|seed| parse(seed)));
    let mut corpus = Corpus { seed_count: seeds.len(), inputs: seeds };

    let time_limit = time_limit();
    let mut rng = StdRng::seed_from_u64(if time_limit.is_some() { rand::random() } else { 0 });
    let start = Instant::now();
    let is_done = |tried: usize| match time_limit {
        Some(limit) => start.elapsed() >= limit,
        None => tried >= USUAL_INPUTS,
    };

    let mut tried = 0;
    let mut accepted = 0;
    let mut failures = Failures::default();
    while !is_done(tried) {
        let input = corpus.mutated_input(&mut rng);
        tried += 1;
        let parse_start = Instant::now();
        match catch_unwind(AssertUnwindSafe(|| parse(&input))) {
            Err(panic) => match panic.downcast_ref::<String>() {
                Some(message) => failures.add(message, &input),
                None => failures.add("a panic", &input),
            },
            Ok(_) if time_limit.is_some() && parse_start.elapsed() > HANG => {
                failures.add("a hang", &input);
            }
            Ok(true) => {
                accepted += 1;
                corpus.keep(input, &mut rng);
            }
            Ok(false) => {}
        }
    }
    println!("{tried} cases from {} seeds, {accepted} accepted", corpus.seed_count);
    assert!(failures.inputs.is_empty(), "each failure, with its input: {:#?}", failures.inputs);
    assert!(accepted < tried, "the parser refused no mutated input");
}

fn time_limit() -> Option<Duration> {
    let seconds = std::env::var("DYNO_FUZZ_SECONDS").ok()?;
    Some(Duration::from_secs(seconds.parse().unwrap()))
}

/// Reads every file below the folder that `DYNO_FUZZ_SEEDS` names, if it is set.
fn seeds_from_folder() -> Vec<Vec<u8>> {
    let Some(folder) = std::env::var_os("DYNO_FUZZ_SEEDS") else { return Vec::new() };
    let mut seeds = Vec::new();
    for entry in walkdir::WalkDir::new(folder).into_iter().flatten() {
        if let Ok(seed) = std::fs::read(entry.path()) {
            seeds.push(seed);
        }
    }
    seeds
}

/// The valid inputs that mutations start from.
struct Corpus {
    /// The seeds come first, and then mutated inputs that the parser accepted.
    inputs: Vec<Vec<u8>>,
    seed_count: usize,
}

impl Corpus {
    /// Picks an input, and returns a copy of it with one to three mutations.
    fn mutated_input(&self, rng: &mut StdRng) -> Vec<u8> {
        // Half of the time only the seeds are used, so that the kept inputs do not crowd them out.
        let only_seeds: bool = rng.random();
        let inputs = if only_seeds { &self.inputs[..self.seed_count] } else { &self.inputs };
        let mut input = inputs.choose(rng).unwrap().clone();
        let mutations = rng.random_range(1..=3);

        // JSON is mostly mutated as JSON, since changed bytes would seldom get past the syntax check.
        if rng.random_bool(0.8)
            && let Ok(mut json) = serde_json::from_slice(&input)
        {
            for _ in 0..mutations {
                mutate_json(&mut json, rng);
            }
            return json.to_string().into();
        }
        for _ in 0..mutations {
            let other_input = inputs.choose(rng).unwrap();
            mutate_bytes(&mut input, other_input, rng);
        }
        input
    }

    /// Adds an input that the parser accepted. If that makes too many, a random one is dropped, but
    /// never a seed.
    fn keep(&mut self, input: Vec<u8>, rng: &mut StdRng) {
        if input.len() < MOST_KEPT_BYTES {
            self.inputs.push(input);
        }
        if self.inputs.len() > self.seed_count + MOST_KEPT_INPUTS {
            self.inputs.swap_remove(rng.random_range(self.seed_count..self.inputs.len()));
        }
    }
}

/// The different failures that were found.
#[derive(Default)]
struct Failures {
    /// For each failure's message, a file with the first input that caused it.
    inputs: BTreeMap<String, PathBuf>,
}

impl Failures {
    fn add(&mut self, message: &str, input: &[u8]) {
        // Messages that differ only in their numbers are most likely from the same bug.
        let message = message.replace(char::is_numeric, "");
        self.inputs.entry(message).or_insert_with(|| save_for_debugging(input));
    }
}

/// Writes an input to a temporary file that outlives the test, and returns the file's path.
fn save_for_debugging(input: &[u8]) -> PathBuf {
    let (_file, path) = tempfile::NamedTempFile::with_prefix("fuzz-").unwrap().keep().unwrap();
    std::fs::write(&path, input).unwrap();
    path
}

/// Replaces one value somewhere in the JSON. The value is found by walking down at random. If all
/// values were equally likely, a record's long lists of samples would get nearly every mutation.
fn mutate_json(value: &mut Value, rng: &mut StdRng) {
    let goes_deeper = rng.random_bool(0.9);
    let child = match value {
        Value::Object(fields) if goes_deeper => fields.values_mut().choose(rng),
        Value::Array(items) if goes_deeper => items.iter_mut().choose(rng),
        _ => None,
    };
    if let Some(child) = child {
        return mutate_json(child, rng);
    }

    // Each arm makes a JSON array of the values that could replace this one.
    let replacements = match value.take() {
        Value::Number(_) => {
            json!([0, 1, 2, 3, -1, 0.5, 1 << 24, u32::MAX, u64::MAX, 1e308, 1e-320, null])
        }
        Value::Array(items) => {
            let only_first = [items.first()];
            let without_first = items.get(1..);
            let doubled = [&items[..], &items[..]].concat();
            json!([[], only_first, without_first, doubled])
        }
        Value::Object(mut fields) => {
            if let Some(key) = fields.keys().choose(rng).cloned() {
                fields.remove(&key);
            }
            json!([fields])
        }
        _ => json!([null, TRICKY_TEXTS.choose(rng), true, false, 0, [], {}]),
    };
    *value = replacements.as_array().unwrap().choose(rng).unwrap().clone();
}

/// Changes one random range of `input`. One kind of change copies a part of `other_input` there.
fn mutate_bytes(input: &mut Vec<u8>, other_input: &[u8], rng: &mut StdRng) {
    let range = random_range_of(input, rng);
    let other_range = random_range_of(other_input, rng);
    // The width of each pattern is that mutation's chance, out of 20.
    match rng.random_range(0..20) {
        0 => input.truncate(range.start),
        1 => {
            // A long repetition shows whether the parser takes more than linear time.
            let repeated = input[range.clone()].repeat(1 << rng.random_range(1..12));
            input.splice(range, repeated);
        }
        2..5 => {
            input.splice(range, other_input[other_range].to_vec());
        }
        5..10 => {
            // Up to four bytes are overwritten in place, which may hit a number in a binary format.
            let byte = *[0, 1, u8::MAX, 127, rng.random()].choose(rng).unwrap();
            let end = range.end.min(range.start + 4);
            input[range.start..end].fill(byte);
        }
        _ => {
            input.splice(range, TRICKY_TEXTS.choose(rng).unwrap().bytes());
        }
    }
}

/// Picks a range of up to 128 bytes, which may be empty. Short ranges are the likeliest.
fn random_range_of(bytes: &[u8], rng: &mut StdRng) -> Range<usize> {
    let start = rng.random_range(0..=bytes.len());
    let longest: usize = 1 << rng.random_range(0..8);
    let length = rng.random_range(0..=longest);
    start..bytes.len().min(start + length)
}
