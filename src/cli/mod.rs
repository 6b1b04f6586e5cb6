//! The command line. Each command has a file, which declares its flags, calls the library and
//! prints the result. The doc comments on commands and flags are the text of `--help`.

mod bench;
mod bisect;
mod build_flags;
mod compare;
mod completions;
mod devices;
#[cfg(test)]
mod examples;
mod export;
#[cfg(test)]
mod fuzz;
mod gpu_check;
mod manifest;
mod measuring;
mod memory;
mod models;
mod outcome;
mod output;
mod profile;
mod pull;
mod quantize;
mod recorder;
mod report;
mod request;
mod run;
mod serve_rpc;
mod setting_flags;
mod show;
mod signals;
mod spelling;
mod sweep_progress;
mod synth;
mod test_flags;
mod tune;
mod values;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

use outcome::Outcome;

/// A benchmark for local LLM engines: prefill, decode and KV cache memory on llama.cpp and candle.
#[derive(Parser)]
#[command(
    version,
    after_help = "Start with `llm-dyno bench -m model.gguf`, which takes llama-bench's flags.
Exit codes: 0 on success, 1 if a measurement or a check failed, 2 on bad usage or input."
)]
enum Command {
    Bench(Box<bench::Bench>),
    Run(Box<run::Run>),
    Memory(Box<memory::Memory>),
    Profile(Box<profile::Profile>),
    Compare(Box<compare::Compare>),
    Bisect(Box<bisect::Bisect>),
    Tune(Box<tune::Tune>),
    Show(show::Show),
    Export(export::Export),
    Report(report::Report),
    Pull(pull::Pull),
    Quantize(quantize::Quantize),
    Synth(synth::Synth),
    Manifest(manifest::Manifest),
    Verify(verify::Verify),
    Devices(devices::Devices),
    ServeRpc(serve_rpc::ServeRpc),
    GpuCheck(gpu_check::CheckGpu),
    Completions(completions::Completions),
    /// The child process that runs an engine. Only llm-dyno itself starts it
    #[command(hide = true)]
    Worker,
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    crate::native::signals::survive_file_size_limit();
    let outcome = run().unwrap_or_else(|error| {
        output::say("error", format!("{error:#}"));
        match error.downcast_ref() {
            Some(crate::error::Error::Interrupted) => signals::outcome_of_interruption(),
            _ => Outcome::BadInput,
        }
    });
    ExitCode::from(outcome as u8)
}

/// Builds clap's description of all commands and flags.
fn parser() -> clap::Command {
    spelling::add_to_help(Command::command())
}

fn run() -> Result<Outcome> {
    let command_line = spelling::normalize(std::env::args_os());
    let matches = parser().get_matches_from(&command_line);
    // The measuring commands store their arguments in the record.
    let arguments: Vec<String> =
        command_line.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    match Command::from_arg_matches(&matches)? {
        Command::Bench(command) => command.run(&arguments),
        Command::Run(command) => command.run(&arguments),
        Command::Memory(command) => command.run(&arguments),
        Command::Profile(command) => command.run(&arguments),
        Command::Compare(command) => command.run(&arguments),
        Command::Bisect(command) => command.run(&arguments),
        Command::Tune(command) => command.run(&arguments),
        Command::Show(command) => command.run(),
        Command::Export(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Pull(command) => command.run(),
        Command::Quantize(command) => command.run(),
        Command::Synth(command) => command.run(),
        Command::Manifest(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Devices(command) => command.run(),
        Command::ServeRpc(command) => command.run(),
        Command::GpuCheck(command) => command.run(&arguments),
        Command::Completions(command) => command.run(parser()),
        Command::Worker => crate::worker::serve(),
    }
}
