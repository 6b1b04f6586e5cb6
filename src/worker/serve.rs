//! The main loop of a worker process.

use std::io::{self, Write};
use std::sync::mpsc;
use std::thread;

use serde_json::Value;

use super::calls::Request;
use super::protocol::{Failure, Hello, Inspect, MARKER, Reply, VERSION, lines};
use super::state::WorkerState;
use crate::engine::{self, Inspection};
use crate::error::{Error, Result};
use crate::native::{log, system};

/// Answers the calls that arrive on stdin, and exits when stdin closes. That happens whenever the
/// parent ends, even if it is killed.
pub fn serve() -> ! {
    #[cfg(target_os = "linux")]
    {
        system::end_with_parent();
        // If memory runs out, the system should end this process and not one of the user's.
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    }
    // A thread of its own reads stdin, so that the worker also ends in the middle of a long call.
    let (sender, incoming) = mpsc::channel();
    thread::spawn(move || {
        let _ = lines(io::stdin()).try_for_each(|line| sender.send(line));
        system::exit_now()
    });

    let mut state = None;
    for line in incoming {
        let reply: Reply = answer(&mut state, &line).map_err(Failure::from);
        if writeln!(io::stdout(), "{MARKER}{}", serde_json::json!(reply)).is_err() {
            break;
        }
    }
    system::exit_now()
}

/// The first line is a `Hello`, which creates the state, or an `Inspect`. Every later one is a call.
fn answer(state: &mut Option<WorkerState>, line: &str) -> Result<Value> {
    let other_version = || Error::Engine("the worker is another version of llm-dyno".into());
    if let Some(state) = state {
        let request: Request = serde_json::from_str(line).map_err(|_| other_version())?;
        return request.run(state);
    }
    if let Ok(Inspect { inspect }) = serde_json::from_str(line) {
        engine::load_llama_cpp(&inspect)?;
        return Ok(serde_json::json!(Inspection::of_this_process()));
    }
    let hello: Hello = serde_json::from_str(line).map_err(|_| other_version())?;
    if hello.protocol != VERSION {
        return Err(other_version());
    }
    log::set_verbose(hello.verbose);
    if let Some(libraries) = &hello.llama_cpp {
        engine::load_llama_cpp(libraries)?;
    }
    *state = Some(WorkerState::new(engine::loader(&hello.model, hello.engine)));
    Ok(Value::Null)
}
