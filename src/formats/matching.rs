//! Which of two files' entries measure the same thing.

use std::collections::HashMap;

use super::entry::{CIRCUMSTANCE_KEYS, Entry, MODEL_KEYS, SETTING_KEYS};

fn against(key: &str, a: &str, b: &str) -> String {
    format!("{key}: {a:?} against {b:?}")
}

/// The keys that both have, with different values.
fn differing<'a>(
    a: &'a Entry,
    b: &'a Entry,
    keys: &'a [&str],
) -> impl Iterator<Item = (&'a str, &'a String, &'a String)> {
    keys.iter()
        .filter_map(|key| Some((*key, a.setup.get(key)?, b.setup.get(key)?)))
        .filter(|(_, a, b)| a != b)
}

/// What keeps two entries of the same work apart.
fn obstacles<'a>(a: &'a Entry, b: &'a Entry) -> impl Iterator<Item = String> {
    let names = |entry: &Entry| MODEL_KEYS[..4].iter().any(|key| entry.setup.contains_key(key));
    let is_shared =
        MODEL_KEYS[..4].iter().any(|key| a.setup.contains_key(key) && b.setup.contains_key(key));
    let unknown =
        (!is_shared && (names(a) || names(b))).then(|| "how they name the model".to_owned());
    let known = differing(a, b, &MODEL_KEYS).chain(differing(a, b, &SETTING_KEYS));
    unknown.into_iter().chain(known.map(|(key, a, b)| against(key, a, b)))
}

/// What differs between two entries that match, and the settings that only one of one format gives.
pub fn other_differences(a: &Entry, b: &Entry) -> Vec<String> {
    let lopsided = SETTING_KEYS.iter().filter(|_| a.format == b.format).filter_map(|key| {
        match (a.setup.get(key), b.setup.get(key)) {
            (Some(only), None) => Some(against(key, only, "not given")),
            (None, Some(only)) => Some(against(key, "not given", only)),
            _ => None,
        }
    });
    let fill = |entry: &Entry| if entry.fast_fill { "fast" } else { "computed" };
    let fills = (a.fast_fill != b.fast_fill).then(|| against("fill", fill(a), fill(b)));
    differing(a, b, &CIRCUMSTANCE_KEYS)
        .map(|(key, a, b)| against(key, a, b))
        .chain(lopsided)
        .chain(fills)
        .collect()
}

fn work(entry: &Entry) -> (String, Option<u64>, [bool; 3]) {
    // Two rows of a sweep can differ only in which rate they have.
    let kinds = entry.rates().map(|(_, rate)| rate.is_some() && entry.format == "registry");
    (entry.work(), entry.concurrency, kinds)
}

/// For each of `entries`, the one of `baseline` with its model, work and settings. Each serves once.
pub fn matches(baseline: &[Entry], entries: &[Entry]) -> Vec<Option<usize>> {
    let mut free = HashMap::<_, Vec<usize>>::new();
    baseline
        .iter()
        .enumerate()
        .rev()
        .for_each(|(index, entry)| free.entry(work(entry)).or_default().push(index));
    let mut found = vec![None; entries.len()];
    // Equal set-ups first, which a looser match must not take away.
    for is_strict in [true, false] {
        for (entry, found) in entries.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
            let Some(alike) = free.get_mut(&work(entry)) else { continue };
            let candidates = alike.iter().map(|&index| &baseline[index]).enumerate().rev();
            let place = match is_strict {
                true => candidates.into_iter().find(|(_, it)| it.setup == entry.setup),
                false => candidates
                    .filter(|(_, it)| obstacles(it, entry).next().is_none())
                    .min_by_key(|(_, it)| other_differences(it, entry).len()),
            };
            *found = place.map(|(place, _)| place).map(|place| alike.remove(place));
        }
    }
    found
}

/// How the nearest entry of the baseline differs from one that has no match.
pub fn mismatch(baseline: &[Entry], entry: &Entry) -> Option<String> {
    let describe = |it: &Entry| format!("{} in {} streams", it.work(), it.concurrency.unwrap_or(1));
    let each = baseline.iter().map(|theirs| {
        let other_work = (work(theirs) != work(entry))
            .then(|| against("work", &describe(theirs), &describe(entry)));
        Vec::from_iter(other_work.into_iter().chain(obstacles(theirs, entry)))
    });
    each.min_by_key(Vec::len).map(|nearest| nearest.join(", "))
}
