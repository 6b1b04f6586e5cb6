//! What `profile` stores: the kernels of one step, and how long each one took.
//!
//! A step is one call of the engine, which processes a prompt or generates one token. Steps run in
//! bursts. A burst has the same number of observed steps, in which each kernel is timed, and
//! of unobserved steps, which show the time without that overhead.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::choices::{Method, Role};
use super::sample::Phase;
use crate::units::{Bytes, Nanos};

/// The raw times of one row's kernels. A [`Breakdown`](super::Breakdown) sums them up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Profile {
    /// An index into the record's rows. That row has the settings and the telemetry, and for each
    /// burst a pass with the time of its unobserved steps.
    pub row: usize,
    pub phase: Phase,
    /// The number of observed steps in a burst. It has as many unobserved ones.
    pub steps: u32,
    /// The kernel list of one step.
    pub listing: Listing,
    /// The bursts. `bursts[b][k]` is the time that kernel `k` of the kernel list took in all
    /// the observed steps of burst `b` together.
    pub bursts: Vec<Vec<Nanos>>,
    /// When builds are compared, the model is loaded afresh now and then. These are the indices in
    /// `bursts` at which a new load starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub load_starts: Vec<usize>,
    /// The peak rates of each device for which they could be measured.
    pub ceilings: Vec<Ceiling>,
}

/// A kernel list: all that happens in one step, in order, including the time between kernels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Listing {
    pub method: Method,
    pub kernels: Vec<Kernel>,
    /// The bytes of weights and caches that the whole step reads, if that is known.
    pub bytes: Option<Bytes>,
}

/// One entry of a kernel list. It is a kernel, or else a gap in which no kernel ran.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Kernel {
    /// The operation, by ggml's name for it. Fused operations are joined with `+`, and the name of
    /// a gap is in parentheses.
    pub op: String,
    pub role: Role,
    /// The name of the kernel's weight tensor without the layer number. A kernel without weights
    /// has the name of its result.
    pub name: Option<String>,
    /// The tensor type of the weights or the cache that the kernel reads.
    #[serde(rename = "type")]
    pub stored_type: Option<String>,
    /// The shape of the weights or the cache that the kernel reads, or else of its result. As in
    /// ggml, the length of a row comes first.
    pub shape: Option<Vec<u64>>,
    pub layer: Option<u32>,
    pub device: Option<String>,
    /// This is absent if the profiler cannot tell how much work the kernel does.
    pub work: Option<Work>,
}

impl Kernel {
    // These are the values of `op` for the three kinds of gap.
    pub(crate) const BEFORE: &str = "(before the graph)";
    pub(crate) const BETWEEN: &str = "(between kernels)";
    pub(crate) const AFTER: &str = "(after the graph)";

    pub(crate) fn new(op: impl Into<String>, role: Role) -> Self {
        Self {
            op: op.into(),
            role,
            name: None,
            stored_type: None,
            shape: None,
            layer: None,
            device: None,
            work: None,
        }
    }

    /// Makes the entry for a gap, which is time outside any kernel.
    pub(crate) fn outside(op: &str) -> Self {
        Self::new(op, Role::Outside)
    }

    /// Adds a gap before each kernel and after the last. This is for the methods that time both the
    /// start and the end of each kernel, so that the list still covers the whole step.
    pub(crate) fn with_gaps(kernels: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut list = Vec::new();
        for kernel in kernels {
            let gap = if list.is_empty() { Self::BEFORE } else { Self::BETWEEN };
            list.push(Self::outside(gap));
            list.push(kernel);
        }
        list.push(Self::outside(Self::AFTER));
        list
    }
}

/// How much a kernel has to read and to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Work {
    /// The bytes that it reads of the weights, the KV cache and the recurrent state. Activations
    /// are left out, since they come from the CPU's caches and not from main memory.
    pub bytes: Bytes,
    /// The number of arithmetic operations. A multiply-add counts as two.
    pub operations: u64,
    /// Whether the operations are on 8-bit integers, as in a matmul with quantized weights.
    pub is_integer: bool,
}

/// The peak rates that were measured for a device. A CPU is measured with the row's thread count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Ceiling {
    pub device: String,
    /// The peak bandwidth of reading its memory, in 10^9 bytes a second.
    pub read_gb_per_s: f64,
    /// The peak rate of f32 arithmetic, in 10^9 operations a second.
    pub float_gops: Option<f64>,
    /// The peak rate of 8-bit integer arithmetic, in 10^9 operations a second.
    pub integer_gops: Option<f64>,
    /// For a CPU, the size of its last-level caches.
    pub cache_bytes: Option<Bytes>,
}
