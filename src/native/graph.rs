//! Callbacks that watch llama.cpp compute, for `profile`. They list the nodes of a step's graphs,
//! or read the clock between the nodes.
//!
//! Two of llama.cpp's callbacks are used. The eval callback (`on_node`) works on every device. The
//! abort callback (`on_tick`) is meant for cancelling, but the CPU back end calls it after each
//! kernel, which times kernels without interrupting the graph. Such a call is a "tick".

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::time::Instant;

use super::api::api;
use super::node::{GraphTensor, NodeIndices};
pub use super::node::{Node, Operand};
use super::sys;

/// What the hooks record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watching {
    #[default]
    Nothing,
    /// They describe each node.
    Nodes,
    /// They read the clock at the start of each graph, and at the end of each CPU kernel.
    Ticks,
    /// They read the clock before and after each node. llama.cpp then runs one node at a time, and
    /// waits for the device after each.
    EachNode,
}

/// What the hooks recorded between `start` and `stop`.
#[derive(Default)]
pub struct Recording {
    watching: Watching,
    pub nodes: Vec<Node>,
    /// The number of kernels that the CPU back end finished.
    pub ticks: usize,
    /// The clock's readings, in order.
    pub stamps: Vec<Instant>,
    node_indices: NodeIndices,
    /// llama.cpp announces all nodes of a CPU graph to `on_node`, and then runs them. So a node that
    /// is announced after a tick starts a new graph. This is true from that node to the next tick.
    is_in_graph: bool,
}

/// The state behind both callbacks. It needs no lock, since llama.cpp calls them on the thread that
/// called `llama_decode`.
#[derive(Default)]
pub struct GraphHooks {
    recording: RefCell<Recording>,
    /// The context that is watched. That context resets this to `None` when it is dropped.
    pub(super) context: Cell<Option<*mut sys::llama_context>>,
    /// Set this if the whole model runs on the CPU. Other back ends give no ticks.
    pub uses_ticks: Cell<bool>,
}

impl GraphHooks {
    /// Room for `expected_stamps` readings of the clock is reserved now, so that no timed step
    /// allocates.
    pub fn start(&self, watching: Watching, expected_stamps: usize) {
        let stamps = Vec::with_capacity(expected_stamps);
        self.recording.replace(Recording { watching, stamps, ..Recording::default() });
        let on_tick: sys::ggml_abort_callback =
            if self.uses_ticks.get() { Some(on_tick) } else { None };
        self.set_callbacks(Some(on_node), on_tick);
    }

    /// Removes the callbacks. llama.cpp installs `on_node` again whenever it rebuilds a graph, but
    /// `on_node` then records nothing.
    pub fn stop(&self) -> Recording {
        self.set_callbacks(None, None);
        self.recording.take()
    }

    fn set_callbacks(
        &self,
        eval_callback: sys::ggml_backend_sched_eval_callback,
        abort_callback: sys::ggml_abort_callback,
    ) {
        let Some(context) = self.context.get() else { return };
        let user_data = std::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the context is alive, and keeps these hooks alive.
        unsafe {
            // llama.h can set the eval callback only when the context is created, and even one that
            // does nothing changes how a GPU runs a graph. So it is set on the scheduler, if possible.
            if let (Some(graph), Some(scheduler_of)) = (&api().graph, api().scheduler_of) {
                let scheduler = scheduler_of(context);
                (graph.ggml_backend_sched_set_eval_callback)(scheduler, eval_callback, user_data);
            }
            (api().llama_set_abort_callback)(context, abort_callback, user_data);
        }
    }
}

/// The abort callback. It always returns false, which means "do not abort".
///
/// # Safety
/// `hooks` points to a live `GraphHooks`.
unsafe extern "C" fn on_tick(hooks: *mut c_void) -> bool {
    // SAFETY: the caller guarantees that the pointer is valid.
    let hooks = unsafe { &*hooks.cast::<GraphHooks>() };
    let mut recording = hooks.recording.borrow_mut();
    if recording.watching == Watching::Ticks {
        recording.stamps.push(Instant::now());
    }
    recording.ticks += 1;
    recording.is_in_graph = false;
    false
}

/// The eval callback. Before a node runs, the result says whether to be called again once it has
/// run. In that second call, the result says whether to go on with the graph.
///
/// # Safety
/// `hooks` points to a live `GraphHooks`, and `tensor` to a node of an allocated graph.
pub(super) unsafe extern "C" fn on_node(
    tensor: *mut sys::ggml_tensor,
    is_before: bool,
    hooks: *mut c_void,
) -> bool {
    // SAFETY: the caller guarantees that the pointer is valid.
    let hooks = unsafe { &*hooks.cast::<GraphHooks>() };
    // SAFETY: the caller guarantees that the graph is allocated.
    let tensor = unsafe { GraphTensor::new(&*tensor) };
    let mut recording = hooks.recording.borrow_mut();
    let starts_graph = !recording.is_in_graph;
    recording.is_in_graph = true;
    if is_before {
        recording.before_node(tensor, starts_graph)
    } else {
        recording.after_node(tensor);
        true
    }
}

impl Recording {
    /// Returns whether `after_node` is to be called for this node.
    fn before_node(&mut self, tensor: GraphTensor, starts_graph: bool) -> bool {
        match self.watching {
            Watching::Nothing => false,
            Watching::Ticks => {
                if starts_graph {
                    self.stamps.push(Instant::now());
                }
                false
            }
            Watching::EachNode => {
                if tensor.is_computed() {
                    self.stamps.push(Instant::now());
                }
                tensor.is_computed()
            }
            Watching::Nodes => {
                let node = tensor.describe(starts_graph, &self.node_indices);
                self.node_indices.insert(tensor.address(), self.nodes.len());
                self.nodes.push(node);
                // The experts are not known yet, because the router that picks them has not run.
                tensor.is_computed() && tensor.is_expert_matmul()
            }
        }
    }

    fn after_node(&mut self, tensor: GraphTensor) {
        match self.watching {
            Watching::Nothing | Watching::Ticks => {}
            Watching::EachNode => self.stamps.push(Instant::now()),
            Watching::Nodes => {
                if let Some(node) = self.nodes.last_mut() {
                    node.experts = tensor.count_chosen_experts();
                }
            }
        }
    }
}
