use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::measuring::{Measuring, Preset, nvml_library};
use super::recorder::Recorder;
use super::sweep_progress::SweepProgress;
use super::test_flags::Tests;
use super::{Outcome, lists, output, spelling};
use crate::error::Error;
use crate::formats::{Fields, llama_bench};
use crate::record::{RecordFile, Sampling};
use crate::report::{self, Table};
use crate::study::{Inventory, RegistryPreset, Sweep};
use crate::units::Nanos;

/// Time prefill and decode. Takes llama-bench's flags
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno bench
  llm-dyno bench -m model.gguf -d 0,8192,32768 -ctk f16,q8_0
  llm-dyno bench -hf HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0 -e llama,candle -o json")]
pub struct Bench {
    #[command(flatten)]
    work: Work,
    #[arg(
        short,
        long,
        value_name = "FORMAT",
        default_value = "md",
        help = "The format on stdout",
        help_heading = "Running",
        overrides_with = "output"
    )]
    output: Format,
    /// A second format, on stderr
    #[arg(long, value_name = "FORMAT", help_heading = "Running")]
    output_err: Option<Format>,
    /// Print a line as each row finishes
    #[arg(long, help_heading = "Running")]
    progress: bool,
    /// Print the plan, and measure nothing
    #[arg(long, help_heading = "Running")]
    dry_run: bool,
    /// Measure the rows that a sweep left unfinished or failed [default: the newest in --results]
    #[arg(long, value_name = "RECORD", help_heading = "Running")]
    resume: Option<Option<PathBuf>>,
    /// The same as `llm-dyno devices`
    #[arg(long, help_heading = "Running")]
    list_devices: bool,
    #[command(flatten, next_help_heading = "Running")]
    measuring: Measuring,
}

#[derive(clap::Args)]
struct Work {
    #[command(flatten)]
    tests: Tests,
    /// registry: decode at depths 0, 8k, 32k and the deepest that fits, and a prompt of 32k; one pass each
    #[arg(long, value_name = "NAME", value_parser = ["registry"], conflicts_with_all = ["n_prompt", "n_gen", "pg", "n_depth", "budget"])]
    preset: Option<String>,
    /// Passes for each row [default: until the interval is tight or the budget is spent]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000), overrides_with = "repetitions")]
    repetitions: Option<u32>,
    /// The time to spend on each row [default: 1 to 4, less with more rows]
    #[arg(long, value_name = "SECONDS", value_parser = lists::seconds, conflicts_with = "repetitions")]
    budget: Option<Nanos>,
    /// A pause before each row
    #[arg(long, value_name = "SECONDS", value_parser = lists::seconds)]
    delay: Option<Nanos>,
    /// The time between readings of the sensors; 0 turns them off
    #[arg(long, value_name = "MS", default_value_t = 250)]
    telemetry: u32,
    /// Time the very first samples too
    #[arg(long)]
    no_warmup: bool,
}

