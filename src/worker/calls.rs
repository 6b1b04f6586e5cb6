//! Every call that a worker answers: its arguments, the type of its reply, and what it does.
//!
//! The names of the structs and of their fields are the JSON that goes to a child process, which
//! may be another build of llm-dyno. Changing one needs a new `protocol::VERSION`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::state::{RigId, WorkerState};
use crate::engine::{self, Device};
use crate::error::Result;
use crate::measure::logits::LogitSample;
use crate::measure::probe::{self, Probe, Step};
use crate::measure::quality::Chunk;
use crate::measure::respond::{self, Assignment, Prompt, Responder, Turn};
use crate::measure::{Rig, slice};
use crate::model::Model;
use crate::native::{allocations, system};
use crate::record::{
    self, Effective, EngineBuild, EngineKind, Fill, Input, Listing, LoadSettings, Phase, Quality,
    Settings, Speculation, Test, Transcript,
};
use crate::units::{Bytes, Nanos, Sha256, Tokens};

pub(crate) trait Call: Into<Request> {
    type Reply: Serialize + DeserializeOwned;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply>;
}

/// A call on a rig that is open.
pub(crate) trait RigCall: Call {
    fn rig(&self) -> RigId;
}

/// Defines `Request`, the form in which any call travels to a child process.
macro_rules! requests {
    (
        without_arguments: $($bare:ident),+;
        with_arguments: $($plain:ident),+;
        on_an_open_rig: $($on_rig:ident),+;
    ) => {
        #[derive(Serialize, Deserialize)]
        pub(crate) enum Request {
            $($bare,)+
            $($plain($plain),)+
            $($on_rig($on_rig),)+
        }

        impl Request {
            pub fn run(self, worker: &mut WorkerState) -> Result<Value> {
                Ok(match self {
                    $(Self::$bare => json!($bare.run(worker)?),)+
                    $(Self::$plain(call) => json!(call.run(worker)?),)+
                    $(Self::$on_rig(call) => json!(call.run(worker)?),)+
                })
            }
        }

        $(impl From<$bare> for Request {
            fn from(_: $bare) -> Self { Self::$bare }
        })+
        $(impl From<$plain> for Request {
            fn from(call: $plain) -> Self { Self::$plain(call) }
        })+
        $(impl From<$on_rig> for Request {
            fn from(call: $on_rig) -> Self { Self::$on_rig(call) }
        })+
        $(impl RigCall for $on_rig {
            fn rig(&self) -> RigId { self.rig }
        })+
    };
}

requests! {
    without_arguments: Check, Fingerprint, Resident;
    with_arguments: Devices, Build, Place, Forecast, LeastMemory, Tokenize, Preflight, Open, OpenProbe,
        Assign, Close;
    on_an_open_rig: Reach, CheckOfFill, Sample, Slice, Score, Logits, Memory, Transient, List, Burst, Reset, Begin,
        Advance, Finish, LogitGap;
}

// Calls that need no weights.

/// Fails if the engine cannot run the model, whatever the settings.
pub(crate) struct Check;

impl Call for Check {
    type Reply = ();

    fn run(self, worker: &mut WorkerState) -> Result<()> {
        worker.loader.check()
    }
}

/// Describes the CPU and these GPUs, with their free memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Devices {
    pub gpus: Vec<String>,
}

impl Call for Devices {
    type Reply = Vec<Device>;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        Ok(worker.loader.devices(&self.gpus))
    }
}

/// The version and instruction sets of an engine in the worker's binary.
#[derive(Serialize, Deserialize)]
pub(crate) struct Build {
    pub engine: EngineKind,
}

impl Call for Build {
    type Reply = EngineBuild;

    fn run(self, _: &mut WorkerState) -> Result<Self::Reply> {
        Ok(engine::build(self.engine))
    }
}

