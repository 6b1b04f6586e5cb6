//! Runs the rounds of one test until each of its ratios is known well enough, or time runs out.

use super::paired::Rounds;
use crate::error::Result;
use crate::record::Rules;
use crate::scheduler::Scheduler;
use crate::stats::Ratio;
use crate::units::Nanos;

/// The budget does not end a test before this many rounds, since fewer give a very wide interval.
const LEAST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 1000;

/// A row, and the row of the same test that it is set against.
#[derive(Clone, Copy)]
pub struct Pair {
    pub row: usize,
    pub baseline: usize,
}

/// When the rounds stop.
pub struct Stopping<'a> {
    /// The time allowed for each pair.
    pub budget: Nanos,
    /// Runs exactly so many rounds, whatever the ratios are.
    pub rounds: Option<u32>,
    /// Whether rows stay in the rounds after their pair is decided. Leaving saves time.
    pub keeps_all_rows: bool,
    /// Is given a pair's ratio so far, and the share of the budget that is spent.
    pub is_decided: &'a dyn Fn(Ratio, f64) -> bool,
}

impl Stopping<'_> {
    /// Returns `rules` with `last_round` set if the time ran out, because the interval of that round
    /// is computed differently.
    pub fn run_rounds(
        &self,
        scheduler: &mut Scheduler,
        rounds: &mut Rounds,
        rows: &[usize],
        mut undecided: Vec<Pair>,
        mut rules: Rules,
    ) -> Result<Rules> {
        let start = scheduler.now();
        let budget_seconds = self.budget.seconds() * undecided.len() as f64;
        for round in 1..=MOST_ROUNDS {
            undecided.retain(|pair| {
                scheduler.is_pending(pair.row) && scheduler.is_pending(pair.baseline)
            });
            if undecided.is_empty() {
                break;
            }
            if !self.keeps_all_rows {
                let mut decided = rows.to_vec();
                decided
                    .retain(|&row| !undecided.iter().any(|it| it.row == row || it.baseline == row));
                scheduler.finish(&decided)?;
            }
            rounds.run_one(scheduler)?;

            // The next round is counted in, so that it is not begun if it would overrun the budget.
            let seconds_per_round = (scheduler.now() - start).seconds() / round as f64;
            let budget_used = seconds_per_round * (round + 1) as f64 / budget_seconds;
            let is_out_of_time =
                (budget_used >= 1.0 && round >= LEAST_ROUNDS) || round == MOST_ROUNDS;
            rules.last_round = is_out_of_time.then_some(round);
            match self.rounds {
                Some(wanted) if round < wanted as usize => {}
                Some(_) => break,
                None if is_out_of_time => break,
                None => undecided.retain(|pair| {
                    let ratio = rules.ratio(scheduler.row(pair.row), scheduler.row(pair.baseline));
                    !ratio.is_some_and(|ratio| (self.is_decided)(ratio, budget_used))
                }),
            }
        }
        Ok(rules)
    }
}
