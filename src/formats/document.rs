//! Reads a result file of any format that we know, by its content.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use super::audit::Audit;
use super::entry::{Entry, Setup};
use super::{Fields, batched_bench, benchmark_result, llama_bench, own, registry, thread_arm};
use crate::error::{Error, Result};
use crate::files;
use crate::record::{Record, Redactor};

/// `None` if the input is of another format, and otherwise the problem with it, if any.
pub(super) type Outcome = Option<Result<(), String>>;

const JSON_READERS: [fn(&Fields, &mut Document) -> Outcome; 6] = [
    llama_bench::read::object,
    batched_bench::object,
    registry::read::object,
    benchmark_result::read::object,
    thread_arm::read,
    own::object,
];
const TEXT_READERS: [fn(&str, &mut Document) -> Outcome; 3] =
    [llama_bench::read::csv, super::markdown::tables, registry::read::page];

#[derive(Default)]
pub struct Document {
    /// Its path, without personal names.
    pub name: String,
    pub entries: Vec<Entry>,
    pub notes: Vec<String>,
    /// Where it is a record of ours, which holds much more than its entries.
    pub record: Option<Record>,
    /// Present if its summaries were to be checked.
    pub audit: Option<Audit>,
    /// Each as it was read, and without personal names.
    setups: HashMap<Setup, Rc<Setup>>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        Self::default().fill(path)
    }

    /// Also derives the file's summaries again from its raw runs.
    pub fn read_and_check(path: &Path) -> Result<Self> {
        Self { audit: Some(Audit::default()), ..Self::default() }.fill(path)
    }

    fn fill(mut self, path: &Path) -> Result<Self> {
        self.name = Redactor::for_this_machine().path(&path.display().to_string());
        let text = files::with_line_feeds(files::read_text(path)?);
        self.parse(&text).map_err(|problem| Error::bad_file(path, problem))?;
        if self.entries.is_empty() {
            self.note("it holds no rows");
        }
        Ok(self)
    }

    pub(super) fn parse(&mut self, text: &str) -> Result<(), String> {
        let mut unknown = None;
        if self.objects(text, &mut unknown)? {
            return unknown.map_or(Ok(()), Err);
        }
        let outcome = TEXT_READERS.iter().find_map(|read| read(text, self));
        outcome.unwrap_or_else(|| {
            Err(unknown.unwrap_or("it holds no rows of a result format that llm-dyno knows".into()))
        })
    }

    /// Reads each JSON object that starts a line or follows another, and says whether any was known.
    ///
    /// That takes an array, whole or left open, and lines of JSON, with log lines among them.
    fn objects(&mut self, text: &str, unknown: &mut Option<String>) -> Result<bool, String> {
        let (mut rest, mut is_known) = (text, false);
        let line_of = |rest: &str| text[..text.len() - rest.len()].matches('\n').count() + 1;
        loop {
            rest = rest
                .trim_start_matches(|it: char| it.is_whitespace() || "[],\u{FEFF}".contains(it));
            let after_brace =
                rest.strip_prefix('{').map(|inside| inside.trim_start().chars().next());
            if !matches!(after_brace, Some(None | Some('"'))) {
                let Some((_, after)) = rest.split_once('\n') else { return Ok(is_known) };
                rest = after;
                continue;
            }
            let mut stream = serde_json::Deserializer::from_str(rest).into_iter::<Fields>();
            let object = match stream.next().expect("a brace comes next") {
                Ok(object) => object,
                Err(cause) if cause.is_eof() && is_known => {
                    self.note(format!(
                        "it ends in the middle of the result on line {}, which is left out",
                        line_of(rest)
                    ));
                    return Ok(true);
                }
                Err(cause) => {
                    return Err(format!(
                        "the JSON that starts on line {} is damaged: {cause}",
                        line_of(rest)
                    ));
                }
            };
            match JSON_READERS.iter().find_map(|read| read(&object, self)) {
                Some(outcome) => {
                    is_known = outcome
                        .map(|()| true)
                        .map_err(|problem| format!("line {}: {problem}", line_of(rest)))?
                }
                None if unknown.is_some() => {}
                None => {
                    let version = object.get("schema_version").and_then(Value::as_str);
                    let kind = version
                        .map_or("JSON of another kind".into(), |it| format!("of the kind {it}"));
                    *unknown = Some(format!(
                        "line {} is {kind}, which is not a speed result that llm-dyno knows",
                        line_of(rest)
                    ));
                }
            }
            rest = &rest[stream.byte_offset()..];
        }
    }

    pub(super) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Rows mostly have the set-up of some row before them, and share it.
    pub(super) fn push(&mut self, mut entry: Entry, setup: Setup) {
        let redactor = Redactor::for_this_machine();
        let public = |setup: &Setup| {
            Rc::new(setup.iter().map(|(&key, value)| (key, redactor.setting(key, value))).collect())
        };
        let setup = self.setups.entry(setup).or_insert_with_key(public).clone();
        for text in [&mut entry.model, &mut entry.error].into_iter().flatten() {
            *text = redactor.text(text);
        }
        self.entries.push(Entry { setup, ..entry });
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const SEEDS: [&str; 5] = [
        "[\n{\"n_prompt\": 8, \"n_gen\": 0, \"avg_ts\": 4.0, \"avg_ns\": 2e9, \"samples_ns\": [2e9], \"model_type\": \"é Q4_0\"},\n",
        "model_type;n_prompt;n_gen;avg_ns;avg_ts\nx;8;0;2E+09;4,0\n",
        "| model | size | test | t/s |\n|-|-|-|-|\n| a | 1.5 GiB | pp8+tg2 @ d3 | 4.0 ± 1 |\nbuild: a (1)\n",
        "main: n_batch = 2\n| PP | TG | B | S_PP t/s | S_TG t/s |\n| 1 | 2 | 3 | 4 | 5 |\n",
        "schema version: local-ai-registry/v1\nRecipe: r\nConcurrency\tContext\tDecode\n1\t8,192\t3\n",
    ];

    #[test]
    fn damaged_files_give_results_or_errors_and_never_a_panic() {
        let mut rng = StdRng::seed_from_u64(9);
        for seed in SEEDS {
            let mut whole = Document::default();
            assert_eq!((whole.parse(seed), whole.entries.len()), (Ok(()), 1), "{seed}");
            let pool = Vec::from_iter(seed.chars().chain("-e9\0".chars()));
            for _ in 0..3000 {
                let mut text = Vec::from_iter(seed.chars());
                for _ in 0..rng.random_range(1..5) {
                    let at = rng.random_range(0..text.len());
                    let more =
                        (0..rng.random_range(0..3)).map(|_| pool[rng.random_range(0..pool.len())]);
                    text.splice(at..=at, Vec::from_iter(more));
                }
                let mut document =
                    Document { audit: Some(Audit::default()), ..Document::default() };
                if document.parse(&String::from_iter(text)).is_ok() {
                    let mut rates =
                        document.entries.iter().flat_map(Entry::rates).filter_map(|it| it.1);
                    assert!(rates.all(|rate| rate.mean.is_finite() && rate.mean >= 0.0));
                }
            }
        }
    }
}
