use anyhow::Result;

use super::{Outcome, output};

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno completions bash > ~/.local/share/bash-completion/completions/llm-dyno
  llm-dyno completions fish > ~/.config/fish/completions/llm-dyno.fish")]
pub struct Completions {
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self) -> Result<Outcome> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::grammar(), "llm-dyno", &mut script);
        output::print(&String::from_utf8(script)?)?;
        Ok(Outcome::Fine)
    }
}
