//! Lists and times candle's kernels by the `tracing` spans of its models.
//!
//! Each interval from one span event to the next counts as a kernel. The spans that are open during
//! the interval give its operation and its role.

use std::ops::Range;
use std::time::Instant;

use super::spans::{SpanEvent, SpanRecorder};
use crate::engine::observer::Observer;
use crate::engine::traits::Engine;
use crate::error::Result;
use crate::model::Matrix;
use crate::native::tensor::TensorType;
use crate::record::{Kernel, Listing, Method, Role, Work};
use crate::units::{Bytes, Tokens};

// Operations get ggml's names, so that the profiles of both engines can be compared.
const MATMUL: &str = "MUL_MAT";
const RMS_NORM: &str = "RMS_NORM+MUL";

pub struct SpanObserver {
    recorder: SpanRecorder,
    /// The name of the device that runs the model.
    device: String,
    /// The model's weight matrices, in the order in which a forward call multiplies by them. Each has
    /// the type that candle holds it in.
    matrices: Vec<Matrix>,
    /// The size of the KV cache for one token of one sequence.
    cache_per_token: Bytes,
    sequences: u32,
    /// The most tokens in one forward call. With `None`, a whole prompt is one call.
    ubatch: Option<Tokens>,
    /// The model's sliding window. Beyond it, the caches of some layers stop growing.
    window: Option<Tokens>,
}

impl SpanObserver {
    pub fn new(
        recorder: SpanRecorder,
        mut matrices: Vec<Matrix>,
        engine: &dyn Engine,
        window: Option<Tokens>,
    ) -> Result<Self> {
        let effective = engine.effective();
        // candle converts weights that are not quantized to the type that it computes in.
        let number_type: TensorType = effective.compute_type.parse()?;
        for matrix in &mut matrices {
            if !matrix.tensor.kind.is_quantized() {
                matrix.tensor.kind = number_type;
            }
        }
        let cached_values = matrices.iter().map(values_cached_per_token).sum();
        Ok(Self {
            recorder,
            // candle runs on a single device, so this collects one name.
            device: effective.working().map(|placed| placed.device.as_str()).collect(),
            cache_per_token: number_type.size_of(cached_values),
            matrices,
            sequences: engine.capabilities().sequences,
            ubatch: effective.n_ubatch,
            window,
        })
    }

    /// Returns a kernel for the time before the first event, and one for the time after each event.
    fn kernels_between(&self, events: &[SpanEvent]) -> Vec<Kernel> {
        let mut open_spans = Vec::new();
        let mut kernels = vec![self.kernel_inside(&open_spans)];
        for event in events {
            if let Some(name) = event.entered {
                open_spans.push(name);
            } else {
                open_spans.pop();
            }
            kernels.push(self.kernel_inside(&open_spans));
        }
        kernels
    }

    /// `open_spans` holds the spans' names, with the innermost last.
    fn kernel_inside(&self, open_spans: &[&str]) -> Kernel {
        let op = match open_spans.last().copied() {
            Some("linear" | "qmatmul") => MATMUL,
            Some("rms-norm") => RMS_NORM,
            Some("attn-rot") => "ROPE",
            Some("embedding") => "GET_ROWS",
            _ => "(no span)",
        };
        Kernel { device: Some(self.device.clone()), ..Kernel::new(op, role_inside(open_spans)) }
    }

    /// Splits a step's positions into those of each forward call.
    fn ubatches(&self, positions: &Range<Tokens>) -> Vec<Range<Tokens>> {
        let size = self.ubatch.unwrap_or(positions.end);
        let mut ubatches = Vec::new();
        for start in (positions.start.0..positions.end.0).step_by(size.count()).map(Tokens) {
            ubatches.push(start..(start + size).min(positions.end));
        }
        ubatches
    }

    /// Spans do not say which weights they use. But if every matmul has a span, then the order of the
    /// spans is the order of `self.matrices`, once for each forward call.
    fn match_kernels_to_matrices(&self, kernels: &mut [Kernel], ubatches: &[Range<Tokens>]) {
        let matmuls = kernels.iter().filter(|kernel| kernel.op == MATMUL).count();
        if matmuls != ubatches.len() * self.matrices.len() {
            return;
        }
        let mut expected = Vec::new();
        for ubatch in ubatches {
            for matrix in &self.matrices {
                expected.push((matrix, ubatch.end - ubatch.start));
            }
        }

        let mut matmuls_seen = 0;
        let mut previous_matrix = None;
        for kernel in kernels {
            if kernel.op == MATMUL {
                let (matrix, tokens) = expected[matmuls_seen];
                self.describe_matmul(kernel, matrix, tokens);
                previous_matrix = Some(matrix);
                matmuls_seen += 1;
            } else {
                let next_matrix = expected.get(matmuls_seen).map(|&(matrix, _)| matrix);
                place_between_matmuls(kernel, previous_matrix, next_matrix);
            }
        }
    }

