//! `llm-dyno compare`, which tells whether one variant is faster than another, either by measuring
//! them or from saved results.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::measuring::{Defaults, MeasuringFlags};
use super::outcome::Outcome;
use super::output::{self, OutputFlag, say, say_each};
use super::recorder::Recorder;
use super::test_flags::TestFlags;
use super::{spelling, values};
use crate::files;
use crate::formats::Document;
use crate::progress::Progress;
use crate::report;
use crate::report::compare::Findings;
use crate::study::{CompareStudy, QualityText};
use crate::units::{Nanos, Tokens};

/// Find out whether one model, setting or build is faster than another, by timing them in turns
#[derive(clap::Args)]
#[command(
    after_help = "Each combination of the listed values is a variant. The first value of each flag gives the baseline. With several builds, each is compared with the first build.

Examples:
  llm-dyno compare -m model.gguf -t 8,16
  llm-dyno compare -m f16.gguf,q8.gguf,q4.gguf --quality wiki.txt
  llm-dyno compare -m model.gguf --llama-cpp ~/llama.cpp@master,~/llama.cpp@my-pr
  llm-dyno compare -m model.gguf --baseline-binary ./llm-dyno-old --fail-if-slower 3%
  llm-dyno compare before.json after.json"
)]
pub struct Compare {
    /// Compare these saved results instead of measuring. The first is the baseline. Any file that
    /// `show` reads will do
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Report two rates as the same if they are known to differ by less than this
    #[arg(long, value_name = "PERCENT", default_value = "2%", value_parser = values::percentage)]
    margin: f64,
    /// For saved results: by how much the machine's own speed may have changed between the runs
    /// [default: 30%]
    #[arg(long, value_name = "PERCENT", requires = "files", value_parser = values::percentage)]
    drift: Option<f64>,
    /// Exit with 1 if a rate is known to be lower than the baseline's by more than this
    #[arg(long, value_name = "PERCENT", value_parser = values::percentage)]
    fail_if_slower: Option<f64>,
    /// Also run each variant in this older build of llm-dyno, as the baseline for the current build
    #[arg(long, value_name = "PATH", conflicts_with = "with_binary")]
    baseline_binary: Option<PathBuf>,
    /// Also run each variant in this newer build of llm-dyno, with the current build as the
    /// baseline
    #[arg(long, value_name = "PATH")]
    with_binary: Option<PathBuf>,
    /// The time limit for comparing one variant with the baseline on one test [default: 19]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    budget: Option<Nanos>,
    /// Run exactly this many rounds. A round loads every variant afresh and times them in turns
    /// [default: until the result is clear, or --budget is spent]
    #[arg(short, long, value_name = "N", conflicts_with = "budget", value_parser = clap::value_parser!(u32).range(..=1000))]
    repetitions: Option<u32>,
    /// Also measure KL divergence, top-token agreement and perplexity on this text file [default: a
    /// short built-in text]
    #[arg(long, value_name = "FILE")]
    quality: Option<Option<PathBuf>>,
    /// For --quality: split the text into chunks of this many tokens [default: 512]
    #[arg(short = 'c', long, value_name = "N", requires = "quality")]
    ctx_size: Option<u32>,
    /// For --quality: score at most this many chunks [default: all]
    #[arg(long, value_name = "N", requires = "quality")]
    chunks: Option<usize>,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    tests: TestFlags,
    #[command(flatten, next_help_heading = "Running")]
    measuring: MeasuringFlags,
}

impl Compare {
    /// The margin within which rates count as the same. It is never wider than `--fail-if-slower`,
    /// or a variant could be called `same` and still fail the command.
    fn margin(&self) -> f64 {
        match self.fail_if_slower {
            Some(limit) if limit > 0.0 => limit.min(self.margin),
            _ => self.margin,
        }
    }

    /// The text that `--quality` scores, or `None` without that flag.
    fn quality_text(&self) -> Result<Option<QualityText>> {
        let Some(path) = &self.quality else { return Ok(None) };
        let built_in = QualityText::default();
        let text = match path {
            Some(path) => files::with_line_feeds(files::read_text(path)?),
            None => built_in.text,
        };
        let context = self.ctx_size.map_or(built_in.context, Tokens);
        Ok(Some(QualityText { text, context, chunks: self.chunks }))
    }

    fn render(&self, findings: &Findings) -> Result<String> {
        self.output.render(|| &findings.text, &findings.rows(self.fail_if_slower))
    }

    /// Says on stderr what `--fail-if-slower` has found, and returns whether it fails the command.
    fn report_regressions(&self, findings: &Findings) -> bool {
        let Some(limit) = self.fail_if_slower else { return false };
        if let Some(line) = findings.undecided(limit) {
            say("warning", line);
        }
        let regressions = findings.regressions(limit);
        say_each("error", &regressions);
        !regressions.is_empty()
    }

    fn compare_files(&self, arguments: &[String]) -> Result<Outcome> {
        ensure!(self.files.len() > 1, "name two result files or more; models are named with -m");
        let flags_that_apply =
            ["-o", "--output", "--margin", "--drift", "--fail-if-slower", "--results"];
        ensure!(
            spelling::uses_only(arguments, &flags_that_apply),
            "result files are compared as they are, so only -o, --margin, --drift and --fail-if-slower apply"
        );
        let files =
            self.files.iter().map(|path| Document::read(path)).collect::<Result<Vec<_>, _>>()?;
        let drift = self.drift.unwrap_or(crate::stats::DEFAULT_DRIFT);
        let findings = report::saved::compare(&files[0], &files[1..], self.margin(), drift)?;
        let lacks_rate = findings.all.iter().any(|finding| finding.ratio.is_none());
        output::print(&self.render(&findings)?)?;
        // The table of saved results already has the notes below it.
        if self.output.is_json() {
            say_each("note", &findings.notes);
        }
        Ok(Outcome::failed_if(self.report_regressions(&findings) || lacks_rate))
    }

    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        if self.files.is_empty() { self.measure(arguments) } else { self.compare_files(arguments) }
    }

    fn study(&self) -> Result<CompareStudy> {
        let absolute = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        let defaults = CompareStudy::new(self.tests.all()?);
        Ok(CompareStudy {
            fill: self.tests.fill(),
            budget: self.budget.unwrap_or(defaults.budget),
            rounds: self.repetitions,
            margin: self.margin(),
            // A limit of 3% means a threshold of 0.97 for the ratio of the rates.
            threshold: self.fail_if_slower.map(|limit| 1.0 - limit),
            other_program: absolute(&self.with_binary)?,
            baseline_program: absolute(&self.baseline_binary)?,
            quality: self.quality_text()?,
            ..defaults
        })
    }

    fn measure(&self, arguments: &[String]) -> Result<Outcome> {
        let study = self.study()?;
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let cases = self.measuring.cases_from(Defaults::on_llama(), study.tests.len())?;
        let runner = self.measuring.runner()?;
        recorder.bar = Progress::Shown.bar("{elapsed} {pos} rounds", 0);
        let record = study.run_with(&cases, &runner, arguments, &mut recorder)?;

        let findings = report::compare::live(&record);
        let outcome = recorder.conclude(&record, &self.render(&findings)?, &runner);
        say_each("note", &findings.notes);
        let has_regression = self.report_regressions(&findings);
        Ok(match outcome? {
            Outcome::Fine => Outcome::failed_if(has_regression),
            other => other,
        })
    }
}
