//! The parent's end of a worker process.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Child, ChildStderr, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use super::interrupt::Interrupt;
use super::protocol::{Hello, Inspect, MARKER, Reply, VERSION, lines};
use super::stall::{StallLimit, StallTimer};
use crate::engine::{Inspection, Libraries, THREAD_VARIABLES};
use crate::error::{Error, IoContext, Result};
use crate::native::limits;
#[cfg(target_os = "linux")]
use crate::native::system;

/// So many of the last lines on a worker's stderr are quoted when it aborts.
const LOG_TAIL_LINES: usize = 3;
/// While it waits for a reply, the parent looks this often for an interruption or a stall.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct ChildProcess {
    process: Child,
    requests: ChildStdin,
    replies: Receiver<String>,
    /// The thread that keeps the last lines of stderr. `None` once the process has ended.
    log_tail: Option<JoinHandle<VecDeque<String>>>,
    is_paused: bool,
    /// Whether the request of the next exchange has already been sent.
    is_ahead: bool,
}

impl ChildProcess {
    /// `threads` is given for an engine whose thread count is fixed for a whole process, as candle's is.
    pub fn start(
        program: &Path,
        hello: &Hello,
        threads: Option<u32>,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let libraries = hello.llama_cpp.as_ref();
        let mut command = Command::new(program);
        if let Some(threads) = threads {
            command.envs(THREAD_VARIABLES.map(|name| (name, threads.to_string())));
        }
        let mut child = Self::spawn(command, libraries, hello.verbose)?;
        child.greet(hello, program, libraries, interrupt)?;
        Ok(child)
    }

    /// Has a short-lived worker load a build of llama.cpp, and say what that can do.
    pub fn inspect(program: &Path, libraries: &Libraries, verbose: bool) -> Result<Inspection> {
        let mut child = Self::spawn(Command::new(program), Some(libraries), verbose)?;
        let question = Inspect { inspect: libraries.clone() };
        let reply = child.greet(&question, program, Some(libraries), &Interrupt::default())?;
        serde_json::from_value(reply).map_err(|cause| Error::bad_file(program, cause))
    }

