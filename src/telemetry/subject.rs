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
    /// The GPU's address on the PCI bus, such as `0000:01:00.0`. It is empty for an Apple GPU.
    pub pci_id: String,
}

impl GpuId {
    /// Names a GPU by its address, for when no engine has given it a name.
    pub(super) fn at(pci_id: &str) -> Self {
        Self { name: format!("GPU {pci_id}"), pci_id: pci_id.to_owned() }
    }

    /// The addresses are compared as numbers, because NVML writes `00000000:0A:00.0` where ggml
    /// writes `0000:0a:00.0`.
    pub(super) fn is_at(&self, pci_id: &str) -> bool {
        parse_pci_id(pci_id).is_some_and(|address| parse_pci_id(&self.pci_id) == Some(address))
    }
}

/// Returns the hexadecimal numbers of an address of the form DOMAIN:BUS:DEVICE.FUNCTION.
fn parse_pci_id(pci_id: &str) -> Option<Vec<u32>> {
    pci_id.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect()
}
