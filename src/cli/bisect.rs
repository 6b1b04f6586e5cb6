//! `llm-dyno bisect`, which finds the commit of llama.cpp that made it slower.

use anyhow::{Result, bail};

use super::measuring::{Defaults, MeasuringFlags};
use super::outcome::Outcome;
use super::output::{OutputFlag, say};
use super::recorder::Recorder;
use super::test_flags::TestFlags;
use super::values;
use crate::builds::{Builder, Checkout};
use crate::engine::Features;
use crate::error::Error;
use crate::record::{BisectState, Record, RecordFile};
use crate::report;
use crate::study::{BisectStudy, Observer};
use crate::units::Nanos;

/// Find the commit of llama.cpp that made it slower
#[derive(clap::Args)]
#[command(
    after_help = "Name the commits as --llama-cpp CHECKOUT@GOOD..BAD. They are compiled outside the checkout, which is not
changed. After an interruption, the same command goes on where it stopped.

Examples:
  llm-dyno bisect -m model.gguf --llama-cpp ~/llama.cpp@b9000..master
  llm-dyno bisect -m model.gguf --llama-cpp ~/llama.cpp@b9000..master -p 0 -n 64 -d 8192"
)]
pub struct Bisect {
    /// The time limit for one comparison of two commits, without compiling them [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    budget: Option<Nanos>,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    tests: TestFlags,
    #[command(flatten, next_help_heading = "Running")]
    measuring: MeasuringFlags,
}

/// Saves the record, and prints a line for each step when it is finished.
struct StepPrinter<'a> {
    recorder: &'a mut Recorder,
    printed_steps: usize,
}

impl Observer for StepPrinter<'_> {
    fn started(&mut self, record: &Record) -> crate::error::Result<()> {
        self.recorder.started(record)
    }

    fn checkpoint(&mut self, record: &Record) -> crate::error::Result<()> {
        if let Some(bisection) = &record.bisection {
            for step in &bisection.steps[self.printed_steps..] {
                self.printed_steps += 1;
                let number = format!("step {}", self.printed_steps);
                say(&number, report::bisect::step_line(record, bisection, step));
            }
        }
        self.recorder.checkpoint(record)
    }
}

impl Bisect {
    fn study(&self) -> Result<BisectStudy> {
        let values = self.measuring.builds.values();
        let range = if let [only] = &values[..] { Checkout::split(only)? } else { None };
        let Some((checkout, range)) = range else {
            bail!(
                "name an existing checkout and two of its commits: --llama-cpp CHECKOUT@GOOD..BAD"
            )
        };
        Ok(BisectStudy {
            commits: checkout.history(range)?,
            checkout,
            builder: self.measuring.builds.builder()?,
            tests: self.tests.all()?,
            fill: self.tests.fill(),
            budget: self.budget.unwrap_or(BisectStudy::DEFAULT_BUDGET),
        })
    }

    /// Continues the newest unfinished record of the same bisection, or else begins with `new`.
    fn record_to_fill(&self, new: Record) -> Result<(Recorder, Record)> {
        let folder = &self.measuring.results;
        let fresh = Recorder::in_folder(folder)?;
        let Some(path) = RecordFile::newest(folder, |it| BisectStudy::can_resume(it, &new))? else {
            return Ok((fresh, new));
        };
        say("note", format!("going on with the unfinished bisection in {}", path.display()));
        let (file, earlier) = RecordFile::reopen(&path)?;
        Ok((Recorder::new(file), earlier))
    }

    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        let study = self.study()?;
        let cases = self.measuring.cases_without_builds(Defaults::on_llama(), study.tests.len())?;
        let case = match &cases[..] {
            [only] if Features::of(only.settings.engine).has_external_builds => only,
            _ => bail!("bisect takes one model on llama.cpp, and one value of each setting"),
        };
        let (mut recorder, mut record) = self.record_to_fill(study.new_record(case, arguments)?)?;
        let runner = self.measuring.runner()?;
        let builder = Builder { interrupt: runner.interrupt.clone(), ..study.builder };
        let study = BisectStudy { builder, ..study };

        let mut printer = StepPrinter { recorder: &mut recorder, printed_steps: 0 };
        match study.run(&mut record, case, &runner, &mut printer) {
            Ok(()) | Err(Error::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        let bisection = record.bisection.as_ref().expect("`new_record` has made one");
        let json = report::bisect::json(&record, bisection);
        let results = self.output.render(|| report::bisect::text(&record, bisection), &json)?;
        match recorder.conclude(&record, &results, &runner)? {
            // A commit that cannot be built or run is skipped, and does not fail the command. The
            // command fails unless the search has narrowed the slowdown down to a single commit.
            Outcome::Fine | Outcome::Failed => {
                let is_found = matches!(
                    bisection.state(&record.rows),
                    BisectState::Found { suspects, .. } if suspects.start() == suspects.end()
                );
                Ok(Outcome::failed_if(!is_found))
            }
            other => Ok(other),
        }
    }
}
