//! A profile's mean step as a trace for Perfetto, and as folded stacks for a flame graph.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::record::{Breakdown, Kernel};

fn title(kernel: &Kernel) -> String {
    let parts = [Some(&kernel.op), kernel.name.as_ref(), kernel.stored_type.as_ref()];
    Vec::from_iter(parts.into_iter().flatten().map(String::as_str)).join(" ")
}

/// In Chrome's Trace Event format, whose times are microseconds. Each profile is a process.
pub fn chrome(profiles: &[(String, Breakdown)]) -> Value {
    let mut events = Vec::new();
    for ((label, breakdown), process) in profiles.iter().zip(1u32..) {
        events.push(json!({ "ph": "M", "name": "process_name", "pid": process, "tid": process, "args": { "name": label } }));
        // Whole nanoseconds, so that no slice overlaps the next by a rounding.
        let mut slice = |name: String, start: u64, length: u64, details: Value| {
            let (start, length) = (start as f64 / 1e3, length as f64 / 1e3);
            events.push(json!({ "ph": "X", "name": name, "pid": process, "tid": process, "ts": start, "dur": length, "args": details }));
        };
        let timed =
            Vec::from_iter(breakdown.kernels().map(|(kernel, time)| (kernel, time.round() as u64)));
        let mut now = 0;
        for part in timed.chunk_by(|(a, _), (b, _)| (a.layer, a.role) == (b.layer, b.role)) {
            let Kernel { layer, role, .. } = part[0].0;
            let name = layer.map_or(role.to_string(), |layer| format!("{role} {layer}"));
            slice(name, now, part.iter().map(|(_, time)| time).sum(), json!({}));
            for &(kernel, time) in part {
                slice(title(kernel), now, time, json!(kernel));
                now += time;
            }
        }
    }
    json!({ "displayTimeUnit": "ns", "traceEvents": events })
}

/// A line for each stack, with its nanoseconds in one step.
pub fn folded(profiles: &[(String, Breakdown)]) -> String {
    let frame = |text: &str| text.replace(|it: char| it == ';' || it.is_control(), " ");
    let mut stacks = BTreeMap::<_, f64>::new();
    for (label, breakdown) in profiles {
        for (kernel, time) in breakdown.kernels() {
            let layer = kernel.layer.map(|layer| format!(";layer {layer}")).unwrap_or_default();
            let stack =
                format!("{};{};{}{layer}", frame(label), kernel.role, frame(&title(kernel)));
            *stacks.entry(stack).or_default() += time;
        }
    }
    stacks.into_iter().map(|(stack, time)| format!("{stack} {time:.0}\n")).collect()
}