    fn spawn(mut command: Command, libraries: Option<&Libraries>, verbose: bool) -> Result<Self> {
        if let Some(libraries) = libraries {
            command.env(Libraries::SEARCH_VARIABLE, libraries.search_variable()?);
        }
        command.arg("worker").env("GGML_NO_BACKTRACE", "1").env("RUST_BACKTRACE", "0");
        // In a process group of its own, the worker does not get the terminal's Ctrl-C. Otherwise
        // the parent could take its death for a failure.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().cannot("start", Path::new(command.get_program()))?;
        let (Some(requests), Some(stdout), Some(stderr)) =
            (process.stdin.take(), process.stdout.take(), process.stderr.take())
        else {
            unreachable!("all three are piped");
        };

        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            for line in lines(stdout) {
                if let Some((_, reply)) = line.split_once(MARKER)
                    && sender.send(reply.to_owned()).is_err()
                {
                    break;
                }
            }
        });
        let log_tail = Some(thread::spawn(move || read_log(stderr, verbose)));

        Ok(Self { process, requests, replies, log_tail, is_paused: false, is_ahead: false })
    }

    /// Sends the first line. A failure is blamed on the libraries that it names, or else on the program.
    fn greet(
        &mut self,
        greeting: &impl Serialize,
        program: &Path,
        libraries: Option<&Libraries>,
        interrupt: &Interrupt,
    ) -> Result<Value> {
        match self.exchange(greeting, interrupt, StallLimit::GREETING) {
            Err(Error::Engine(reason) | Error::Stalled(reason)) => Err(match libraries {
                Some(libraries) => Error::bad_file(&libraries.llama, reason),
                None => Error::bad_file(
                    program,
                    format!("not an llm-dyno of worker protocol {VERSION}: {reason}"),
                ),
            }),
            reply => reply,
        }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn has_ended(&self) -> bool {
        self.log_tail.is_none()
    }

    /// Stops the process until the next exchange.
    #[cfg(target_os = "linux")]
    pub fn pause(&mut self) {
        // Once a process has been waited for, its id may belong to another.
        if !self.has_ended() {
            system::set_stopped(&self.process, true);
            self.is_paused = true;
        }
    }

    /// Sends a request, unless `send_ahead` has done so, and waits for the reply.
    pub fn exchange(
        &mut self,
        request: &impl Serialize,
        interrupt: &Interrupt,
        limit: StallLimit,
    ) -> Result<Value> {
        if self.is_paused {
            #[cfg(target_os = "linux")]
            system::set_stopped(&self.process, false);
            self.is_paused = false;
        }
        if !self.is_ahead {
            self.send(request)?;
        }
        self.is_ahead = false;

        let line = self.receive(interrupt, limit)?;
        let reply: Reply = serde_json::from_str(&line)
            .map_err(|cause| Error::Engine(format!("the worker's reply is garbled: {cause}")))?;
        Ok(reply?)
    }

    /// Sends a request without waiting. The next `exchange` then only collects its reply.
    pub fn send_ahead(&mut self, request: &impl Serialize) {
        self.is_ahead = self.send(request).is_ok();
    }

    fn send(&mut self, request: &impl Serialize) -> Result<()> {
        let line =
            serde_json::to_string(request).map_err(|cause| Error::Usage(cause.to_string()))?;
        // If the worker has died, `receive` finds that out and gives the reason.
        let _ = self.requests.write_all(format!("{line}\n").as_bytes());
        Ok(())
    }

    fn receive(&mut self, interrupt: &Interrupt, limit: StallLimit) -> Result<String> {
        let mut timer = StallTimer::new(self.id(), limit);
        loop {
            match self.replies.recv_timeout(POLL_INTERVAL) {
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Timeout) => {
                    interrupt.check()?;
                    if let Err(stalled) = timer.add(POLL_INTERVAL) {
                        self.kill();
                        let _ = self.process.wait();
                        self.log_tail = None;
                        return Err(stalled);
                    }
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let cause = self.cause_of_death();
                    // `pkill` and service managers signal the worker together with its parent.
                    // That is an interruption, and no fault of the row.
                    interrupt.check()?;
                    return Err(cause);
                }
            }
        }
    }

    /// Kills the process. A worker holds nothing that needs saving, so it needs no orderly
    /// shutdown.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
    }

    fn cause_of_death(&mut self) -> Error {
        let ending = self.process.wait().map_or_else(|cause| cause.to_string(), describe);
        let mut reason = format!("the engine's process {ending}");
        let log_tail = self.log_tail.take().and_then(|thread| thread.join().ok());
        // An assertion names its source file by the full path in which the engine was built.
        let source_folders = regex::regex!(r"\S*/([^/\s]+:\d+)");
        for line in log_tail.unwrap_or_default() {
            reason += "; ";
            reason += &source_folders.replace_all(line.trim(), "$1");
        }
        Error::Engine(limits::explain(reason))
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
        // Waiting makes sure that its memory is free before the next worker starts.
        let _ = self.process.wait();
    }
}

/// Reads a worker's stderr to its end, and returns the last lines that say something.
fn read_log(stderr: ChildStderr, verbose: bool) -> VecDeque<String> {
    let mut tail = VecDeque::new();
    for line in lines(stderr) {
        if verbose {
            let _ = writeln!(io::stderr(), "{line}");
        }
        if line.trim().is_empty() || line.starts_with("note: run with") {
            continue;
        }
        tail.push_back(line);
        if tail.len() > LOG_TAIL_LINES {
            tail.pop_front();
        }
    }
    tail
}

fn describe(status: ExitStatus) -> String {
    #[cfg(unix)]
    if std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGKILL) {
        return "was killed (SIGKILL), which the system does when memory runs out".into();
    }
    #[cfg(unix)]
    if std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGILL) {
        return "met an instruction that this CPU lacks (SIGILL), so it was built for another CPU"
            .into();
    }
    format!("ended ({status})")
}
