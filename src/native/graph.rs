//! Watches llama.cpp compute: lists the nodes of a step's graphs, and reads the clock between them.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::ffi::c_void;
use std::time::Instant;

use super::tensor::{TensorInfo, TensorType};
use super::{backend, owned, sys};

/// A node's source or result. Its name is that of the tensor that it is a view of.
#[derive(Clone, Debug)]
pub struct Operand {
    pub tensor: TensorInfo,
    /// No node computes it: weights, a cache, or an input.
    pub is_leaf: bool,
    /// The node whose very result it is.
    pub producer: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: String,
    /// Views and unused branches are not.
    pub is_computed: bool,
    pub starts_graph: bool,
    /// Whether nothing but other nodes can see its result.
    pub is_private: bool,
    pub device: String,
    pub result: Operand,
    pub sources: Vec<Option<Operand>>,
    /// For flash attention: the pairs of a token and a cell that its mask lets through, and the cells.
    pub attended: Option<(u64, u64)>,
    /// For a product with experts: how many different ones were chosen.
    pub experts: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watching {
    #[default]
    Nothing,
    Nodes,
    /// The start of each graph, and the end of each CPU kernel.
    Ticks,
    /// The start and the end of each node, run and waited for by itself.
    EachNode,
}

#[derive(Default)]
pub struct Seen {
    watching: Watching,
    pub nodes: Vec<Node>,
    pub ticks: usize,
    pub stamps: Vec<Instant>,
    producers: HashMap<*const sys::ggml_tensor, usize>,
    /// Whether the next node belongs to the same graph as the last.
    is_in_graph: bool,
}

/// llama.cpp calls both hooks on the thread that decodes.
#[derive(Default)]
pub struct Tap {
    seen: RefCell<Seen>,
    /// While it lives.
    pub(super) context: Cell<Option<*mut sys::llama_context>>,
    /// Set where all runs on the CPU, which alone ticks after each kernel.
    pub hears_ticks: Cell<bool>,
}

impl Tap {
    /// `stamps` is the room to keep for them, so that no timed step allocates.
    pub fn start(&self, watching: Watching, stamps: usize) {
        self.seen.replace(Seen { watching, stamps: Vec::with_capacity(stamps), ..Seen::default() });
        self.hook(true);
    }

    /// Takes the hooks out. llama.cpp puts `on_node` back whenever it builds a graph anew.
    pub fn stop(&self) -> Seen {
        self.hook(false);
        self.seen.take()
    }

    fn hook(&self, is_on: bool) {
        unsafe extern "C" {
            fn dyno_set_eval_callback(
                context: *const sys::llama_context,
                callback: sys::ggml_backend_sched_eval_callback,
                user: *mut c_void,
            );
        }
        let (Some(context), this) =
            (self.context.get(), std::ptr::from_ref(self).cast_mut().cast())
        else {
            return;
        };
        // SAFETY: the context is alive, and keeps this tap alive.
        unsafe {
            dyno_set_eval_callback(context, is_on.then_some(on_node), this);
            sys::llama_set_abort_callback(
                context,
                (is_on && self.hears_ticks.get()).then_some(on_tick),
                this,
            );
        }
    }
}

/// # Safety
/// `tap` is a live `Tap`.
unsafe extern "C" fn on_tick(tap: *mut c_void) -> bool {
    // SAFETY: the caller's promise.
    let mut seen = unsafe { &*tap.cast::<Tap>() }.seen.borrow_mut();
    if seen.watching == Watching::Ticks {
        seen.stamps.push(Instant::now());
    }
    seen.ticks += 1;
    seen.is_in_graph = false;
    false
}

/// Before a node is run, answers whether to hear of it again afterwards.
///
/// # Safety
/// `tap` is a live `Tap`, and `tensor` a node of an allocated graph.
pub(super) unsafe extern "C" fn on_node(
    tensor: *mut sys::ggml_tensor,
    is_before: bool,
    tap: *mut c_void,
) -> bool {
    // SAFETY: the caller's promise.
    let (mut seen, tensor) = unsafe { ((*tap.cast::<Tap>()).seen.borrow_mut(), Tensor(&*tensor)) };
    let starts_graph = !std::mem::replace(&mut seen.is_in_graph, true);
    let wants_result = match seen.watching {
        Watching::Nothing => false,
        Watching::Ticks => {
            seen.stamps.extend(starts_graph.then(Instant::now));
            false
        }
        Watching::EachNode => {
            seen.stamps.extend(tensor.is_computed().then(Instant::now));
            tensor.is_computed()
        }
        Watching::Nodes if is_before => {
            let node = tensor.describe(starts_graph, &seen.producers);
            let index = seen.nodes.len();
            seen.producers.insert(tensor.0, index);
            seen.nodes.push(node);
            tensor.is_computed() && tensor.0.op == sys::GGML_OP_MUL_MAT_ID
        }
        // The router has run only now.
        Watching::Nodes => {
            seen.nodes.last_mut().into_iter().for_each(|node| node.experts = tensor.experts());
            true
        }
    };
    // Afterwards, false would skip the rest of the graph.
    wants_result || !is_before
}

/// Of an allocated graph, so that all its pointers are null or valid.
#[derive(Clone, Copy)]
struct Tensor<'a>(&'a sys::ggml_tensor);

