//! Pairs the entries of two files that measure the same thing, for `compare` on saved results.

use std::collections::HashMap;

use super::entry::Entry;
use super::setup::{CIRCUMSTANCE_KEYS, MODEL_KEYS, SETTING_KEYS};

/// What an entry timed. Only entries with equal work can be paired.
#[derive(PartialEq, Eq, Hash)]
struct Work {
    description: String,
    streams: Option<u64>,
    /// Which of the three kinds of rate the entry has. This is set only for the format of
    /// local-ai-registry, where a prefill row and a decode row can be alike in everything else.
    registry_rates: [bool; 3],
}

impl Work {
    fn of(entry: &Entry) -> Self {
        let is_registry = entry.format == "registry";
        Self {
            description: entry.work(),
            streams: entry.concurrency,
            registry_rates: entry.rates().map(|(_, rate)| is_registry && rate.is_some()),
        }
    }
}

/// For each of `entries`, returns the index of the `baseline` entry that has the same model, work and
/// settings. No baseline entry is used twice, and among equal ones the earliest is used first.
pub fn matches(baseline: &[Entry], entries: &[Entry]) -> Vec<Option<usize>> {
    // Each list has the earliest entry at its end, where removing it is cheap.
    let mut unused: HashMap<Work, Vec<usize>> = HashMap::new();
    for (index, entry) in baseline.iter().enumerate().rev() {
        unused.entry(Work::of(entry)).or_default().push(index);
    }
    let mut matches = vec![None; entries.len()];
    // Equal set-ups are paired first, so that a looser match cannot take their partner away.
    for find in [find_equal_setup, find_closest_setup] {
        for (entry, matched) in entries.iter().zip(&mut matches) {
            if matched.is_none()
                && let Some(candidates) = unused.get_mut(&Work::of(entry))
                && let Some(position) = find(baseline, candidates, entry)
            {
                *matched = Some(candidates.remove(position));
            }
        }
    }
    matches
}

/// `candidates` are indices into `baseline`. Returns a position in `candidates`, searching from the end.
fn find_equal_setup(baseline: &[Entry], candidates: &[usize], entry: &Entry) -> Option<usize> {
    candidates.iter().rposition(|&index| baseline[index].setup == entry.setup)
}

/// Like `find_equal_setup`, but finds the candidate that has no conflict and the fewest differences.
fn find_closest_setup(baseline: &[Entry], candidates: &[usize], entry: &Entry) -> Option<usize> {
    let candidate = |position: usize| &baseline[candidates[position]];
    (0..candidates.len())
        .rev()
        .filter(|&position| conflicts(candidate(position), entry).next().is_none())
        .min_by_key(|&position| other_differences(candidate(position), entry).len())
}

/// Explains why an entry has no match, by how the most similar baseline entry differs from it.
pub fn mismatch(baseline: &[Entry], entry: &Entry) -> Option<String> {
    let describe =
        |entry: &Entry| format!("{} in {} streams", entry.work(), entry.concurrency.unwrap_or(1));
    let differences_from = |candidate: &Entry| {
        let mut differences = Vec::new();
        if Work::of(candidate) != Work::of(entry) {
            differences.push(difference("work", &describe(candidate), &describe(entry)));
        }
        differences.extend(conflicts(candidate, entry));
        differences
    };
    let fewest = baseline.iter().map(differences_from).min_by_key(Vec::len)?;
    Some(fewest.join(", "))
}

/// Describes the differences that do not prevent a match, such as the build.
pub fn other_differences(a: &Entry, b: &Entry) -> Vec<String> {
    let mut differences = Vec::from_iter(differing_values(a, b, &CIRCUMSTANCE_KEYS));
    // Two formats always give different sets of keys. Within one format, that is worth a mention.
    if a.format == b.format {
        for key in SETTING_KEYS {
            match (a.setup.get(key), b.setup.get(key)) {
                (Some(value), None) => differences.push(difference(key, value, "not given")),
                (None, Some(value)) => differences.push(difference(key, "not given", value)),
                _ => {}
            }
        }
    }
    if a.fast_fill != b.fast_fill {
        let fill = |entry: &Entry| if entry.fast_fill { "fast" } else { "computed" };
        differences.push(difference("fill", fill(a), fill(b)));
    }
    differences
}

/// Describes the differences in model and settings that prevent a match.
fn conflicts(a: &Entry, b: &Entry) -> impl Iterator<Item = String> {
    let naming = (!can_compare_models(a, b)).then(|| "how they name the model".to_owned());
    let models = differing_values(a, b, &MODEL_KEYS);
    let settings = differing_values(a, b, &SETTING_KEYS);
    naming.into_iter().chain(models).chain(settings)
}

/// Whether both entries identify their model by a common key, or neither identifies it at all.
fn can_compare_models(a: &Entry, b: &Entry) -> bool {
    let mut either_is_identified = false;
    // A quant type alone does not identify a model.
    for key in MODEL_KEYS.into_iter().filter(|&key| key != "quant") {
        match (a.setup.contains_key(key), b.setup.contains_key(key)) {
            (true, true) => return true,
            (false, false) => {}
            _ => either_is_identified = true,
        }
    }
    !either_is_identified
}

/// Describes each of `keys` that both set-ups have, but with different values.
fn differing_values(a: &Entry, b: &Entry, keys: &[&str]) -> impl Iterator<Item = String> {
    keys.iter().filter_map(|&key| match (a.setup.get(key), b.setup.get(key)) {
        (Some(in_a), Some(in_b)) if in_a != in_b => Some(difference(key, in_a, in_b)),
        _ => None,
    })
}

fn difference(key: &str, a: &str, b: &str) -> String {
    format!("{key}: {a:?} against {b:?}")
}
