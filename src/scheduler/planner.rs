//! Asks an engine about a model without loading its weights.

use super::free_memory::FreeMemory;
use super::rig::{Purpose, WorkerKey};
use super::workers::Workers;
use crate::engine::EngineSpec;
use crate::error::{Error, Result};
use crate::record::{CPU, Memory, Settings, Test};
use crate::units::{Bytes, Tokens};
use crate::worker::StallLimit;
use crate::worker::calls::{self, Call};

/// Answers questions about one model on one engine, with one set of settings.
///
/// A forecast is the engine's own figure for the memory that a test will need. llama.cpp can give
/// one without allocating anything, and candle cannot give one.
pub(crate) struct Planner<'s, 'a> {
    workers: &'s mut Workers<'a>,
    key: WorkerKey,
    settings: Settings,
}

impl<'s, 'a> Planner<'s, 'a> {
    /// Fails if the engine cannot run the model at all.
    pub(super) fn new(
        workers: &'s mut Workers<'a>,
        model: usize,
        engine: EngineSpec,
        settings: &Settings,
    ) -> Result<Self> {
        let key = WorkerKey { model, engine, purpose: Purpose::Planning };
        // Only one planning worker lives at a time, since an RPC server takes only one client.
        workers.end(|other| other.purpose == Purpose::Planning && *other != key);
        if workers.find(&key).is_none() {
            match workers.call(&key, &[], StallLimit::WITHOUT_WEIGHTS, calls::Check) {
                Err(Error::Engine(reason)) => {
                    let path = workers.models.0[model].files.path();
                    let problem = format!("{} cannot load it: {reason}", settings.engine);
                    return Err(Error::bad_file(path, problem));
                }
                checked => checked?,
            }
        }
        Ok(Self { workers, key, settings: settings.clone() })
    }

    pub fn call<C: Call>(&mut self, call: C) -> Result<C::Reply> {
        let servers = &self.settings.load.rpc;
        self.workers.call(&self.key, servers, StallLimit::WITHOUT_WEIGHTS, call)
    }

    /// Lets the engine choose which layers go where, if the settings ask for that. The following
    /// questions are about that placement. Returns the settings with it.
    pub fn place(&mut self, capacity: Tokens) -> Result<Settings> {
        self.settings.load =
            self.call(calls::Place { settings: self.settings.clone(), capacity })?;
        Ok(self.settings.clone())
    }

    /// Refuses a test that cannot run, and gives its memory if the engine knows that in advance.
    pub fn forecast(&mut self, test: Test) -> Result<Option<Memory>> {
        self.call(calls::Forecast { settings: self.settings.clone(), test })
    }

    /// For an engine without a forecast, the main memory that the test needs at the least.
    pub fn least_memory(&mut self, test: Test) -> Result<Bytes> {
        self.call(calls::LeastMemory { settings: self.settings.clone(), test })
    }

    /// Refuses a test that does not fit into the main memory. `forecast` is that of the test.
    pub fn admit(
        &mut self,
        test: Test,
        forecast: Option<&Memory>,
        free: &FreeMemory,
    ) -> Result<()> {
        match forecast {
            Some(memory) => free.admit(memory, &self.settings),
            None => free.admit_bytes(self.least_memory(test)?),
        }
    }

    /// Reads the free memory of the CPU, and of each GPU that a forecast uses. Other GPUs are left
    /// alone, since asking a CUDA device takes some of its memory.
    pub fn free_memory(&mut self, forecast: Option<&Memory>) -> Result<FreeMemory> {
        let used = forecast.iter().flat_map(|memory| &memory.devices).map(|it| it.device.clone());
        let gpus = used.filter(|name| name != CPU).collect();
        Ok(FreeMemory::of(self.call(calls::Devices { gpus })?))
    }
}
