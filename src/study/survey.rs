//! Finds out what can run and what it needs, before anything is loaded or timed.

use std::collections::{BTreeMap, HashMap};

use super::lanes::{self, Lane, Loading};
use super::{Runner, failure};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::native::backend::Device;
use crate::record::{
    CPU, DeviceMemory, EngineKind, HostMemory, LoadMode, Memory, Row, Settings, Switch, Test,
};
use crate::units::{Bytes, Tokens};
use crate::worker::{Host, Request};

/// Checks every model and row, notes each row's memory, and groups the lanes by what fits together.
pub fn plan(
    rows: &mut [Row],
    mut lanes: Vec<Lane>,
    models: &[Model],
    runner: &Runner,
    loading: Loading,
) -> Result<Vec<Vec<Lane>>> {
    let mut subjects: Vec<_> =
        lanes.iter().map(|lane| (lane.model, lane.settings.engine)).collect();
    subjects.sort_by_key(|&(model, engine)| (model, engine as u8));
    subjects.dedup();

    let (mut room, mut refusals) = (Room::default(), Vec::new());
    for (model, engine) in subjects {
        let mut surveyor = Surveyor::new(runner, &models[model], engine)?;
        for lane in
            lanes.iter_mut().filter(|lane| (lane.model, lane.settings.engine) == (model, engine))
        {
            let placed = surveyor.place(&lane.settings, lane.capacity(rows).unwrap_or_default());
            let mut here = Room::default();
            for &row in &lane.rows {
                let forecast = placed
                    .as_ref()
                    .map_err(|error| Error::Engine(error.to_string()))
                    .and_then(|settings| {
                        rows[row].memory = surveyor.forecast(settings, rows[row].test)?;
                        if here.0.is_empty() {
                            here = surveyor.room()?;
                        }
                        rows[row].memory.iter().try_for_each(|memory| here.admit(memory, settings))
                    });
                if let Err(error) = forecast {
                    runner.interrupt.check()?;
                    rows[row].status = failure(&error, &lane.settings)?;
                    refusals.extend(matches!(error, Error::Unsupported(_)).then_some(error));
                }
            }
            room.0.extend(here.0);
            lane.settings = placed.unwrap_or_else(|_| lane.settings.clone());
        }
    }
    // Then it is the request that is at fault, not a case.
    if refusals.len() == rows.len() {
        return Err(refusals.swap_remove(0));
    }
    Ok(lanes::waves(lanes, rows, models, &room, loading))
}

/// Asks one engine about one model, in a host that is replaced if it dies.
pub struct Surveyor<'a> {
    runner: &'a Runner,
    model: &'a Model,
    engine: EngineKind,
    host: Option<Host>,
}

impl<'a> Surveyor<'a> {
    /// Fails if the engine cannot run the model at all.
    pub fn new(runner: &'a Runner, model: &'a Model, engine: EngineKind) -> Result<Self> {
        let mut host = runner.start(model, engine)?;
        host.ask::<()>(Request::Check).map_err(|error| match error {
            Error::Engine(reason) => {
                Error::bad_file(model.files.path(), format!("{engine} cannot load it: {reason}"))
            }
            other => other,
        })?;
        Ok(Self { runner, model, engine, host: Some(host) })
    }

    pub fn ask<T: serde::de::DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        let host = match self.host.take().filter(|host| !host.is_lost()) {
            Some(host) => host,
            None => self.runner.start(self.model, self.engine)?,
        };
        self.host.insert(host).ask(request)
    }

    /// Ends its host, which may hold an RPC server's one connection.
    pub fn stand_aside(&mut self) {
        self.host = None;
    }

    /// The settings, with the placement that the engine may have been asked to choose.
    pub fn place(&mut self, settings: &Settings, capacity: Tokens) -> Result<Settings> {
        let load = self.ask(Request::Place { settings: settings.clone(), capacity })?;
        Ok(Settings { load, ..settings.clone() })
    }

    pub fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>> {
        self.ask(Request::Forecast { settings: settings.clone(), test })
    }

    /// The free memory of each device.
    pub fn room(&mut self) -> Result<Room> {
        let devices: Vec<Device> =
            if self.engine == EngineKind::Llama { self.ask(Request::Devices)? } else { Vec::new() };
        let mut free: HashMap<_, _> =
            devices.into_iter().map(|device| (device.name, device.free_bytes)).collect();
        free.insert(CPU.into(), HostMemory::read().available);
        Ok(Room(free))
    }
}

#[derive(Default)]
pub struct Room(pub HashMap<String, Bytes>);

/// Bytes by device.
pub type Need = BTreeMap<String, Bytes>;

impl Room {
    /// Refuses a context that would have the system kill some process, perhaps not ours.
    /// Mapped weights are left out, since the system can drop and reread them.
    pub fn admit(&self, memory: &Memory, settings: &Settings) -> Result<()> {
        let host = memory.devices.iter().filter(|device| device.device == CPU);
        let is_mapped = matches!(settings.load.load_mode, LoadMode::Auto | LoadMode::Mmap)
            || settings.load.lazy_mode == Switch::On;
        let held = |device: &DeviceMemory| {
            if is_mapped { device.repacked_bytes } else { device.weights_bytes }
        };
        let needed: Bytes =
            host.map(|device| device.context() + held(device).unwrap_or_default()).sum();
        match self.0.get(CPU) {
            Some(&free) if needed > free => Err(Error::Engine(format!(
                "with this context it needs {needed} of memory, and {free} is available"
            ))),
            _ => Ok(()),
        }
    }

    /// Whether all of this can be loaded at once, with a fifth of each device to spare.
    pub fn holds(&self, need: &Need) -> bool {
        need.iter()
            .all(|(device, bytes)| self.0.get(device).is_some_and(|free| bytes.0 <= free.0 / 5 * 4))
    }
}
