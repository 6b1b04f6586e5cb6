//! Checks, on one GPU, what the tests cannot check without one.

use serde_json::json;

use super::profile::ProfileStudy;
use super::sweep::Sweep;
use crate::builds::Build;
use crate::engine::{self, Features};
use crate::error::{Error, Result};
use crate::files::{self, Existing};
use crate::measure::fill_check::is_within_margin;
use crate::model::{self, Model, Output, Quant, Source, Store, Synthetic};
use crate::record::{
    Breakdown, Check, EngineKind, Fill, Format, Method, Outcome, Phase, Record, Redactor, Role,
    Row, Sampling, Settings, Test,
};
use crate::scheduler::{
    Case, Group, Observer, Reload, RigKind, RigPlan, Runner, Scheduler, Unobserved, new_record,
};
use crate::stats;
use crate::telemetry::{Conditions, Energy};
use crate::units::{Bytes, Nanos, Tokens};
use crate::worker::calls;

/// The most that a driver and its libraries take beside an engine's buffers.
const DRIVER_MEMORY: Bytes = Bytes(2 << 30);
/// The depth at which a fast fill is set against a computed one.
const FILL_DEPTH: Tokens = Tokens(4096);

pub struct GpuCheck {
    /// With the device, and any RPC servers.
    settings: Settings,
    engines: Vec<EngineKind>,
    /// The layers of the synthetic model, each of 61 million weights.
    layers: u32,
    /// How often each kind of fill is timed.
    pairs: usize,
}

/// The outcome of a check that has no name yet.
struct Finding {
    status: Outcome,
    evidence: String,
}

impl Finding {
    fn passed_if(has_passed: bool, evidence: String) -> Self {
        Self { status: if has_passed { Outcome::Ok } else { Outcome::Failed }, evidence }
    }

    fn failed(row: &Row) -> Self {
        Self::passed_if(false, row.error().unwrap_or("it did not run").to_owned())
    }

    fn skipped(reason: impl Into<String>) -> Self {
        Self { status: Outcome::Skipped, evidence: reason.into() }
    }

    fn named(self, name: String) -> Check {
        Check { name, status: self.status, evidence: self.evidence }
    }
}

impl GpuCheck {
    /// Without a `device`, it checks the RPC server's first device, or else the first GPU.
    pub fn on(
        device: Option<String>,
        rpc: Option<String>,
        layers: u32,
        pairs: usize,
        build: Option<&Build>,
    ) -> Result<Self> {
        let device = match (device, &rpc) {
            (Some(named), _) => named,
            (None, Some(_)) => "RPC0".into(),
            (None, None) => first_gpu(build)?,
        };
        let mut engines = EngineKind::ALL.to_vec();
        engines.retain(|&engine| Features::of(engine).runs_on_gpu(&device));
        engines.retain(|&engine| build.is_none() || Features::of(engine).has_external_builds);
        let mut settings = Settings::new(engines[0]);
        settings.llama_cpp = build.map(|build| build.name().clone());
        settings.load.devices = Some(vec![device]);
        settings.load.rpc = Vec::from_iter(rpc);
        Ok(Self { settings, engines, layers, pairs })
    }

    /// After an interruption, the record holds the rows and checks so far.
    pub fn run(
        &self,
        store: &Store,
        runner: &Runner,
        command: &[String],
        observer: &mut dyn Observer,
    ) -> Result<Record> {
        let model = self.synthetic_model(store)?;
        let mut cases = Vec::new();
        for &engine in &self.engines {
            cases.push(Case {
                model: model.clone(),
                settings: Settings { engine, ..self.settings.clone() },
            });
        }
        let sampling =
            Sampling { budget_ns: Some(Nanos::from_millis(3000)), ..Sampling::default() };
        let mut sweep =
            Sweep::new(&cases, &[Test::prefill(512), Test::decode(128)], sampling, command)?;
        match sweep.run_with(runner, observer) {
            Err(Error::Interrupted) => return Ok(sweep.record().clone()),
            ended => ended?,
        }

        let mut record = sweep.record().clone();
        for row in &sweep.record().rows {
            let name = |what: &str| format!("{} {}: {what}", row.settings.engine, row.test);
            let checks = [
                placement(row).named(name("placement")),
                vram(&record, row).named(name("VRAM against NVML")),
                energy(&record, row).named(name("energy against power")),
            ];
            record.checks.extend(checks);
        }
        // The clock is checked in this process, which an abort would end. So the engines must
        // first have run without a failure in a worker.
        if sweep.record().has_failures() {
            return Ok(record);
        }
        for case in &cases {
            let engine = case.settings.engine;
            let mut findings = vec![
                ("our clock against the device's", clock(case)),
                ("kernels against the step", kernel_sum(case, runner)),
            ];
            if Features::of(engine).fills_fast {
                findings.push(("fast fill against computed", self.fill(case, runner)));
            }
            if runner.interrupt.check().is_err() {
                break;
            }
            for (name, finding) in findings {
                let finding = finding.unwrap_or_else(|error| {
                    Finding::passed_if(
                        false,
                        Redactor::servers(&error.to_string(), &self.settings.load.rpc),
                    )
                });
                record.checks.push(finding.named(format!("{engine}: {name}")));
            }
        }
        Ok(record)
    }

