//! From the nodes of llama.cpp's graphs to kernels: what each is for, and what it has to do.

use std::collections::HashSet;

use crate::native::graph::{Node, Operand};
use crate::native::tensor::{TensorInfo, TensorType};
use crate::record::{Kernel, Role, Work};
use crate::units::Bytes;

/// Weights or a cache, by the names that llama.cpp gives them.
struct Stored<'a> {
    tensor: &'a TensorInfo,
    name: &'a str,
    layer: Option<u32>,
}

impl<'a> Stored<'a> {
    fn of(operand: &'a Operand) -> Option<Self> {
        let tensor = Some(&operand.tensor).filter(|_| operand.is_leaf)?;
        let whole = tensor.name.strip_suffix(".weight").unwrap_or(&tensor.name);
        let (layer, name) = match (whole.strip_prefix("blk."), whole.rsplit_once("_l")) {
            (Some(rest), _) => {
                rest.split_once('.').map(|(layer, name)| (layer.parse().ok(), name))?
            }
            (_, Some((name, layer))) if name.starts_with("cache_") => (layer.parse().ok(), name),
            _ if whole != tensor.name || whole.ends_with(".bias") => (None, whole),
            _ => return None,
        };
        Some(Self { tensor, name, layer })
    }

    /// `None` for weights that any part of a model may have.
    fn role(&self, node: &Node) -> Option<Role> {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|it| self.name.starts_with(it));
        Some(match self.name {
            "token_embd" if node.op == "GET_ROWS" => Role::Embedding,
            _ if starts(&["token_embd", "output"]) && self.layer.is_none() => Role::OutputHead,
            _ if starts(&["ssm_", "shortconv", "time_mix", "cache_r", "cache_s"]) => {
                Role::Recurrent
            }
            name if name.contains("_exps") || starts(&["exp_probs"]) => Role::Experts,
            name if starts(&["ffn_gate_inp"]) && !name.contains("shexp") => Role::Experts,
            _ if starts(&["ffn_", "channel_mix"]) => Role::FeedForward,
            _ if starts(&["attn_", "cache_"]) => Role::Attention,
            _ => return None,
        })
    }
}

fn source(node: &Node, index: usize) -> Option<&Operand> {
    node.sources.get(index)?.as_ref()
}

/// What it reads of weights and caches. A copy's destination is listed among its sources.
fn stored(node: &Node) -> impl Iterator<Item = Stored<'_>> {
    let read = if ["SET_ROWS", "CPY"].contains(&node.op.as_str()) { 1 } else { node.sources.len() };
    node.sources.iter().take(read).flatten().filter_map(Stored::of)
}

fn work(node: &Node) -> Work {
    let results = node.result.tensor.elements();
    let all: Bytes = stored(node).map(|stored| stored.tensor.size()).sum();
    let shape =
        |index, axis: usize| source(node, index).map_or(1, |it| it.tensor.shape[axis].max(1));
    let elements = |index| source(node, index).map_or(0, |it| it.tensor.elements());
    let part = |some: u64, of: u64| Bytes(all.0 / of * some);
    let (bytes, operations) = match (node.op.as_str(), node.attended) {
        _ if results == 0 => (Bytes::ZERO, 0),
        ("MUL_MAT", _) => (all, 2 * shape(0, 0) * results),
        ("MUL_MAT_ID", _) => {
            (part(node.experts.unwrap_or(shape(2, 0)), shape(0, 2)), 2 * shape(0, 0) * results)
        }
        ("GET_ROWS", _) => (stored(node).map(|it| it.tensor.kind.size_of(results)).sum(), 0),
        ("ADD_ID", _) => (all.min(TensorType::F32.size_of(results)), results),
        ("FLASH_ATTN_EXT", attended) => {
            let room = shape(1, 1) * shape(1, 3);
            let (pairs, cells) = attended.unwrap_or((shape(0, 1) * room, room));
            // Latent attention's V is a view of its K.
            let mut names = HashSet::new();
            let caches =
                stored(node).filter(|it| it.name.starts_with("cache_") && names.insert(it.name));
            let bytes = caches.map(|cache| Bytes(cache.tensor.size().0 / room * cells)).sum();
            (bytes, 2 * pairs * shape(0, 2) * (shape(1, 0) + shape(2, 0)))
        }
        ("SSM_CONV", _) => (all, 2 * shape(1, 0) * results),
        // For each token, each element of the state is decayed, updated and read out.
        ("SSM_SCAN", _) => (all, 5 * shape(0, 0) * elements(1)),
        ("GATED_DELTA_NET", _) => (all, 7 * shape(0, 0) * elements(2)),
        ("RWKV_WKV6" | "RWKV_WKV7" | "GATED_LINEAR_ATTN", _) => {
            (all, 7 * shape(0, 0) * elements(0))
        }
        ("SET_ROWS" | "CPY" | "CONT" | "CONCAT", _) => (all, 0),
        _ => (all, results),
    };
    let is_product = node.op.starts_with("MUL_MAT") || node.op == "FLASH_ATTN_EXT";
    let is_integer = is_product && stored(node).any(|it| it.tensor.kind.is_quantized());
    Work { bytes, operations, is_integer }
}

