//! Checksum files: GNU (`HASH  name`) and BSD (`SHA256 (name) = HASH`), in hex or base64.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use regex::regex;

use crate::units::{Bytes, Sha256};

#[derive(Debug, PartialEq)]
pub struct Checksum {
    /// The name is empty if the line has only a hash.
    pub name: String,
    pub sha256: Sha256,
    pub size: Option<Bytes>,
}

/// One line of a checksum file.
struct Line {
    /// The algorithm in upper case, or `SIZE` in a BSD ports file.
    kind: String,
    name: String,
    value: String,
}

fn parse_digest(text: &str) -> Option<Sha256> {
    if let Ok(from_hex) = text.parse() {
        return Some(from_hex);
    }
    let bytes = base64::engine::general_purpose::STANDARD.decode(text).ok()?;
    bytes.try_into().ok().map(Sha256)
}

/// Undoes GNU's escapes for a backslash and the two line ends.
fn unescape(name: &str) -> String {
    let pieces = name.split(r"\\").map(|piece| piece.replace(r"\n", "\n").replace(r"\r", "\r"));
    pieces.collect::<Vec<_>>().join(r"\")
}

fn parse_line(text: &str) -> Option<Line> {
    let bsd = regex!(r"^(?<kind>[A-Za-z][\w/-]{1,15}) ?\((?<name>.*)\) ?= ?(?<value>\S+)$");
    let gnu = regex!(r"^(?<value>\S+)(?:[ \t]+\*?(?<name>.+))?$");
    // GNU starts a line with a backslash when it has escaped the name.
    let is_escaped = text.starts_with('\\');
    let text = text.strip_prefix('\\').unwrap_or(text);

    let fields = bsd.captures(text).or_else(|| gnu.captures(text))?;
    let field = |name| fields.name(name).map(|found| found.as_str());
    let name = field("name").unwrap_or("");
    Some(Line {
        kind: field("kind").unwrap_or("SHA256").to_uppercase(),
        name: if is_escaped { unescape(name) } else { name.to_owned() },
        value: field("value")?.to_owned(),
    })
}

/// A line that cannot be read is an error, since skipping it would let a file pass unchecked.
pub fn parse(text: &str) -> Result<Vec<Checksum>, String> {
    let mut checksums = Vec::new();
    let mut sizes = HashMap::new();
    let mut named_in_other_lines = Vec::new();
    // Old Mac files end their lines with a carriage return alone.
    for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
        let line = line.trim();
        if line.is_empty() || line.starts_with(['#', ';']) || line.starts_with("TIMESTAMP =") {
            continue;
        }
        let number = index + 1;
        let malformed = || {
            format!(
                "line {number} is not a SHA-256 checksum, and the file is no other kind of manifest"
            )
        };
        let Line { kind, name, value } = parse_line(line).ok_or_else(malformed)?;
        match kind.as_str() {
            "SHA256" | "SHA2-256" | "SHA-256" => {
                let sha256 = parse_digest(&value).ok_or_else(malformed)?;
                checksums.push(Checksum { name, sha256, size: None });
            }
            "SIZE" => {
                sizes.insert(name.clone(), Bytes(value.parse().map_err(|_| malformed())?));
                named_in_other_lines.push(name);
            }
            _ => named_in_other_lines.push(name),
        }
    }

    let with_sha256: HashSet<_> = checksums.iter().map(|checksum| &checksum.name).collect();
    if let Some(name) = named_in_other_lines.iter().find(|name| !with_sha256.contains(name)) {
        return Err(format!("{name} is listed without a SHA-256"));
    }
    for checksum in &mut checksums {
        checksum.size = sizes.get(&checksum.name).copied();
    }
    Ok(checksums)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_entry() {
        let sha256 = Sha256::of("weights");
        let base64 = base64::engine::general_purpose::STANDARD.encode(sha256.0);
        let name = "my model (v2) [q4].gguf";
        for line in [
            format!("{sha256}  {name}"),
            format!("{sha256} *{name}\r\n"),
            format!("# made by hand\n\n{}\t{name}\n", sha256.to_string().to_uppercase()),
            format!("SHA256 ({name}) = {sha256}"),
            format!("MD5 ({name}) = 00\nSHA256 ({name}) = {base64}"),
            format!("SHA2-256({name})= {sha256}"),
            format!("{base64}  {name}"),
            format!("# old Mac line ends\r{sha256}  {name}\r"),
        ] {
            assert_eq!(
                parse(&line).unwrap(),
                [Checksum { name: name.into(), sha256, size: None }],
                "{line}"
            );
        }
        assert_eq!(parse(&format!(r"\{sha256}  a\\nb\nc")).unwrap()[0].name, "a\\nb\nc");
    }

    #[test]
    fn nothing_that_names_a_file_is_skipped() {
        let good = format!("{}  a\n", Sha256::of("a"));
        assert!(
            parse(&format!("{good}d41d8cd98f00b204e9800998ecf8427e  b"))
                .unwrap_err()
                .contains("line 2")
        );
        assert!(parse(&format!("{good}MD5 (b) = 00")).unwrap_err().contains("b is listed without"));
    }
}
