//! The tables of llama-bench and llama-batched-bench, among log lines and prose.

use std::rc::Rc;

use serde_json::Value;

use super::document::{Document, Outcome};
use super::{Fields, batched_bench, llama_bench};

/// A `\|` is part of its cell.
fn cells(line: &str) -> Option<Vec<String>> {
    let (mut cells, mut characters) = (vec![String::new()], line.trim().strip_prefix('|')?.chars());
    while let Some(character) = characters.next() {
        match character {
            '|' => cells.push(String::new()),
            '\\' => cells.last_mut()?.extend(characters.next()),
            other => cells.last_mut()?.push(other),
        }
    }
    // What follows the last bar is no cell, or one that was cut short.
    cells.pop();
    let mut cells = Vec::from_iter(cells.iter().map(|cell| cell.trim().to_owned()));
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    Some(cells)
}

/// `build: COMMIT (NUMBER)` speaks for the rows since the last such line.
fn stamp_build(line: &str, document: &mut Document, unstamped: usize) -> Option<()> {
    let (commit, number) =
        line.trim().strip_prefix("build: ")?.strip_suffix(')')?.split_once(" (")?;
    for entry in document.entries.split_off(unstamped) {
        let mut setup = Rc::unwrap_or_clone(entry.setup.clone());
        setup.extend([("build_commit", commit.to_owned()), ("build_number", number.to_owned())]);
        document.push(entry, setup);
    }
    Some(())
}

pub(super) fn tables(text: &str, document: &mut Document) -> Outcome {
    let (mut header, mut has_table, mut unstamped) = (Vec::new(), false, 0);
    // llama-batched-bench's table names neither its settings nor its model.
    let mut above = Fields::new();
    for (line, number) in text.lines().zip(1u64..) {
        let Some(cells) = cells(line) else {
            if let Some(title) = line.strip_prefix("## ") {
                above = Fields::from_iter([("model_name".into(), title.trim().into())]);
            } else if let Some((_, list)) =
                line.split_once("main: ").filter(|it| it.1.contains(" = "))
            {
                let pairs = list.split(',').filter_map(|pair| pair.split_once(" = "));
                above.extend(
                    pairs.take(32).map(|(key, value)| (key.trim().into(), value.trim().into())),
                );
                above = above.into_iter().take(64).collect();
            } else if line.starts_with("+--") {
                header.clear();
            } else if stamp_build(line, document, unstamped).is_some() {
                unstamped = document.entries.len();
            }
            continue;
        };
        let has = |cells: &[String], name: &str| cells.iter().any(|cell| cell == name);
        if has(&cells, "test") && has(&cells, "t/s") || has(&cells, batched_bench::DECODE_HEADING) {
            (header, has_table) = (cells, true);
            continue;
        }
        let is_rule = cells.iter().all(|cell| cell.chars().all(|it| "-: ".contains(it)));
        if is_rule && cells.len() != header.len() && !cells.is_empty() {
            header.clear();
        }
        let has_figure = line.contains(|it: char| it.is_ascii_digit());
        if is_rule || header.is_empty() || !has_figure {
            continue;
        }
        if cells.len() != header.len() {
            document.note(format!(
                "line {number} has {} cells under {} headings, and is left out",
                cells.len(),
                header.len()
            ));
            continue;
        }
        let row = header.iter().cloned().zip(cells.into_iter().map(Value::from));
        let read = match has(&header, "test") {
            true => llama_bench::read::table_row(row.collect()),
            false => batched_bench::table_row(above.clone().into_iter().chain(row).collect()),
        };
        match read {
            Ok((entry, setup)) => document.push(entry, setup),
            Err(problem) => return Some(Err(format!("line {number}: {problem}"))),
        }
    }
    has_table.then_some(Ok(()))
}
