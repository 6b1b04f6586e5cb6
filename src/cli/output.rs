//! Printing. Results go to stdout, and everything else to stderr.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::model::Made;
use crate::report;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Md,
    Json,
}

/// The `-o` flag of every command but `bench`, which has more formats.
#[derive(clap::Args)]
pub struct OutputFlag {
    /// Print the results as a Markdown table (md) or as JSON
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
}

impl OutputFlag {
    /// Prints what `render` returns.
    pub fn print<T: Display>(
        &self,
        table: impl FnOnce() -> T,
        value: &impl Serialize,
    ) -> Result<()> {
        print(&self.render(table, value)?)
    }

    /// Returns the table, or with `-o json` the value as JSON.
    pub fn render<T: Display>(
        &self,
        table: impl FnOnce() -> T,
        value: &impl Serialize,
    ) -> Result<String> {
        if self.is_json() { json(value) } else { Ok(table().to_string()) }
    }

    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    /// Prints the manifest of a model that was downloaded or written, and says where both are.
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

/// Writes and flushes the text. A closed pipe is not an error.
pub fn write_results(mut stream: impl Write, text: &str) -> io::Result<()> {
    match stream.write_all(text.as_bytes()).and_then(|()| stream.flush()) {
        // A reader that closes the pipe, as `head` does, has seen all that it wants.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Prints a line such as `warning: text` on stderr. The text may come from a file, so its control
/// characters are replaced with spaces.
pub fn say(label: &str, text: impl Display) {
    // If stderr cannot be written to, there is nowhere left to report that.
    let _ = writeln!(io::stderr(), "{label}: {}", report::plain(&text.to_string()));
}

pub fn say_each(label: &str, lines: impl IntoIterator<Item = impl Display>) {
    for line in lines {
        say(label, line);
    }
}
