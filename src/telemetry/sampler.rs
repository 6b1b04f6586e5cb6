//! A background thread that reads the sensors at an interval, and whenever the work changes.

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::sensors::{self, GpuFacts, MissingReadings, Sensor};
use super::subject::GpuId;
pub use super::subject::Subject;
use crate::record::{Absence, Activity, Reading};
use crate::units::Nanos;

/// The thread always releases the lock for this long. Otherwise, sensors that take longer than the
/// interval would keep every other thread out.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// `read_once` reports what the counters add in this time.
const SINGLE_READING_INTERVAL: Duration = Duration::from_millis(250);

/// Tells the time since a record was created. Timed samples and sensor readings both use it.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    start: Instant,
    /// The time that the clock showed at `start`. It is above zero for a resumed record.
    time_at_start: Nanos,
}

impl Clock {
    pub fn starting_at(time_at_start: Nanos) -> Self {
        Self { start: Instant::now(), time_at_start }
    }

    pub fn now(&self) -> Nanos {
        self.time_at_start + self.start.elapsed().into()
    }
}

struct State {
    sensors: Vec<Box<dyn Sensor>>,
    clock: Clock,
    /// The work that is running. While there is none, nothing is read.
    subject: Option<Subject>,
    last_read: Nanos,
    /// The readings that have not been taken yet, each with the index of its row.
    readings: Vec<(usize, Reading)>,
    missing: MissingReadings,
    is_stopped: bool,
}

impl State {
    fn new(clock: Clock, nvml: Option<&Path>) -> Self {
        Self {
            sensors: sensors::all(nvml),
            clock,
            subject: None,
            last_read: clock.now(),
            readings: Vec::new(),
            missing: MissingReadings::default(),
            is_stopped: false,
        }
    }

    /// Reads every sensor. The reading covers the time since the last one.
    fn read(&mut self, subject: &Subject) -> Reading {
        let now = self.clock.now();
        let mut reading = Reading {
            at_ns: now,
            interval_ns: now - self.last_read,
            phase: subject.phase,
            ..Reading::default()
        };
        self.last_read = now;
        self.missing.now = now;
        for sensor in &mut self.sensors {
            sensor.read(subject, &mut reading, &mut self.missing);
        }
        reading.process.id = Some(subject.process);
        reading
    }

    /// Stores a reading for the current subject, if there is one.
    fn close_interval(&mut self) {
        if let Some(subject) = self.subject.clone() {
            let reading = self.read(&subject);
            self.readings.push((subject.row, reading));
        }
    }
}

/// What the background thread shares with the [`Sampler`].
struct Shared {
    state: Mutex<State>,
    /// Wakes the thread when it is to stop.
    wake: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The loop of the background thread.
    fn read_until_stopped(&self, interval: Nanos) {
        let mut state = self.lock();
        while !state.is_stopped {
            if state.last_read + interval <= state.clock.now() {
                state.close_interval();
            }
            let until_next_reading = match state.subject {
                Some(_) => state.last_read + interval - state.clock.now(),
                None => interval,
            };
            let pause = Duration::from_nanos(until_next_reading.0).max(SHORTEST_PAUSE);
            // Waiting releases the lock.
            let woken = self.wake.wait_timeout(state, pause);
            (state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// Owns the background thread, and stops it when dropped.
pub struct Sampler {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Sampler {
    /// `nvml` is the path of NVIDIA's management library, if the driver's own is not to be used.
    pub fn start(interval: Nanos, clock: Clock, nvml: Option<&Path>) -> Self {
        let state = Mutex::new(State::new(clock, nvml));
        let shared = Arc::new(Shared { state, wake: Condvar::new() });
        let for_thread = shared.clone();
        let thread = thread::spawn(move || for_thread.read_until_stopped(interval));
        Self { shared, thread: Some(thread) }
    }

    /// Says what runs from now on. If that is a change, the earlier work gets its last reading.
    /// This reads sensors on the calling thread, so it must not be called while a step is timed.
    pub fn enter(&self, next: Option<Subject>) {
        let mut state = self.shared.lock();
        if state.subject == next {
            return;
        }
        state.close_interval();
        if let Some(next) = &next {
            let has_same_counters = match &state.subject {
                Some(last) => last.process == next.process && last.gpus == next.gpus,
                None => false,
            };
            if !has_same_counters {
                // This reading is thrown away. It gives the counters their starting values.
                state.read(next);
            }
        }
        state.subject = next;
    }

    /// Returns the readings since the last call, each with the index of its row.
    pub fn take_readings(&self) -> Vec<(usize, Reading)> {
        std::mem::take(&mut self.shared.lock().readings)
    }

    /// Returns every quantity that could not be read so far, with the reason.
    pub fn absences(&self) -> Vec<Absence> {
        self.shared.lock().missing.entries.clone()
    }

    /// Returns empty facts for a GPU that no sensor reads.
    pub fn gpu_facts(&self, gpu: &GpuId) -> GpuFacts {
        let state = self.shared.lock();
        state.sensors.iter().find_map(|sensor| sensor.gpu_facts(gpu)).unwrap_or_default()
    }

    pub fn measures_cpu_energy(&self) -> bool {
        self.shared.lock().sensors.iter().any(|sensor| sensor.measures_cpu_energy())
    }

    /// Takes a single reading of this process, the machine and every GPU that a sensor can find.
    /// Returns it with the quantities that could not be read.
    pub fn read_once(nvml: Option<&Path>) -> (Reading, Vec<Absence>) {
        let mut state = State::new(Clock::starting_at(Nanos::ZERO), nvml);
        let mut gpus = Vec::new();
        for sensor in &state.sensors {
            gpus.extend(sensor.gpus(&mut state.missing));
        }
        let subject = Subject { row: 0, phase: Activity::Load, process: std::process::id(), gpus };
        // The first reading only gives the counters their starting values.
        state.read(&subject);
        thread::sleep(SINGLE_READING_INTERVAL);
        let reading = state.read(&subject);
        (reading, state.missing.entries)
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.shared.lock().is_stopped = true;
        self.shared.wake.notify_one();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
