//! Reads a result file of any known format. The format is recognised by the content, not the name.

use std::path::Path;

use super::audit::Audit;
use super::document::{Document, Outcome};
use super::json::{Fields, string};
use super::{batched_bench, benchmark_result, llama_bench, markdown, own, registry, thread_arm};
use crate::error::{Error, Result};
use crate::files;
use crate::record::Redactor;

type JsonReader = fn(object: &Fields, &mut Document) -> Result<Outcome, String>;
type TextReader = fn(text: &str, &mut Document) -> Result<Outcome, String>;

/// Each JSON object in a file is offered to these readers, in this order.
const JSON_READERS: [JsonReader; 6] = [
    llama_bench::read::read_object,
    batched_bench::read_object,
    registry::read::read_object,
    benchmark_result::read::read_object,
    thread_arm::read::read_object,
    own::read_object,
];

/// If a file holds no JSON of a known format, its whole text is offered to these readers.
const TEXT_READERS: [TextReader; 3] =
    [llama_bench::read_csv::read_csv, markdown::read_tables, registry::read::read_page];

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        read_file(path, None)
    }

    /// Reads a file, and also checks the summaries that it states against its raw runs.
    pub fn read_and_check(path: &Path) -> Result<Self> {
        read_file(path, Some(Audit::default()))
    }
}

fn read_file(path: &Path, audit: Option<Audit>) -> Result<Document> {
    let mut document = Document::default();
    document.name = Redactor::for_this_machine().path(&path.display().to_string());
    document.audit = audit;
    let text = files::with_line_feeds(files::read_text(path)?);
    read_text(&text, &mut document).map_err(|problem| Error::bad_file(path, problem))?;
    if document.entries.is_empty() {
        document.note("it holds no rows");
    }
    Ok(document)
}

fn read_text(text: &str, document: &mut Document) -> Result<(), String> {
    let scan = read_json_objects(text, document)?;
    if scan.has_known_object {
        // A file that mixes results with unknown JSON is refused, so that none is silently lost.
        return match scan.unknown_object_error {
            Some(error) => Err(error),
            None => Ok(()),
        };
    }
    for reader in TEXT_READERS {
        if reader(text, document)? == Outcome::Read {
            return Ok(());
        }
    }
    let no_rows = "it holds no rows of a result format that llm-dyno knows";
    Err(scan.unknown_object_error.unwrap_or(no_rows.into()))
}

/// What was found among the JSON objects of a file.
#[derive(Default)]
struct JsonScan {
    has_known_object: bool,
    /// The error message about the first object that no reader knew.
    unknown_object_error: Option<String>,
}

/// Reads each JSON object that starts a line or follows another object.
///
/// This one rule covers a single object, JSON lines, an array, and an array that was never closed
/// because its writer was killed. Log lines may stand between the objects.
fn read_json_objects(text: &str, document: &mut Document) -> Result<JsonScan, String> {
    let mut scan = JsonScan::default();
    let mut unread = text;
    while let Some(from_object) = skip_to_object(unread) {
        // Counting lines takes time, so it is done only for a message.
        let line = || text[..text.len() - from_object.len()].matches('\n').count() + 1;
        let mut stream = serde_json::Deserializer::from_str(from_object).into_iter::<Fields>();
        let object = match stream.next().expect("a brace comes next") {
            Ok(object) => object,
            Err(cause) if cause.is_eof() && scan.has_known_object => {
                document.note(format!(
                    "it ends in the middle of the result on line {}, which is left out",
                    line()
                ));
                break;
            }
            Err(cause) => {
                return Err(format!("the JSON that starts on line {} is damaged: {cause}", line()));
            }
        };
        match read_object(&object, document) {
            Ok(Outcome::Read) => scan.has_known_object = true,
            Ok(Outcome::OtherFormat) => {
                scan.unknown_object_error.get_or_insert_with(|| unknown_object(&object, line()));
            }
            Err(problem) => return Err(format!("line {}: {problem}", line())),
        }
        unread = &from_object[stream.byte_offset()..];
    }
    Ok(scan)
}

/// Skips array punctuation and log lines, and returns the text from the next JSON object on.
fn skip_to_object(mut text: &str) -> Option<&str> {
    const BYTE_ORDER_MARK: char = '\u{FEFF}';
    let is_skipped = |character: char| {
        character.is_whitespace() || matches!(character, '[' | ']' | ',' | BYTE_ORDER_MARK)
    };
    loop {
        text = text.trim_start_matches(is_skipped);
        if starts_with_object(text) {
            return Some(text);
        }
        let (_log_line, rest) = text.split_once('\n')?;
        text = rest;
    }
}

/// A log line can begin with a brace too, so a quoted key or the end of the file must follow it.
fn starts_with_object(text: &str) -> bool {
    let Some(inside) = text.strip_prefix('{') else { return false };
    let inside = inside.trim_start();
    inside.is_empty() || inside.starts_with('"')
}

fn read_object(object: &Fields, document: &mut Document) -> Result<Outcome, String> {
    for reader in JSON_READERS {
        if reader(object, document)? == Outcome::Read {
            return Ok(Outcome::Read);
        }
    }
    Ok(Outcome::OtherFormat)
}

/// Returns the error message for an object that no reader knows.
fn unknown_object(object: &Fields, line: usize) -> String {
    let kind = match string(object, "schema_version") {
        Some(version) => format!("of the kind {version}"),
        None => "JSON of another kind".into(),
    };
    format!("line {line} is {kind}, which is not a speed result that llm-dyno knows")
}
