//! Groups rows by the cache that they share, and caches by what fits in memory together.

use super::survey::{Need, Room};
use crate::model::Model;
use crate::record::{CPU, DeviceMemory, EngineKind, Row, Settings, Status};
use crate::units::{Bytes, Tokens};

/// Each may be a process.
const MAX_LANES_AT_ONCE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loading {
    /// Lanes share a host and its weights where they can.
    Shared,
    /// And only with equal thread counts, so that no lane's idle threads spin beside another's work.
    Paired,
}

/// The rows of one model and one set of settings. They share a rig, as large as the largest needs.
#[derive(Clone)]
pub struct Lane {
    pub model: usize,
    pub settings: Settings,
    pub rows: Vec<usize>,
    /// Whether it runs in another build of llm-dyno.
    pub is_foreign: bool,
}

impl Lane {
    pub fn new(model: usize, settings: &Settings, row: usize) -> Self {
        Self { model, settings: settings.clone(), rows: vec![row], is_foreign: false }
    }

    /// `settings` has an entry for each row. Finished rows are left out.
    pub fn group(rows: &[Row], settings: &[Settings]) -> Vec<Self> {
        let mut lanes: Vec<Self> = Vec::new();
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.status == Status::Pending)
        {
            match lanes
                .iter_mut()
                .rfind(|lane| lane.model == row.model && lane.settings == settings[index])
            {
                Some(lane) => lane.rows.push(index),
                None => lanes.push(Self::new(row.model, &settings[index], index)),
            }
        }
        lanes
    }

    pub fn pending<'a>(&'a self, rows: &'a [Row]) -> impl Iterator<Item = usize> + 'a {
        self.rows.iter().copied().filter(|&row| rows[row].status == Status::Pending)
    }

    pub fn capacity(&self, rows: &[Row]) -> Option<Tokens> {
        self.pending(rows).map(|row| rows[row].test.context()).max()
    }

    /// Whether both can live in one process, on one copy of the weights.
    pub fn shares_host_with(&self, other: &Self, loading: Loading) -> bool {
        let (ours, theirs) = (&self.settings, &other.settings);
        (self.model, self.is_foreign) == (other.model, other.is_foreign)
            && (ours.engine, &ours.load, &ours.scheduling)
                == (theirs.engine, &theirs.load, &theirs.scheduling)
            && ((ours.engine, loading) == (EngineKind::Llama, Loading::Shared)
                || ours.n_threads == theirs.n_threads)
    }

    fn add_need(&self, need: &mut Need, rows: &[Row], models: &[Model], has_weights: bool) {
        let largest = self.pending(rows).max_by_key(|&row| rows[row].test.context());
        let Some(memory) = largest.and_then(|row| rows[row].memory.as_ref()) else {
            // candle gives no forecast. At worst it widens every weight to f32; its cache gets as much again.
            *need.entry(CPU.into()).or_default() +=
                Bytes(models[self.model].info.facts.n_params.saturating_mul(8));
            // Nothing is known to fit beside it on a GPU, and no room has a device of this name.
            if cfg!(any(feature = "cuda", feature = "metal"))
                && self.settings.load.devices != Some(Vec::new())
            {
                need.insert("candle's GPU".into(), Bytes::ZERO);
            }
            return;
        };
        for device in &memory.devices {
            let weights = |device: &DeviceMemory| {
                device.weights_bytes.into_iter().chain(device.repacked_bytes).sum()
            };
            *need.entry(device.device.clone()).or_default() +=
                device.context() + if has_weights { Bytes::ZERO } else { weights(device) };
        }
    }
}

/// Splits lanes into waves that are loaded together and take turns. Lanes of one host stay adjacent.
pub fn waves(
    mut lanes: Vec<Lane>,
    rows: &[Row],
    models: &[Model],
    room: &Room,
    loading: Loading,
) -> Vec<Vec<Lane>> {
    lanes.retain(|lane| lane.capacity(rows).is_some());
    let mut ordered: Vec<Lane> = Vec::new();
    for lane in lanes {
        let after_its_kin = ordered
            .iter()
            .rposition(|other| other.shares_host_with(&lane, loading))
            .map_or(ordered.len(), |last| last + 1);
        ordered.insert(after_its_kin, lane);
    }
    let (mut waves, mut need) = (Vec::<Vec<Lane>>::new(), Need::new());
    for lane in ordered {
        let has_weights = waves
            .last()
            .and_then(|wave| wave.last())
            .is_some_and(|last| last.shares_host_with(&lane, loading));
        lane.add_need(&mut need, rows, models, has_weights);
        match waves.last_mut() {
            // An RPC server talks to one process at a time.
            Some(wave)
                if wave.len() < MAX_LANES_AT_ONCE
                    && room.holds(&need)
                    && (has_weights || lane.settings.load.rpc.is_empty()) =>
            {
                wave.push(lane)
            }
            _ => {
                need.clear();
                lane.add_need(&mut need, rows, models, false);
                waves.push(vec![lane]);
            }
        }
    }
    waves
}
