//! The hosts of lanes that are loaded together, of which one runs at a time.

use serde::de::DeserializeOwned;

use super::Runner;
use super::lanes::{Lane, Loading};
use super::watch::Watch;
use crate::error::Result;
use crate::model::Model;
use crate::record::{Activity, Effective, EngineKind};
use crate::worker::{Host, Request};

struct Slot<'a> {
    runner: &'a Runner,
    model: &'a Model,
    engine: EngineKind,
    host: Option<Host>,
}

/// A seat is a lane's place among those that were given. Hosts start when they are first asked.
pub struct Hosts<'a> {
    /// For each seat, the slot of its host.
    owners: Vec<usize>,
    slots: Vec<Slot<'a>>,
    running: Option<usize>,
}

/// All end at once, and each is then waited for.
impl Drop for Hosts<'_> {
    fn drop(&mut self) {
        self.slots.iter_mut().flat_map(|slot| &mut slot.host).for_each(Host::dismiss);
    }
}

impl<'a> Hosts<'a> {
    /// `runner` gives the one for a lane.
    pub fn new(
        lanes: &[Lane],
        models: &'a [Model],
        loading: Loading,
        runner: impl Fn(&Lane) -> &'a Runner,
    ) -> Self {
        let first = |lane| lanes.iter().position(|other| other.shares_host_with(lane, loading));
        let slot = |lane: &Lane| Slot {
            runner: runner(lane),
            model: &models[lane.model],
            engine: lane.settings.engine,
            host: None,
        };
        Self {
            owners: lanes.iter().filter_map(first).collect(),
            slots: lanes.iter().map(slot).collect(),
            running: None,
        }
    }

    /// With one seat.
    pub fn single(runner: &'a Runner, model: &'a Model, engine: EngineKind) -> Self {
        Self {
            owners: vec![0],
            slots: vec![Slot { runner, model, engine, host: None }],
            running: None,
        }
    }

    /// Has each host work on the first of its seats' requests at once. `ask` then fetches the reply.
    pub fn start_together(&mut self, requests: impl Iterator<Item = (usize, Request)>) {
        for (seat, request) in requests.filter(|(seat, _)| self.owners[*seat] == *seat) {
            let Slot { runner, model, engine, host } = &mut self.slots[seat];
            // A host that cannot start says so when it is asked.
            *host = runner.start(model, *engine).ok();
            host.iter_mut().for_each(|host| host.ask_ahead(&request));
        }
    }

    pub fn share_one(&self, seat: usize, other: usize) -> bool {
        self.owners[seat] == self.owners[other]
    }

    /// Gives the seat a host that another wave has left, or ends the one that it has.
    pub fn replace(&mut self, seat: usize, host: Option<Host>) -> Option<Host> {
        std::mem::replace(&mut self.slots[self.owners[seat]].host, host)
    }

    /// Whether its host has ended, or has not started.
    pub fn is_vacant(&self, seat: usize) -> bool {
        self.slots[self.owners[seat]].host.as_ref().is_none_or(Host::is_lost)
    }

    /// Leaves the CPUs to the caller.
    pub fn rest(&mut self, watch: &Watch) {
        if let Some(last) = self.running.take() {
            watch.rest();
            self.slots[last].host.iter_mut().for_each(Host::suspend);
        }
    }

    fn host(&mut self, seat: usize, watch: &Watch) -> Result<&mut Host> {
        let (owner, is_vacant) = (self.owners[seat], self.is_vacant(seat));
        if self.running != Some(owner) {
            self.rest(watch);
            self.running = Some(owner);
        }
        let Slot { runner, model, engine, host } = &mut self.slots[owner];
        host.take_if(|_| is_vacant);
        Ok(match host {
            Some(host) => host,
            vacant => vacant.insert(runner.start(model, *engine)?),
        })
    }

    pub fn ask<T: DeserializeOwned>(
        &mut self,
        seat: usize,
        watch: &Watch,
        request: Request,
    ) -> Result<T> {
        self.host(seat, watch)?.ask(request)
    }

    /// Says what the following readings belong to.
    pub fn announce(
        &mut self,
        seat: usize,
        watch: &Watch,
        row: usize,
        activity: Activity,
        effective: Option<&Effective>,
    ) -> Result<()> {
        let process = self.host(seat, watch)?.process_id();
        watch.enter(row, activity, process, effective);
        Ok(())
    }
}
