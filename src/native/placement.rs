//! llama.cpp's `--fit`, which chooses the devices for a model's layers by their free memory.

use std::path::PathBuf;
use std::ptr;

use super::api::{api, lacks};
use super::c_strings::{c_path, from_c_string};
use super::context_params::context_params;
use super::model_params::{END_OF_OVERRIDES, ModelParams};
use super::{log, sys};
use crate::error::{Error, Result};
use crate::record::{LoadSettings, Settings};
use crate::units::Tokens;

const MIB: usize = 1 << 20;

/// Returns load settings whose placement leaves `fit_target` MiB free on each device, with a
/// context of `capacity` tokens for each sequence.
pub fn fit(shards: &[PathBuf], settings: &Settings, capacity: Tokens) -> Result<LoadSettings> {
    // The function is in llama.cpp's `common` library, and takes the bundled version's structs.
    if !api().is_bundled() {
        return Err(lacks("-fitt or -fitc", "a C interface for fitting"));
    }
    let load = &settings.load;
    // llama.cpp chooses only the settings that are at their defaults.
    let unplaced = LoadSettings {
        n_gpu_layers: -1,
        n_cpu_moe: 0,
        tensor_split: Vec::new(),
        tensor_overrides: Vec::new(),
        ..load.clone()
    };
    let mut model = ModelParams::new(&unplaced)?;
    let mut context = context_params(settings, capacity.max(load.fit_min_ctx))?;
    let path = c_path(&shards[0])?;
    let mut margins = vec![load.fit_target as usize * MIB; llama_cpp_2::max_devices()];

    // llama.cpp writes its choice into these two arrays, and into the model's `n_gpu_layers`.
    let mut tensor_split = vec![0.0; llama_cpp_2::max_devices()];
    // SAFETY: the function only returns a constant.
    let most_overrides = unsafe { sys::llama_max_tensor_buft_overrides() };
    let mut overrides = vec![END_OF_OVERRIDES; most_overrides + 1];
    // SAFETY: the arrays have the lengths that llama.cpp's common/fit.h asks for, and outlive the call.
    let (status, log) = log::capture(|| unsafe {
        sys::llama_rs_fit_params(
            path.as_ptr(),
            (&raw mut model.params.raw).cast(),
            (&raw mut context.raw).cast(),
            tensor_split.as_mut_ptr(),
            overrides.as_mut_ptr(),
            margins.as_mut_ptr(),
            load.fit_min_ctx.0,
            ptr::null(),
            sys::GGML_LOG_LEVEL_ERROR,
        )
    });
    if status != 0 {
        return Err(Error::Engine(format!("no placement fits: {}", log.reason())));
    }

    let mut tensor_overrides = Vec::new();
    for entry in overrides.iter().take_while(|entry| !entry.pattern.is_null()) {
        // SAFETY: the patterns that llama.cpp returns, and the names of buffer types, are static.
        unsafe {
            let buffer_type = from_c_string(sys::ggml_backend_buft_name(entry.buft));
            tensor_overrides.push((from_c_string(entry.pattern), buffer_type));
        }
    }
    let n_gpu_layers = model.params.get("n_gpu_layers").expect("every build has it") as i32;
    // Without the zeros at its end, a placement that changes nothing equals the defaults.
    while tensor_split.pop_if(|share| *share == 0.0).is_some() {}
    Ok(LoadSettings { n_gpu_layers, tensor_split, tensor_overrides, ..unplaced })
}
