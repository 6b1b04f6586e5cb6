//! Splits rigs into groups that fit into memory together.

use super::free_memory::{BytesByDevice, FreeMemory};
use super::rig::{Group, Sharing, WorkerKey};
use crate::record::{CPU, Memory, Settings};
use crate::units::Bytes;
use crate::worker::RigId;

/// Each rig may need a worker of its own, so this limits the number of processes.
const MAX_RIGS_IN_GROUP: usize = 32;
/// What a GPU's driver takes for each process that uses the GPU. CUDA's is some hundreds of MiB.
const DRIVER_BYTES_PER_PROCESS: Bytes = Bytes(512 << 20);

/// What one rig takes while it is open.
pub(super) struct RigNeed {
    pub rig: RigId,
    pub worker: WorkerKey,
    pub uses_rpc: bool,
    /// Rigs in one worker need these only once.
    pub weights: BytesByDevice,
    pub context: BytesByDevice,
}

impl RigNeed {
    pub fn add_forecast(&mut self, memory: &Memory, settings: &Settings) {
        for device in &memory.devices {
            let weights = device.required(settings).total() - device.context();
            self.weights.insert(device.device.clone(), weights);
            self.context.insert(device.device.clone(), device.context());
        }
    }
}

/// What the rigs of one group take together.
#[derive(Default)]
struct Total {
    weights: BytesByDevice,
    /// The caches, the compute buffers, and what a GPU's driver takes for each further process.
    rest: BytesByDevice,
}

impl Total {
    fn add(&mut self, need: &RigNeed, shares_worker: bool) {
        for (device, &bytes) in &need.context {
            *self.rest.entry(device.clone()).or_default() += bytes;
        }
        if shares_worker {
            return;
        }
        for (device, &bytes) in &need.weights {
            // The first process on a GPU adds nothing for the driver. The free memory was read by
            // a process that was using the GPU, so one such amount is already missing from it.
            if device != CPU && self.weights.contains_key(device) {
                *self.rest.entry(device.clone()).or_default() += DRIVER_BYTES_PER_PROCESS;
            }
            *self.weights.entry(device.clone()).or_default() += bytes;
        }
    }
}

/// Fills one group after another, as far as the free memory allows. The rigs keep their order,
/// except that those of one worker are moved next to each other, to share its weights.
pub(super) fn groups(rigs: Vec<RigNeed>, free: &FreeMemory, sharing: Sharing) -> Vec<Group> {
    let mut ordered: Vec<RigNeed> = Vec::new();
    for need in rigs {
        match ordered.iter().rposition(|other| other.worker == need.worker) {
            Some(last_of_worker) => ordered.insert(last_of_worker + 1, need),
            None => ordered.push(need),
        }
    }

    let mut groups: Vec<Group> = Vec::new();
    let mut total = Total::default();
    for (index, need) in ordered.iter().enumerate() {
        let shares_worker = index > 0 && ordered[index - 1].worker == need.worker;
        total.add(need, shares_worker);
        // An RPC server talks to only one process at a time.
        let may_join = free.holds(&total.weights, &total.rest) && (shares_worker || !need.uses_rpc);
        match groups.last_mut() {
            Some(group) if may_join && group.rigs.len() < MAX_RIGS_IN_GROUP => {
                group.rigs.push(need.rig);
            }
            _ => {
                total = Total::default();
                total.add(need, false);
                groups.push(Group { rigs: vec![need.rig], sharing });
            }
        }
    }
    groups
}
