//! An engine that does no work, for tests and for measuring the harness itself.

use std::cell::Cell;
use std::rc::Rc;

use super::{Capabilities, Engine, Loader};
use crate::error::{Error, Result};
use crate::record::{CPU, CacheType, Effective, Memory, Placed, Settings, Test};
use crate::units::Tokens;

/// What goes wrong once the cache reaches a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NotANumber(Tokens),
    /// Reports success, and caches nothing.
    DropsTokens(Tokens),
}

/// Clones share their count of computed tokens.
#[derive(Clone, Debug, Default)]
pub struct Fake {
    pub fault: Option<Fault>,
    /// Opening with a larger capacity fails.
    pub largest: Option<Tokens>,
    /// The GPU that it claims to run on.
    pub gpu: Option<Placed>,
    /// How long each call of `feed` takes.
    pub pause: std::time::Duration,
    pub computed: Rc<Cell<u64>>,
}

struct FakeEngine {
    fake: Fake,
    effective: Effective,
    sequences: u32,
    position: Tokens,
    mark: Tokens,
    logits: [f32; 1],
}

impl Loader for Fake {
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    fn forecast(&mut self, _: &Settings, _: Test) -> Result<Option<Memory>> {
        Ok(None)
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>> {
        if self.largest.is_some_and(|largest| capacity > largest) {
            return Err(Error::Engine(format!("no room for {capacity} tokens")));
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
            placement: vec![Placed {
                layers: 1,
                ..self.gpu.clone().unwrap_or_else(|| Placed::on(CPU))
            }],
            graph_parts: None,
            scratch_offset_bytes: None,
            keeps_no_cache: false,
            load_mode: None,
            unapplied: Vec::new(),
            ignored_window: None,
        };
        let (position, mark) = (Tokens::ZERO, Tokens::ZERO);
        Ok(Box::new(FakeEngine {
            fake: self.clone(),
            effective,
            sequences: settings.n_parallel,
            position,
            mark,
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
            fast_fill_is_neutral: false,
        }
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        Ok(text.bytes().map(u32::from).collect())
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let end = self.position + Tokens(tokens.len() as u32 / self.sequences);
        if Some(end) > self.effective.n_ctx {
            return Err(Error::Engine("the cache is full".into()));
        }
        std::thread::sleep(self.fake.pause);
        self.fake.computed.update(|computed| computed + tokens.len() as u64);
        (self.position, self.logits) = match self.fake.fault {
            Some(Fault::DropsTokens(from)) if end >= from => (self.position, self.logits),
            Some(Fault::NotANumber(from)) if end >= from => (end, [f32::NAN]),
            _ => (end, [tokens.last().map_or(0.0, |&token| token as f32)]),
        };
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
        self.position = self.mark;
        Ok(())
    }

    fn memory(&mut self) -> Result<Option<Memory>> {
        Ok(None)
    }
}