/// Returns the load settings with the layers assigned to devices. They are unchanged, unless they
/// leave that choice to the engine (`-fitt`).
#[derive(Serialize, Deserialize)]
pub(crate) struct Place {
    pub settings: Settings,
    pub capacity: Tokens,
}

impl Call for Place {
    type Reply = LoadSettings;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.loader.place(&self.settings, self.capacity)
    }
}

/// Refuses a test that cannot run, and gives its memory if the engine knows that in advance.
#[derive(Serialize, Deserialize)]
pub(crate) struct Forecast {
    pub settings: Settings,
    pub test: Test,
}

impl Call for Forecast {
    type Reply = Option<record::Memory>;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.loader.forecast(&self.settings, self.test)
    }
}

/// The main memory that a test needs at the least, on an engine that has no forecast.
#[derive(Serialize, Deserialize)]
pub(crate) struct LeastMemory {
    pub settings: Settings,
    pub test: Test,
}

impl Call for LeastMemory {
    type Reply = Bytes;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.loader.least_memory(&self.settings, self.test)
    }
}

/// A hash of the vocabulary, which is equal for models whose tokens mean the same.
pub(crate) struct Fingerprint;

impl Call for Fingerprint {
    type Reply = Sha256;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        Ok(worker.loader.vocabulary()?.fingerprint(u32::MAX))
    }
}

/// The tokens of a piece of plain text. The start of a text gets the model's BOS token, if any.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tokenize {
    pub text: String,
    pub is_start: bool,
}

impl Call for Tokenize {
    type Reply = Vec<u32>;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        Ok(worker.loader.vocabulary()?.encode_plain(&self.text, self.is_start))
    }
}

/// Checks a request's template, schema and speculation, and gives its prompt.
#[derive(Serialize, Deserialize)]
pub(crate) struct Preflight {
    pub request: record::Request,
    pub modes: Vec<Speculation>,
    pub draft_model: Option<Box<Model>>,
}

impl Call for Preflight {
    type Reply = Prompt;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let draft_model = self.draft_model.as_deref();
        respond::preflight(worker.loader.as_mut(), self.request, &self.modes, draft_model)
    }
}

// Opening and closing rigs. The first rig of a worker also loads the weights.

/// Opens a rig that times prompts and generations.
#[derive(Serialize, Deserialize)]
pub(crate) struct Open {
    pub rig: RigId,
    pub settings: Settings,
    pub input: Input,
    pub capacity: Tokens,
}

impl Call for Open {
    type Reply = Effective;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let rig = Rig::new(worker.loader.open(&self.settings, self.capacity)?, self.input)?;
        let effective = rig.effective().clone();
        worker.rigs.insert(self.rig, rig);
        Ok(effective)
    }
}

/// Opens a rig whose kernels can be timed.
#[derive(Serialize, Deserialize)]
pub(crate) struct OpenProbe {
    pub rig: RigId,
    pub settings: Settings,
    pub input: Input,
    pub step: Step,
}

impl Call for OpenProbe {
    type Reply = Effective;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let capacity = self.step.extent().context();
        let (engine, observer) = worker.loader.open_observed(&self.settings, capacity)?;
        let effective = engine.effective().clone();
        let probe = Probe::new(Rig::new(engine, self.input)?, observer, self.step);
        worker.probes.insert(self.rig, probe);
        Ok(effective)
    }
}

/// Opens a rig that answers one request, any number of times.
#[derive(Serialize, Deserialize)]
pub(crate) struct Assign {
    pub rig: RigId,
    pub assignment: Box<Assignment>,
}

impl Call for Assign {
    type Reply = Effective;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let responder = Responder::open(worker.loader.as_mut(), *self.assignment)?;
        let effective = responder.effective().clone();
        worker.responders.insert(self.rig, responder);
        Ok(effective)
    }
}

/// Frees a rig's cache and buffers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Close {
    pub rig: RigId,
}

impl Call for Close {
    type Reply = ();

