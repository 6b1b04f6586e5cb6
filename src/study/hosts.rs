//! The hosts of lanes that are loaded together, of which one runs at a time.

use serde::de::DeserializeOwned;

use super::Runner;
use super::lanes::Lane;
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

impl<'a> Hosts<'a> {
    /// Lanes share a host where they can share their weights.
    pub fn shared(runner: &'a Runner, models: &'a [Model], lanes: &[Lane]) -> Self {
        let first = |lane| lanes.iter().position(|other| other.shares_host_with(lane));
        let seats = lanes.iter().map(|lane| (runner, &models[lane.model], lane.settings.engine));
        Self { owners: lanes.iter().filter_map(first).collect(), ..Self::apart(seats) }
    }

    pub fn apart(seats: impl IntoIterator<Item = (&'a Runner, &'a Model, EngineKind)>) -> Self {
        let slot = |(runner, model, engine)| Slot { runner, model, engine, host: None };
        let slots = Vec::from_iter(seats.into_iter().map(slot));
        Self { owners: (0..slots.len()).collect(), slots, running: None }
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
