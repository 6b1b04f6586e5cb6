//! The workers that are alive. It starts them when they are needed, forgets those that have ended,
//! and lets only one use the CPUs at a time.

use std::collections::{HashMap, HashSet};

use super::case::Models;
use super::monitor::Monitor;
use super::rig::{Purpose, WorkerKey};
use super::runner::Runner;
use crate::builds::Build;
use crate::engine::{EngineSpec, Libraries};
use crate::error::{Error, Result};
use crate::record::Effective;
use crate::worker::calls::Call;
use crate::worker::{RigId, StallLimit, Worker};

/// What is known of a rig while it is open. It is forgotten when the rig closes or its worker ends.
pub(super) struct OpenRigState {
    pub effective: Effective,
    pub stall_limit: StallLimit,
    pub is_warm: bool,
    /// The rows in which `effective` has been noted.
    pub noted_rows: HashSet<usize>,
}

pub(super) struct LiveWorker {
    key: WorkerKey,
    pub worker: Worker,
    pub open_rigs: HashMap<RigId, OpenRigState>,
}

/// RPC servers of which one has stopped answering.
struct SilentServers {
    servers: Vec<String>,
    reason: String,
}

pub(super) struct Workers<'a> {
    pub runner: &'a Runner,
    pub models: Models,
    pub builds: Vec<Build>,
    pub monitor: Monitor,
    live: Vec<LiveWorker>,
    /// The worker that was called last, unless it has been paused since.
    running: Option<WorkerKey>,
    silent: Vec<SilentServers>,
}

impl<'a> Workers<'a> {
    pub fn new(runner: &'a Runner, models: Models) -> Self {
        let monitor = Monitor::default();
        let builds = runner.builds.clone();
        Self {
            runner,
            models,
            builds,
            monitor,
            live: Vec::new(),
            running: None,
            silent: Vec::new(),
        }
    }

    /// Returns the files of an external build, and `None` for any other engine.
    fn libraries_of(&self, engine: &EngineSpec) -> Result<Option<&Libraries>> {
        let EngineSpec::External(name) = engine else { return Ok(None) };
        let Some(build) = self.builds.iter().find(|build| build.name() == name) else {
            return Err(Error::Usage(format!("the runner has no build named {}", name.label)));
        };
        build.check_unchanged()?;
        Ok(Some(&build.libraries))
    }

    pub fn find(&mut self, key: &WorkerKey) -> Option<&mut LiveWorker> {
        self.live.iter_mut().find(|live| live.key == *key)
    }

    pub fn open_rig(&self, rig: RigId) -> Option<&OpenRigState> {
        self.live.iter().find_map(|live| live.open_rigs.get(&rig))
    }

    pub fn open_rig_mut(&mut self, rig: RigId) -> Option<&mut OpenRigState> {
        self.live.iter_mut().find_map(|live| live.open_rigs.get_mut(&rig))
    }

    /// Starts the worker if it is not alive. Other workers go on as they are.
    ///
    /// `servers` are the RPC servers that it is going to use. If those have fallen silent before,
    /// this fails at once, so that not every remaining row waits for its own time limit.
    pub fn start(&mut self, key: &WorkerKey, servers: &[String]) -> Result<&mut LiveWorker> {
        if let Some(silent) = self.silent.iter().find(|silent| silent.servers == servers) {
            return Err(Error::Stalled(silent.reason.clone()));
        }
        if self.find(key).is_none() {
            let Runner { placement, interrupt, .. } = self.runner;
            let model = &self.models.0[key.model];
            let libraries = self.libraries_of(&key.engine)?;
            let threads = match key.purpose {
                Purpose::Measuring { threads, .. } => threads,
                Purpose::Planning => None,
            };
            let worker =
                Worker::start(placement, model, &key.engine, libraries, threads, interrupt)?;
            self.live.push(LiveWorker { key: key.clone(), worker, open_rigs: HashMap::new() });
        }
        Ok(self.find(key).expect("it is alive now"))
    }

    /// Makes this the one worker that uses the CPUs.
    pub fn switch_to(&mut self, key: &WorkerKey, servers: &[String]) -> Result<&mut LiveWorker> {
        if self.running.as_ref() != Some(key) {
            self.pause();
            self.running = Some(key.clone());
        }
        self.start(key, servers)
    }

    /// Pauses the worker that was called last.
    pub fn pause(&mut self) {
        let Some(key) = self.running.take() else { return };
        self.monitor.end_interval();
        if let Some(live) = self.find(&key) {
            live.worker.pause();
        }
    }

    /// If the worker ends during the call, its rigs count as closed, and the next call starts a new one.
    pub fn call<C: Call>(
        &mut self,
        key: &WorkerKey,
        servers: &[String],
        limit: StallLimit,
        call: C,
    ) -> Result<C::Reply> {
        let reply = self.switch_to(key, servers)?.worker.call(call, limit);
        self.live.retain(|live| !live.worker.has_ended());
        match reply {
            Err(Error::Stalled(stall)) if !servers.is_empty() => {
                let reason = format!(
                    "{stall}: an RPC server ({}) is not answering, or is busy with another client",
                    servers.join(", ")
                );
                let servers = servers.to_vec();
                self.silent.push(SilentServers { servers, reason: reason.clone() });
                Err(Error::Stalled(reason))
            }
            reply => reply,
        }
    }

    /// Ends the workers for which `is_unwanted` holds, and waits until their memory is free.
    pub fn end(&mut self, is_unwanted: impl Fn(&WorkerKey) -> bool) {
        if self.running.as_ref().is_some_and(&is_unwanted) {
            self.monitor.end_interval();
            self.running = None;
        }
        // Killing all before waiting for any lets them free their memory at the same time.
        for live in &mut self.live {
            if is_unwanted(&live.key) {
                live.worker.kill();
            }
        }
        self.live.retain(|live| !is_unwanted(&live.key));
    }
}