/// By the rule of ggml's CPU back end, which fuses nothing else.
fn fuses_with_next(nodes: &[Node], index: usize, uses: &[usize]) -> bool {
    let (norm, Some(product)) = (&nodes[index], nodes.get(index + 1)) else { return false };
    let [Some(first), Some(second)] = [0, 1].map(|index| source(product, index)) else {
        return false;
    };
    let scale = match (first.producer == Some(index), second.producer == Some(index)) {
        (true, _) => &second.tensor,
        (_, true) => &first.tensor,
        _ => return false,
    };
    (norm.op.as_str(), product.op.as_str()) == ("RMS_NORM", "MUL")
        && product.is_computed
        && norm.is_private
        && uses[index] == 1
        && norm.result.tensor.shape == product.result.tensor.shape
        && [&norm.result.tensor, &product.result.tensor, scale]
            .iter()
            .all(|it| it.kind == TensorType::F32)
        && scale.shape[0] == norm.result.tensor.shape[0]
}

/// A kernel with the role and the layer that its own weights or cache give it, if they give any.
fn describe(node: &Node) -> (Kernel, Option<Role>) {
    let read = stored(node).next();
    let touched = node.sources.iter().flatten().filter_map(Stored::of).next();
    let result = &node.result.tensor;
    let own_name = result.name.split(['-', ' ']).next().filter(|it| !it.starts_with("node_"));
    let mut shape = read.as_ref().map_or(result, |stored| stored.tensor).shape.clone();
    while shape.len() > 1 && shape.last() == Some(&1) {
        shape.pop();
    }
    let kernel = Kernel {
        name: touched
            .as_ref()
            .map(|it| it.name)
            .or(own_name)
            .filter(|it| !it.is_empty())
            .map(str::to_owned),
        stored_type: read.map(|stored| stored.tensor.kind.to_string()),
        shape: Some(shape),
        layer: touched.as_ref().and_then(|stored| stored.layer),
        device: Some(node.device.clone()),
        work: Some(work(node)),
        ..Kernel::new(&node.op, Role::Other)
    };
    (kernel, touched.and_then(|stored| stored.role(node)))
}

/// A kernel without weights belongs with those before it, and a norm that opens a block with those after.
fn assign_roles(described: &mut [(Kernel, Option<Role>)]) {
    let has = |role| {
        let cached = described.iter().filter(move |(kernel, own)| {
            *own == Some(role)
                && kernel.name.as_ref().is_some_and(|name| name.starts_with("cache_"))
        });
        cached.filter_map(|(kernel, _)| kernel.layer).collect::<HashSet<_>>()
    };
    // A recurrent layer's projections have attention's names.
    let recurrent = &has(Role::Recurrent) - &has(Role::Attention);
    let mut next = None;
    for (kernel, own) in described.iter_mut().rev() {
        let is_recurrent = kernel.layer.is_some_and(|layer| recurrent.contains(&layer));
        match kernel.name.as_deref() {
            Some("attn_norm" | "ffn_norm") => *own = next.or(*own),
            _ if *own == Some(Role::Attention) && is_recurrent => *own = Some(Role::Recurrent),
            _ => {}
        }
        next = own.or(next);
    }
    let (mut role, mut layer) = (Role::Embedding, None);
    for (kernel, own) in described {
        if own.is_some() || kernel.layer.is_some() {
            (role, layer) = (own.unwrap_or(role), kernel.layer);
        }
        (kernel.role, kernel.layer) = (role, layer);
    }
}

/// The kernels in order, each with whether a graph starts before it.
pub fn kernels(nodes: &[Node], is_fused: bool) -> Vec<(Kernel, bool)> {
    let mut uses = vec![0; nodes.len()];
    let sources = nodes.iter().flat_map(|node| node.sources.iter().flatten());
    sources.filter_map(|source| source.producer).for_each(|producer| uses[producer] += 1);

    let (mut described, mut starts, mut is_new) = (Vec::new(), Vec::new(), false);
    let mut numbered = nodes.iter().enumerate();
    while let Some((index, node)) = numbered.next() {
        is_new |= node.starts_graph;
        if !node.is_computed {
            continue;
        }
        let partner = (is_fused && fuses_with_next(nodes, index, &uses)).then(|| numbered.next());
        let (mut kernel, role) = describe(partner.flatten().map_or(node, |(_, product)| product));
        if partner.is_some() {
            kernel.op = format!("{}+{}", node.op, kernel.op);
            kernel.work.iter_mut().for_each(|both| both.operations += work(node).operations);
        }
        described.push((kernel, role));
        starts.push(std::mem::take(&mut is_new));
    }
    assign_roles(&mut described);
    described.into_iter().map(|(kernel, _)| kernel).zip(starts).collect()
}
