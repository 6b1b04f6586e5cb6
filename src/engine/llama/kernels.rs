//! Turns the nodes of llama.cpp's compute graphs into a kernel list, in which each kernel has a layer
//! and a role, such as attention or feed-forward.

use std::collections::HashSet;

use super::kernel_work::work_of;
use super::stored_tensor::StoredTensor;
use crate::native::graph::Node;
use crate::native::tensor::TensorType;
use crate::record::{Kernel, Role};

pub struct GraphKernel {
    pub kernel: Kernel,
    /// Whether this is the first kernel of a graph. A step runs one graph for each micro-batch.
    pub starts_graph: bool,
    /// The role that follows from the kernel's own weights or cache, if it uses any.
    own_role: Option<Role>,
}

/// Returns the kernels that `nodes` run as, in order. `has_fusion` says whether the back end runs an
/// RMS norm and the multiplication after it as a single kernel.
pub fn list_kernels(nodes: &[Node], has_fusion: bool) -> Vec<GraphKernel> {
    let reader_counts = count_readers(nodes);
    let mut kernels = Vec::new();
    // A graph can start with nodes that compute nothing, such as views. Its first kernel comes later.
    let mut starts_graph = false;
    let mut index = 0;
    while let Some(node) = nodes.get(index) {
        starts_graph |= node.starts_graph;
        if node.is_computed {
            if has_fusion && fuses_with_next(nodes, index, reader_counts[index]) {
                index += 1;
                kernels.push(describe_fused(node, &nodes[index], starts_graph));
            } else {
                kernels.push(describe(node, starts_graph));
            }
            starts_graph = false;
        }
        index += 1;
    }
    correct_own_roles(&mut kernels);
    assign_roles_and_layers(&mut kernels);
    kernels
}

/// Returns, for each node, how many times its result is the source of another node.
fn count_readers(nodes: &[Node]) -> Vec<usize> {
    let mut counts = vec![0; nodes.len()];
    for node in nodes {
        for source in node.sources.iter().flatten() {
            if let Some(producer) = source.producer {
                counts[producer] += 1;
            }
        }
    }
    counts
}

/// Whether the node at `index`, whose result has this many `readers`, runs in one kernel with the
/// next node. This repeats the rule of ggml's CPU back end, which fuses only `RMS_NORM` with `MUL`.
fn fuses_with_next(nodes: &[Node], index: usize, readers: usize) -> bool {
    let norm = &nodes[index];
    let Some(multiply) = nodes.get(index + 1) else { return false };
    if norm.op != "RMS_NORM" || multiply.op != "MUL" || !multiply.is_computed {
        return false;
    }
    // A fused kernel never writes the norm's result, so nothing else may need that result.
    if !norm.is_private || readers != 1 {
        return false;
    }

    // One factor must be the norm's result, and the other is the scale.
    let [Some(left), Some(right), ..] = multiply.sources.as_slice() else { return false };
    let scale = if left.producer == Some(index) {
        &right.tensor
    } else if right.producer == Some(index) {
        &left.tensor
    } else {
        return false;
    };
    let normed = &norm.result.tensor;
    let scaled = &multiply.result.tensor;
    let all_are_f32 = [normed, scaled, scale].iter().all(|tensor| tensor.kind == TensorType::F32);
    all_are_f32 && normed.shape == scaled.shape && scale.shape[0] == normed.shape[0]
}

/// Describes the kernel of a single node. Its final role and layer are assigned later.
fn describe(node: &Node, starts_graph: bool) -> GraphKernel {
    let mut kernel = Kernel {
        device: Some(node.device.clone()),
        work: Some(work_of(node)),
        ..Kernel::new(&node.op, Role::Other)
    };

    // The type and the shape are those of the weights or cache that the node reads, if there are any.
    if let Some(read) = StoredTensor::read_by(node).next() {
        kernel.stored_type = Some(read.tensor.kind.to_string());
        kernel.shape = Some(without_trailing_ones(&read.tensor.shape));
    } else {
        kernel.shape = Some(without_trailing_ones(&node.result.tensor.shape));
    }

    let mut own_role = None;
    let mut name = result_name(node);
    if let Some(used) = StoredTensor::first_used_by(node) {
        own_role = used.role(node);
        name = used.name;
        kernel.layer = used.layer;
    }
    if !name.is_empty() {
        kernel.name = Some(name.to_owned());
    }
    GraphKernel { kernel, starts_graph, own_role }
}

/// A fused kernel is described by its multiplication, since that node has the weights.
fn describe_fused(norm: &Node, multiply: &Node, starts_graph: bool) -> GraphKernel {
    let mut fused = describe(multiply, starts_graph);
    fused.kernel.op = format!("{}+{}", norm.op, multiply.op);
    if let Some(work) = &mut fused.kernel.work {
        work.operations += work_of(norm).operations;
    }
    fused
}

/// Returns `Qcur` for a result that llama.cpp calls `Qcur-3` or `Qcur-3 (view)`. The name is empty
/// for a result that has only ggml's automatic name, such as `node_17`.
fn result_name(node: &Node) -> &str {
    let name = node.result.tensor.name.split(['-', ' ']).next().unwrap_or_default();
    if name.starts_with("node_") { "" } else { name }
}

/// ggml pads every shape to four axes with ones.
fn without_trailing_ones(shape: &[u64]) -> Vec<u64> {
    let mut shape = shape.to_vec();
    while shape.len() > 1 && shape.last() == Some(&1) {
        shape.pop();
    }
    shape
}

/// Corrects the two cases in which the name of a kernel's weights suggests the wrong role.
fn correct_own_roles(kernels: &mut [GraphKernel]) {
    let with_state = layers_with_cache(kernels, Role::Recurrent);
    let with_kv_cache = layers_with_cache(kernels, Role::Attention);
    let is_recurrent = |layer: u32| with_state.contains(&layer) && !with_kv_cache.contains(&layer);

    // The loop runs backwards, so that it knows the role of the kernels that follow.
    let mut next_role = None;
    for GraphKernel { kernel, own_role, .. } in kernels.iter_mut().rev() {
        if matches!(kernel.name.as_deref(), Some("attn_norm" | "ffn_norm")) {
            // These norms have the same names whichever kind of block they open.
            if next_role.is_some() {
                *own_role = next_role;
            }
        } else if *own_role == Some(Role::Attention) && kernel.layer.is_some_and(is_recurrent) {
            // llama.cpp gives a recurrent layer's projections the names of attention's.
            *own_role = Some(Role::Recurrent);
        }
        if own_role.is_some() {
            next_role = *own_role;
        }
    }
}

/// Returns the layers in which a kernel with this role uses a cache.
fn layers_with_cache(kernels: &[GraphKernel], role: Role) -> HashSet<u32> {
    let mut layers = HashSet::new();
    for GraphKernel { kernel, own_role, .. } in kernels {
        let uses_cache = kernel.name.as_ref().is_some_and(|name| name.starts_with("cache_"));
        if uses_cache
            && *own_role == Some(role)
            && let Some(layer) = kernel.layer
        {
            layers.insert(layer);
        }
    }
    layers
}

/// A kernel that has no weights or cache to go by gets the role and the layer of the kernel before it.
fn assign_roles_and_layers(kernels: &mut [GraphKernel]) {
    let mut role = Role::Embedding;
    let mut layer = None;
    for GraphKernel { kernel, own_role, .. } in kernels {
        if own_role.is_some() || kernel.layer.is_some() {
            role = own_role.unwrap_or(role);
            layer = kernel.layer;
        }
        kernel.role = role;
        kernel.layer = layer;
    }
}
