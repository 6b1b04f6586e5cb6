//! `llm-dyno completions`, which prints a script for tab completion.

use anyhow::Result;

use super::outcome::Outcome;
use super::output;

/// Print the tab completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno completions bash > ~/.local/share/bash-completion/completions/llm-dyno
  llm-dyno completions fish > ~/.config/fish/completions/llm-dyno.fish")]
pub struct Completions {
    /// The shell that will load the script
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, mut parser: clap::Command) -> Result<Outcome> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut parser, "llm-dyno", &mut script);
        output::print(&String::from_utf8(script)?)?;
        Ok(Outcome::Fine)
    }
}
