//! llama.cpp's own account of the memory that a context and its model hold.

use std::ffi::c_void;

use regex::regex;

use super::api::api;
use super::context::Context;
use super::{backend, sys};
use crate::record::CPU;
use crate::units::Bytes;

/// The bytes in one type of buffer, by what they are used for.
#[derive(Debug, PartialEq)]
pub struct BufferUse {
    pub device: String,
    /// Whether this is the CPU's buffer of weights that were rearranged for faster kernels.
    pub is_repacked: bool,
    pub model: Bytes,
    /// The KV cache and the recurrent state together.
    pub cache: Bytes,
    pub compute: Bytes,
}

/// The callback that the shim calls once for each type of buffer.
type OnBufferType = unsafe extern "C" fn(
    user_data: *mut c_void,
    buffer_type: sys::ggml_backend_buffer_type_t,
    model_bytes: usize,
    cache_bytes: usize,
    compute_bytes: usize,
);

// This is defined in shim.cpp.
unsafe extern "C" {
    fn dyno_memory_breakdown(
        breakdown: unsafe extern "C" fn(),
        context: *const sys::llama_context,
        callback: OnBufferType,
        user_data: *mut c_void,
    );
}

impl Context {
    /// Lists the memory of this context and its model, with an entry for each type of buffer.
    pub fn buffers(&self) -> Vec<BufferUse> {
        let Some(breakdown) = api().memory_breakdown else {
            return from_log(&[self.model().load_log(), self.creation_log()].concat());
        };
        let mut list: Vec<BufferUse> = Vec::new();
        let user_data = (&raw mut list).cast();
        // SAFETY: the shim calls `add_to_list` only before it returns, while `list` is alive.
        unsafe { dyno_memory_breakdown(breakdown, self.raw(), add_to_list, user_data) };
        list.into_iter().flat_map(|buffer| self.split_among_members(buffer)).collect()
    }

    /// With `-sm tensor`, several GPUs share one type of buffer. llama.cpp then gives the size on the
    /// fullest of them, except that a dry run gives the weights and the cache of all together.
    fn split_among_members(&self, buffer: BufferUse) -> Vec<BufferUse> {
        let model = self.model();
        let members = backend::members(&buffer.device, model.load_log());
        if members.len() == 1 {
            return vec![BufferUse { device: members[0].clone(), ..buffer }];
        }
        let shares = model.shares(members.len());
        let share_given = if model.allocation().has_weights() {
            shares.iter().copied().fold(0.0, f64::max)
        } else {
            shares.iter().sum()
        };
        let mut split = Vec::new();
        for (device, share) in members.into_iter().zip(shares) {
            let part = |Bytes(size)| Bytes((size as f64 * share / share_given) as u64);
            split.push(BufferUse {
                device,
                model: part(buffer.model),
                cache: part(buffer.cache),
                ..buffer
            });
        }
        split
    }
}

/// For a build that gives no account, reads the log's lines such as
/// `llama_kv_cache:      CUDA0 KV buffer size =    90.00 MiB`. They are exact to about 5 KiB.
fn from_log(log: &str) -> Vec<BufferUse> {
    let line = regex!(r"(?m)^\w+: +(\S+) +(model |KV |RS |compute |)buffer size += +([0-9.]+) MiB");
    let mut list = Vec::new();
    for (_, [buffer_type, purpose, mebibytes]) in line.captures_iter(log).map(|it| it.extract()) {
        let size = Bytes((mebibytes.parse().unwrap_or(0.0) * f64::from(1 << 20)).round() as u64);
        let size_if = |is_purpose| if is_purpose { size } else { Bytes::ZERO };
        // The names are like CPU_Mapped, CPU_REPACK, AMX, CUDA0, CUDA_Host and Metal_Mapped.
        let (device, variant) = buffer_type.split_once('_').unwrap_or((buffer_type, ""));
        let is_repacked = device == "AMX" || (device == CPU && !["", "Mapped"].contains(&variant));
        let is_main_memory = is_repacked || variant == "Host" || device == "BLAS";
        list.push(BufferUse {
            device: if is_main_memory { CPU } else { device }.to_owned(),
            is_repacked,
            // ik_llama.cpp names no purpose for the weights.
            model: size_if(matches!(purpose, "model " | "")),
            cache: size_if(matches!(purpose, "KV " | "RS ")),
            compute: size_if(purpose == "compute "),
        });
    }
    list
}

/// # Safety
/// `list` points to a `Vec<BufferUse>`.
unsafe extern "C" fn add_to_list(
    list: *mut c_void,
    buffer_type: sys::ggml_backend_buffer_type_t,
    model_bytes: usize,
    cache_bytes: usize,
    compute_bytes: usize,
) {
    // SAFETY: the caller guarantees the type behind the pointer.
    let list = unsafe { &mut *list.cast::<Vec<BufferUse>>() };
    // ggml calls a buffer "host" if it holds plain tensors in main memory. A repacked one does not.
    let registry = api().registry.as_ref().expect("a build with an account has a registry");
    // SAFETY: buffer types are never freed.
    let is_host = unsafe { (registry.ggml_backend_buft_is_host)(buffer_type) };
    let device = backend::device_of(buffer_type);
    list.push(BufferUse {
        is_repacked: device == CPU && !is_host,
        device,
        model: Bytes(model_bytes as u64),
        cache: Bytes(cache_bytes as u64),
        compute: Bytes(compute_bytes as u64),
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_gives_each_buffer_its_device_and_purpose() {
        let log = "load_tensors:   CPU_Mapped model buffer size =     2.00 MiB
load_tensors:  CPU_AARCH64 model buffer size =     1.50 MiB
llm_load_tensors:      CUDA0 buffer size =     3.00 MiB
llama_context:  CUDA_Host  output buffer size =     0.19 MiB
llama_kv_cache_unified:      CUDA0 KV buffer size =     4.00 MiB
llama_context:  CUDA_Host compute buffer size =     5.00 MiB
";
        let summary = |buffer: &BufferUse| {
            let sizes = [buffer.model, buffer.cache, buffer.compute].map(|size| size.0 >> 19);
            format!("{} {} {sizes:?}", buffer.device, buffer.is_repacked)
        };
        assert_eq!(
            Vec::from_iter(from_log(log).iter().map(summary)),
            [
                "CPU false [4, 0, 0]",
                "CPU true [3, 0, 0]",
                "CUDA0 false [6, 0, 0]",
                "CUDA0 false [0, 8, 0]",
                "CPU false [0, 0, 10]",
            ]
        );
    }
}
