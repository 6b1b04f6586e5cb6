//! Holds the examples in the help and the manual to the flags that exist.

#[test]
fn every_command_has_examples_and_those_in_the_help_and_the_manual_parse() {
    let grammar = super::grammar();
    let mut texts = Vec::new();
    for command in grammar.get_subcommands().filter(|it| !it.is_hide_set()) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(help.contains(&format!("  llm-dyno {command}")), "{command} has no example");
        texts.push(help);
    }
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.chain([root.join("README.md")]);
    let pages = pages.filter(|page| page.extension().is_some_and(|it| it == "md"));
    texts.extend(pages.map(|page| std::fs::read_to_string(page).unwrap()));

    let lines = texts.iter().flat_map(|text| text.lines());
    for line in lines.filter(|line| line.trim_start().starts_with("llm-dyno ")) {
        let words = shlex::split(line).unwrap().into_iter();
        let words = words.take_while(|word| !["&", ">", "|"].contains(&word.as_str()));
        let words = super::spelling::normalize(words.map(Into::into));
        if let Err(error) = grammar.clone().try_get_matches_from(words) {
            panic!("{line}: {error}");
        }
    }
}