    fn run(self, worker: &mut WorkerState) -> Result<()> {
        worker.close(self.rig);
        Ok(())
    }
}

// Calls on a rig from `Open`.

/// Brings the cache to a depth, and says how it was filled.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reach {
    pub rig: RigId,
    pub depth: Tokens,
    pub fill: Option<Fill>,
}

impl Call for Reach {
    type Reply = Fill;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.rigs.get(self.rig)?.reach(self.depth, self.fill)
    }
}

/// What the check of fast fill found, if reaching a depth has needed one.
#[derive(Serialize, Deserialize)]
pub(crate) struct CheckOfFill {
    pub rig: RigId,
}

impl Call for CheckOfFill {
    type Reply = Option<record::FillCheck>;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        Ok(worker.rigs.get(self.rig)?.fill_check)
    }
}

/// Feeds this many tokens after those that the cache already holds, and times that.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sample {
    pub rig: RigId,
    pub phase: Phase,
    pub tokens: Tokens,
}

impl Call for Sample {
    type Reply = Nanos;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let time = worker.rigs.get(self.rig)?.sample(self.phase, self.tokens);
        Ok(worker.if_model_unchanged(time)?.into())
    }
}

/// Times one turn of a comparison, with the rewinding and warm-up steps that it needs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Slice {
    pub rig: RigId,
    pub slice: slice::Slice,
}

impl Call for Slice {
    type Reply = slice::Timed;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let timed = worker.rigs.get(self.rig)?.slice(self.slice);
        worker.if_model_unchanged(timed)
    }
}

/// Scores the model's predictions for a chunk of text.
#[derive(Serialize, Deserialize)]
pub(crate) struct Score {
    pub rig: RigId,
    pub chunk: Chunk,
}

impl Call for Score {
    type Reply = Quality;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let quality = worker.rigs.get(self.rig)?.score(self.chunk);
        worker.if_model_unchanged(quality)
    }
}

/// Gives the logits for a fixed input, by which two builds can be checked against each other.
#[derive(Serialize, Deserialize)]
pub(crate) struct Logits {
    pub rig: RigId,
}

impl Call for Logits {
    type Reply = LogitSample;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let sample = worker.rigs.get(self.rig)?.sample_logits();
        worker.if_model_unchanged(sample)
    }
}

/// What the rig has allocated, where that can be known. It may rewind the cache to find out.
#[derive(Serialize, Deserialize)]
pub(crate) struct Memory {
    pub rig: RigId,
}

impl Call for Memory {
    type Reply = Option<record::Memory>;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.rigs.get(self.rig)?.memory()
    }
}

/// Feeds a prompt, and gives the peak of the memory that Rust code allocated for it and then freed
/// again. That is how candle's compute buffer is measured.
#[derive(Serialize, Deserialize)]
pub(crate) struct Transient {
    pub rig: RigId,
    pub tokens: Tokens,
}

impl Call for Transient {
    type Reply = Option<Bytes>;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let rig = worker.rigs.get(self.rig)?;
        let (sampled, usage) = allocations::watch(|| rig.sample(Phase::Prefill, self.tokens));
        sampled?;
        Ok(usage.map(|usage| usage.peak() - usage.kept()))
    }
}

/// The most memory that the worker's process has had resident.
pub(crate) struct Resident;

impl Call for Resident {
    type Reply = Option<Bytes>;

    fn run(self, _: &mut WorkerState) -> Result<Self::Reply> {
        Ok(system::peak_resident())
    }
}

// Calls on a rig from `OpenProbe`.

/// Warms the rig up, lists the kernels of one step, and says how the depth was filled.
#[derive(Serialize, Deserialize)]
pub(crate) struct List {
    pub rig: RigId,
}

impl Call for List {
    type Reply = (Listing, Fill);

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.probes.get(self.rig)?.list_kernels()
    }
}

