//! The flags that say which tests to time: prompt lengths, generation lengths and depths.

use anyhow::Result;

use super::values::{self, Range, Single, expand};
use crate::record::{Fill, Test};
use crate::study::check_row_count;
use crate::units::Tokens;

#[derive(clap::Args)]
#[command(next_help_heading = "Tests")]
pub struct TestFlags {
    /// The prompt lengths for the prefill (pp) tests; 0 skips them
    #[arg(short = 'p', long, value_name = "N", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<Range<u32>>,
    /// The numbers of tokens to generate in the decode (tg) tests; 0 skips them
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<Range<u32>>,
    /// Time a prompt of PP tokens followed by TG generated tokens, as one test
    #[arg(long, value_name = "PP,TG", value_parser = values::prompt_and_generation)]
    pg: Vec<Test>,
    /// The depth: the number of tokens already in the KV cache when a test starts
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<Range<u32>>,
    /// How to fill the KV cache to the depth: computed (process a prompt that long), fast (process
    /// 64 tokens and repeat their cache entries), or auto (fast where that is known to give the
    /// same rates)
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = values::fill)]
    fill: Single<Option<Fill>>,
}

impl TestFlags {
    /// Lists every test at every depth, in llama-bench's order.
    pub fn all(&self) -> Result<Vec<Test>> {
        let mut at_depth_zero = Vec::new();
        at_depth_zero.extend(expand(&self.n_prompt).into_iter().map(Test::prefill));
        at_depth_zero.extend(expand(&self.n_gen).into_iter().map(Test::decode));
        at_depth_zero.extend(&self.pg);
        at_depth_zero.retain(|test| test.length() > Tokens::ZERO);
        let depths = expand(&self.n_depth);
        check_row_count(at_depth_zero.len().saturating_mul(depths.len()))?;

        let mut tests = Vec::new();
        for depth in depths {
            for test in &at_depth_zero {
                let test = test.at_depth(depth);
                test.validate()?;
                tests.push(test);
            }
        }
        Ok(tests)
    }

    /// The value of `--fill`, where `None` means `auto`.
    pub fn fill(&self) -> Option<Fill> {
        self.fill.0
    }
}
