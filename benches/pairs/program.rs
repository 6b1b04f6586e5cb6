//! A child process that runs only when told to. It is paused with SIGSTOP and continued with
//! SIGCONT, together with all the processes that it has started.

use std::ops::Range;
use std::process::{Child, ChildStderr, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, Signal, System};

/// The stretches of time in which a program was allowed to run.
#[derive(Clone, Default)]
pub struct Turns(Vec<Range<Timestamp>>);

impl Turns {
    /// How long the program ran during `span`.
    pub fn running_time(&self, span: &Range<Timestamp>) -> Duration {
        let mut total = Duration::ZERO;
        for turn in &self.0 {
            let start = turn.start.max(span.start);
            let end = turn.end.min(span.end);
            if start < end {
                total += end.duration_since(start).unsigned_abs();
            }
        }
        total
    }

    /// Whether the program ran at some time within `tolerance` of `moment`.
    pub fn ran_near(&self, moment: Timestamp, tolerance: Duration) -> bool {
        self.running_time(&(moment - tolerance..moment + tolerance)) > Duration::ZERO
    }

    /// Whether a turn began within `tolerance` of `moment`.
    pub fn began_near(&self, moment: Timestamp, tolerance: Duration) -> bool {
        self.0.iter().any(|turn| (turn.start - tolerance..turn.start + tolerance).contains(&moment))
    }
}

pub struct Program {
    child: Child,
    command_line: String,
    /// The system's table of processes, through which signals are sent.
    system: System,
    /// The program's process and its descendants. Each comes after its parent.
    tree: Vec<Pid>,
    /// When the current turn began, or `None` while the program is stopped.
    running_since: Option<Timestamp>,
    pub turns: Turns,
}

impl Program {
    /// Starts the program, and stops it at once.
    pub fn start(command: &mut Command) -> Result<Self> {
        let running_since = Some(Timestamp::now());
        let command_line = format!("{command:?}");
        let child = command.spawn().with_context(|| format!("cannot start {command_line}"))?;
        let tree = vec![Pid::from_u32(child.id())];
        let mut program = Self {
            child,
            command_line,
            system: System::new(),
            tree,
            running_since,
            turns: Turns::default(),
        };
        program.find_descendants();
        program.stop();
        Ok(program)
    }

    pub fn take_stderr(&mut self) -> Option<ChildStderr> {
        self.child.stderr.take()
    }

    /// Whether the program has exited. An exit with a failure is returned as an error.
    pub fn has_ended(&mut self) -> Result<bool> {
        let Some(status) = self.child.try_wait()? else { return Ok(false) };
        ensure!(status.success(), "{} ended with {status}", self.command_line);
        Ok(true)
    }

    /// Lets the program run for one turn of this length.
    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        if !self.has_ended()? {
            self.resume();
            std::thread::sleep(time);
            self.stop();
        }
        Ok(())
    }

    /// Lets the program run until `is_ready` returns true, or until it exits.
    pub fn run_until(&mut self, is_ready: impl Fn() -> bool) -> Result<()> {
        if is_ready() || self.has_ended()? {
            return Ok(());
        }
        self.resume();
        while !is_ready() && !self.has_ended()? {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.stop();
        Ok(())
    }

    fn signal(&self, process: Pid, signal: Signal) {
        if let Some(process) = self.system.process(process) {
            process.kill_with(signal);
        }
    }

    // A process that is continued can take the CPU from us at once, which would delay our reading
    // of the clock. So the process that computes, which is the last in `tree`, is continued last
    // and stopped first, and the clock is read just before it is signalled.
    fn resume(&mut self) {
        for &process in &self.tree {
            self.running_since = Some(Timestamp::now());
            self.signal(process, Signal::Continue);
        }
    }

    fn stop(&mut self) {
        let now = Timestamp::now();
        if let Some(start) = self.running_since.take() {
            self.turns.0.push(start..now);
        }
        // If the program has exited, its process id may already belong to another process.
        if !matches!(self.child.try_wait(), Ok(None)) {
            return;
        }
        self.signal_all(Signal::Stop);
        // The program may have started a new process during this turn, which must be stopped too.
        self.find_descendants();
        self.signal_all(Signal::Stop);
    }

    fn signal_all(&self, signal: Signal) {
        for &process in self.tree.iter().rev() {
            self.signal(process, signal);
        }
    }

    /// Brings `tree` up to date. Signalling the process group would be simpler, but would miss
    /// llm-dyno's workers, which each have a process group of their own.
    fn find_descendants(&mut self) {
        let parents_only = ProcessRefreshKind::nothing().without_tasks();
        self.system.refresh_processes_specifics(ProcessesToUpdate::All, true, parents_only);
        self.tree.truncate(1);
        let mut next = 0;
        while let Some(&parent) = self.tree.get(next) {
            for process in self.system.processes().values() {
                if process.parent() == Some(parent) {
                    self.tree.push(process.pid());
                }
            }
            next += 1;
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.find_descendants();
            self.signal_all(Signal::Kill);
            let _ = self.child.wait();
        }
    }
}
