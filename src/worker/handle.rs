//! The caller's end of a worker, whether that is in this process or in a child.

use std::time::Duration;

use super::calls::Call;
use super::child::ChildProcess;
use super::interrupt::Interrupt;
use super::placement::Placement;
use super::protocol::{self, Hello};
use super::stall::StallLimit;
use super::state::WorkerState;
use crate::engine::{EngineSpec, Inspection, Libraries};
use crate::error::{Error, Result};
use crate::model::Model;

/// An engine's threads spin for a while after their work, and would slow the next engine's. Where
/// a worker cannot be stopped, the next one waits this long.
const SPIN_DOWN: Duration = Duration::from_millis(15);

/// One model on one engine.
pub(crate) struct Worker {
    location: Location,
    interrupt: Interrupt,
}

enum Location {
    InProcess(Box<WorkerState>),
    Child(ChildProcess),
}

fn needs_workers() -> Error {
    Error::Usage("another build of llama.cpp needs `Placement::Workers`".into())
}

/// Finds out what a build of llama.cpp can do. Fails if it cannot be loaded.
pub(crate) fn inspect(placement: &Placement, libraries: &Libraries) -> Result<Inspection> {
    match placement {
        Placement::Workers { program, verbose } => {
            ChildProcess::inspect(program, libraries, *verbose)
        }
        Placement::InProcess(_) => Err(needs_workers()),
    }
}

impl Worker {
    /// `llama_cpp` has the files of the build that `engine` names, if that is an external one.
    pub fn start(
        placement: &Placement,
        model: &Model,
        engine: &EngineSpec,
        llama_cpp: Option<&Libraries>,
        threads: Option<u32>,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let hello = Hello {
            protocol: protocol::VERSION,
            model: model.clone(),
            engine: engine.kind(),
            verbose: matches!(placement, Placement::Workers { verbose: true, .. }),
            llama_cpp: llama_cpp.cloned(),
        };
        let location = match (engine, placement) {
            (EngineSpec::Binary(program, _), _) | (_, Placement::Workers { program, .. }) => {
                Location::Child(ChildProcess::start(program, &hello, threads, interrupt)?)
            }
            (EngineSpec::Bundled(kind), Placement::InProcess(make_loader)) => {
                Location::InProcess(Box::new(WorkerState::new(make_loader(model, *kind))))
            }
            (EngineSpec::External(_), Placement::InProcess(_)) => return Err(needs_workers()),
        };
        Ok(Self { location, interrupt: interrupt.clone() })
    }

    /// Waits for the reply. A child that makes no progress within `limit` is killed.
    pub fn call<C: Call>(&mut self, call: C, limit: StallLimit) -> Result<C::Reply> {
        self.interrupt.check()?;
        match &mut self.location {
            Location::InProcess(state) => call.run(state),
            Location::Child(child) => {
                let reply = child.exchange(&call.into(), &self.interrupt, limit)?;
                serde_json::from_value(reply).map_err(|cause| {
                    Error::Engine(format!("the worker's reply makes no sense: {cause}"))
                })
            }
        }
    }

    /// Lets a child begin on a call while the caller does something else. The next [`Self::call`]
    /// must be the same call, and then only waits for its reply.
    pub fn send_ahead(&mut self, call: impl Call) {
        if let Location::Child(child) = &mut self.location {
            child.send_ahead(&call.into());
        }
    }

    /// Ends a child without waiting for it. Dropping the worker waits.
    pub fn kill(&mut self) {
        if let Location::Child(child) = &mut self.location {
            child.kill();
        }
    }

    /// Makes the worker leave the CPUs to others until its next call.
    pub fn pause(&mut self) {
        match &mut self.location {
            #[cfg(target_os = "linux")]
            Location::Child(child) => child.pause(),
            _ => std::thread::sleep(SPIN_DOWN),
        }
    }

    pub fn process_id(&self) -> u32 {
        match &self.location {
            Location::InProcess(_) => std::process::id(),
            Location::Child(child) => child.id(),
        }
    }

    /// Whether its process has ended, which closes all its rigs.
    pub fn has_ended(&self) -> bool {
        matches!(&self.location, Location::Child(child) if child.has_ended())
    }
}
