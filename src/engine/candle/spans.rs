//! Records when candle's models enter and leave their `tracing` spans.
//!
//! candle has no compute graph to inspect. But its models wrap their main operations in spans of the
//! `tracing` crate, with names such as `attn` and `qmatmul`, and a subscriber hears of each.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use candle_core::Device;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Metadata, Subscriber};

/// A moment at which the model entered or left a span.
pub struct SpanEvent {
    pub time: Instant,
    /// The name of the span that was entered, or `None` if the innermost span was left.
    pub entered: Option<&'static str>,
}

#[derive(Default)]
struct Log {
    /// The name of every span. The span with id `n` is at index `n - 1`, since ids start at 1.
    span_names: Vec<&'static str>,
    events: Vec<SpanEvent>,
    /// The GPU that the model runs on. Each event waits for the GPU, or else we would time only how
    /// long the kernels take to launch.
    gpu: Option<Device>,
}

/// A `tracing` subscriber. All its clones write to the same log.
#[derive(Clone, Default)]
pub struct SpanRecorder {
    is_recording: Arc<AtomicBool>,
    log: Arc<Mutex<Log>>,
}

impl SpanRecorder {
    /// Runs `load` with this recorder as the thread's subscriber. A model creates its spans while it
    /// is loaded, and each span keeps reporting to the subscriber that it was created under.
    pub fn subscribe_during<T>(&self, load: impl FnOnce() -> T) -> T {
        tracing::dispatcher::with_default(&Dispatch::new(self.clone()), load)
    }

    /// Tells the recorder which device the model runs on.
    pub fn set_device(&self, device: &Device) {
        self.log().gpu = if device.is_cpu() { None } else { Some(device.clone()) };
    }

    pub fn waits_for_gpu(&self) -> bool {
        self.log().gpu.is_some()
    }

    /// Starts recording, with room for this many events.
    pub fn start(&self, expected_events: usize) {
        self.log().events = Vec::with_capacity(expected_events);
        self.is_recording.store(true, Ordering::Relaxed);
    }

    /// Stops recording, and returns the events since `start`.
    pub fn stop(&self) -> Vec<SpanEvent> {
        self.is_recording.store(false, Ordering::Relaxed);
        std::mem::take(&mut self.log().events)
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add_event(&self, entered: Option<&Id>) {
        if !self.is_recording.load(Ordering::Relaxed) {
            return;
        }
        let mut log = self.log();
        if let Some(gpu) = &log.gpu {
            // An error can be ignored here, since the wait at the end of the step reports it.
            let _ = gpu.synchronize();
        }
        let entered = entered.map(|id| log.span_names[id.into_u64() as usize - 1]);
        log.events.push(SpanEvent { time: Instant::now(), entered });
    }
}

impl Subscriber for SpanRecorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span()
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut log = self.log();
        log.span_names.push(span.metadata().name());
        Id::from_u64(log.span_names.len() as u64)
    }

    fn enter(&self, span: &Id) {
        self.add_event(Some(span));
    }

    fn exit(&self, _: &Id) {
        self.add_event(None);
    }

    // The trait requires these three, which have nothing to do with timing.

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}
}
