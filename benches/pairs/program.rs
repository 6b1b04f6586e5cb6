//! A program that is stopped and continued, with the processes that it has started.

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
    /// The part of `span` in which the program ran.
    pub fn running_time(&self, span: &Range<Timestamp>) -> Duration {
        let mut total = Duration::ZERO;
        for turn in &self.0 {
            let (start, end) = (turn.start.max(span.start), turn.end.min(span.end));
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

    /// Whether a turn began within `time` of `moment`.
    pub fn began_near(&self, moment: Timestamp, time: Duration) -> bool {
        self.0.iter().any(|turn| (turn.start - time..turn.start + time).contains(&moment))
    }
}

pub struct Program {
    child: Child,
    command_line: String,
    system: System,
    /// The program's own process first, and each other one after its parent.
    tree: Vec<Pid>,
    running_since: Option<Timestamp>,
    pub turns: Turns,
}

impl Program {
    /// Starts it, and leaves it stopped.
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

    /// Fails if it has ended with an error.
    pub fn has_ended(&mut self) -> Result<bool> {
        let Some(status) = self.child.try_wait()? else { return Ok(false) };
        ensure!(status.success(), "{} ended with {status}", self.command_line);
        Ok(true)
    }

    /// Lets it run for one turn.
    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        if !self.has_ended()? {
            self.resume();
            std::thread::sleep(time);
            self.stop();
        }
        Ok(())
    }

    /// Lets it run until `is_ready` says so, or to its end.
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

    // A program that wakes can take our CPU at once. So the process that computes, which is the last
    // of the tree, is continued last and stopped first, and the clock is read just before that.
    fn resume(&mut self) {
        for &process in &self.tree {
            self.running_since = Some(Timestamp::now());
            self.signal(process, Signal::Continue);
        }
    }

    fn stop(&mut self) {
        let now = Timestamp::now();
        self.turns.0.extend(self.running_since.take().map(|start| start..now));
        // The id of a process that has been waited for may be another's by now.
        if !matches!(self.child.try_wait(), Ok(None)) {
            return;
        }
        self.signal_all(Signal::Stop);
        // It may have started a process during this turn.
        self.find_descendants();
        self.signal_all(Signal::Stop);
    }

    fn signal_all(&self, signal: Signal) {
        for &process in self.tree.iter().rev() {
            self.signal(process, signal);
        }
    }

    /// A worker of llm-dyno has a process group of its own, so signalling a group would miss it.
    fn find_descendants(&mut self) {
        let parents_only = ProcessRefreshKind::nothing().without_tasks();
        self.system.refresh_processes_specifics(ProcessesToUpdate::All, true, parents_only);
        self.tree.truncate(1);
        let mut next = 0;
        while let Some(&parent) = self.tree.get(next) {
            let all = self.system.processes().values();
            self.tree.extend(all.filter(|it| it.parent() == Some(parent)).map(|it| it.pid()));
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
