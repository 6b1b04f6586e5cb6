use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::measuring::{Measuring, Preset};
use super::output::{self, Style, say};
use super::recorder::Recorder;
use super::test_flags::Tests;
use super::{Outcome, lists, spelling};
use crate::files;
use crate::formats::Document;
use crate::progress::Progress;
use crate::report;
use crate::report::compare::Findings;
use crate::study::{CompareStudy, QualityText};
use crate::units::{Nanos, Tokens};

/// Is B faster than A? Variants take turns until that is known
#[derive(clap::Args)]
#[command(after_help = "The first value of each flag is the baseline. Examples:
  llm-dyno compare -m model.gguf -t 8,16
  llm-dyno compare -m f16.gguf,q8.gguf,q4.gguf --quality wiki.txt
  llm-dyno compare -m model.gguf --baseline-binary ./llm-dyno-old --fail-if-slower 3%
  llm-dyno compare before.json after.json")]
pub struct Compare {
    /// Saved results to compare instead: any that `show` reads
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Differences within this count as none
    #[arg(long, value_name = "PERCENT", default_value = "2%", value_parser = lists::percentage)]
    margin: f64,
    /// For saved results: how much slower the machine itself may have been in one run [default: 30%]
    #[arg(long, value_name = "PERCENT", requires = "files", value_parser = lists::percentage)]
    drift: Option<f64>,
    /// Exit with 1 if a rate is known to be lower than the baseline's by more than this
    #[arg(long, value_name = "PERCENT", value_parser = lists::percentage)]
    fail_if_slower: Option<f64>,
    /// An older build of llm-dyno. It runs each variant too, as the baseline for this build
    #[arg(long, value_name = "PATH", conflicts_with = "with_binary")]
    baseline_binary: Option<PathBuf>,
    /// A newer build of llm-dyno. It runs each variant too, with this build as its baseline
    #[arg(long, value_name = "PATH")]
    with_binary: Option<PathBuf>,
    /// The most time for each test and each variant after the first [default: 19]
    #[arg(long, value_name = "SECONDS", value_parser = lists::seconds)]
    budget: Option<Nanos>,
    /// Exactly this many rounds, each in new processes
    #[arg(short, long, value_name = "N", conflicts_with = "budget", value_parser = clap::value_parser!(u32).range(..=1000))]
    repetitions: Option<u32>,
    /// Add KL divergence, top-token agreement and perplexity on a text [default: a short one of ours]
    #[arg(long, value_name = "FILE")]
    quality: Option<Option<PathBuf>>,
    /// The tokens of a chunk of that text [default: 512]
    #[arg(short = 'c', long, value_name = "N", requires = "quality")]
    ctx_size: Option<u32>,
    /// The most chunks to score [default: all]
    #[arg(long, value_name = "N", requires = "quality")]
    chunks: Option<usize>,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    tests: Tests,
    #[command(flatten, next_help_heading = "Running")]
    measuring: Measuring,
}

impl Compare {
    /// `same` must not cover what the gate refuses.
    fn margin(&self) -> f64 {
        self.fail_if_slower
            .filter(|&share| share > 0.0)
            .map_or(self.margin, |it| it.min(self.margin))
    }

    fn quality(&self, path: &Option<PathBuf>) -> Result<QualityText> {
        let own = QualityText::default();
        let text = path.as_deref().map(files::read_text).transpose()?;
        Ok(QualityText {
            text: text.map_or(own.text, files::with_line_feeds),
            context: self.ctx_size.map_or(own.context, Tokens),
            chunks: self.chunks,
        })
    }

    fn render(&self, findings: &Findings) -> Result<String> {
        self.style.render(|| &findings.text, &findings.rows(self.fail_if_slower))
    }

    /// Says on stderr what `--fail-if-slower` has found, and returns whether it fails the command.
    fn report_gate(&self, findings: &Findings) -> bool {
        let Some(share) = self.fail_if_slower else { return false };
        if let Some(line) = findings.undecided(share) {
            say("warning", line);
        }
        let regressions = findings.regressions(share);
        regressions.iter().for_each(|line| say("error", line));
        !regressions.is_empty()
    }

    fn saved(&self, words: &[String]) -> Result<Outcome> {
        ensure!(self.files.len() > 1, "name two result files or more; models are named with -m");
        ensure!(
            spelling::uses_only(
                words,
                &["-o", "--output", "--margin", "--drift", "--fail-if-slower", "--results"]
            ),
            "result files are compared as they are, so only -o, --margin, --drift and --fail-if-slower apply"
        );
        let files =
            self.files.iter().map(|path| Document::read(path)).collect::<Result<Vec<_>, _>>()?;
        let drift = self.drift.unwrap_or(crate::stats::DEFAULT_DRIFT);
        let findings = report::saved::compare(&files[0], &files[1..], self.margin(), drift)?;
        let lacks_rate = findings.all.iter().any(|finding| finding.ratio.is_none());
        output::print(&self.render(&findings)?)?;
        // The table of saved results already has the notes below it.
        if self.style.is_json() {
            findings.notes.iter().for_each(|note| say("note", note));
        }
        Ok(Outcome::failed_if(self.report_gate(&findings) || lacks_rate))
    }

    pub fn run(self, words: &[String]) -> Result<Outcome> {
        if !self.files.is_empty() {
            return self.saved(words);
        }
        let defaults = CompareStudy::new(self.tests.all()?);
        let study = CompareStudy {
            fill: self.tests.fill(),
            budget: self.budget.unwrap_or(defaults.budget),
            rounds: self.repetitions,
            margin: self.margin(),
            threshold: self.fail_if_slower.map(|share| 1.0 - share),
            other_program: self.with_binary.as_deref().map(std::path::absolute).transpose()?,
            baseline_program: self
                .baseline_binary
                .as_deref()
                .map(std::path::absolute)
                .transpose()?,
            quality: self.quality.as_ref().map(|path| self.quality(path)).transpose()?,
            ..defaults
        };
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let cases = self.measuring.cases_from(Preset::on_llama(), study.tests.len())?;
        let runner = self.measuring.runner()?;
        recorder.bar = Progress::Shown.bar("{elapsed} {pos} rounds", 0);
        let record = study.run_with(&cases, &runner, words, &mut recorder)?;

        let findings = report::compare::live(&record);
        let outcome = recorder.conclude(&record, &self.render(&findings)?, &runner);
        findings.notes.iter().for_each(|note| say("note", note));
        let has_regression = self.report_gate(&findings);
        Ok(match outcome? {
            Outcome::Fine => Outcome::failed_if(has_regression),
            other => other,
        })
    }
}
