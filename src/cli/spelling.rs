//! Accepts llama-bench's spellings of flags, such as `-ngl`. clap allows only one letter after a
//! single dash, so these are rewritten to long flags before clap sees them.

use std::ffi::OsString;

/// Each of llama-bench's spellings, with the long flag that it stands for.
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

/// The flags whose value is free text, which must stay as it is even if it looks like a flag.
const FREE_TEXT_FLAGS: [&str; 2] = ["--prompt", "--system"];

/// Rewrites a command line, with the program's name first, into the spellings that clap knows.
/// If flags are given without a command, the command is `bench`.
pub fn normalize(command_line: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut command_line: Vec<_> = command_line.collect();
    let mut follows_free_text_flag = false;
    for argument in command_line.iter_mut().skip(1) {
        if argument == "--" {
            break;
        }
        let Some(text) = argument.to_str() else { continue };
        if follows_free_text_flag {
            follows_free_text_flag = false;
            continue;
        }
        follows_free_text_flag = FREE_TEXT_FLAGS.contains(&text);
        *argument = respell(text).into();
    }
    let first = command_line.get(1).and_then(|first| first.to_str()).unwrap_or_default();
    if first.starts_with('-') && !["-h", "--help", "-V", "--version"].contains(&first) {
        command_line.insert(1, "bench".into());
    }
    command_line
}

/// Turns `-ngl` and `--n_gpu_layers` into `--n-gpu-layers`, keeping any `=VALUE` after the flag.
fn respell(argument: &str) -> String {
    let (flag, value) = argument.split_at(argument.find('=').unwrap_or(argument.len()));
    if let Some((_, long)) = SHORT_FLAGS.iter().find(|(short, _)| *short == flag) {
        format!("--{long}{value}")
    } else if flag.starts_with("--") {
        format!("{}{value}", flag.replace('_', "-"))
    } else {
        argument.to_owned()
    }
}

/// Starts the help of each flag with llama-bench's spelling, such as `(-ngl)`, if it has one.
pub fn add_to_help(parser: clap::Command) -> clap::Command {
    parser.mut_subcommands(|command| command.mut_args(with_short_spelling))
}

fn with_short_spelling(flag: clap::Arg) -> clap::Arg {
    let Some((short, _)) = SHORT_FLAGS.iter().find(|(_, long)| flag.get_long() == Some(long))
    else {
        return flag;
    };
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    flag.help(format!("({short}) {help}"))
}

/// Whether every flag among the normalized arguments is one of `allowed`.
pub fn uses_only(arguments: &[String], allowed: &[&str]) -> bool {
    arguments.iter().filter(|argument| argument.starts_with('-')).all(|argument| {
        let flag = argument.split_once('=').map_or(argument.as_str(), |(flag, _value)| flag);
        allowed.contains(&flag)
    })
}
