//! The candle engine, from Hugging Face's Rust library for machine learning. `loader.rs` loads a
//! model, and `running.rs` computes tokens with it.

mod attention_shape;
mod checkpoint;
mod device;
mod error;
mod families;
mod gguf;
mod limits;
mod loader;
mod matmul;
mod memory;
mod network;
mod observer;
mod rope;
mod running;
mod spans;
mod threads;

pub use loader::CandleLoader;
pub use matmul::CandleMatmuls;
pub use threads::{THREAD_VARIABLES, set_thread_variables};

use crate::record::{EngineBuild, EngineKind};

/// Rust's names for the vector instruction sets of x86 and ARM start with one of these.
const VECTOR_FEATURES: [&str; 10] =
    ["avx", "fma", "f16c", "amx", "neon", "dotprod", "i8mm", "fp16", "bf16", "sve"];

/// Returns candle's version, and the vector instructions that it was compiled with.
pub fn build() -> EngineBuild {
    let mut instructions = Vec::new();
    // build.rs sets this variable to the target features that the compiler was given.
    for feature in env!("DYNO_TARGET_FEATURES").split(',') {
        if VECTOR_FEATURES.iter().any(|prefix| feature.starts_with(prefix)) {
            instructions.push(feature.to_uppercase());
        }
    }
    EngineBuild {
        engine: EngineKind::Candle,
        version: "candle 0.11.1".into(),
        instructions,
        external: None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn records_name_the_only_version_of_candle_that_can_be_built() {
        let version = super::build().version.replace("candle ", "=");
        assert!(
            include_str!("../../../Cargo.toml").contains(&format!("candle-core = \"{version}\""))
        );
    }
}
