//! Times the tracing spans of candle's models.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use candle_core::Device;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Metadata, Subscriber};

use crate::engine::{Engine, Observer};
use crate::error::Result;
use crate::model::Matrix;
use crate::native::tensor::TensorType;
use crate::record::{Kernel, Listing, Method, Role, Work};
use crate::units::{Bytes, Tokens};

/// The spans that are one operation, by ggml's names for it.
const OPERATIONS: [(&str, &str); 5] = [
    ("linear", PRODUCT),
    ("qmatmul", PRODUCT),
    ("rms-norm", "RMS_NORM+MUL"),
    ("attn-rot", "ROPE"),
    ("embedding", "GET_ROWS"),
];
const PRODUCT: &str = "MUL_MAT";
const UNCOVERED: &str = "(no span)";

#[derive(Default)]
struct Log {
    /// Of each span, by its id less one.
    names: Vec<&'static str>,
    /// When a span was entered, with its name, or left.
    events: Vec<(Instant, Option<&'static str>)>,
    /// A GPU, which must be waited for or only the launches would be timed.
    device: Option<Device>,
}

#[derive(Clone, Default)]
pub struct Spans {
    is_on: Arc<AtomicBool>,
    log: Arc<Mutex<Log>>,
}

impl Spans {
    /// A span reports to the subscriber that it was made under, so the model must be loaded in here.
    pub fn around<T>(&self, load: impl FnOnce() -> T) -> T {
        tracing::dispatcher::with_default(&Dispatch::new(self.clone()), load)
    }

    pub fn wait_for(&self, device: &Device) {
        self.log().device = Some(device.clone()).filter(|device| !device.is_cpu());
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, entered: Option<&Id>) {
        if self.is_on.load(Ordering::Relaxed) {
            let mut log = self.log();
            // The step's own wait reports a device that fails.
            let _ = log.device.as_ref().map(Device::synchronize);
            let name = entered.map(|id| log.names[id.into_u64() as usize - 1]);
            log.events.push((Instant::now(), name));
        }
    }

    fn start(&self, expected: usize) {
        self.log().events = Vec::with_capacity(expected);
        self.is_on.store(true, Ordering::Relaxed);
    }

    fn stop(&self) -> Vec<(Instant, Option<&'static str>)> {
        self.is_on.store(false, Ordering::Relaxed);
        std::mem::take(&mut self.log().events)
    }
}

impl Subscriber for Spans {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span()
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut log = self.log();
        log.names.push(span.metadata().name());
        Id::from_u64(log.names.len() as u64)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}

    fn enter(&self, span: &Id) {
        self.note(Some(span));
    }

    fn exit(&self, _: &Id) {
        self.note(None);
    }
}

pub struct SpanObserver {
    spans: Spans,
    device: String,
    /// In the order in which a pass multiplies by them, and in the type that candle holds.
    matrices: Vec<Matrix>,
    /// What the cache holds for each token of one sequence.
    cache_per_token: Bytes,
    sequences: u32,
    /// The most tokens in a pass; `None` is a whole prompt.
    chunk: Option<Tokens>,
    /// Beyond this, some layers' caches stop growing.
    window: Option<Tokens>,
}

impl SpanObserver {
    pub fn new(
        spans: Spans,
        mut matrices: Vec<Matrix>,
        engine: &dyn Engine,
        window: Option<Tokens>,
    ) -> Result<Self> {
        let effective = engine.effective();
        let number_type: TensorType = effective.compute_type.parse()?;
        for matrix in matrices.iter_mut().filter(|matrix| !matrix.tensor.kind.is_quantized()) {
            matrix.tensor.kind = number_type;
        }
        let cached = matrices.iter().map(|matrix| match (matrix.name(), matrix.shape()) {
            ("attn_k" | "attn_v", (_, rows)) => rows,
            ("attn_qkv", (queries, rows)) => rows.saturating_sub(queries),
            _ => 0,
        });
        Ok(Self {
            spans,
            device: effective.working().map(|placed| placed.device.as_str()).collect(),
            cache_per_token: number_type.size_of(cached.sum()),
            matrices,
            sequences: engine.capabilities().sequences,
            chunk: effective.n_ubatch,
            window,
        })
    }

