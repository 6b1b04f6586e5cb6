//! Rigs behind one request and reply, in this process or in a child whose abort costs one row.

mod child;
mod protocol;
mod shop;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

pub use child::serve;
pub(crate) use protocol::Request;

use crate::engine::{self, Loader};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::EngineKind;
use crate::units::Nanos;

/// An engine's threads spin for a while after their work, and would slow the next engine's.
const SPIN_DOWN: Duration = Duration::from_millis(15);

/// Makes the loader for a model and an engine.
pub type LoaderFactory = Rc<dyn Fn(&Model, EngineKind) -> Box<dyn Loader>>;

/// Where engines run.
#[derive(Clone)]
pub enum Placement {
    InProcess(LoaderFactory),
    /// In children of this program, which must call [`serve`] when its argument is `worker`.
    Workers {
        program: PathBuf,
        verbose: bool,
    },
}

impl Default for Placement {
    fn default() -> Self {
        Self::InProcess(Rc::new(engine::loader))
    }
}

/// Stops a study from another thread, such as a signal handler's.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Ends the study after its current sample, with what it has measured.
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn sleep(&self, time: Nanos) -> Result<()> {
        let start = Instant::now();
        while Nanos::from(start.elapsed()) < time {
            self.check()?;
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

/// One model on one engine, wherever that runs.
pub(crate) struct Host {
    place: Place,
    interrupt: Interrupt,
}

enum Place {
    Here(Box<shop::Shop>),
    Child(child::Worker),
}

impl Host {
    pub fn start(
        placement: &Placement,
        model: &Model,
        engine: EngineKind,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let place = match placement {
            Placement::InProcess(loader) => {
                Place::Here(Box::new(shop::Shop::new(loader(model, engine))))
            }
            Placement::Workers { program, verbose } => {
                let hello = protocol::Hello {
                    protocol: protocol::VERSION,
                    model: model.clone(),
                    engine,
                    verbose: *verbose,
                };
                Place::Child(child::Worker::start(program, &hello, interrupt)?)
            }
        };
        Ok(Self { place, interrupt: interrupt.clone() })
    }

    /// `T` is the reply that the request's documentation names.
    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.interrupt.check()?;
        let reply = match &mut self.place {
            Place::Here(shop) => shop.handle(request),
            Place::Child(worker) => worker.exchange(&request, &self.interrupt),
        };
        serde_json::from_value(reply?)
            .map_err(|cause| Error::Engine(format!("the worker's reply makes no sense: {cause}")))
    }

    /// Lets a child begin on what it will be asked next.
    pub fn ask_ahead(&mut self, request: &Request) {
        if let Place::Child(worker) = &mut self.place {
            worker.send_ahead(request);
        }
    }

    /// Tells a child to end, without waiting.
    pub fn dismiss(&mut self) {
        if let Place::Child(worker) = &mut self.place {
            worker.kill();
        }
    }

    /// Returns once it leaves the CPUs to others, which lasts until it is asked again.
    pub fn suspend(&mut self) {
        match &mut self.place {
            #[cfg(target_os = "linux")]
            Place::Child(worker) => worker.suspend(),
            _ => std::thread::sleep(SPIN_DOWN),
        }
    }

    pub fn process_id(&self) -> u32 {
        match &self.place {
            Place::Here(_) => std::process::id(),
            Place::Child(worker) => worker.id(),
        }
    }

    /// Whether its process has ended, and its rigs with it.
    pub fn is_lost(&self) -> bool {
        matches!(&self.place, Place::Child(worker) if worker.has_ended())
    }
}
