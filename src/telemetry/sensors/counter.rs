//! Turns a running total, such as a process's CPU time, into what each interval added to it.

#[derive(Default)]
pub struct Counter {
    last_total: Option<u64>,
}

impl Counter {
    /// Takes the new total, and returns its increase since the last call. Returns `None` if either
    /// total could not be read, or if the total fell because it was reset.
    pub fn advance(&mut self, total: Option<u64>) -> Option<u64> {
        let last_total = std::mem::replace(&mut self.last_total, total);
        total?.checked_sub(last_total?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_with_an_unread_end_adds_nothing_to_its_neighbours() {
        let mut counter = Counter::default();
        let totals = [Some(10), Some(12), None, Some(50), Some(53), Some(1)];
        let added = totals.map(|total| counter.advance(total));
        assert_eq!(added, [None, Some(2), None, None, Some(3), None]);
    }
}
