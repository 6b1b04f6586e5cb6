//! Checksum files: GNU (`HASH  name`) and BSD (`SHA256 (name) = HASH`), in hex or base64.

use std::collections::HashMap;

use base64::Engine;
use regex::regex;

use crate::units::{Bytes, Sha256};

#[derive(Debug, PartialEq)]
pub struct Checksum {
    /// Empty where a file holds a bare hash.
    pub name: String,
    pub sha256: Sha256,
    pub size: Option<Bytes>,
}

fn digest(text: &str) -> Option<Sha256> {
    let from_base64 =
        || base64::engine::general_purpose::STANDARD.decode(text).ok()?.try_into().ok().map(Sha256);
    text.parse().ok().or_else(from_base64)
}

/// GNU starts a line with a backslash when it has escaped the name.
fn unescape(name: &str) -> String {
    let pieces = name.split(r"\\").map(|piece| piece.replace(r"\n", "\n").replace(r"\r", "\r"));
    pieces.collect::<Vec<_>>().join(r"\")
}

/// A line that cannot be read is an error: skipping it would pass a file unchecked.
pub fn parse(text: &str) -> Result<Vec<Checksum>, String> {
    let bsd = regex!(r"^([A-Za-z][\w/-]{1,15}) ?\((.*)\) ?= ?(\S+)$");
    let gnu = regex!(r"^(\S+)(?:[ \t]+\*?(.+))?$");
    let (mut checksums, mut sizes, mut others) = (Vec::new(), HashMap::new(), Vec::new());
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with(['#', ';']) || line.starts_with("TIMESTAMP =") {
            continue;
        }
        let malformed = || {
            format!(
                "line {number} is not a SHA-256 checksum, and the file is no other kind of manifest"
            )
        };
        let (line, is_escaped) = line.strip_prefix('\\').map_or((line, false), |rest| (rest, true));
        let (kind, name, value) = match (bsd.captures(line), gnu.captures(line)) {
            (Some(tagged), _) => {
                (tagged[1].to_uppercase(), tagged.extract::<3>().1[1], tagged.extract::<3>().1[2])
            }
            (None, Some(plain)) => {
                let field = |index| plain.get(index).map_or("", |found| found.as_str());
                ("SHA256".to_owned(), field(2), field(1))
            }
            (None, None) => return Err(malformed()),
        };
        let name = if is_escaped { unescape(name) } else { name.to_owned() };
        match kind.as_str() {
            "SHA256" | "SHA2-256" | "SHA-256" => checksums.push(Checksum {
                name,
                sha256: digest(value).ok_or_else(malformed)?,
                size: None,
            }),
            "SIZE" => {
                sizes.insert(name.clone(), Bytes(value.parse().map_err(|_| malformed())?));
                others.push(name);
            }
            _ => others.push(name),
        }
    }
    let covered: std::collections::HashSet<_> =
        checksums.iter().map(|checksum| &checksum.name).collect();
    if let Some(name) = others.iter().find(|name| !covered.contains(name)) {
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
