use anyhow::Result;

use super::measuring::{Measuring, Preset};
use super::output::Style;
use super::recorder::Recorder;
use super::test_flags::Tests;
use super::{Outcome, lists};
use crate::progress::Progress;
use crate::record::Settings;
use crate::report;
use crate::study::{Case, TuneStudy};
use crate::units::Nanos;

/// Find the fastest settings for this machine
#[derive(clap::Args)]
#[command(
    after_help = "Lists of settings are the candidates. Without any, it picks its own. Examples:
  llm-dyno tune -m model.gguf
  llm-dyno tune -m model.gguf -p 0 -d 8192 -t 4-16+4 -ctk f16,q8_0"
)]
pub struct Tune {
    /// The time for each test, beyond one slice of every candidate [default: 12]
    #[arg(long, value_name = "SECONDS", value_parser = lists::seconds)]
    budget: Option<Nanos>,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    tests: Tests,
    #[command(flatten, next_help_heading = "Running")]
    measuring: Measuring,
}

impl Tune {
    /// A flag with one value holds for every candidate, and for the defaults.
    fn cases(&self, study: &TuneStudy) -> Result<(Vec<Case>, Case)> {
        let (grid, listed) = (
            &self.measuring.grid,
            self.measuring.cases_from(Preset::on_llama(), study.tests.len())?,
        );
        let plain = |case: &Case| Settings::new(case.settings.engine);
        let defaults =
            Case { settings: grid.without_lists(plain(&listed[0]))?, ..listed[0].clone() };
        if grid.settings(plain(&listed[0]))?.len() > 1 {
            return Ok((listed, defaults));
        }
        Ok((study.own_candidates(&listed, |tried| grid.without_lists(tried))?, defaults))
    }

    pub fn run(self, words: &[String]) -> Result<Outcome> {
        let usual = TuneStudy::new(self.tests.all()?);
        let study = TuneStudy {
            fill: self.tests.fill(),
            budget: self.budget.unwrap_or(usual.budget),
            ..usual
        };
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let (candidates, defaults) = self.cases(&study)?;
        let runner = self.measuring.runner()?;
        recorder.bar =
            Progress::Shown.step(format!("timing {} candidates", candidates.len()), None);
        let record = study.run_with(&candidates, &defaults, &runner, words, &mut recorder)?;
        let results =
            self.style.render(|| report::tune::text(&record), &report::tune::json(&record))?;
        match recorder.conclude(&record, &results, &runner)? {
            // That one candidate fails is a finding. The command fails only if a test has no winner.
            Outcome::Fine | Outcome::Failed => Ok(Outcome::failed_if(
                record.tunings.iter().any(|tuning| tuning.best(&record).is_none()),
            )),
            other => Ok(other),
        }
    }
}
