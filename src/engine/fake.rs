//! An engine that does no work, for tests and for measuring the harness itself.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::traits::{Capabilities, Engine, FastFill, Loader};
use crate::error::{Error, Result};
use crate::native::backend::Device;
use crate::record::{CPU, CacheType, DeviceMemory, Effective, Memory, Placed, Settings, Test};
use crate::units::{Bytes, Tokens};

/// A failure that the fake engine shows once its cache reaches the given position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The logits are NaN.
    NotANumber(Tokens),
    /// `feed` reports success, but adds nothing to the cache.
    DropsTokens(Tokens),
}

/// The fake engine's loader. Its fields say how the engines that it opens behave.
#[derive(Clone, Debug, Default)]
pub struct Fake {
    pub fault: Option<Fault>,
    /// Opening an engine with a larger capacity than this fails, as if memory had run out.
    pub largest: Option<Tokens>,
    /// The GPU that the engine claims to run on. With `None`, it claims the CPU.
    pub gpu: Option<Placed>,
    /// Made-up devices, each with what the model takes there. Their `kv_bytes` are for one token.
    /// Without any, the loader has no forecast.
    pub devices: Vec<(Device, DeviceMemory)>,
    /// The GPUs whose memory was asked for. All clones of this loader share the list.
    pub asked_gpus: Rc<RefCell<Vec<String>>>,
    /// Whether the engine claims that the CPU computes a part of the layers on its GPU.
    pub shares_with_cpu: bool,
    /// How long each call of `rewind` takes.
    pub rewind_pause: std::time::Duration,
    /// How long each call of `feed` takes.
    pub pause: std::time::Duration,
    /// Counts the tokens that were fed. All clones of this loader and their engines share the count.
    pub computed: Rc<Cell<u64>>,
}

struct FakeEngine {
    fake: Fake,
    effective: Effective,
    sequences: u32,
    position: Tokens,
    /// The position that `rewind` goes back to.
    mark: Tokens,
    logits: [f32; 1],
}

impl Loader for Fake {
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    fn forecast(&mut self, _: &Settings, test: Test) -> Result<Option<Memory>> {
        let n_ctx = test.context();
        let mut devices = Vec::new();
        for (_, needs) in &self.devices {
            let kv_bytes = needs.kv_bytes.map(|Bytes(each)| Bytes(each * u64::from(n_ctx.0)));
            devices.push(DeviceMemory { kv_bytes, ..needs.clone() });
        }
        Ok((!devices.is_empty()).then_some(Memory { n_ctx, devices }))
    }

    fn devices(&mut self, gpus: &[String]) -> Vec<Device> {
        self.asked_gpus.borrow_mut().extend_from_slice(gpus);
        let made_up = self.devices.iter().map(|(device, _)| device.clone());
        let asked_for = made_up.filter(|device| device.name == CPU || gpus.contains(&device.name));
        // A later entry for the CPU replaces the real one.
        [Device::cpu()].into_iter().chain(asked_for).collect()
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>> {
        if self.largest.is_some_and(|largest| capacity > largest) {
            return Err(Error::Engine(format!("no room for {capacity} tokens")));
        }
        let device = self.gpu.clone().unwrap_or_else(|| Placed::on(CPU));
        let mut placement = vec![Placed { layers: 1, ..device }];
        if self.shares_with_cpu {
            placement.push(Placed { shares_layers: true, ..Placed::on(CPU) });
        }
        let effective = Effective {
            description: None,
            n_ctx: Some(capacity),
            n_ubatch: None,
            n_threads: 1,
            flash_attn: false,
            type_k: CacheType::F32,
            type_v: CacheType::F32,
            compute_type: "f32".into(),
            placement,
            graph_parts: None,
            scratch_offset_bytes: None,
            keeps_no_cache: false,
            load_mode: None,
            unapplied: Vec::new(),
            ignored_window: None,
        };
        Ok(Box::new(FakeEngine {
            fake: self.clone(),
            effective,
            sequences: settings.n_parallel,
            position: Tokens::ZERO,
            mark: Tokens::ZERO,
            logits: [0.0],
        }))
    }
}

impl Engine for FakeEngine {
    fn effective(&self) -> &Effective {
        &self.effective
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            sequences: self.sequences,
            vocabulary: 256,
            first_token: Some(0),
            fast_fill: FastFill::Absent,
        }
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        Ok(text.bytes().map(u32::from).collect())
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let end = self.position + Tokens(tokens.len() as u32 / self.sequences);
        if self.effective.n_ctx.is_none_or(|capacity| end > capacity) {
            return Err(Error::Engine("the cache is full".into()));
        }
        std::thread::sleep(self.fake.pause);
        self.fake.computed.update(|computed| computed + tokens.len() as u64);
        let logit = match self.fake.fault {
            Some(Fault::DropsTokens(from)) if end >= from => return Ok(()),
            Some(Fault::NotANumber(from)) if end >= from => f32::NAN,
            _ => tokens.last().map_or(0.0, |&token| token as f32),
        };
        self.position = end;
        self.logits = [logit];
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn position(&self) -> Result<Tokens> {
        Ok(self.position)
    }

    fn logits(&mut self) -> Result<&[f32]> {
        Ok(&self.logits)
    }

    fn clear(&mut self) -> Result<()> {
        self.mark = Tokens::ZERO;
        self.rewind()
    }

    fn mark(&mut self) -> Result<()> {
        self.mark = self.position;
        Ok(())
    }

    fn rewind(&mut self) -> Result<()> {
        std::thread::sleep(self.fake.rewind_pause);
        self.position = self.mark;
        Ok(())
    }

    fn memory(&mut self) -> Result<Option<Memory>> {
        Ok(None)
    }
}
