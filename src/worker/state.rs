//! What a worker holds between calls.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::engine::Loader;
use crate::error::{Error, Result};
use crate::measure::Rig;
use crate::measure::probe::Probe;
use crate::measure::respond::Responder;

/// The number by which a worker and its caller know a rig. The caller picks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct RigId(pub usize);

pub(crate) struct WorkerState {
    /// The rigs that time tests.
    pub rigs: OpenRigs<Rig>,
    /// The rigs that answer requests, for `run`.
    pub responders: OpenRigs<Responder>,
    /// The rigs that time single kernels, for `profile`.
    pub probes: OpenRigs<Probe>,
    pub loader: Box<dyn Loader>,
}

impl WorkerState {
    pub fn new(loader: Box<dyn Loader>) -> Self {
        Self {
            rigs: OpenRigs(HashMap::new()),
            responders: OpenRigs(HashMap::new()),
            probes: OpenRigs(HashMap::new()),
            loader,
        }
    }

    /// Frees the rig's cache and buffers, whatever its kind. On llama.cpp, the weights stay loaded.
    /// On candle, each rig has its own copy of the weights, which is freed too.
    pub fn close(&mut self, rig: RigId) {
        self.rigs.0.remove(&rig);
        self.responders.0.remove(&rig);
        self.probes.0.remove(&rig);
    }

    /// Returns `measured`, or an error if the model's file has changed. Memory-mapped weights
    /// change with their file, so they might no longer be those whose hash is in the record.
    pub fn if_model_unchanged<T>(&self, measured: Result<T>) -> Result<T> {
        self.loader.check_unchanged()?;
        measured
    }
}

/// The open rigs of one kind.
pub(crate) struct OpenRigs<T>(HashMap<RigId, T>);

impl<T> OpenRigs<T> {
    pub fn get(&mut self, rig: RigId) -> Result<&mut T> {
        self.0.get_mut(&rig).ok_or_else(|| Error::Engine(format!("rig {} is not open", rig.0)))
    }

    pub fn insert(&mut self, rig: RigId, opened: T) {
        self.0.insert(rig, opened);
    }
}