    fn synthetic_model(&self, store: &Store) -> Result<Model> {
        let folder = files::cache_folder().join("models");
        let config = json!({
            "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": self.layers,
            "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 8192, "max_position_embeddings": 8192,
        });
        let request = Synthetic {
            config: folder.join("gpu-check.json"),
            quant: Quant::Q4_0,
            format: Format::Gguf,
            layers: None,
            seed: 0,
        };
        files::write_json(&request.config, &config, Existing::Replace)?;
        let output = Output { path: folder.join("gpu-check.gguf"), existing: Existing::Replace };
        store.get(&Source::Path(model::synthesize(&request, &output, store.progress)?.path))
    }

    /// Times a fast-filled cache and a computed one in alternating order. The two rigs swap their
    /// fills halfway, so that a lucky place in memory favours neither.
    fn fill(&self, case: &Case, runner: &Runner) -> Result<Finding> {
        let (mut record, models) = new_record(std::slice::from_ref(case), &[])?;
        let mut observer = Unobserved;
        let mut scheduler = Scheduler::new(&mut record, models, runner, &mut observer);
        let plan = RigPlan::new(0, &case.settings, RigKind::Sized(FILL_DEPTH + Tokens(256)));
        let (mut fast, mut computed) = (scheduler.add_rig(plan.clone()), scheduler.add_rig(plan));
        scheduler.load(&Group::of(vec![fast, computed]), Reload::Workers);

        let mut verdicts = Vec::new();
        let mut evidence = Vec::new();
        for (name, phase, tokens) in
            [("prefill", Phase::Prefill, Tokens(128)), ("decode", Phase::Decode, Tokens(16))]
        {
            let mut seconds = |rig, fill| -> Result<f64> {
                scheduler.call(calls::Reach { rig, depth: FILL_DEPTH, fill: Some(fill) })?;
                Ok(scheduler.call(calls::Sample { rig, phase, tokens })?.seconds())
            };
            let mut ratios = Vec::new();
            for pair in 0..self.pairs {
                if pair == self.pairs.div_ceil(2) {
                    std::mem::swap(&mut fast, &mut computed);
                }
                let (fast_time, computed_time);
                if pair % 2 == 0 {
                    fast_time = seconds(fast, Fill::Fast)?;
                    computed_time = seconds(computed, Fill::Computed)?;
                } else {
                    computed_time = seconds(computed, Fill::Computed)?;
                    fast_time = seconds(fast, Fill::Fast)?;
                }
                ratios.push(computed_time / fast_time);
            }
            let Some(ratio) = stats::median(&ratios) else {
                return Ok(Finding::skipped("no pairs were timed"));
            };
            verdicts.push(is_within_margin(&ratios));
            evidence.push(format!("{name} rate {ratio:.3}"));
        }
        let evidence = evidence.join(", ");
        let has_failed = verdicts.contains(&Some(false));
        if !has_failed && verdicts.contains(&None) {
            return Ok(Finding::skipped(format!(
                "{evidence}; too noisy to tell without more --pairs"
            )));
        }
        Ok(Finding::passed_if(!has_failed, evidence))
    }
}

fn first_gpu(build: Option<&Build>) -> Result<String> {
    let devices = build.map_or_else(engine::devices, |build| build.inspection.devices.clone());
    match devices.into_iter().find(|device| device.is_gpu) {
        Some(gpu) => Ok(gpu.name),
        None => Err(Error::Unsupported(
            "no GPU was found; it takes a driver, and either --llama-cpp with a build for that GPU, or `--features` cuda, metal, vulkan or rocm".into(),
        )),
    }
}

