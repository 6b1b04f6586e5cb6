//! `llm-dyno tune`, which searches for the fastest settings.

use anyhow::Result;

use super::measuring::{Defaults, MeasuringFlags};
use super::outcome::Outcome;
use super::output::OutputFlag;
use super::recorder::Recorder;
use super::test_flags::TestFlags;
use super::values;
use crate::progress::Progress;
use crate::record::Settings;
use crate::report;
use crate::study::{Case, TuneStudy};
use crate::units::Nanos;

/// Find the fastest settings for this machine
#[derive(clap::Args)]
#[command(
    after_help = "Each combination of the listed settings is a candidate. If no setting is given a list, tune tries
thread counts, batch sizes and flash attention.

Examples:
  llm-dyno tune -m model.gguf
  llm-dyno tune -m model.gguf -p 0 -d 8192 -t 4-16+4 -ctk f16,q8_0"
)]
pub struct Tune {
    /// The time to spend on each test, beyond loading the candidates and their first turns [default: 12]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    budget: Option<Nanos>,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    tests: TestFlags,
    #[command(flatten, next_help_heading = "Running")]
    measuring: MeasuringFlags,
}

impl Tune {
    /// Returns the candidates, and the default case that a candidate must beat to be recommended.
    /// A flag with a single value applies to all of them.
    fn candidates_and_defaults(&self, study: &TuneStudy) -> Result<(Vec<Case>, Case)> {
        let flags = &self.measuring.settings;
        let listed = self.measuring.cases_from(Defaults::on_llama(), study.tests.len())?;
        let Settings { engine, llama_cpp, .. } = listed[0].settings.clone();
        let engine_defaults = Settings { llama_cpp, ..Settings::new(engine) };
        let settings = flags.apply_single_values(engine_defaults.clone())?;
        let defaults = Case { settings, ..listed[0].clone() };

        let user_listed_candidates = flags.combinations(engine_defaults)?.len() > 1;
        let candidates = if user_listed_candidates {
            listed
        } else {
            study.own_candidates(&listed, |candidate| flags.apply_single_values(candidate))?
        };
        Ok((candidates, defaults))
    }

    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        let default_study = TuneStudy::new(self.tests.all()?);
        let study = TuneStudy {
            fill: self.tests.fill(),
            budget: self.budget.unwrap_or(default_study.budget),
            ..default_study
        };
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let (candidates, defaults) = self.candidates_and_defaults(&study)?;
        let runner = self.measuring.runner()?;
        recorder.bar =
            Progress::Shown.step(format!("timing {} candidates", candidates.len()), None);
        let record = study.run_with(&candidates, &defaults, &runner, arguments, &mut recorder)?;
        let results =
            self.output.render(|| report::tune::text(&record), &report::tune::json(&record))?;
        match recorder.conclude(&record, &results, &runner)? {
            // A candidate that fails is just a result. The command fails only if a test has no winner.
            Outcome::Fine | Outcome::Failed => {
                let lacks_winner =
                    record.tunings.iter().any(|tuning| tuning.best(&record).is_none());
                Ok(Outcome::failed_if(lacks_winner))
            }
            other => Ok(other),
        }
    }
}