impl Tensor<'_> {
    fn source(self, index: usize) -> Option<Self> {
        // SAFETY: see the type.
        unsafe { self.0.src[index].as_ref() }.map(Self)
    }

    fn root(self) -> Self {
        // SAFETY: see the type.
        unsafe { self.0.view_src.as_ref() }.map_or(self, Self)
    }

    fn has_flag(self, flag: sys::ggml_tensor_flag) -> bool {
        self.0.flags & flag as i32 != 0
    }

    fn is_computed(self) -> bool {
        use sys::{
            GGML_OP_NONE, GGML_OP_PERMUTE, GGML_OP_RESHAPE, GGML_OP_TRANSPOSE, GGML_OP_VIEW,
        };
        let views =
            [GGML_OP_NONE, GGML_OP_RESHAPE, GGML_OP_TRANSPOSE, GGML_OP_VIEW, GGML_OP_PERMUTE];
        !views.contains(&self.0.op) && self.has_flag(sys::GGML_TENSOR_FLAG_COMPUTE)
    }

    fn operand(self, producers: &HashMap<*const sys::ggml_tensor, usize>) -> Operand {
        // SAFETY: a name ends with NUL.
        let name = unsafe { owned(self.root().0.name.as_ptr()) };
        let tensor = TensorInfo {
            // A copy on another device is called DEVICE#NAME#NUMBER.
            name: name.split('#').nth(1).unwrap_or(&name).to_owned(),
            shape: self.0.ne.iter().map(|&length| length as u64).collect(),
            kind: TensorType::from_raw(self.0.type_),
        };
        let producer = producers.get(&std::ptr::from_ref(self.0)).copied();
        Operand { tensor, is_leaf: self.root().0.op == sys::GGML_OP_NONE, producer }
    }

    fn describe(
        self,
        starts_graph: bool,
        producers: &HashMap<*const sys::ggml_tensor, usize>,
    ) -> Node {
        let buffer = self.root().0.buffer;
        // SAFETY: it returns a static string, and the buffer is checked.
        let (op, buffer_type) = unsafe {
            let buffer_type =
                (!buffer.is_null()).then(|| sys::ggml_backend_buffer_get_type(buffer));
            (owned(sys::ggml_op_desc(self.0)), buffer_type)
        };
        let sources =
            (0..self.0.src.len()).map(|index| Some(self.source(index)?.operand(producers)));
        Node {
            op,
            is_computed: self.is_computed(),
            starts_graph,
            is_private: self.0.view_src.is_null() && !self.has_flag(sys::GGML_TENSOR_FLAG_OUTPUT),
            device: buffer_type.map(backend::device_of).unwrap_or_default(),
            result: self.operand(producers),
            sources: sources.collect(),
            attended: self.attended(),
            experts: None,
        }
    }

    /// Its bytes from its first element to its last, from whatever device.
    fn bytes(self) -> Vec<u8> {
        // SAFETY: the range is the tensor's own.
        unsafe {
            let mut bytes = vec![0; sys::ggml_nbytes(self.0)];
            sys::ggml_backend_tensor_get(self.0, bytes.as_mut_ptr().cast(), 0, bytes.len());
            bytes
        }
    }

    /// The mask is an input, and so is set before the graph runs.
    fn attended(self) -> Option<(u64, u64)> {
        let mask = self.source(3).filter(|_| self.0.op == sys::GGML_OP_FLASH_ATTN_EXT)?;
        let is_readable = mask.0.op == sys::GGML_OP_NONE && mask.0.type_ == sys::GGML_TYPE_F16;
        let (bytes, tokens) =
            (is_readable.then(|| mask.bytes())?, self.source(0)?.0.ne[1] as usize);
        let (hidden, length) = (half::f16::NEG_INFINITY.to_ne_bytes(), mask.0.ne[0] as usize);
        let (mut pairs, mut cells) = (0, 0);
        for stream in bytes.chunks(mask.0.nb[3].max(1)) {
            let mut is_read = vec![false; length];
            for row in stream.chunks(mask.0.nb[1]).take(tokens) {
                for (is_read, _) in
                    is_read.iter_mut().zip(row.chunks(2)).filter(|it| it.1 != hidden)
                {
                    (*is_read, pairs) = (true, pairs + 1);
                }
            }
            cells += is_read.iter().filter(|&&is_read| is_read).count() as u64;
        }
        Some((pairs, cells))
    }

    fn experts(self) -> Option<u64> {
        let ids = self.source(2)?;
        let (bytes, used) = (ids.bytes(), ids.0.ne[0] as usize);
        let chosen = bytes.chunks(ids.0.nb[1].max(1)).flat_map(|token| token.chunks(4).take(used));
        Some(chosen.collect::<HashSet<_>>().len() as u64)
    }
}
