//! Copies what the profiler needs to know about a node out of ggml's compute graph.
//!
//! In a ggml tensor, `ne[axis]` is the number of elements along an axis, and `nb[axis]` is the
//! stride along it in bytes. Axis 0 runs along a row.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;

use super::api::{Graph, api};
use super::c_strings::from_c_string;
use super::tensor::{TensorInfo, TensorType};
use super::{backend, sys};

/// Maps the address of a node's tensor to the node's index in the list of nodes.
pub type NodeIndices = HashMap<*const sys::ggml_tensor, usize>;

/// A source or the result of a node.
#[derive(Clone, Debug)]
pub struct Operand {
    /// A view has its own shape, but the name of the tensor that it is a view of.
    pub tensor: TensorInfo,
    /// Whether no node computes the data, as with weights, a cache or an input.
    pub is_leaf: bool,
    /// The index of the earlier node whose result is exactly this tensor.
    pub producer: Option<usize>,
}

/// One operation of a compute graph.
#[derive(Clone, Debug)]
pub struct Node {
    /// ggml's name for the operation, such as `MUL_MAT`.
    pub op: String,
    /// This is false for a view, and for a node in an unused branch. Neither runs a kernel.
    pub is_computed: bool,
    pub starts_graph: bool,
    /// Whether only other nodes can read the result: it is neither a view nor an output of the
    /// graph. ggml fuses only such a node with the next.
    pub is_private: bool,
    pub device: String,
    pub result: Operand,
    pub sources: Vec<Option<Operand>>,
    /// For flash attention, how much the mask lets through, as `(pairs, cells)`. A cell is one
    /// token's place in the KV cache. `pairs` counts each token with each cell that it attends to.
    /// `cells` counts the cells that any token attends to.
    pub attended: Option<(u64, u64)>,
    /// For a matmul with experts, the number of different experts that the tokens chose.
    pub experts: Option<u64>,
}

fn functions() -> &'static Graph {
    api().graph.as_ref().expect("only a build with these functions gets hooks")
}

/// A tensor in an allocated graph. Each of its pointers is null or valid.
#[derive(Clone, Copy)]
pub struct GraphTensor<'a> {
    raw: &'a sys::ggml_tensor,
}

impl<'a> GraphTensor<'a> {
    /// # Safety
    /// The tensor belongs to an allocated graph.
    pub unsafe fn new(raw: &'a sys::ggml_tensor) -> Self {
        Self { raw }
    }

    pub fn address(self) -> *const sys::ggml_tensor {
        self.raw
    }

    fn source(self, index: usize) -> Option<Self> {
        // SAFETY: in an allocated graph, the pointer is null or valid.
        let raw = unsafe { self.raw.src[index].as_ref() }?;
        Some(Self { raw })
    }

    /// The tensor that holds the data: the one that this is a view of, or else this one.
    fn owner(self) -> Self {
        // SAFETY: in an allocated graph, the pointer is null or valid.
        match unsafe { self.raw.view_src.as_ref() } {
            Some(raw) => Self { raw },
            None => self,
        }
    }

    fn has_flag(self, flag: sys::ggml_tensor_flag) -> bool {
        (self.raw.flags & flag as i32) != 0
    }

