//! Results on stdout, and everything else on stderr.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::model::Made;
use crate::report;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Kind {
    Md,
    Json,
}

#[derive(clap::Args)]
pub struct Style {
    /// A Markdown table, or JSON
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Kind,
}

impl Style {
    pub fn print<T: Display>(
        &self,
        table: impl FnOnce() -> T,
        value: &impl Serialize,
    ) -> Result<()> {
        print(&self.render(table, value)?)
    }

    /// The table, or the value as JSON.
    pub fn render<T: Display>(
        &self,
        table: impl FnOnce() -> T,
        value: &impl Serialize,
    ) -> Result<String> {
        if self.is_json() { json(value) } else { Ok(table().to_string()) }
    }

    pub fn is_json(&self) -> bool {
        self.output == Kind::Json
    }

    pub fn print_made(&self, made: &Made) -> Result<()> {
        self.print(|| report::models::manifest_table(&made.manifest), made)?;
        say("model", made.path.display());
        say("manifest", made.manifest_path.display());
        Ok(())
    }
}

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

pub fn print(text: &str) -> Result<()> {
    write_results(io::stdout(), text).context("cannot write the results to stdout")
}

pub fn write_results(mut stream: impl Write, text: &str) -> io::Result<()> {
    match stream.write_all(text.as_bytes()).and_then(|()| stream.flush()) {
        // A reader that closes the pipe, as `head` does, has seen all that it wants.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

pub fn say(kind: &str, text: impl Display) {
    let _ = writeln!(io::stderr(), "{kind}: {}", report::plain(&text.to_string()));
}
