//! Describes this machine's devices, engines and sensors, for `llm-dyno devices`.

use std::path::Path;

use serde::Serialize;

use crate::engine::{self, Device};
use crate::record::{Absence, EngineBuild, EngineKind, Machine, Reading};
use crate::telemetry::Sampler;

/// The hardware and software that measurements on this machine can use.
#[derive(Clone, Debug, Serialize)]
pub struct Inventory {
    pub machine: Machine,
    /// The devices that the engines can compute on.
    pub devices: Vec<Device>,
    /// What the CUDA driver reports about each GPU.
    #[cfg(feature = "cuda")]
    pub cuda: Vec<crate::telemetry::cuda::CudaFacts>,
    /// The version and build options of each engine.
    pub builds: Vec<EngineBuild>,
    /// One reading of all the sensors.
    pub reading: Reading,
    /// The quantities that are missing from `reading`, each with the reason.
    pub absences: Vec<Absence>,
}

impl Inventory {
    /// Inspects the machine. `nvml_library` overrides the path of NVIDIA's management library.
    pub fn take(nvml_library: Option<&Path>) -> Self {
        let (reading, absences) = Sampler::read_once(nvml_library);
        #[cfg(feature = "cuda")]
        let (cuda, absences) = match crate::telemetry::cuda::facts() {
            Ok(facts) => (facts, absences),
            Err(error) => {
                let absence = Absence {
                    quantity: "CUDA".into(),
                    reason: error.to_string(),
                    first_ns: reading.at_ns,
                    last_ns: reading.at_ns,
                };
                (Vec::new(), [absences, vec![absence]].concat())
            }
        };
        Self {
            machine: Machine::detect(),
            devices: engine::devices(),
            #[cfg(feature = "cuda")]
            cuda,
            builds: EngineKind::ALL.iter().copied().map(engine::build).collect(),
            reading,
            absences,
        }
    }
}
