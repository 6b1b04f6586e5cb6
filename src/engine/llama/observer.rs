//! Lists and times llama.cpp's kernels through the callbacks that llama.cpp offers.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use super::kernels::{GraphKernel, list_kernels};
use crate::engine::observer::Observer;
use crate::error::Result;
use crate::native::graph::{GraphHooks, Watching};
use crate::record::{Kernel, Listing, Method};
use crate::units::{Bytes, Tokens};

/// The CPU back end calls llama.cpp's abort callback after every kernel. Such a call is a "tick",
/// and reading the clock there disturbs nothing. Other back ends have no ticks, so with them each
/// node of the graph is run and waited for by itself.
pub struct GraphObserver {
    /// The callbacks that are installed in the engine's context.
    hooks: Rc<GraphHooks>,
}

impl GraphObserver {
    pub fn new(hooks: Rc<GraphHooks>, is_cpu_only: bool) -> Self {
        hooks.uses_ticks.set(is_cpu_only);
        Self { hooks }
    }

    fn uses_ticks(&self) -> bool {
        self.hooks.uses_ticks.get()
    }
}

impl Observer for GraphObserver {
    fn start_kernel_list(&mut self) -> Result<()> {
        self.hooks.start(Watching::Nodes, 0);
        Ok(())
    }

    fn finish_kernel_list(&mut self, _positions: Range<Tokens>) -> Result<Listing> {
        let mut recording = self.hooks.stop();
        // Older builds tick after every node, even after a view, for which they only wait.
        if self.uses_ticks() && recording.ticks == recording.nodes.len() {
            recording.nodes.iter_mut().for_each(|node| node.is_computed = true);
        }
        // The CPU back end fuses some pairs of nodes into one kernel, unless the environment
        // variable `GGML_CPU_DISABLE_FUSION` turns that off. The list must match what really ran,
        // so fusion is inferred from the counts: with it, there are fewer ticks than computed nodes.
        let computed_nodes = recording.nodes.iter().filter(|node| node.is_computed).count();
        let has_fusion = self.uses_ticks() && recording.ticks < computed_nodes;
        let mut listed = list_kernels(&recording.nodes, has_fusion);
        let bytes = bytes_read(&listed);

        // A build may fuse by rules that we do not know, or give some nodes to a BLAS library. Its
        // ticks then cannot be matched with kernels.
        if self.uses_ticks() && listed.len() != recording.ticks {
            self.hooks.uses_ticks.set(false);
            listed = list_kernels(&recording.nodes, false);
        }
        if !self.uses_ticks() {
            let kernels = Kernel::with_gaps(listed.into_iter().map(|entry| entry.kernel));
            return Ok(Listing { method: Method::Synchronized, kernels, bytes });
        }
        // The time before each graph and after the last one gets entries of its own.
        let mut kernels = Vec::new();
        for entry in listed {
            if entry.starts_graph {
                kernels.push(Kernel::outside(Kernel::BEFORE));
            }
            kernels.push(entry.kernel);
        }
        kernels.push(Kernel::outside(Kernel::AFTER));
        Ok(Listing { method: Method::Ticks, kernels, bytes })
    }

    fn start_timing(&mut self, kernel_count: usize) -> Result<()> {
        let watching = if self.uses_ticks() { Watching::Ticks } else { Watching::EachNode };
        self.hooks.start(watching, kernel_count);
        Ok(())
    }

    fn finish_timing(&mut self) -> Result<Vec<Instant>> {
        Ok(self.hooks.stop().stamps)
    }

    fn detach(&mut self) {
        self.hooks.stop();
    }
}

/// Returns the bytes of weights and caches that the kernels read, or `None` if the list is empty.
fn bytes_read(listed: &[GraphKernel]) -> Option<Bytes> {
    if listed.is_empty() {
        return None;
    }
    Some(listed.iter().filter_map(|entry| entry.kernel.work).map(|work| work.bytes).sum())
}
