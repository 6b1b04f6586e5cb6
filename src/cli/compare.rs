use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::measuring::{Measuring, Preset, conclude};
use super::output::{Style, say};
use super::test_flags::Tests;
use super::{Outcome, lists, spelling};
use crate::files;
use crate::formats::Document;
use crate::progress::Progress;
use crate::record::RecordFile;
use crate::report;
use crate::report::compare::Findings;
use crate::study::{CompareStudy, QualityText};
use crate::units::{Nanos, Tokens};

/// Is B faster than A? Variants take turns until that is known
#[derive(clap::Args)]
#[command(after_help = "The first value of each flag is the baseline. Examples:
  llm-dyno compare -m model.gguf -t 8,16
  llm-dyno compare -m f16.gguf,q8.gguf,q4.gguf --quality wiki.txt
  llm-dyno compare -m model.gguf --with-binary ./llm-dyno-new --fail-if-slower 3%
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
    /// Another build of llm-dyno, which runs each variant too and is set against this one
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

    /// Prints, and says whether the gate is shut.
    fn show(&self, findings: &Findings) -> Result<bool> {
        self.style.print(|| &findings.text, &findings.rows(self.fail_if_slower))?;
        let unprinted =
            findings.notes.iter().filter(|_| self.files.is_empty() || self.style.is_json());
        unprinted.for_each(|note| say("note", note));
        let Some(share) = self.fail_if_slower else { return Ok(false) };
        if let Some(line) = findings.undecided(share) {
            say("warning", line);
        }
        let regressions = findings.regressions(share);
        regressions.iter().for_each(|line| say("error", line));
        Ok(!regressions.is_empty())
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
        Ok(Outcome::failed_if(self.show(&findings)? || lacks_rate))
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
            quality: self.quality.as_ref().map(|path| self.quality(path)).transpose()?,
            ..defaults
        };
        let file = RecordFile::create(&self.measuring.results)?;
        let cases = self.measuring.cases_from(Preset::on_llama(), study.tests.len())?;
        let runner = self.measuring.runner()?;
        let bar = Progress::Shown.bar("{elapsed} {pos} rounds", 0);
        let record = study.run(&cases, &runner, words, &mut |_| bar.inc(1))?;
        drop(bar);
        let is_shut = self.show(&report::compare::live(&record))?;
        let outcome = conclude(&record, file, &runner)?;
        Ok(if is_shut { Outcome::Failed } else { outcome })
    }
}
