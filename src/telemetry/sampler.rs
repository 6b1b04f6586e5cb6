//! Reads the sensors at an interval, and whenever the work changes.

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::sensors::{self, Gaps, Sensor};
use crate::record::{Absence, Activity, Reading};
use crate::units::Nanos;

/// The time since a record was created, which samples and readings share.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    start: Instant,
    age: Nanos,
}

impl Clock {
    pub fn starting_at(age: Nanos) -> Self {
        Self { start: Instant::now(), age }
    }

    pub fn now(&self) -> Nanos {
        self.age + self.start.elapsed().into()
    }
}

/// The work that readings belong to.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub row: usize,
    pub phase: Activity,
    pub process: u32,
    /// The name and the PCI id of each GPU in use.
    pub gpus: Vec<(String, String)>,
}

struct State {
    sensors: Vec<Box<dyn Sensor>>,
    clock: Clock,
    subject: Option<Subject>,
    last_read: Nanos,
    readings: Vec<(usize, Reading)>,
    gaps: Gaps,
    is_stopped: bool,
}

impl State {
    fn read(&mut self, subject: &Subject) -> Reading {
        let at_ns = self.clock.now();
        let mut reading = Reading {
            at_ns,
            interval_ns: at_ns - self.last_read,
            phase: subject.phase,
            ..Reading::default()
        };
        (self.last_read, self.gaps.now) = (at_ns, at_ns);
        self.sensors
            .iter_mut()
            .for_each(|sensor| sensor.read(subject, &mut reading, &mut self.gaps));
        reading.process.id = Some(subject.process);
        reading
    }

    fn close_interval(&mut self) {
        if let Some(subject) = self.subject.clone() {
            let reading = self.read(&subject);
            self.readings.push((subject.row, reading));
        }
    }
}

pub struct Sampler {
    shared: Arc<(Mutex<State>, Condvar)>,
    thread: Option<JoinHandle<()>>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sampler {
    /// `nvml` is a library to load in place of the driver's.
    pub fn start(interval: Nanos, clock: Clock, nvml: Option<&Path>) -> Self {
        let (sensors, last_read) = (sensors::all(nvml), clock.now());
        let state = State {
            sensors,
            clock,
            subject: None,
            last_read,
            readings: Vec::new(),
            gaps: Gaps::default(),
            is_stopped: false,
        };
        let shared = Arc::new((Mutex::new(state), Condvar::new()));
        let ours = shared.clone();
        let thread = thread::spawn(move || {
            let mut state = lock(&ours.0);
            while !state.is_stopped {
                if state.last_read + interval <= clock.now() {
                    state.close_interval();
                }
                let due = if state.subject.is_some() {
                    state.last_read + interval - clock.now()
                } else {
                    interval
                };
                // A pause in any case, or slow sensors would hold the lock for good.
                let pause = Duration::from_nanos(due.0).max(Duration::from_millis(1));
                state = ours.1.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
            }
        });
        Self { shared, thread: Some(thread) }
    }

    /// Ends the current interval if the work changes. Call it between spans.
    pub fn enter(&self, next: Option<Subject>) {
        let mut state = lock(&self.shared.0);
        if state.subject == next {
            return;
        }
        state.close_interval();
        let goes_on = |next: &Subject| {
            state
                .subject
                .as_ref()
                .is_some_and(|last| (last.process, &last.gpus) == (next.process, &next.gpus))
        };
        if let Some(next) = next.as_ref().filter(|next| !goes_on(next)) {
            // Only to set the counters' starting points.
            state.read(next);
        }
        state.subject = next;
    }

    /// The readings since the last call, each with its row.
    pub fn take_readings(&self) -> Vec<(usize, Reading)> {
        std::mem::take(&mut lock(&self.shared.0).readings)
    }

    pub fn absences(&self) -> Vec<Absence> {
        lock(&self.shared.0).gaps.absences.clone()
    }

    /// The unbroken work that the energy sensors of these GPUs need.
    pub fn energy_window(&self, gpus: &[(String, String)]) -> Nanos {
        let state = lock(&self.shared.0);
        state.sensors.iter().map(|sensor| sensor.least_window(gpus)).max().unwrap_or_default()
    }

    /// One reading of this process, the host and every GPU that a sensor knows.
    pub fn survey(nvml: Option<&Path>) -> (Reading, Vec<Absence>) {
        let sampler =
            Self::start(Nanos::from_millis(60_000), Clock::starting_at(Nanos::ZERO), nvml);
        let mut state = lock(&sampler.shared.0);
        let State { sensors, gaps, .. } = &mut *state;
        let gpus = sensors.iter().flat_map(|sensor| sensor.gpus(gaps)).collect();
        let subject = Subject { row: 0, phase: Activity::Load, process: std::process::id(), gpus };
        state.read(&subject);
        thread::sleep(Duration::from_millis(250));
        (state.read(&subject), state.gaps.absences.clone())
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        lock(&self.shared.0).is_stopped = true;
        self.shared.1.notify_one();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