    /// Fills in a kernel that multiplies by `matrix`, in a forward call of `tokens` per sequence.
    fn describe_matmul(&self, kernel: &mut Kernel, matrix: &Matrix, tokens: Tokens) {
        // The output head, which is in no layer, takes only the last token of each sequence.
        let per_sequence = if matrix.layer.is_some() { tokens.0 } else { 1 };
        let input_rows = u64::from(per_sequence * self.sequences);
        kernel.work = Some(Work {
            bytes: matrix.bytes(),
            operations: 2 * matrix.tensor.elements() * input_rows,
            is_integer: matrix.tensor.kind.is_quantized(),
        });
        kernel.role = matrix.role();
        kernel.layer = matrix.layer;
        kernel.name = Some(matrix.tensor.name.clone());
        kernel.stored_type = Some(matrix.tensor.kind.to_string());
        kernel.shape = Some(matrix.tensor.shape.clone());
    }

    /// Returns the bytes of weights and cache that the forward calls read, if that can be known.
    /// `end` is the position after the last of them.
    fn bytes_read(&self, ubatches: &[Range<Tokens>], end: Tokens) -> Option<Bytes> {
        // Experts that are stored as one tensor each are missing from `self.matrices`.
        let is_dense = self.matrices.iter().any(|matrix| matrix.role() == Role::FeedForward);
        let is_past_window = self.window.is_some_and(|window| end > window);
        if !is_dense || is_past_window {
            return None;
        }
        let weights: Bytes = self.matrices.iter().map(Matrix::bytes).sum();
        let mut total = Bytes::ZERO;
        for ubatch in ubatches {
            let cached_tokens = u64::from(ubatch.end.0) * u64::from(self.sequences);
            total += weights + Bytes(self.cache_per_token.0 * cached_tokens);
        }
        Some(total)
    }
}

/// Returns how many of the matrix's outputs are keys or values, and so go into the KV cache.
fn values_cached_per_token(matrix: &Matrix) -> u64 {
    let (inputs, outputs) = matrix.shape();
    match matrix.name() {
        "attn_k" | "attn_v" => outputs,
        // This matrix gives the queries too, and they are as wide as its input.
        "attn_qkv" => outputs.saturating_sub(inputs),
        _ => 0,
    }
}

/// Returns the role of the innermost span that names a part of the model.
fn role_inside(open_spans: &[&str]) -> Role {
    for &name in open_spans.iter().rev() {
        match name {
            "attn" => return Role::Attention,
            "mlp" | "attn-mlp" => return Role::FeedForward,
            "output" => return Role::OutputHead,
            "embedding" => return Role::Embedding,
            _ => {}
        }
    }
    Role::Other
}

/// Gives a kernel that is no matmul the role and the layer of the matmul before or after it.
fn place_between_matmuls(kernel: &mut Kernel, previous: Option<&Matrix>, next: Option<&Matrix>) {
    let is_inside_block = match (previous, next) {
        (Some(previous), Some(next)) => previous.role() == next.role(),
        _ => false,
    };
    // Between two blocks, a norm opens the next block, and anything else closes the previous one.
    let neighbour = if is_inside_block || kernel.op == RMS_NORM { next } else { previous };
    let Some(neighbour) = neighbour else { return };
    // If the kernel's spans gave it another role, the spans are right.
    if kernel.role == Role::Other || kernel.role == neighbour.role() {
        kernel.role = neighbour.role();
        kernel.layer = neighbour.layer;
    }
}

impl Observer for SpanObserver {
    fn start_kernel_list(&mut self) -> Result<()> {
        self.recorder.start(0);
        Ok(())
    }

    fn finish_kernel_list(&mut self, positions: Range<Tokens>) -> Result<Listing> {
        let ubatches = self.ubatches(&positions);
        let mut kernels = self.kernels_between(&self.recorder.stop());
        self.match_kernels_to_matrices(&mut kernels, &ubatches);
        let method =
            if self.recorder.waits_for_gpu() { Method::Synchronized } else { Method::Spans };
        Ok(Listing { method, kernels, bytes: self.bytes_read(&ubatches, positions.end) })
    }

    fn start_timing(&mut self, kernel_count: usize) -> Result<()> {
        self.recorder.start(kernel_count);
        Ok(())
    }

    fn finish_timing(&mut self) -> Result<Vec<Instant>> {
        Ok(self.recorder.stop().into_iter().map(|event| event.time).collect())
    }
}
