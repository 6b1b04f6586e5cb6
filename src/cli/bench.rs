use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::measuring::{Measuring, Preset, nvml_library, print_notes};
use super::test_flags::Tests;
use super::{Outcome, lists, output, spelling};
use crate::formats::{Fields, llama_bench};
use crate::progress::Progress;
use crate::record::{Record, RecordFile, Sampling, Status};
use crate::report::{self, Table};
use crate::study::{Event, Inventory, RegistryPreset, Sweep};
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
            return output::print(&report::machine::inventory_table(&inventory).to_string())
                .map(|()| Outcome::Fine);
        }
        let (mut sweep, file) = match &self.resume {
            Some(path) => {
                self.reopen(path.clone(), words).map(|(sweep, file)| (sweep, Some(file)))?
            }
            None => {
                let file = (!self.dry_run)
                    .then(|| RecordFile::create(&self.measuring.results))
                    .transpose()?;
                (self.sweep(words)?, file)
            }
        };
        match file.filter(|_| !self.dry_run) {
            Some(file) => self.measure(&mut sweep, file),
            None => {
                let plan = sweep.plan(&self.measuring.runner()?)?;
                let record = sweep.record();
                self.print(
                    &report::bench::plan_table(record, &plan),
                    &report::bench::plan_rows(record, &plan),
                )?;
                report::notes::errors(record).iter().for_each(|error| output::say("error", error));
                Ok(Outcome::failed_if(record.has_failures()))
            }
        }
    }

    fn preset(&self, words: &[String]) -> Result<Sweep> {
        let cases = self.measuring.cases_from(Preset::on_llama(), 1)?;
        let [case] = cases.as_slice() else {
            bail!("--preset takes one model and one value of each setting")
        };
        let sampling =
            Sampling { repetitions: self.work.repetitions.or(Some(1)), ..self.work.sampling() };
        let RegistryPreset { tests, expected } =
            RegistryPreset::plan(case, &sampling, &self.measuring.runner()?)?;
        output::say(
            "note",
            format!(
                "by a short trial, this should take about {}",
                indicatif::HumanDuration(expected)
            ),
        );
        Ok(Sweep::new(&cases, &tests, sampling, words)?)
    }

    fn sweep(&self, words: &[String]) -> Result<Sweep> {
        if self.work.preset.is_some() {
            return self.preset(words);
        }
        let tests = self.work.tests.all()?;
        Ok(Sweep::new(&self.measuring.cases(tests.len())?, &tests, self.work.sampling(), words)?)
    }

    fn reopen(&self, path: Option<PathBuf>, words: &[String]) -> Result<(Sweep, RecordFile)> {
        let asked = (!names_no_cases(words)).then(|| self.sweep(words)).transpose()?;
        let is_wanted = |record: &Record| asked.as_ref().is_none_or(|sweep| sweep.matches(record));
        let path = path.map_or_else(
            || RecordFile::newest_unfinished(&self.measuring.results, is_wanted),
            Ok,
        )?;
        let (file, record) = RecordFile::reopen(&path)?;
        let mut sweep = match asked {
            Some(sweep) => sweep,
            None => Sweep::of_record(
                &record,
                self.measuring.models_of(&record).context(
                    "cannot get the record's model; repeat the whole command with --resume",
                )?,
            )?,
        };
        sweep.resume(record).with_context(|| path.display().to_string())?;
        Ok((sweep, file))
    }

    fn measure(&self, sweep: &mut Sweep, mut file: RecordFile) -> Result<Outcome> {
        const STEPS_PER_ROW: f64 = 100.0;
        let finished = |record: &Record| {
            record.rows.iter().filter(|row| row.status != Status::Pending).count() as f64
        };
        let (before, total) = (finished(sweep.record()), sweep.record().rows.len() as f64);
        let bar = Progress::Shown
            .bar("{bar:24} {eta} left, {wide_msg}", ((total - before) * STEPS_PER_ROW) as u64);
        let mut has_begun = false;
        let ran = sweep.run(&self.measuring.runner()?, &mut |record, event| match event {
            Event::Ready => {
                has_begun = true;
                file.save(record)
            }
            Event::Turn { row, under_way } => {
                bar.set_position(((finished(record) - before + under_way) * STEPS_PER_ROW) as u64);
                bar.set_message(report::plain(&report::bench::label(record, row)));
                Ok(())
            }
            Event::Finished { row } => {
                let saved = file.save(record);
                if self.progress {
                    bar.suspend(|| {
                        output::say(
                            &report::plain(&report::bench::label(record, row)),
                            report::bench::rate(&record.rows[row]),
                        )
                    });
                }
                saved
            }
        });
        drop(bar);

        let record = sweep.record();
        let saved = if has_begun { file.save(record) } else { Ok(()) };
        if has_begun || matches!(ran, Err(crate::error::Error::Interrupted)) {
            self.print(&report::bench::table(record), &llama_bench::rows(record))?;
        }
        if has_begun && self.output_err.is_none_or(|format| format == Format::None) {
            print_notes(record);
            saved?;
            output::say("record", file.path().display());
            if !record.is_finished() {
                output::say("note", "the same command with --resume goes on from here");
            }
        }
        ran?;
        Ok(Outcome::failed_if(record.has_failures()))
    }

    fn print(&self, table: &Table, rows: &[Fields]) -> Result<()> {
        output::print(&self.output.render(table, rows)?)?;
        Ok(std::io::stderr()
            .write_all(self.output_err.unwrap_or(Format::None).render(table, rows)?.as_bytes())?)
    }
}
