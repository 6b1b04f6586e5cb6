//! Where a step's time went, as it was observed.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Method, Phase, Role};
use crate::units::{Bytes, Nanos};

/// One stretch of a step: a kernel, or time in which none ran.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Kernel {
    /// By ggml's names. Fused operations are joined with `+`, and other time is in parentheses.
    pub op: String,
    pub role: Role,
    /// Of its weights without their layer, or else of its result.
    pub name: Option<String>,
    /// Of the weights or the cache that it reads.
    #[serde(rename = "type")]
    pub stored_type: Option<String>,
    /// Of those, or else of its result. The row length comes first.
    pub shape: Option<Vec<u64>>,
    pub layer: Option<u32>,
    pub device: Option<String>,
    /// Absent where the observer cannot tell.
    pub work: Option<Work>,
}

/// What a kernel has to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Work {
    /// Of weights and caches. Activations are left out, since they come from the CPU's caches.
    pub bytes: Bytes,
    /// A multiplication and an addition count as two.
    pub operations: u64,
    /// Whether these are 8-bit products, as with quantized weights.
    pub is_integer: bool,
}

impl Kernel {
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

    pub(crate) fn outside(op: &str) -> Self {
        Self::new(op, Role::Outside)
    }

    /// A whole step of kernels that each have a start and an end of their own.
    pub(crate) fn with_gaps(kernels: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let gaps = std::iter::once(Self::BEFORE).chain(std::iter::repeat(Self::BETWEEN));
        let pairs = gaps.zip(kernels).flat_map(|(gap, kernel)| [Self::outside(gap), kernel]);
        pairs.chain([Self::outside(Self::AFTER)]).collect()
    }
}

/// A step from its start to its end, with nothing left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Listing {
    pub method: Method,
    pub kernels: Vec<Kernel>,
    /// What the whole step reads of weights and caches, where that is known.
    pub bytes: Option<Bytes>,
}

/// What a device was measured to do at best, with a row's threads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Ceiling {
    pub device: String,
    pub read_gb_per_s: f64,
    /// In 10^9 operations a second.
    pub float_gops: Option<f64>,
    pub integer_gops: Option<f64>,
    /// The largest cache of a CPU.
    pub cache_bytes: Option<Bytes>,
}

/// The kernels' times as they were observed. A [`Breakdown`](super::Breakdown) sums them up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Profile {
    /// The row that holds its settings and telemetry, and a pass of unobserved steps for each burst.
    pub row: usize,
    pub phase: Phase,
    /// Steps of each kind in a burst.
    pub steps: u32,
    pub listing: Listing,
    /// For each burst, each kernel's time in all its observed steps.
    pub bursts: Vec<Vec<Nanos>>,
    pub ceilings: Vec<Ceiling>,
}
