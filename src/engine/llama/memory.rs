//! llama.cpp's own account of its buffers, by device and purpose.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::native::backend;
use crate::native::buffers::BufferUse;
use crate::native::context::{CACHE_STEP, Context};
use crate::record::{DeviceMemory, Memory, Placed, Settings};
use crate::units::{Bytes, Tokens};

fn total(buffers: &[BufferUse], device: &str, bytes: impl Fn(&BufferUse) -> Bytes) -> Bytes {
    buffers.iter().filter(|buffer| buffer.device == device).map(bytes).sum()
}

/// Every device with a layer or a buffer, so one that is not listed has been given no work.
pub fn placement(context: &Context, stored: Bytes) -> Vec<Placed> {
    let (buffers, layers) = (context.buffers(), context.model().layers());
    let used =
        buffers.iter().filter(|buffer| buffer.model + buffer.cache + buffer.compute > Bytes::ZERO);
    let devices: BTreeSet<_> = used.map(|buffer| &buffer.device).chain(layers.keys()).collect();
    let placed = devices.into_iter().map(|device| Placed {
        layers: layers.get(device).copied().unwrap_or(0),
        weights_bytes: Some(total(&buffers, device, |buffer| buffer.model).min(stored)),
        cache_bytes: Some(total(&buffers, device, |buffer| buffer.cache)),
        compute_bytes: Some(total(&buffers, device, |buffer| buffer.compute)),
        ..backend::describe(device)
    });
    placed.collect()
}

/// `stored` is the size of the weights in the file.
pub fn account(context: &Context, settings: &Settings, stored: Bytes) -> Result<Memory> {
    // llama.cpp adds recurrent state and KV cache up. Only the cache grows with the context.
    let probe = |steps: u32| {
        let settings = Settings {
            n_batch: Tokens(2 * CACHE_STEP),
            n_ubatch: Tokens(2 * CACHE_STEP),
            ..settings.clone()
        };
        Context::new(context.shared_model(), &settings, Tokens(steps * CACHE_STEP))
            .map(|probe| probe.buffers())
    };
    let (small, large) = if context.model().traits().recurrent {
        (probe(1)?, probe(2)?)
    } else {
        Default::default()
    };

    let buffers = context.buffers();
    let mut devices = BTreeMap::new();
    for device in buffers.iter().map(|buffer| &buffer.device) {
        let cache = |buffers| total(buffers, device, |buffer| buffer.cache);
        let recurrent = cache(&small) + cache(&small) - cache(&large);
        let repacked =
            total(
                &buffers,
                device,
                |buffer| if buffer.is_repacked { buffer.model } else { Bytes::ZERO },
            );
        let memory = DeviceMemory {
            device: device.clone(),
            weights_bytes: Some(total(&buffers, device, |buffer| buffer.model).min(stored)),
            repacked_bytes: Some(repacked),
            kv_bytes: Some(cache(&buffers) - recurrent),
            recurrent_bytes: Some(recurrent),
            compute_bytes: Some(total(&buffers, device, |buffer| buffer.compute)),
        };
        devices.insert(device, memory);
    }
    Ok(Memory { n_ctx: context.capacity(), devices: devices.into_values().collect() })
}
