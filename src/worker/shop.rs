//! Carries requests out on one model's rigs.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::Request;
use crate::engine::Loader;
use crate::error::{Error, Result};
use crate::measure::Rig;
use crate::measure::probe::Probe;
use crate::measure::respond::{self, Responder};
use crate::native::{allocations, backend, system};
use crate::record::Phase;
use crate::units::Nanos;

pub struct Shop {
    rigs: HashMap<usize, Rig>,
    responders: HashMap<usize, Responder>,
    probes: HashMap<usize, Probe>,
    loader: Box<dyn Loader>,
}

fn opened<T>(all: &mut HashMap<usize, T>, number: usize) -> Result<&mut T> {
    all.get_mut(&number).ok_or_else(|| Error::Engine(format!("rig {number} is not open")))
}

impl Shop {
    pub fn new(loader: Box<dyn Loader>) -> Self {
        Self { rigs: HashMap::new(), responders: HashMap::new(), probes: HashMap::new(), loader }
    }

    fn rig(&mut self, number: usize) -> Result<&mut Rig> {
        opened(&mut self.rigs, number)
    }

    fn responder(&mut self, number: usize) -> Result<&mut Responder> {
        opened(&mut self.responders, number)
    }

    pub fn handle(&mut self, request: Request) -> Result<Value> {
        use Request::{Burst, Finish, Sample, Score, Slice};
        let measures = matches!(
            request,
            Sample { .. } | Slice { .. } | Score { .. } | Burst { .. } | Finish { .. }
        );
        let answer = self.answer(request);
        // Mapped weights follow their file, so a result would be of other weights than its hash says.
        if measures {
            self.loader.check_unchanged()?;
        }
        answer
    }

    fn answer(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Check => json!(self.loader.check()?),
            Request::Place { settings, capacity } => json!(self.loader.place(&settings, capacity)?),
            Request::Forecast { settings, test } => json!(self.loader.forecast(&settings, test)?),
            Request::Devices => json!(backend::devices()),
            Request::Open { rig, settings, input, capacity } => {
                self.rigs.remove(&rig);
                let opened = Rig::new(self.loader.open(&settings, capacity)?, input)?;
                json!(self.rigs.entry(rig).or_insert(opened).effective())
            }
            Request::Reach { rig, depth, fill } => json!(self.rig(rig)?.reach(depth, fill)?),
            Request::Sample { rig, phase, tokens } => {
                json!(Nanos::from(self.rig(rig)?.sample(phase, tokens)?))
            }
            Request::Memory { rig } => json!(self.rig(rig)?.memory()?),
            Request::Transient { rig, tokens } => {
                let rig = self.rig(rig)?;
                let (sampled, usage) = allocations::watch(|| rig.sample(Phase::Prefill, tokens));
                json!(sampled.map(|_| usage.map(|usage| usage.peak() - usage.kept()))?)
            }
            Request::Resident => json!(system::peak_resident()),
            Request::Close { rig } => {
                json!(drop((
                    self.rigs.remove(&rig),
                    self.responders.remove(&rig),
                    self.probes.remove(&rig)
                )))
            }
            Request::Slice { rig, slice } => json!(self.rig(rig)?.slice(slice)?),
            Request::Score { rig, chunk } => json!(self.rig(rig)?.score(chunk)?),
            Request::Fingerprint => json!(self.loader.vocabulary()?.fingerprint(u32::MAX)),
            Request::Tokenize { text, is_start } => {
                json!(self.loader.vocabulary()?.encode_plain(&text, is_start))
            }
            Request::Build { engine } => json!(crate::engine::build(engine)),
            Request::OpenProbe { rig, settings, input, step } => {
                let (engine, observer) =
                    self.loader.open_observed(&settings, step.extent().context())?;
                let effective = json!(engine.effective());
                self.probes.insert(rig, Probe::new(Rig::new(engine, input)?, observer, step));
                effective
            }
            Request::List { rig } => json!(opened(&mut self.probes, rig)?.list()?),
            Request::Burst { rig } => json!(opened(&mut self.probes, rig)?.burst()?),
            Request::Preflight { request, modes, draft_model } => {
                json!(respond::preflight(
                    self.loader.as_mut(),
                    request,
                    &modes,
                    draft_model.as_deref()
                )?)
            }
            Request::Assign { rig, assignment } => {
                self.responders.remove(&rig);
                let opened = Responder::open(self.loader.as_mut(), *assignment)?;
                json!(self.responders.entry(rig).or_insert(opened).effective())
            }
            Request::Reset { rig } => json!(self.responder(rig)?.reset()?),
            Request::Begin { rig, seed } => json!(self.responder(rig)?.begin(seed)?),
            Request::Advance { rig, time } => json!(self.responder(rig)?.advance(time)?),
            Request::Finish { rig } => json!(self.responder(rig)?.finish()?),
            Request::LogitGap { rig, common, rivals } => {
                json!(self.responder(rig)?.logit_gap(&common, rivals)?)
            }
        })
    }
}
