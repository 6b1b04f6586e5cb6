//! Adds up the kernels of a step by the facets of `--by`. A facet is a property of a kernel, such as
//! its operation, its weight type or its layer.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::record::{Breakdown, Facet, Kernel, Total};
use crate::report::cells::{ABSENT, or_absent};

pub const DEFAULT_FACETS: [Facet; 3] = [Facet::Op, Facet::Type, Facet::Role];

/// Returns the facets for the kernels of a single profile. `by` is empty if `--by` was not given.
pub fn facets_for_one(by: &[Facet]) -> &[Facet] {
    if by.is_empty() { &DEFAULT_FACETS } else { by }
}

/// Returns the facets for setting several profiles side by side. The default leaves out the weight
/// type, because two quants or two engines would then have no line in common.
pub fn facets_for_several(by: &[Facet]) -> &[Facet] {
    if by.is_empty() { &[Facet::Op, Facet::Role] } else { by }
}

fn facet_of(kernel: &Kernel, facet: Facet) -> Value {
    match facet {
        Facet::Op => json!(kernel.op),
        Facet::Type => json!(kernel.stored_type),
        Facet::Name => json!(kernel.name),
        Facet::Shape => match &kernel.shape {
            Some(sizes) => json!(Vec::from_iter(sizes.iter().map(u64::to_string)).join("x")),
            None => Value::Null,
        },
        Facet::Layer => json!(kernel.layer),
        Facet::Role => json!(kernel.role),
        Facet::Device => json!(kernel.device),
    }
}

/// The kernels that agree in the chosen facets. A set is one line of a table, and is never empty.
#[derive(Default)]
pub struct KernelSet<'a> {
    kernels: Vec<&'a Kernel>,
    pub total: Total,
}

impl KernelSet<'_> {
    /// Returns the value that all its kernels have in a facet, or null if they differ in it.
    pub fn facet(&self, facet: Facet) -> Value {
        let first = facet_of(self.kernels[0], facet);
        let all_agree = self.kernels.iter().all(|kernel| facet_of(kernel, facet) == first);
        if all_agree { first } else { Value::Null }
    }

    pub fn cell(&self, facet: Facet) -> String {
        match self.facet(facet) {
            Value::String(text) => text,
            layer_or_null => or_absent(layer_or_null.as_u64()),
        }
    }

    /// Names the set by its values in some facets, such as `MUL_MAT q4_K attention`.
    pub fn name(&self, facets: &[Facet]) -> String {
        let cells = facets.iter().map(|&facet| self.cell(facet));
        Vec::from_iter(cells.filter(|cell| cell != ABSENT)).join(" ")
    }
}

/// The key of the set that a kernel belongs to. It is the JSON text of its values in the facets.
pub fn set_key(kernel: &Kernel, by: &[Facet]) -> String {
    Value::from_iter(by.iter().map(|&facet| facet_of(kernel, facet))).to_string()
}

/// Sorts a step's kernels into sets.
fn kernel_sets<'a>(breakdown: &Breakdown<'a>, by: &[Facet]) -> BTreeMap<String, KernelSet<'a>> {
    let mut sets: BTreeMap<String, KernelSet> = BTreeMap::new();
    for (kernel, time_ns) in breakdown.kernels() {
        let set = sets.entry(set_key(kernel, by)).or_default();
        set.kernels.push(kernel);
        breakdown.add(&mut set.total, kernel, time_ns);
    }
    sets
}

/// Returns a step's kernel sets, starting with the one that takes the most time.
pub fn slowest_first<'a>(breakdown: &Breakdown<'a>, by: &[Facet]) -> Vec<KernelSet<'a>> {
    let mut sets = Vec::from_iter(kernel_sets(breakdown, by).into_values());
    sets.sort_by(|a, b| b.total.time_ns.total_cmp(&a.total.time_ns));
    sets
}

/// One kernel set, with its time in each of several profiles.
pub struct Difference<'a> {
    pub key: String,
    /// The set as it is in the first profile that has it.
    pub set: KernelSet<'a>,
    /// A time is `None` if that profile has no such kernels.
    pub times_ns: Vec<Option<f64>>,
}

impl Difference<'_> {
    /// Returns how much longer the set takes in the profile at `index` than in the first profile.
    pub fn change_ns(&self, index: usize) -> f64 {
        self.times_ns[index].unwrap_or(0.0) - self.times_ns[0].unwrap_or(0.0)
    }

    fn largest_change_ns(&self) -> f64 {
        (1..self.times_ns.len()).map(|index| self.change_ns(index).abs()).fold(0.0, f64::max)
    }
}

/// Returns the kernel sets of all profiles, starting with the one whose time differs the most.
pub fn differences<'a>(profiles: &[&Breakdown<'a>], by: &[Facet]) -> Vec<Difference<'a>> {
    let mut by_key = BTreeMap::new();
    for (index, breakdown) in profiles.iter().enumerate() {
        for (key, set) in kernel_sets(breakdown, by) {
            let time_ns = set.total.time_ns;
            let new = Difference { key: key.clone(), set, times_ns: vec![None; profiles.len()] };
            by_key.entry(key).or_insert(new).times_ns[index] = Some(time_ns);
        }
    }
    let mut differences = Vec::from_iter(by_key.into_values());
    differences.sort_by(|a, b| b.largest_change_ns().total_cmp(&a.largest_change_ns()));
    differences
}
