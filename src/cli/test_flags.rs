//! The flags that say what work to time.

use anyhow::Result;

use super::lists::{self, One, Range, values};
use crate::record::{Fill, Test};
use crate::study::check_row_count;

#[derive(clap::Args)]
#[command(next_help_heading = "Tests")]
pub struct Tests {
    /// Prompt lengths; 0 skips prefill
    #[arg(short = 'p', long, value_name = "N", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<Range<u32>>,
    /// Tokens to generate; 0 skips decode
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<Range<u32>>,
    /// A prompt and then a generation, as one test
    #[arg(long, value_name = "PP,TG", value_parser = lists::prompt_and_generation)]
    pg: Vec<Test>,
    /// Tokens already in the cache
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<Range<u32>>,
    /// How to reach a depth: auto, computed or fast
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = lists::fill)]
    fill: One<Option<Fill>>,
}

impl Tests {
    pub fn all(&self) -> Result<Vec<Test>> {
        let prompts = values(&self.n_prompt).into_iter().map(Test::prefill);
        let shapes = prompts
            .chain(values(&self.n_gen).into_iter().map(Test::decode))
            .chain(self.pg.iter().copied());
        let (shapes, depths) =
            (Vec::from_iter(shapes.filter(|test| test.length().0 > 0)), values(&self.n_depth));
        check_row_count(shapes.len().saturating_mul(depths.len()))?;
        let tests: Vec<_> = depths
            .iter()
            .flat_map(|&depth| shapes.iter().map(move |test| test.at_depth(depth)))
            .collect();
        tests.iter().try_for_each(Test::validate)?;
        Ok(tests)
    }

    pub fn fill(&self) -> Option<Fill> {
        self.fill.0
    }
}