    /// Operations are told apart by name, because their numbers differ between versions of ggml.
    fn op(self) -> &'static [u8] {
        // SAFETY: ggml returns a static string.
        unsafe { CStr::from_ptr((functions().ggml_op_name)(self.raw.op)) }.to_bytes()
    }

    pub fn is_computed(self) -> bool {
        let needs_no_kernel =
            matches!(self.op(), b"NONE" | b"RESHAPE" | b"TRANSPOSE" | b"VIEW" | b"PERMUTE");
        let marks_computed_nodes = functions().ggml_build_forward_select.is_some();
        !needs_no_kernel && (!marks_computed_nodes || self.has_flag(sys::GGML_TENSOR_FLAG_COMPUTE))
    }

    pub fn is_expert_matmul(self) -> bool {
        self.op() == b"MUL_MAT_ID"
    }

    /// Describes the node before it runs. `Node::experts` can be filled in only afterwards.
    pub fn describe(self, starts_graph: bool, earlier_nodes: &NodeIndices) -> Node {
        let mut sources = Vec::new();
        for index in 0..self.raw.src.len() {
            sources.push(self.source(index).map(|source| source.operand(earlier_nodes)));
        }
        let is_view = !self.raw.view_src.is_null();
        Node {
            // SAFETY: ggml returns a static string.
            op: unsafe { from_c_string((functions().ggml_op_desc)(self.raw)) },
            is_computed: self.is_computed(),
            starts_graph,
            is_private: !is_view && !self.has_flag(sys::GGML_TENSOR_FLAG_OUTPUT),
            device: self.device(),
            result: self.operand(earlier_nodes),
            sources,
            attended: self.count_attended(),
            experts: None,
        }
    }

    fn operand(self, earlier_nodes: &NodeIndices) -> Operand {
        let owner = self.owner();
        // SAFETY: a tensor's name ends with NUL.
        let full_name = unsafe { from_c_string(owner.raw.name.as_ptr()) };
        // ggml calls a tensor's copy on another device DEVICE#NAME#NUMBER.
        let name = full_name.split('#').nth(1).unwrap_or(&full_name);
        Operand {
            tensor: TensorInfo {
                name: name.to_owned(),
                shape: self.raw.ne.iter().map(|&length| length as u64).collect(),
                kind: TensorType::numbered(self.raw.type_ as usize)
                    .expect("the bundled ggml knows the type of every tensor that is profiled"),
            },
            is_leaf: owner.op() == b"NONE",
            producer: earlier_nodes.get(&self.address()).copied(),
        }
    }

    /// The name of the device that holds the data. It is empty for a tensor without a buffer.
    fn device(self) -> String {
        let buffer = self.owner().raw.buffer;
        if buffer.is_null() {
            return String::new();
        }
        // SAFETY: in an allocated graph, a buffer that is not null is valid.
        backend::device_of(unsafe { (functions().ggml_backend_buffer_get_type)(buffer) })
    }

    /// Copies the tensor's data from its device. The copy keeps the tensor's strides.
    fn read_bytes(self) -> Vec<u8> {
        // SAFETY: exactly the tensor's own bytes are read, into a vector of that size.
        unsafe {
            let mut bytes = vec![0; (functions().ggml_nbytes)(self.raw)];
            (functions().ggml_backend_tensor_get)(
                self.raw,
                bytes.as_mut_ptr().cast(),
                0,
                bytes.len(),
            );
            bytes
        }
    }

    /// Computes `Node::attended` from the mask of a flash attention node.
    fn count_attended(self) -> Option<(u64, u64)> {
        if self.op() != b"FLASH_ATTN_EXT" {
            return None;
        }
        // The sources are the queries, the keys, the values and the mask.
        let queries = self.source(0)?;
        let mask = self.source(3)?;
        // Only a mask that is an input of the graph has its values before the graph runs.
        let is_input = mask.op() == b"NONE";
        if !is_input || mask.raw.type_ != sys::GGML_TYPE_F16 {
            return None;
        }

        // For each sequence, the mask has a row for each token, and a column for each cell.
        let tokens = queries.raw.ne[1] as usize;
        let row_length = mask.raw.ne[0] as usize;
        let row_stride = mask.raw.nb[1];
        let sequence_stride = mask.raw.nb[3].max(1);
        let masked_out = half::f16::NEG_INFINITY.to_ne_bytes();

        let mut pairs = 0;
        let mut cells = 0;
        for sequence in mask.read_bytes().chunks(sequence_stride) {
            let mut is_attended = vec![false; row_length];
            for row in sequence.chunks(row_stride).take(tokens) {
                for (cell, value) in row.chunks(masked_out.len()).take(row_length).enumerate() {
                    if value != masked_out {
                        is_attended[cell] = true;
                        pairs += 1;
                    }
                }
            }
            cells += is_attended.iter().filter(|&&is_attended| is_attended).count() as u64;
        }
        Some((pairs, cells))
    }

    /// Computes `Node::experts`, for a matmul with experts that has just run.
    pub fn count_chosen_experts(self) -> Option<u64> {
        // The third source has a row for each token, with the 32-bit ids of that token's experts.
        let ids = self.source(2)?;
        let experts_per_token = ids.raw.ne[0] as usize;
        let row_stride = ids.raw.nb[1].max(1);
        let bytes = ids.read_bytes();
        let mut chosen = HashSet::new();
        for row in bytes.chunks(row_stride) {
            chosen.extend(row.chunks(size_of::<i32>()).take(experts_per_token));
        }
        Some(chosen.len() as u64)
    }
}
