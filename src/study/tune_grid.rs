//! The settings that `tune` tries when it is given no lists.

use std::collections::BTreeSet;

use crate::engine::{self, EngineSpec};
use crate::record::{LoadSettings, Machine, Settings, Switch};
use crate::system::default_threads;
use crate::units::Tokens;

const BATCH_SIZES: [u32; 5] = [128, 256, 512, 1024, 2048];
/// The memory to leave free on a GPU, in MiB, when llama.cpp places as much as fits (`-fitt`).
const GPU_MARGINS: [u32; 2] = [1024, 256];
/// The least context that such a placement must leave room for.
const GPU_CONTEXT: Tokens = Tokens(4096);

/// Variations of `base` that are worth trying on this machine, and that leave a model's output as it is.
pub fn default_grid(base: &Settings, longest_prompt: Tokens) -> Vec<Settings> {
    let features = EngineSpec::of(base).features();
    let mut flash_attention = vec![Switch::Auto];
    if features.switches_flash_attention {
        flash_attention.push(Switch::Off);
    }
    let mut placements = vec![base.load.clone()];
    if features.can_choose_placement && engine::has_gpu() && base.load == LoadSettings::default() {
        for fit_target in GPU_MARGINS {
            placements.push(LoadSettings {
                fit_target,
                fit_min_ctx: GPU_CONTEXT,
                ..base.load.clone()
            });
        }
    }
    // Batch sizes that hold the whole prompt all compute it in one batch. So only the first of them
    // is added to the size that `base` has.
    let mut batch_sizes = BTreeSet::from([base.n_ubatch]);
    batch_sizes
        .extend(BATCH_SIZES.into_iter().filter(|size| size / 2 < longest_prompt.0).map(Tokens));
    let thread_counts = thread_counts();

    let mut grid = Vec::new();
    for load in &placements {
        for &n_ubatch in &batch_sizes {
            for &flash_attn in &flash_attention {
                for &n_threads in &thread_counts {
                    let load = load.clone();
                    grid.push(Settings { n_ubatch, flash_attn, n_threads, load, ..base.clone() });
                }
            }
        }
    }
    grid
}

/// Each quarter of the performance cores, then all cores, then all hardware threads.
fn thread_counts() -> Vec<u32> {
    let machine = Machine::detect();
    let cores = default_threads();
    let mut counts = vec![
        cores.div_ceil(4),
        cores.div_ceil(2),
        (3 * cores).div_ceil(4),
        cores,
        machine.allowed_cores.min(machine.usable_cpus) as u32,
        machine.usable_cpus as u32,
    ];
    counts.dedup();
    counts
}
