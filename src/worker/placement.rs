//! Whether engines run in this process or in child processes.

use std::path::PathBuf;
use std::rc::Rc;

use crate::engine::{self, Loader};
use crate::model::Model;
use crate::record::EngineKind;

/// Makes the loader for a model and an engine.
pub type LoaderFactory = Rc<dyn Fn(&Model, EngineKind) -> Box<dyn Loader>>;

/// Where engines run.
#[derive(Clone)]
pub enum Placement {
    /// In this process. An engine that aborts or hangs takes the program with it.
    InProcess(LoaderFactory),
    /// In children of `program`, which must call [`serve`](crate::worker::serve) when its argument
    /// is `worker`. With `verbose`, the engine's log goes to stderr.
    Workers { program: PathBuf, verbose: bool },
}

impl Default for Placement {
    fn default() -> Self {
        Self::InProcess(Rc::new(engine::loader))
    }
}
