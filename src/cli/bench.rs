//! `llm-dyno bench`, which times a sweep: every test with every combination of settings.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::measuring::{Defaults, MeasuringFlags, nvml_library};
use super::outcome::Outcome;
use super::recorder::Recorder;
use super::sweep_progress::SweepProgress;
use super::test_flags::TestFlags;
use super::{output, spelling, values};
use crate::error::Error;
use crate::formats::{Fields, llama_bench};
use crate::record::{RecordFile, Sampling};
use crate::report::{self, Table};
use crate::study::{Inventory, RegistryPreset, Sweep};
use crate::units::Nanos;

/// Time prefill (prompt processing) and decode (text generation), with llama-bench's flags
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno bench
  llm-dyno bench -m model.gguf -d 0,8192,32768 -ctk f16,q8_0
  llm-dyno bench -hf HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0 -e llama,candle -o json")]
pub struct Bench {
    #[command(flatten)]
    sweep: SweepFlags,
    /// The format of the results on stdout
    #[arg(short, long, value_name = "FORMAT", default_value = "md", overrides_with = "output")]
    #[arg(help_heading = "Running")]
    output: Format,
    /// Also print the results on stderr, in this format
    #[arg(long, value_name = "FORMAT", help_heading = "Running")]
    output_err: Option<Format>,
    /// Print a line on stderr as each row of the table finishes
    #[arg(long, help_heading = "Running")]
    progress: bool,
    /// Print the rows that would be measured and the memory they need, and measure nothing
    #[arg(long, help_heading = "Running")]
    dry_run: bool,
    /// Continue an earlier run, measuring only its unfinished and failed rows [default: the newest
    /// unfinished record in --results]
    #[arg(long, value_name = "RECORD", help_heading = "Running")]
    resume: Option<Option<PathBuf>>,
    /// List the devices and exit, as `llm-dyno devices` does
    #[arg(long, help_heading = "Running")]
    list_devices: bool,
    #[command(flatten, next_help_heading = "Running")]
    measuring: MeasuringFlags,
}

/// The flags that say which tests a sweep has, and for how long each row is measured.
#[derive(clap::Args)]
struct SweepFlags {
    #[command(flatten)]
    tests: TestFlags,
    /// Run a fixed set of tests. `registry` is the set for `export --to registry`: decode at depths
    /// 0, 8k, 32k and the deepest that fits, and a prompt of 32k, once each
    #[arg(long, value_name = "NAME", value_parser = ["registry"], conflicts_with_all = ["n_prompt", "n_gen", "pg", "n_depth", "budget"])]
    preset: Option<String>,
    /// How often to repeat each test [default: until the rate is precise enough, or --budget is
    /// spent]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000), overrides_with = "repetitions")]
    repetitions: Option<u32>,
    /// The time to spend on measuring each row [default: between 1 and 4, less when there are many
    /// rows]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, conflicts_with = "repetitions")]
    budget: Option<Nanos>,
    /// Pause for this long before each row
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    delay: Option<Nanos>,
    /// Read power, temperature and other sensors at this interval; 0 turns them off
    #[arg(long, value_name = "MS", default_value_t = 250)]
    telemetry: u32,
    /// Skip the warm-up before each test
    #[arg(long)]
    no_warmup: bool,
}

impl SweepFlags {
    fn sampling(&self) -> Sampling {
        Sampling {
            repetitions: self.repetitions,
            budget_ns: self.budget,
            warm_up: !self.no_warmup,
            fill: self.tests.fill(),
            delay_ns: self.delay.unwrap_or_default(),
            telemetry_ns: values::telemetry_interval(self.telemetry),
        }
    }
}

/// llama-bench's output formats.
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
            Self::Jsonl => {
                let mut lines = String::new();
                for row in rows {
                    lines += &serde_json::to_string(row)?;
                    lines.push('\n');
                }
                lines
            }
            Self::Sql => llama_bench::sql(rows),
            Self::None => String::new(),
        })
    }
}

