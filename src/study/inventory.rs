//! What there is to measure with.

use std::path::Path;

use serde::Serialize;

use crate::engine::{self, Device};
use crate::record::{Absence, EngineBuild, EngineKind, Machine, Reading};
use crate::telemetry::Sampler;

#[derive(Clone, Debug, Serialize)]
pub struct Inventory {
    pub machine: Machine,
    pub devices: Vec<Device>,
    #[cfg(feature = "cuda")]
    pub cuda: Vec<crate::telemetry::cuda::CudaFacts>,
    pub builds: Vec<EngineBuild>,
    pub reading: Reading,
    pub absences: Vec<Absence>,
}

impl Inventory {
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