impl Work {
    fn sampling(&self) -> Sampling {
        let Self { repetitions, budget, delay, no_warmup, .. } = *self;
        Sampling {
            repetitions,
            budget_ns: budget,
            warm_up: !no_warmup,
            fill: self.tests.fill(),
            delay_ns: delay.unwrap_or_default(),
            telemetry_ns: lists::telemetry_interval(self.telemetry),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Md,
    Csv,
    Json,
    Jsonl,
    Sql,
    None,
}

impl Format {
    fn render(self, table: &Table, rows: &[Fields]) -> Result<String> {
        Ok(match self {
            Self::Md => table.to_string(),
            Self::Csv => llama_bench::csv(rows),
            Self::Json => output::json(&rows)?,
            Self::Jsonl => rows
                .iter()
                .map(|row| Ok(serde_json::to_string(row)? + "\n"))
                .collect::<Result<_>>()?,
            Self::Sql => llama_bench::sql(rows),
            Self::None => String::new(),
        })
    }
}

/// Whether the command says nothing about what to measure, so that a record must.
fn names_no_cases(words: &[String]) -> bool {
    const OTHERS: [&str; 12] = [
        "-o",
        "--output",
        "--output-err",
        "--progress",
        "--dry-run",
        "--resume",
        "--results",
        "-v",
        "--verbose",
        "--manifest",
        "--offline",
        "--hf-token",
    ];
    spelling::uses_only(words, &OTHERS)
}

impl Bench {
    pub fn run(self, words: &[String]) -> Result<Outcome> {
        if self.list_devices {
            let inventory = Inventory::take(nvml_library().as_deref());
            output::print(&report::machine::inventory_table(&inventory).to_string())?;
            return Ok(Outcome::Fine);
        }
        match (&self.resume, self.dry_run) {
            (Some(path), true) => self.print_plan(self.reopen(path.as_deref(), words)?.0),
            (None, true) => self.print_plan(self.sweep(words)?),
            (Some(path), false) => {
                let (sweep, file) = self.reopen(path.as_deref(), words)?;
                self.measure(sweep, Recorder::new(file))
            }
            (None, false) => {
                // The folder is tried first, since getting the models can take long.
                let recorder = Recorder::in_folder(&self.measuring.results)?;
                self.measure(self.sweep(words)?, recorder)
            }
        }
    }

    fn sweep(&self, words: &[String]) -> Result<Sweep> {
        if self.work.preset.is_some() {
            return self.preset_sweep(words);
        }
        let tests = self.work.tests.all()?;
        Ok(Sweep::new(&self.measuring.cases(tests.len())?, &tests, self.work.sampling(), words)?)
    }

    fn preset_sweep(&self, words: &[String]) -> Result<Sweep> {
        let cases = self.measuring.cases_from(Preset::on_llama(), 1)?;
        let [case] = cases.as_slice() else {
            bail!("--preset takes one model and one value of each setting")
        };
        let sampling =
            Sampling { repetitions: self.work.repetitions.or(Some(1)), ..self.work.sampling() };
        let runner = self.measuring.runner()?;
        let preset = RegistryPreset::plan(case, &runner)?;
        // The estimate takes a trial, which a dry run must not make. It is also for the whole
        // sweep, and says nothing about the rest of one that is resumed.
        if !self.dry_run && self.resume.is_none() && !self.prints_results_on_stderr() {
            let expected =
                indicatif::HumanDuration(preset.expected_time(case, &sampling, &runner)?);
            output::say("note", format!("by a short trial, this should take about {expected}"));
        }
        Ok(Sweep::new(&cases, &preset.tests(), sampling, words)?)
    }

    /// The sweep of an earlier record, with its finished rows, and that record's file.
    fn reopen(&self, path: Option<&Path>, words: &[String]) -> Result<(Sweep, RecordFile)> {
        let asked = if names_no_cases(words) { None } else { Some(self.sweep(words)?) };
        let path = match path {
            Some(path) => path.to_owned(),
            None => RecordFile::newest_unfinished(&self.measuring.results, |record| {
                asked.as_ref().is_none_or(|sweep| sweep.matches(record))
            })?,
        };
        let (file, record) = RecordFile::reopen(&path)?;
        let mut sweep = match asked {
            Some(sweep) => sweep,
            None => {
                let advice =
                    "cannot get the record's model; repeat the whole command with --resume";
                Sweep::of_record(&record, self.measuring.models_of(&record).context(advice)?)?
            }
        };
        sweep.resume(record).with_context(|| path.display().to_string())?;
        Ok((sweep, file))
    }

    fn print_plan(&self, mut sweep: Sweep) -> Result<Outcome> {
        let plan = sweep.plan(&self.measuring.runner()?)?;
        let record = sweep.record();
        let table = report::bench::plan_table(record, &plan);
        let rows = report::bench::plan_rows(record, &plan);
        output::print(&self.output.render(&table, &rows)?)?;
        self.print_on_stderr(&table, &rows)?;
        report::notes::errors(record).iter().for_each(|error| output::say("error", error));
        Ok(Outcome::failed_if(record.has_failures()))
    }

    fn measure(&self, mut sweep: Sweep, mut recorder: Recorder) -> Result<Outcome> {
        let runner = self.measuring.runner()?;
        recorder.is_quiet = self.prints_results_on_stderr();
        let mut progress = SweepProgress::new(&mut recorder, sweep.record(), self.progress);
        match sweep.run_with(&runner, &mut progress) {
            Ok(()) | Err(Error::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }

        let record = sweep.record();
        let can_be_resumed = recorder.has_started() && !record.is_finished();
        let (table, rows) = (report::bench::table(record), llama_bench::rows(record));
        let outcome = recorder.conclude(record, &self.output.render(&table, &rows)?, &runner);
        if can_be_resumed && !self.prints_results_on_stderr() {
            output::say("note", "the same command with --resume goes on from here");
        }
        self.print_on_stderr(&table, &rows)?;
        outcome
    }

    fn prints_results_on_stderr(&self) -> bool {
        self.output_err.is_some_and(|format| format != Format::None)
    }

    fn print_on_stderr(&self, table: &Table, rows: &[Fields]) -> Result<()> {
        let text = self.output_err.unwrap_or(Format::None).render(table, rows)?;
        output::write_results(std::io::stderr(), &text)
            .context("cannot write the results to stderr")
    }
}
