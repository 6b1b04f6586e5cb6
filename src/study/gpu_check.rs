//! Checks, on one GPU, what the tests cannot without one.

use serde_json::json;

use super::{Case, ProfileStudy, Runner, Sweep};
use crate::engine;
use crate::error::{Error, Result};
use crate::files::{self, Existing};
use crate::measure::Rig;
use crate::model::{self, Model, Output, Quant, Source, Store, Synthetic};
use crate::record::{
    Breakdown, Check, EngineKind, Fill, Format, Method, Outcome, Phase, Record, Role, Row,
    Sampling, Settings, Test,
};
use crate::telemetry::{Conditions, Energy};
use crate::units::{Bytes, Nanos, Tokens};

/// What a driver and its libraries take beside an engine's buffers, at most.
const DRIVER_MEMORY: Bytes = Bytes(2 << 30);
const DEPTH: u32 = 4096;

pub struct GpuCheck {
    /// With the device, and any RPC servers.
    settings: Settings,
    engines: Vec<EngineKind>,
    /// Of the synthetic model, which has 61 million weights in each.
    layers: u32,
    pairs: usize,
}

/// Whether it passed and the evidence, or the reason that it could not be made.
type Finding = std::result::Result<(bool, String), String>;

fn check(name: String, finding: Finding) -> Check {
    match finding {
        Ok((has_passed, evidence)) => Check::new(name, has_passed, evidence),
        Err(evidence) => Check { name, status: Outcome::Skipped, evidence },
    }
}

impl GpuCheck {
    /// Without a `device`: the RPC server's first, or else the first GPU.
    pub fn on(
        device: Option<String>,
        rpc: Option<String>,
        layers: u32,
        pairs: usize,
    ) -> Result<Self> {
        let first_gpu = || engine::devices().into_iter().find(|it| it.is_gpu).map(|it| it.name);
        let device = device.or(rpc.as_ref().map(|_| "RPC0".into())).or_else(first_gpu).ok_or_else(|| {
            Error::Unsupported("no GPU was found; it takes a driver, and a build with `--features` cuda, metal, vulkan or rocm".into())
        })?;
        let has_candle = device.starts_with("CUDA") || device.starts_with("MTL");
        let engines = [EngineKind::Llama]
            .into_iter()
            .chain(has_candle.then_some(EngineKind::Candle))
            .collect();
        let mut settings = Settings::new(EngineKind::Llama);
        (settings.load.devices, settings.load.rpc) = (Some(vec![device]), Vec::from_iter(rpc));
        Ok(Self { settings, engines, layers, pairs })
    }

    pub fn run(&self, store: &Store, runner: &Runner, command: &[String]) -> Result<Record> {
        let model = self.model(store)?;
        let case = |&engine: &EngineKind| Case {
            model: model.clone(),
            settings: Settings { engine, ..self.settings.clone() },
        };
        let cases: Vec<_> = self.engines.iter().map(case).collect();
        let sampling =
            Sampling { budget_ns: Some(Nanos::from_millis(3000)), ..Sampling::default() };
        let mut sweep =
            Sweep::new(&cases, &[Test::prefill(512), Test::decode(128)], sampling, command)?;
        sweep.run(runner, &mut |_, _| Ok(()))?;

        let mut record = sweep.record().clone();
        let mut checks = Vec::new();
        for row in &record.rows {
            let named = |what: &str| format!("{} {}: {what}", row.settings.engine, row.test);
            checks.push(check(named("placement"), Ok(placement(row))));
            checks.push(check(named("VRAM against NVML"), vram(&record, row)));
            checks.push(check(named("energy against power"), energy(&record, row)));
        }
        // In this process, so only where a worker has already come through.
        let attempt = |finding: Result<Finding>| {
            finding.unwrap_or_else(|error| Ok((false, error.to_string())))
        };
        for case in cases.iter().filter(|_| !record.has_failures()) {
            let engine = case.settings.engine;
            checks.push(check(
                format!("{engine}: our clock against the device's"),
                attempt(clock(case)),
            ));
            checks.push(check(
                format!("{engine}: kernels against the step"),
                attempt(kernel_sum(case, runner)),
            ));
            if engine == EngineKind::Llama {
                checks.push(check(
                    format!("{engine}: fast fill against computed"),
                    attempt(self.fill(case, runner)),
                ));
            }
        }
        runner.interrupt.check()?;
        record.checks = checks;
        Ok(record)
    }

