//! The command line: parse, call, print.

mod bench;
mod compare;
mod completions;
mod devices;
#[cfg(test)]
mod examples;
mod export;
#[cfg(test)]
mod fuzz;
mod gpu_check;
mod grid;
mod lists;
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
mod show;
mod signals;
mod spelling;
mod sweep_progress;
mod synth;
mod test_flags;
mod tune;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

use outcome::Outcome;

/// A benchmark for local LLM engines: prefill, decode and KV cache memory on llama.cpp and candle.
#[derive(Parser)]
#[command(
    version,
    after_help = "Start with `llm-dyno bench`. Exit codes: 0 fine, 1 a case or a check failed, 2 bad usage or input."
)]
enum Command {
    Bench(Box<bench::Bench>),
    Run(Box<run::Run>),
    Memory(Box<memory::Memory>),
    Profile(Box<profile::Profile>),
    Compare(Box<compare::Compare>),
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
    #[command(hide = true)]
    Worker,
}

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

fn grammar() -> clap::Command {
    spelling::document(Command::command())
}

fn run() -> Result<Outcome> {
    let arguments = spelling::normalize(std::env::args_os());
    let matches = grammar().get_matches_from(&arguments);
    let words: Vec<String> =
        arguments.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    match Command::from_arg_matches(&matches)? {
        Command::Bench(command) => command.run(&words),
        Command::Run(command) => command.run(&words),
        Command::Memory(command) => command.run(&words),
        Command::Profile(command) => command.run(&words),
        Command::Compare(command) => command.run(&words),
        Command::Tune(command) => command.run(&words),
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
        Command::GpuCheck(command) => command.run(&words),
        Command::Completions(command) => command.run(),
        Command::Worker => crate::worker::serve(),
    }
}
