//! Both ends of a worker process.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;

use super::Interrupt;
use super::protocol::{Failure, Hello, MARKER, Reply, VERSION};
use super::shop::Shop;
use crate::engine;
use crate::error::{Error, IoContext, Result};
use crate::native::{limits, log, system};

/// Lines of stderr that explain an abort.
const LAST_WORDS: usize = 3;
/// A worker says hello before it loads anything.
const GREETING: Duration = Duration::from_secs(30);
const INTERRUPT_POLL: Duration = Duration::from_millis(100);

pub struct Worker {
    process: Child,
    requests: ChildStdin,
    replies: Receiver<String>,
    /// Gives the last lines of stderr. Taken when the process has ended.
    last_words: Option<JoinHandle<VecDeque<String>>>,
    is_stopped: bool,
    /// Whether it already has the next exchange's request.
    is_ahead: bool,
}

fn lines(source: impl io::Read) -> impl Iterator<Item = String> {
    BufReader::new(source)
        .split(b'\n')
        .map_while(io::Result::ok)
        .map(|line| String::from_utf8_lossy(&line).into_owned())
}

impl Worker {
    pub fn start(program: &Path, hello: &Hello, interrupt: &Interrupt) -> Result<Self> {
        let mut command = Command::new(program);
        command.arg("worker").env("GGML_NO_BACKTRACE", "1").env("RUST_BACKTRACE", "0");
        // Ctrl-C is for the parent, which then knows that the worker did not fail.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = piped.spawn().cannot("start", program)?;
        let (Some(requests), Some(stdout), Some(stderr)) =
            (process.stdin.take(), process.stdout.take(), process.stderr.take())
        else {
            unreachable!("all three are piped");
        };

        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            let mut replies =
                lines(stdout).filter_map(|line| Some(line.split_once(MARKER)?.1.to_owned()));
            replies.try_for_each(|reply| sender.send(reply))
        });
        let verbose = hello.verbose;
        let last_words = thread::spawn(move || {
            let mut last = VecDeque::new();
            for line in lines(stderr) {
                if verbose {
                    let _ = writeln!(io::stderr(), "{line}");
                }
                if !line.trim().is_empty() && !line.starts_with("note: run with") {
                    last.push_back(line);
                    last.drain(..last.len().saturating_sub(LAST_WORDS));
                }
            }
            last
        });
        let mut worker = Self {
            process,
            requests,
            replies,
            last_words: Some(last_words),
            is_stopped: false,
            is_ahead: false,
        };
        match worker.exchange_within(hello, interrupt, GREETING) {
            Err(Error::Engine(reason)) => Err(Error::bad_file(
                program,
                format!("not an llm-dyno of worker protocol {VERSION}: {reason}"),
            )),
            greeted => greeted.map(|_| worker),
        }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn has_ended(&self) -> bool {
        self.last_words.is_none()
    }

    /// Until the next exchange.
    #[cfg(target_os = "linux")]
    pub fn suspend(&mut self) {
        // The id of a process that has been waited for may be another's by now.
        if !self.has_ended() {
            system::set_stopped(&self.process, true);
            self.is_stopped = true;
        }
    }

    pub fn exchange(&mut self, request: &impl Serialize, interrupt: &Interrupt) -> Result<Value> {
        self.exchange_within(request, interrupt, Duration::MAX)
    }

    fn exchange_within(
        &mut self,
        request: &impl Serialize,
        interrupt: &Interrupt,
        patience: Duration,
    ) -> Result<Value> {
        let start = Instant::now();
        if std::mem::take(&mut self.is_stopped) {
            #[cfg(target_os = "linux")]
            system::set_stopped(&self.process, false);
        }
        if !std::mem::take(&mut self.is_ahead) {
            self.send(request)?;
        }
        let reply = loop {
            match self.replies.recv_timeout(INTERRUPT_POLL) {
                Ok(reply) => break reply,
                Err(RecvTimeoutError::Timeout) if start.elapsed() > patience => {
                    return Err(Error::Engine("it does not answer".into()));
                }
                Err(RecvTimeoutError::Timeout) => interrupt.check()?,
                Err(RecvTimeoutError::Disconnected) => return Err(self.cause_of_death()),
            }
        };
        let reply: Reply = serde_json::from_str(&reply).unwrap_or_else(|cause| {
            Err(Failure::Other(format!("the worker's reply is garbled: {cause}")))
        });
        Ok(reply?)
    }

    fn send(&mut self, request: &impl Serialize) -> Result<()> {
        let line =
            serde_json::to_string(request).map_err(|cause| Error::Usage(cause.to_string()))?;
        // A dead worker shows when its reply is awaited, with its reason.
        let _ = self.requests.write_all(format!("{line}\n").as_bytes());
        Ok(())
    }

    /// It holds nothing to save.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
    }

    pub fn send_ahead(&mut self, request: &impl Serialize) {
        self.is_ahead = self.send(request).is_ok();
    }

    fn cause_of_death(&mut self) -> Error {
        let ending = self.process.wait().map_or_else(|cause| cause.to_string(), describe);
        let words =
            self.last_words.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        // Where the engine was built is no part of its reason.
        let source_folders = regex::regex!(r"\S*/([^/\s]+:\d+)");
        let words: String = words
            .iter()
            .map(|line| format!("; {}", source_folders.replace_all(line.trim(), "$1")))
            .collect();
        Error::Engine(limits::explain(format!("the engine's process {ending}{words}")))
    }
}

fn describe(status: ExitStatus) -> String {
    #[cfg(unix)]
    if std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGKILL) {
        return "was killed (SIGKILL), which the system does when memory runs out".into();
    }
    format!("ended ({status})")
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
        // Waiting frees its memory before the next one starts.
        let _ = self.process.wait();
    }
}

/// Is a worker until stdin closes, which it does however the parent ends.
pub fn serve() -> ! {
    #[cfg(target_os = "linux")]
    {
        system::end_with_parent();
        // If memory runs out, the system is to end this process and no other.
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    }
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        let _ = lines(io::stdin()).try_for_each(|line| sender.send(line));
        system::exit_now()
    });
    let mut shop = None;
    for line in requests {
        let unreadable = |_| Error::Engine("the worker is another version of llm-dyno".into());
        let reply = match &mut shop {
            None => serde_json::from_str::<Hello>(&line)
                .ok()
                .filter(|hello| hello.protocol == VERSION)
                .ok_or(())
                .map_err(unreadable)
                .map(|hello| {
                    log::set_verbose(hello.verbose);
                    shop = Some(Shop::new(engine::loader(&hello.model, hello.engine)));
                    Value::Null
                }),
            Some(shop) => serde_json::from_str(&line)
                .map_err(drop)
                .map_err(unreadable)
                .and_then(|request| shop.handle(request)),
        };
        let reply: Reply = reply.map_err(Failure::from);
        if writeln!(io::stdout(), "{MARKER}{}", serde_json::json!(reply)).is_err() {
            break;
        }
    }
    system::exit_now()
}
