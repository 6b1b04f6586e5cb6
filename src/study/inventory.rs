//! Describes this machine's devices, engines and sensors, for `llm-dyno devices`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use crate::builds::Build;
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
    /// What each build that `--llama-cpp` names can do.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub llama_cpp: Vec<BuildAbilities>,
    /// One reading of all the sensors.
    pub reading: Reading,
    /// The quantities that are missing from `reading`, each with the reason.
    pub absences: Vec<Absence>,
}

#[derive(Clone, Debug, Serialize)]
pub struct BuildAbilities {
    pub build: EngineBuild,
    /// Where the layouts of its parameters came from: `header` or `fingerprint`.
    pub layout_source: &'static str,
    pub devices: Vec<Device>,
    /// What it cannot do that the bundled llama.cpp can, with the reason for each.
    pub lacks: BTreeMap<String, String>,
}

impl BuildAbilities {
    fn of(build: &Build) -> Self {
        let inspection = &build.inspection;
        Self {
            build: build.description(),
            layout_source: if inspection.has_header { "header" } else { "fingerprint" },
            devices: inspection.devices.clone(),
            lacks: inspection.lacks.iter().cloned().collect(),
        }
    }
}

impl Inventory {
    /// Inspects the machine. `nvml_library` overrides the path of NVIDIA's management library.
    pub fn take(nvml_library: Option<&Path>, builds: &[Option<Build>]) -> Self {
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
            llama_cpp: builds.iter().flatten().map(BuildAbilities::of).collect(),
            reading,
            absences,
        }
    }
}
