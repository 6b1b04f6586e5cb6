//! Times llama.cpp's kernels through its own callbacks.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use super::kernels::kernels;
use crate::engine::Observer;
use crate::error::{Error, Result};
use crate::native::graph::{GraphHooks, Watching};
use crate::record::{Kernel, Listing, Method};
use crate::units::Tokens;

pub struct GraphObserver(pub Rc<GraphHooks>);

impl Observer for GraphObserver {
    fn start_listing(&mut self) -> Result<()> {
        self.0.start(Watching::Nodes, 0);
        Ok(())
    }

    fn listing(&mut self, _: Range<Tokens>) -> Result<Listing> {
        let seen = self.0.stop();
        let computed = seen.nodes.iter().filter(|node| node.is_computed).count();
        // Fusion can be turned off from the environment.
        let listed = kernels(&seen.nodes, self.0.uses_ticks.get() && seen.ticks < computed);
        let bytes = listed
            .iter()
            .filter_map(|(kernel, _)| kernel.work)
            .map(|it| it.bytes)
            .reduce(std::ops::Add::add);
        if !self.0.uses_ticks.get() {
            let kernels = Kernel::with_gaps(listed.into_iter().map(|(kernel, _)| kernel));
            return Ok(Listing { method: Method::Synchronized, kernels, bytes });
        }
        if listed.len() != seen.ticks {
            let (listed, ticks) = (listed.len(), seen.ticks);
            return Err(Error::Check(format!("{listed} kernels are listed, and {ticks} ran")));
        }
        let all = listed.into_iter().flat_map(|(kernel, starts_graph)| {
            starts_graph.then(|| Kernel::outside(Kernel::BEFORE)).into_iter().chain([kernel])
        });
        let kernels = all.chain([Kernel::outside(Kernel::AFTER)]).collect();
        Ok(Listing { method: Method::Ticks, kernels, bytes })
    }

    fn start_timing(&mut self, expected: usize) -> Result<()> {
        self.0.start(
            if self.0.uses_ticks.get() { Watching::Ticks } else { Watching::EachNode },
            expected,
        );
        Ok(())
    }

    fn stand_aside(&mut self) {
        self.0.stop();
    }

    fn boundaries(&mut self) -> Result<Vec<Instant>> {
        Ok(self.0.stop().stamps)
    }
}
