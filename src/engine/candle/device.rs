//! Chooses the single device that candle runs on, and the number type that it computes in there.

use candle_core::{DType, Device};

use super::error::reason;
use crate::engine::backends;
use crate::error::{Error, Result};
use crate::native::backend;
use crate::record::{CPU, CacheType, LoadSettings, Placed};

/// A device that has been chosen but not yet opened. A GPU carries its number, as in `CUDA0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Cuda(usize),
    Metal(usize),
}

/// For `-ngl`, llama.cpp counts the output head as one more layer.
const OUTPUT_HEAD_LAYERS: u32 = 1;

fn unsupported(problem: &str) -> Error {
    Error::Unsupported(format!("candle {problem}"))
}

impl Target {
    /// Follows llama.cpp's flags `-dev` and `-ngl`, for a model with this many `layers`.
    pub fn choose(load: &LoadSettings, layers: u32) -> Result<Self> {
        backends::refuse_silent_fallback(load)?;
        if !load.rpc.is_empty() {
            return Err(unsupported("has no RPC (-rpc)"));
        }
        let target = match load.devices.as_deref() {
            None if cfg!(feature = "cuda") => Self::Cuda(0),
            None if backends::HAS_METAL => Self::Metal(0),
            None | Some([]) => Self::Cpu,
            Some([name]) => Self::gpu_named(name)?,
            Some(_) => return Err(unsupported("runs on one device only (-dev)")),
        };

        // A negative `-ngl` asks for all layers.
        let gpu_layers = u32::try_from(load.n_gpu_layers).unwrap_or(u32::MAX);
        if target == Self::Cpu || gpu_layers == 0 {
            return Ok(Self::Cpu);
        }
        if gpu_layers < layers + OUTPUT_HEAD_LAYERS {
            return Err(unsupported("puts every layer on the GPU, or none (-ngl)"));
        }
        Ok(target)
    }

    /// `name` is llama.cpp's name for the device, such as `CUDA0`.
    fn gpu_named(name: &str) -> Result<Self> {
        let number_after = |prefix: &str| name.to_uppercase().strip_prefix(prefix)?.parse().ok();
        let target = if let Some(number) = number_after("CUDA") {
            Self::Cuda(number)
        } else if let Some(number) = number_after("MTL") {
            Self::Metal(number)
        } else {
            return Err(unsupported(&format!(
                "has no device {name}; it runs on the CPU, CUDA0 and so on, or MTL0"
            )));
        };
        backends::require_feature(name)?;
        Ok(target)
    }

    pub fn open(self) -> Result<Device> {
        let device = match self {
            Self::Cpu => Ok(Device::Cpu),
            Self::Cuda(number) => Device::new_cuda(number),
            Self::Metal(number) => Device::new_metal(number),
        };
        device.map_err(|error| {
            Error::Engine(format!("candle cannot open {}: {}", self.name(), reason(error)))
        })
    }

    fn name(self) -> String {
        match self {
            Self::Cpu => CPU.to_owned(),
            Self::Cuda(number) => format!("CUDA{number}"),
            Self::Metal(number) => format!("MTL{number}"),
        }
    }

    /// Describes this device for the record, as the holder of all `layers` and the output head.
    pub fn placed(self, layers: u32) -> Placed {
        let described = match self {
            Self::Cpu => Placed::on(self.name()),
            // ggml numbers GPUs as candle does, and also knows their PCI ids.
            Self::Cuda(_) | Self::Metal(_) => backend::describe(&self.name()),
        };
        Placed { layers: layers + OUTPUT_HEAD_LAYERS, ..described }
    }
}

/// The type of a model's activations, which in candle is also the type of its KV cache.
#[derive(Clone, Copy)]
pub enum NumberType {
    F32,
    Bf16,
}

impl NumberType {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
        }
    }

    pub fn cache_type(self) -> CacheType {
        match self {
            Self::F32 => CacheType::F32,
            Self::Bf16 => CacheType::Bf16,
        }
    }
}