    fn model(&self, store: &Store) -> Result<Model> {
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

    fn fill(&self, Case { model, settings }: &Case, runner: &Runner) -> Result<Finding> {
        let open = |fill| Ok::<_, Error>((Rig::open(model, settings, Tokens(DEPTH + 256))?, fill));
        let mut rigs = [open(Fill::Fast)?, open(Fill::Computed)?];
        let (mut is_neutral, mut evidence) = (true, Vec::new());
        for (phase, count) in [(Phase::Prefill, 128), (Phase::Decode, 16)] {
            let mut ratios = Vec::new();
            for pair in 0..self.pairs {
                let mut seconds = [0.0; 2];
                for side in [pair % 2, 1 - pair % 2] {
                    runner.interrupt.check()?;
                    let (rig, fill) = &mut rigs[side];
                    rig.reach(Tokens(DEPTH), Some(*fill))?;
                    seconds[side] = rig.sample(phase, Tokens(count))?.as_secs_f64();
                }
                ratios.push(seconds[1] / seconds[0]);
            }
            let ratio = statrs::statistics::Median::median(&statrs::statistics::Data::new(ratios));
            is_neutral &= (ratio - 1.0).abs() <= 0.02;
            evidence.push(format!("{phase:?} rate {ratio:.3}").to_lowercase());
        }
        Ok(Ok((is_neutral, evidence.join(", "))))
    }
}

/// The parts of a step add up by construction; a wrong clock shows as time before or after the kernels.
fn kernel_sum(case: &Case, runner: &Runner) -> Result<Finding> {
    let study = ProfileStudy { budget: Nanos::from_millis(2000), ..ProfileStudy::default() };
    let record = study.run(std::slice::from_ref(case), runner, &[])?;
    let Some(profile) = record.profiles.first().and_then(|it| Breakdown::of(&record, it)) else {
        return Ok(Ok((false, record.rows[0].error().unwrap_or("it did not run").to_owned())));
    };
    let all = profile.total().time_ns / profile.step_ns;
    if profile.profile.listing.method != Method::DeviceTimestamps {
        return Ok(Err(format!(
            "it takes `--features cupti`; waiting for each node sums to {:.0}%",
            100.0 * all
        )));
    }
    let busy = profile.kernels().filter(|(kernel, _)| kernel.role != Role::Outside);
    let busy = busy.map(|(_, time)| time).sum::<f64>() / profile.step_ns;
    let evidence = format!(
        "kernels take {:.0}% of an unobserved step, and {:.0}% with the gaps",
        100.0 * busy,
        100.0 * all
    );
    Ok(Ok(((0.2..=1.03).contains(&busy) && (0.97..=1.25).contains(&all), evidence)))
}

fn placement(row: &Row) -> (bool, String) {
    match (row.error(), &row.effective) {
        (None, Some(effective)) => {
            let all: u32 = effective.placement.iter().map(|placed| placed.layers).sum();
            (
                all > 0 && effective.gpu_layers() == all,
                format!("{} of {all} layers are on the device", effective.gpu_layers()),
            )
        }
        (error, _) => (false, error.unwrap_or("it did not run").to_owned()),
    }
}

fn vram(record: &Record, row: &Row) -> Finding {
    let measured = Conditions::of(record, row)
        .and_then(|conditions| conditions.peak_vram_bytes.zip(conditions.vram_source));
    let (measured, source) = measured.ok_or("NVML gives no memory for this device")?;
    let buffers = row
        .effective
        .iter()
        .flat_map(|effective| effective.gpus())
        .map(|gpu| gpu.total_bytes())
        .sum::<Option<Bytes>>();
    let least = buffers.unwrap_or_else(|| record.models[row.model].facts.weight_bytes());
    // A device-wide figure holds the other engine's memory too, and candle accounts for nothing.
    let has_ceiling = source == "process" && buffers.is_some();
    let agrees = measured >= least && (!has_ceiling || measured <= least + DRIVER_MEMORY);
    Ok((agrees, format!("NVML shows {measured} ({source}); the engine accounts for {least}")))
}

fn energy(record: &Record, row: &Row) -> Finding {
    let energy = Energy::of(record, row)?;
    let watts = energy.joules.0 / energy.window.seconds();
    let readings = row.telemetry.iter().filter(|reading| reading.is_timed());
    let sampled: Vec<f64> = readings
        .filter_map(|reading| reading.gpus.iter().map(|gpu| gpu.power_watts).sum())
        .collect();
    // Power is a mean over the last second, so only a late reading is all this row's.
    let latest = sampled.last().ok_or("NVML gives no power for this device")?;
    Ok((
        (0.75..=1.25).contains(&(watts / latest)),
        format!("{watts:.0} W from the energy, {latest:.0} W sampled"),
    ))
}

#[cfg(feature = "cuda")]
fn clock(Case { model, settings }: &Case) -> Result<Finding> {
    let device = settings.load.devices.iter().flatten().next();
    let Some(ordinal) = device.and_then(|name| name.strip_prefix("CUDA")?.parse().ok()) else {
        return Ok(Err(NO_CLOCK.into()));
    };
    let test = Test { n_prompt: Tokens(2048), ..Test::decode(128) };
    let mut rig = Rig::open(model, settings, test.context())?;
    rig.time(test)?;
    let (ours, theirs) = crate::telemetry::cuda::time_on_device(ordinal, || rig.time(test))?;
    let ratio = ours.div_duration_f64(theirs);
    Ok(Ok((
        (ratio - 1.0).abs() <= 0.03,
        format!("{ours:.1?} by ours, {theirs:.1?} by the device's"),
    )))
}

#[cfg(not(feature = "cuda"))]
fn clock(_: &Case) -> Result<Finding> {
    Ok(Err(NO_CLOCK.into()))
}

const NO_CLOCK: &str = "only a CUDA device's clock can be read";
