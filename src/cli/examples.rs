//! Tests that the example commands in the help and the manual use only flags that exist.

use std::ffi::OsString;
use std::path::Path;

use super::{parser, spelling};

/// The examples below each command's `--help`. Every command must have some.
fn help_examples() -> Vec<String> {
    let mut texts = Vec::new();
    for command in parser().get_subcommands().filter(|command| !command.is_hide_set()) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(help.contains(&format!("  llm-dyno {command}")), "{command} has no example");
        texts.push(help);
    }
    texts
}

/// The code blocks of the README and of every page in `docs/`.
fn manual_pages() -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut texts = vec![std::fs::read_to_string(root.join("README.md")).unwrap()];
    for entry in root.join("docs").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "md") {
            texts.push(std::fs::read_to_string(path).unwrap());
        }
    }
    // Every second piece between the fences is a code block.
    let blocks = texts.iter().flat_map(|text| text.split("```").skip(1).step_by(2));
    blocks.map(str::to_owned).collect()
}

#[test]
fn every_command_has_examples_and_those_in_the_help_and_the_manual_parse() {
    let parser = parser();
    let text = [help_examples(), manual_pages()].concat().join("\n");
    for line in text.lines().filter(|line| line.trim_start().starts_with("llm-dyno ")) {
        let words = shlex::split(line).unwrap().into_iter();
        // Whatever follows one of these operators is for the shell.
        let words = words.take_while(|word| !["&", ">", "|"].contains(&word.as_str()));
        let command_line = spelling::normalize(words.map(OsString::from));
        if let Err(error) = parser.clone().try_get_matches_from(command_line) {
            panic!("{line}: {error}");
        }
    }
}