/// Times a few steps kernel by kernel, and as many steps as a whole. The difference shows how much
/// timing the kernels slows a step down.
#[derive(Serialize, Deserialize)]
pub(crate) struct Burst {
    pub rig: RigId,
}

impl Call for Burst {
    type Reply = probe::BurstTimes;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let steps = worker.probes.get(self.rig)?.time_burst();
        worker.if_model_unchanged(steps)
    }
}

// Calls on a rig from `Assign`.

/// Empties the cache, and computes the prefix that the request wants cached.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reset {
    pub rig: RigId,
}

impl Call for Reset {
    type Reply = ();

    fn run(self, worker: &mut WorkerState) -> Result<()> {
        worker.responders.get(self.rig)?.reset()
    }
}

/// Runs the request up to its first token.
#[derive(Serialize, Deserialize)]
pub(crate) struct Begin {
    pub rig: RigId,
    pub seed: u32,
}

impl Call for Begin {
    type Reply = Turn;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.responders.get(self.rig)?.begin(self.seed)
    }
}

/// Goes on generating for about `time`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Advance {
    pub rig: RigId,
    pub time: Nanos,
}

impl Call for Advance {
    type Reply = Turn;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.responders.get(self.rig)?.advance(self.time)
    }
}

/// The transcript of a request that has ended, and the tokens of its first stream.
#[derive(Serialize, Deserialize)]
pub(crate) struct Finish {
    pub rig: RigId,
}

impl Call for Finish {
    type Reply = (Transcript, Vec<u32>);

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        let finished = worker.responders.get(self.rig)?.finish();
        worker.if_model_unchanged(finished)
    }
}

/// Gives the distance between the logits of two `rivals`, after the reply has begun with the tokens
/// in `common`. Where speculation chose another token than plain decoding, a small distance shows
/// that the two were nearly tied.
#[derive(Serialize, Deserialize)]
pub(crate) struct LogitGap {
    pub rig: RigId,
    pub common: Vec<u32>,
    pub rivals: [u32; 2],
}

impl Call for LogitGap {
    type Reply = f32;

    fn run(self, worker: &mut WorkerState) -> Result<Self::Reply> {
        worker.responders.get(self.rig)?.logit_gap(&self.common, self.rivals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `compare --baseline-binary` sends these to a released binary, so their JSON must not change.
    #[test]
    fn calls_keep_the_json_of_protocol_2() {
        let sent = |request: Request| serde_json::to_value(request).unwrap();
        let rig = RigId(3);
        let slice =
            slice::Slice { test: Test::decode(8), stride: Tokens(2), warm_up_steps: 1, fill: None };
        let test = json!({ "n_prompt": 0, "n_gen": 8, "n_depth": 0 });
        let slice_json = json!({ "test": test, "stride": 2, "lead": 1, "fill": null });
        let chunk = Chunk { tokens: vec![5], reference: "r".into(), is_baseline: true };
        let chunk_json = json!({ "tokens": [5], "reference": "r", "is_baseline": true });
        let settings = Settings::new(EngineKind::Llama);
        let open_json = json!({ "rig": 3, "settings": settings, "input": "text", "capacity": 9 });
        let open = Open { rig, settings, input: Input::Text, capacity: Tokens(9) };

        assert_eq!(sent(Check.into()), "Check");
        assert_eq!(sent(open.into()), json!({ "Open": open_json }));
        assert_eq!(sent(Close { rig }.into()), json!({ "Close": { "rig": 3 } }));
        assert_eq!(
            sent(Build { engine: EngineKind::Llama }.into()),
            json!({ "Build": { "engine": "llama" } })
        );
        assert_eq!(
            sent(Slice { rig, slice }.into()),
            json!({ "Slice": { "rig": 3, "slice": slice_json } })
        );
        assert_eq!(
            sent(Score { rig, chunk }.into()),
            json!({ "Score": { "rig": 3, "chunk": chunk_json } })
        );
    }
}