/// The parts of a profiled step always add up to the step. A wrong device clock therefore shows as
/// too much or too little time outside the kernels.
fn kernel_sum(case: &Case, runner: &Runner) -> Result<Finding> {
    let study = ProfileStudy { budget: Nanos::from_millis(2000), ..ProfileStudy::default() };
    let record = study.run(std::slice::from_ref(case), runner, &[])?;
    let Some(step) = record.profiles.first().and_then(|profile| Breakdown::of(&record, profile))
    else {
        return Ok(Finding::failed(&record.rows[0]));
    };
    let with_gaps = 100.0 * step.total().time_ns / step.step_ns;
    if step.profile.listing.method != Method::DeviceTimestamps {
        return Ok(Finding::skipped(format!(
            "it takes `--features cupti`; waiting for each node sums to {with_gaps:.0}%"
        )));
    }
    let kernels = step.kernels().filter(|(kernel, _)| kernel.role != Role::Outside);
    let in_kernels = 100.0 * kernels.map(|(_, time)| time).sum::<f64>() / step.step_ns;
    Ok(Finding::passed_if(
        (20.0..=103.0).contains(&in_kernels) && (97.0..=125.0).contains(&with_gaps),
        format!(
            "kernels take {in_kernels:.0}% of an unobserved step, and {with_gaps:.0}% with the gaps"
        ),
    ))
}

fn placement(row: &Row) -> Finding {
    let (None, Some(effective)) = (row.error(), &row.effective) else {
        return Finding::failed(row);
    };
    let all: u32 = effective.placement.iter().map(|placed| placed.layers).sum();
    let on_gpu = effective.gpu_layers();
    Finding::passed_if(
        all > 0 && on_gpu == all,
        format!("{on_gpu} of {all} layers are on the device"),
    )
}

fn vram(record: &Record, row: &Row) -> Finding {
    let Some(Conditions { peak_vram_bytes: Some(measured), vram_source: Some(source), .. }) =
        Conditions::of(record, row)
    else {
        return Finding::skipped("no sensor gives this device's memory");
    };
    let gpus = row.effective.iter().flat_map(|effective| effective.gpus());
    let accounted: Option<Bytes> = gpus.map(|gpu| gpu.total_bytes()).sum();
    let least = accounted.unwrap_or_else(|| record.models[row.model].facts.weight_bytes());
    // An upper limit makes sense only if the engine accounts for all its buffers, and if the
    // reading is of its own process. A reading of the whole device includes the other engine.
    let is_too_high =
        source == "process" && accounted.is_some() && measured > least + DRIVER_MEMORY;
    Finding::passed_if(
        measured >= least && !is_too_high,
        format!("NVML shows {measured} ({source}); the engine accounts for {least}"),
    )
}

fn energy(record: &Record, row: &Row) -> Finding {
    let energy = match Energy::of(record, row) {
        Ok(energy) => energy,
        Err(reason) => return Finding::skipped(reason),
    };
    let watts = energy.joules.0 / energy.window.seconds();
    // NVML's power is a mean over the last second. Rows take turns, so only a reading that comes at
    // least that long into a turn shows this row's power alone.
    let timed = Vec::from_iter(row.telemetry.iter().filter(|reading| reading.is_timed()));
    let mut powers = Vec::new();
    for turn in timed.chunk_by(|earlier, later| earlier.at_ns == later.start()) {
        let late = turn.iter().filter(|it| it.at_ns - turn[0].start() >= Nanos::from_millis(1000));
        powers.extend(
            late.filter_map(|it| it.gpus.iter().map(|gpu| gpu.power_watts).sum::<Option<f64>>()),
        );
    }
    let sampled = stats::mean(&powers);
    match sampled {
        Some(sampled) => Finding::passed_if(
            (0.75..=1.25).contains(&(watts / sampled)),
            format!("{watts:.0} W from the energy, {sampled:.0} W sampled"),
        ),
        None => Finding::skipped("no sensor gives this device's power"),
    }
}

const NO_CLOCK: &str = "only a CUDA device's clock can be read";

#[cfg(feature = "cuda")]
fn clock(Case { model, settings }: &Case) -> Result<Finding> {
    let device = settings.load.devices.iter().flatten().next();
    let Some(ordinal) = device.and_then(|name| name.strip_prefix("CUDA")?.parse().ok()) else {
        return Ok(Finding::skipped(NO_CLOCK));
    };
    let test = Test { n_prompt: Tokens(2048), ..Test::decode(128) };
    let mut rig = crate::measure::Rig::open(model, settings, test.context())?;
    rig.time(test)?;
    let (ours, theirs) = crate::telemetry::cuda::time_on_device(ordinal, || rig.time(test))?;
    Ok(Finding::passed_if(
        (ours.div_duration_f64(theirs) - 1.0).abs() <= 0.03,
        format!("{ours:.1?} by ours, {theirs:.1?} by the device's"),
    ))
}

#[cfg(not(feature = "cuda"))]
fn clock(_: &Case) -> Result<Finding> {
    Ok(Finding::skipped(NO_CLOCK))
}
