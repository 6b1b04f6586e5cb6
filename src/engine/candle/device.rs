//! The one device that candle runs on.

use candle_core::{DType, Device};

use super::error::reason;
use crate::engine::backends;
use crate::error::{Error, Result};
use crate::native::backend;
use crate::record::{CacheType, LoadSettings, Placed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Cuda(usize),
    Metal(usize),
}

impl Target {
    /// By llama.cpp's names for devices. `layers` counts the output head.
    pub fn choose(load: &LoadSettings, layers: u32) -> Result<Self> {
        let refuse = |what: &str| Err(Error::Unsupported(format!("candle {what}")));
        backends::refuse_silent_fallback(load)?;
        let target = match load.devices.as_deref() {
            _ if !load.rpc.is_empty() => return refuse("has no RPC (-rpc)"),
            None if cfg!(feature = "cuda") => Self::Cuda(0),
            None if cfg!(feature = "metal") => Self::Metal(0),
            None | Some([]) => Self::Cpu,
            Some([name]) => {
                let number = |prefix: &str| name.to_uppercase().strip_prefix(prefix)?.parse().ok();
                match number("CUDA").map(Self::Cuda).or(number("MTL").map(Self::Metal)) {
                    Some(target) => backends::require_feature(name).map(|()| target)?,
                    None => {
                        return refuse(&format!(
                            "has no device {name}; it runs on the CPU, CUDA0 and so on, or MTL0"
                        ));
                    }
                }
            }
            Some(_) => return refuse("runs on one device only (-dev)"),
        };
        match u32::try_from(load.n_gpu_layers) {
            Ok(0) => Ok(Self::Cpu),
            Ok(some) if some < layers && target != Self::Cpu => {
                refuse("puts every layer on the GPU, or none (-ngl)")
            }
            _ => Ok(target),
        }
    }

    pub fn open(self) -> Result<Device> {
        let device = match self {
            Self::Cpu => Ok(Device::Cpu),
            Self::Cuda(ordinal) => Device::new_cuda(ordinal),
            Self::Metal(ordinal) => Device::new_metal(ordinal),
        };
        device.map_err(|error| {
            Error::Engine(format!("candle cannot open {}: {}", self.name(), reason(error)))
        })
    }

    fn name(self) -> String {
        match self {
            Self::Cpu => crate::record::CPU.to_owned(),
            Self::Cuda(ordinal) => format!("CUDA{ordinal}"),
            Self::Metal(ordinal) => format!("MTL{ordinal}"),
        }
    }

    /// Of activations and cache. The CPU is slower in 16 bits.
    pub fn number_type(self, runs_in_bf16: bool) -> (DType, CacheType) {
        if runs_in_bf16 && self != Self::Cpu {
            (DType::BF16, CacheType::Bf16)
        } else {
            (DType::F32, CacheType::F32)
        }
    }

    pub fn placed(self, layers: u32) -> Placed {
        // ggml numbers GPUs as candle does, and knows their PCI ids.
        let described = if self == Self::Cpu {
            Placed::on(self.name())
        } else {
            backend::describe(&self.name())
        };
        Placed { layers, ..described }
    }
}
