//! Fuzzes the parsers of the lists, ranges and model names in a command line.

use clap::{CommandFactory, FromArgMatches, Parser};

use super::models::ModelFlags;
use super::setting_flags::SettingFlags;
use super::test_flags::TestFlags;
use crate::record::{EngineKind, Settings};

/// The flags of `bench` whose values have a syntax of their own.
#[derive(Parser)]
struct Flags {
    /// `normalize` inserts `bench` before a command line that starts with a flag.
    #[arg(value_parser = ["bench"])]
    command: String,
    #[command(flatten)]
    tests: TestFlags,
    #[command(flatten)]
    settings: SettingFlags,
    #[command(flatten)]
    models: ModelFlags,
}

#[test]
fn command_lines() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let seeds = [
        "-p 128-2048*2,64 -n 0 -d 0-8192+2048 -pg 8,4 --fill fast",
        "-t 1-4 -ngl -1,3 -fa auto,0 --n_cpu_moe=2 -ctk f16,q8_0 -np 1-8*2",
        "-C 0x0f,3 -ts 3/1,0 -dev A/B,none -ot exps=CPU;a=B -mmp 0,1",
        "-hf a/b:Q4_0@main,c/d/e.gguf -m ollama:a:b,hf:a/b,c.gguf",
    ];
    // The fuzzer writes each mutated seed to the file, and then calls this.
    let parse = || {
        let line = format!("llm-dyno {}", std::fs::read_to_string(file.path())?);
        let arguments = super::spelling::normalize(line.split(' ').map(Into::into));
        let flags = Flags::from_arg_matches(&Flags::command().try_get_matches_from(arguments)?)?;
        flags.tests.all()?;
        flags.settings.combinations(Settings::new(EngineKind::Llama))?;
        flags.models.sources(None)
    };
    crate::fuzzer::survives(file.path(), &seeds, || parse().is_ok());
}
