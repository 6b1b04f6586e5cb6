//! Says which work the sensors' readings belong to.

use crate::record::Activity;

/// The work that is being measured. Each reading belongs to one subject.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    /// The index of the row in the record.
    pub row: usize,
    pub phase: Activity,
    /// The id of the process in which the engine runs.
    pub process: u32,
    /// The GPUs that the engine uses.
    pub gpus: Vec<GpuId>,
}

/// Identifies a GPU both to the engine and to the driver.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuId {
    /// The name under which readings are stored, such as `CUDA0`.
    pub name: String,
    /// The GPU's address on the PCI bus, such as `0000:01:00.0`.
    pub pci_id: String,
}
