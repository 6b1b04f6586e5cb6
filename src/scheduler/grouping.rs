//! Splits rigs into groups that fit into memory together.

use super::free_memory::{BytesByDevice, FreeMemory};
use super::rig::{Group, Sharing, WorkerKey};
use crate::record::{Memory, Settings};
use crate::worker::RigId;

/// Each rig may need a worker of its own, so this limits the number of processes.
const MAX_RIGS_IN_GROUP: usize = 32;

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

fn add(total: &mut BytesByDevice, more: &BytesByDevice) {
    for (device, &bytes) in more {
        *total.entry(device.clone()).or_default() += bytes;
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
    let mut total = BytesByDevice::new();
    for (index, need) in ordered.iter().enumerate() {
        let shares_worker = index > 0 && ordered[index - 1].worker == need.worker;
        add(&mut total, &need.context);
        if !shares_worker {
            add(&mut total, &need.weights);
        }
        // An RPC server talks to only one process at a time.
        let may_join = free.holds(&total) && (shares_worker || !need.uses_rpc);
        match groups.last_mut() {
            Some(group) if may_join && group.rigs.len() < MAX_RIGS_IN_GROUP => {
                group.rigs.push(need.rig);
            }
            _ => {
                total = need.weights.clone();
                add(&mut total, &need.context);
                groups.push(Group { rigs: vec![need.rig], sharing });
            }
        }
    }
    groups
}