    /// What the time after each event was spent in.
    fn stretches(&self) -> Vec<Kernel> {
        let mut open = Vec::new();
        let stretch = |entered: Option<&'static str>| {
            match entered {
                Some(name) => open.push(name),
                None => drop(open.pop()),
            }
            let role = open.iter().rev().find_map(|&name| match name {
                "attn" => Some(Role::Attention),
                "mlp" | "attn-mlp" => Some(Role::FeedForward),
                "output" => Some(Role::OutputHead),
                "embedding" => Some(Role::Embedding),
                _ => None,
            });
            let op = OPERATIONS.iter().find(|(span, _)| open.last() == Some(span));
            Kernel {
                device: Some(self.device.clone()),
                ..Kernel::new(op.map_or(UNCOVERED, |(_, op)| op), role.unwrap_or(Role::Other))
            }
        };
        let entered = self.spans.stop().into_iter().map(|(_, entered)| entered);
        [None].into_iter().chain(entered).map(stretch).collect()
    }

    /// Spans name no weights, but a model that has one for every product takes them in order.
    fn name_products(&self, kernels: &mut [Kernel], passes: &[Tokens]) {
        let products = kernels.iter().filter(|kernel| kernel.op == PRODUCT).count();
        if products != passes.len() * self.matrices.len() {
            return;
        }
        let mut due = passes
            .iter()
            .flat_map(|pass| self.matrices.iter().map(move |it| (it, pass)))
            .peekable();
        let mut last: Option<&Matrix> = None;
        for kernel in kernels {
            let Some((matrix, pass)) = due.next_if(|_| kernel.op == PRODUCT) else {
                // A norm opens the part that follows it.
                let next = due.peek().map(|(matrix, _)| *matrix);
                let is_inside =
                    next.zip(last).is_some_and(|(next, last)| next.role() == last.role());
                let near = if is_inside || kernel.op.starts_with("RMS") { next } else { last };
                if let Some(near) =
                    near.filter(|near| [Role::Other, near.role()].contains(&kernel.role))
                {
                    (kernel.role, kernel.layer) = (near.role(), near.layer);
                }
                continue;
            };
            // The output head takes only the last token.
            let tokens = if matrix.layer.is_some() { pass.0 } else { 1 } * self.sequences;
            let work = Work {
                bytes: matrix.bytes(),
                operations: 2 * matrix.tensor.elements() * u64::from(tokens),
                is_integer: matrix.tensor.kind.is_quantized(),
            };
            (kernel.role, kernel.layer, kernel.work) = (matrix.role(), matrix.layer, Some(work));
            kernel.name = Some(matrix.tensor.name.clone());
            kernel.stored_type = Some(matrix.tensor.kind.to_string());
            kernel.shape = Some(matrix.tensor.shape.clone());
            last = Some(matrix);
        }
    }
}

impl Observer for SpanObserver {
    fn start_listing(&mut self) -> Result<()> {
        self.start_timing(0)
    }

    fn listing(&mut self, step: std::ops::Range<Tokens>) -> Result<Listing> {
        let chunk = self.chunk.unwrap_or(step.end).0;
        let ends = Vec::from_iter(
            (step.start.0..step.end.0)
                .step_by(chunk as usize)
                .map(|start| (start, (start + chunk).min(step.end.0))),
        );
        let mut kernels = self.stretches();
        self.name_products(
            &mut kernels,
            &Vec::from_iter(ends.iter().map(|(start, end)| Tokens(end - start))),
        );

        let weights: Bytes = self.matrices.iter().map(Matrix::bytes).sum();
        let cells = |end: u32| u64::from(end) * u64::from(self.sequences);
        let bytes =
            ends.iter().map(|&(_, end)| weights + Bytes(self.cache_per_token.0 * cells(end))).sum();
        // Experts that are stored one by one are not among the matrices.
        let is_dense = self.matrices.iter().any(|matrix| matrix.role() == Role::FeedForward);
        let bytes = Some(bytes).filter(|_| is_dense && self.window.is_none_or(|it| step.end <= it));
        let method =
            if self.spans.log().device.is_some() { Method::Synchronized } else { Method::Spans };
        Ok(Listing { method, kernels, bytes })
    }

    fn start_timing(&mut self, expected: usize) -> Result<()> {
        self.spans.start(expected);
        Ok(())
    }

    fn boundaries(&mut self) -> Result<Vec<Instant>> {
        Ok(self.spans.stop().into_iter().map(|(time, _)| time).collect())
    }
}
