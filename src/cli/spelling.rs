//! llama-bench's flags of one dash and several letters, which clap has no way to declare.

use std::ffi::OsString;

#[rustfmt::skip]
const SHORT_FLAGS: [(&str, &str); 30] = [
    ("-hf", "hf-repo"), ("-hfr", "hf-repo"), ("-hff", "hf-file"), ("-hft", "hf-token"),
    ("-pg", "pg"), ("-ub", "ubatch-size"), ("-ctk", "cache-type-k"), ("-ctv", "cache-type-v"),
    ("-ngl", "n-gpu-layers"), ("-ncmoe", "n-cpu-moe"), ("-sm", "split-mode"), ("-mg", "main-gpu"),
    ("-nkvo", "no-kv-offload"), ("-fa", "flash-attn"), ("-dev", "device"), ("-lm", "load-mode"),
    ("-lzm", "lazy-mode"), ("-mmp", "mmap"), ("-dio", "direct-io"), ("-embd", "embeddings"),
    ("-ts", "tensor-split"), ("-ot", "override-tensor"), ("-nopo", "no-op-offload"),
    ("-fitt", "fit-target"), ("-fitc", "fit-ctx"), ("-rpc", "rpc"), ("-oe", "output-err"),
    ("-np", "parallel"), ("-npl", "parallel"), ("-md", "draft-model"),
];

/// Spells every flag as clap knows it. Flags without a command are `bench`'s.
pub fn normalize(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<_> = arguments.collect();
    let mut is_free_text = false;
    for argument in arguments.iter_mut().skip(1).take_while(|argument| *argument != "--") {
        let Some(text) = argument.to_str().filter(|_| !std::mem::take(&mut is_free_text)) else {
            continue;
        };
        is_free_text = ["--prompt", "--system"].contains(&text);
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        if let Some((_, long)) = SHORT_FLAGS.iter().find(|(short, _)| *short == flag) {
            *argument = format!("--{long}{value}").into();
        } else if flag.starts_with("--") {
            *argument = format!("{}{value}", flag.replace('_', "-")).into();
        }
    }
    let first = arguments.get(1).and_then(|first| first.to_str()).unwrap_or_default();
    if first.starts_with('-') && !["-h", "--help", "-V", "--version"].contains(&first) {
        arguments.insert(1, "bench".into());
    }
    arguments
}

/// Adds those spellings to the help.
pub fn document(command: clap::Command) -> clap::Command {
    command.mut_subcommands(|command| {
        command.mut_args(|argument| {
            match SHORT_FLAGS.iter().find(|(_, long)| argument.get_long() == Some(long)) {
                Some((short, _)) => {
                    let help = format!(
                        "({short}) {}",
                        argument.get_help().map(ToString::to_string).unwrap_or_default()
                    );
                    argument.help(help)
                }
                None => argument,
            }
        })
    })
}

/// Whether a normalized command has no flags but these.
pub fn uses_only(words: &[String], allowed: &[&str]) -> bool {
    let flags = words.iter().filter(|word| word.starts_with('-'));
    flags.filter_map(|flag| flag.split('=').next()).all(|flag| allowed.contains(&flag))
}
