//! Sums up the buffers that llama.cpp reports for a context, by device and purpose.
//!
//! In this file, `weights_in_file` is the size of the weights in the GGUF.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::error::{Error, Result};
use crate::native::backend;
use crate::native::buffers::BufferUse;
use crate::native::context::{CACHE_STEP, Context};
use crate::native::model::Model as Weights;
use crate::record::{CPU, DeviceMemory, Memory, Placed, Settings};
use crate::system::HostMemory;
use crate::units::{Bytes, Tokens};

/// The sizes of all buffers on one device.
#[derive(Default)]
struct Totals {
    weights: Bytes,
    /// The part of `weights` that llama.cpp has rearranged for its CPU kernels.
    repacked: Bytes,
    /// This is the KV cache and the recurrent state together, since llama.cpp reports only the sum.
    cache: Bytes,
    compute: Bytes,
}

impl Totals {
    fn on(device: &str, buffers: &[BufferUse]) -> Self {
        let mut totals = Self::default();
        for buffer in buffers.iter().filter(|buffer| buffer.device == device) {
            totals.weights += buffer.model;
            totals.cache += buffer.cache;
            totals.compute += buffer.compute;
            if buffer.is_repacked {
                totals.repacked += buffer.model;
            }
        }
        totals
    }

    /// llama.cpp counts a repacked tensor twice, in the mapped file and in its copy. Capping the sum
    /// at the file's size counts the weights once.
    fn weights_counted_once(&self, weights_in_file: Bytes) -> Bytes {
        self.weights.min(weights_in_file)
    }
}

/// Lists every device that holds a layer or a buffer. A device that is not listed does no work.
pub fn placement(context: &Context, weights_in_file: Bytes) -> Vec<Placed> {
    let buffers = context.buffers();
    let layers_by_device = context.model().layers();
    let mut devices: BTreeSet<&String> = layers_by_device.keys().collect();
    for buffer in &buffers {
        if buffer.model + buffer.cache + buffer.compute > Bytes::ZERO {
            devices.insert(&buffer.device);
        }
    }

    let mut placement = Vec::new();
    for device in devices {
        let totals = Totals::on(device, &buffers);
        let layers = layers_by_device.get(device).copied().unwrap_or(0);
        let has_parts = totals.cache > Bytes::ZERO || context.model().has_overrides_to_cpu();
        placement.push(Placed {
            layers,
            shares_layers: device == CPU && layers == 0 && has_parts,
            weights_bytes: Some(totals.weights_counted_once(weights_in_file)),
            cache_bytes: Some(totals.cache),
            compute_bytes: Some(totals.compute),
            ..backend::describe(device)
        });
    }
    placement
}

/// Returns the context's memory on each device, with the KV cache and the recurrent state apart.
pub fn by_device(context: &Context, settings: &Settings, weights_in_file: Bytes) -> Result<Memory> {
    // The KV cache grows in proportion to the context size, and the recurrent state does not grow.
    // So two trial contexts, one twice the size of the other, tell them apart.
    let mut small_trial = Vec::new();
    let mut doubled_trial = Vec::new();
    if context.model().traits().recurrent {
        small_trial = trial_buffers(context, settings, Tokens(CACHE_STEP))?;
        doubled_trial = trial_buffers(context, settings, Tokens(2 * CACHE_STEP))?;
    }

    let buffers = context.buffers();
    let names: BTreeSet<&String> = buffers.iter().map(|buffer| &buffer.device).collect();
    let mut devices = Vec::new();
    for device in names {
        let totals = Totals::on(device, &buffers);
        let small = Totals::on(device, &small_trial).cache;
        let doubled = Totals::on(device, &doubled_trial).cache;
        // With small = recurrent + kv and doubled = recurrent + 2 kv, the KV cache cancels out.
        let recurrent = small + small - doubled;
        devices.push(DeviceMemory {
            device: device.clone(),
            weights_bytes: Some(totals.weights_counted_once(weights_in_file)),
            repacked_bytes: Some(totals.repacked),
            kv_bytes: Some(totals.cache - recurrent),
            recurrent_bytes: Some(recurrent),
            compute_bytes: Some(totals.compute),
        });
    }
    Ok(Memory { n_ctx: context.capacity(), devices })
}

/// For a build without dry runs, which learns a context's size only by allocating it: fails if that
/// would exhaust the main memory. A context an eighth as large shows what the cache will take.
pub fn refuse_if_too_large(
    weights: &Rc<Weights>,
    settings: &Settings,
    capacity: Tokens,
) -> Result<()> {
    const FACTOR: u32 = 8;
    const SMALLEST_TRIAL: Tokens = Tokens(512);
    let trial_capacity = Tokens(capacity.0 / FACTOR);
    if trial_capacity < SMALLEST_TRIAL {
        return Ok(());
    }
    refuse_if_too_large(weights, settings, trial_capacity)?;
    let trial =
        Totals::on(CPU, &Context::new(weights.clone(), settings, trial_capacity)?.buffers());
    let (needed, available) =
        (Bytes(trial.cache.0 * u64::from(FACTOR)), HostMemory::read().available);
    if needed > available {
        return Err(Error::Engine(format!(
            "a cache of {capacity} tokens would take about {needed} of memory, and {available} is \
             available; this build can size a context only by allocating it"
        )));
    }
    Ok(())
}

/// Returns the buffers of a short-lived context of `capacity` tokens on the same model.
fn trial_buffers(
    context: &Context,
    settings: &Settings,
    capacity: Tokens,
) -> Result<Vec<BufferUse>> {
    // The cache of a sliding window is sized by the window plus a micro-batch, up to the context
    // size. A batch as long as the larger trial makes that cache grow like any other.
    let batch = Tokens(2 * CACHE_STEP);
    let settings = Settings { n_batch: batch, n_ubatch: batch, ..settings.clone() };
    Ok(Context::new(context.shared_model(), &settings, capacity)?.buffers())
}