/// Whether the arguments say nothing about what to measure. `--resume` then takes the models, tests
/// and settings from the record.
fn leaves_sweep_to_record(arguments: &[String]) -> bool {
    const FLAGS_THAT_CHANGE_NO_ROW: [&str; 12] = [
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
    spelling::uses_only(arguments, &FLAGS_THAT_CHANGE_NO_ROW)
}

impl Bench {
    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        if self.list_devices {
            let builds = self.measuring.builds.all()?;
            let inventory = Inventory::take(nvml_library().as_deref(), builds);
            output::print(&report::machine::inventory_table(&inventory).to_string())?;
            return Ok(Outcome::Fine);
        }
        if let Some(path) = &self.resume {
            let (sweep, file) = self.resumed_sweep(path.as_deref(), arguments)?;
            if self.dry_run {
                return self.print_plan(sweep);
            }
            return self.measure(sweep, Recorder::new(file));
        }
        if self.dry_run {
            return self.print_plan(self.new_sweep(arguments)?);
        }
        // An unwritable results folder must be reported before a long download of the models.
        let recorder = Recorder::in_folder(&self.measuring.results)?;
        self.measure(self.new_sweep(arguments)?, recorder)
    }

    /// Builds the sweep that the flags describe, downloading its models if necessary.
    fn new_sweep(&self, arguments: &[String]) -> Result<Sweep> {
        if self.sweep.preset.is_some() {
            return self.preset_sweep(arguments);
        }
        let tests = self.sweep.tests.all()?;
        let cases = self.measuring.cases(tests.len())?;
        Ok(Sweep::new(&cases, &tests, self.sweep.sampling(), arguments)?)
    }

    /// Builds the sweep of `--preset registry`, and says how long it should take.
    fn preset_sweep(&self, arguments: &[String]) -> Result<Sweep> {
        let cases = self.measuring.cases_from(Defaults::on_llama(), 1)?;
        let [case] = cases.as_slice() else {
            bail!("--preset takes one model and one value of each setting")
        };
        let sampling =
            Sampling { repetitions: self.sweep.repetitions.or(Some(1)), ..self.sweep.sampling() };
        let runner = self.measuring.runner()?;
        let preset = RegistryPreset::plan(case, &runner)?;
        // Estimating the time takes a short measurement, which a dry run must not make. The
        // estimate is for the whole sweep, so it would mislead when only the rest of one is
        // resumed.
        if !self.dry_run && self.resume.is_none() && !self.prints_results_on_stderr() {
            let expected =
                indicatif::HumanDuration(preset.expected_time(case, &sampling, &runner)?);
            output::say("note", format!("by a short trial, this should take about {expected}"));
        }
        Ok(Sweep::new(&cases, &preset.tests(), sampling, arguments)?)
    }

    /// Reopens an earlier record, and returns its sweep with the finished rows filled in. Without
    /// a `path`, it takes the newest unfinished record that matches the flags.
    fn resumed_sweep(
        &self,
        path: Option<&Path>,
        arguments: &[String],
    ) -> Result<(Sweep, RecordFile)> {
        let from_flags =
            if leaves_sweep_to_record(arguments) { None } else { Some(self.new_sweep(arguments)?) };
        let path = match path {
            Some(path) => path.to_owned(),
            None => self.newest_unfinished(from_flags.as_ref())?,
        };
        let (file, record) = RecordFile::reopen(&path)?;
        let mut sweep = match from_flags {
            Some(sweep) => sweep,
            None => {
                self.measuring.require_builds_of(&record)?;
                let advice =
                    "cannot get the record's model; repeat the whole command with --resume";
                let models = self.measuring.models_of(&record).context(advice)?;
                Sweep::of_record(&record, models)?
            }
        };
        sweep.resume(record).with_context(|| path.display().to_string())?;
        Ok((sweep, file))
    }

    /// Finds the newest record of `bench` that has unfinished or failed rows.
    fn newest_unfinished(&self, wanted: Option<&Sweep>) -> Result<PathBuf> {
        let folder = &self.measuring.results;
        let found = RecordFile::newest(folder, |record| {
            let has_work_left = !record.is_finished() || record.has_failures();
            record.is_sweep() && has_work_left && wanted.is_none_or(|sweep| sweep.matches(record))
        })?;
        found
            .with_context(|| format!("{} holds no unfinished sweep of this kind", folder.display()))
    }

    fn print_plan(&self, mut sweep: Sweep) -> Result<Outcome> {
        let plan = sweep.plan(&self.measuring.runner()?)?;
        let record = sweep.record();
        let table = report::bench::plan_table(record, &plan);
        let rows = report::bench::plan_rows(record, &plan);
        output::print(&self.output.render(&table, &rows)?)?;
        self.print_on_stderr(&table, &rows)?;
        output::say_each("error", report::notes::errors(record));
        Ok(Outcome::failed_if(record.has_failures()))
    }

    fn measure(&self, mut sweep: Sweep, mut recorder: Recorder) -> Result<Outcome> {
        let runner = self.measuring.runner()?;
        recorder.is_quiet = self.prints_results_on_stderr();
        let mut progress = SweepProgress::new(&mut recorder, sweep.record(), self.progress);
        match sweep.run_with(&runner, &mut progress) {
            // An interrupted sweep still prints and saves the rows that it has.
            Ok(()) | Err(Error::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }

        let record = sweep.record();
        let can_be_resumed = recorder.has_started() && !record.is_finished();
        let table = report::bench::table(record);
        let rows = llama_bench::rows(record);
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

    /// Prints the results in the format of `-oe`, if that flag was given.
    fn print_on_stderr(&self, table: &Table, rows: &[Fields]) -> Result<()> {
        let text = self.output_err.unwrap_or(Format::None).render(table, rows)?;
        output::write_results(std::io::stderr(), &text)
            .context("cannot write the results to stderr")
    }
}
