//! Writes the mean step of a profile for other viewers: as a Chrome trace, which Perfetto opens, and
//! as folded stacks, which `flamegraph.pl`, inferno and speedscope draw as a flame graph.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::record::{Breakdown, Kernel};

/// Names a kernel by its operation, its tensor and that tensor's type, as far as they are known.
fn title(kernel: &Kernel) -> String {
    let mut title = kernel.op.clone();
    if let Some(name) = &kernel.name {
        title += &format!(" {name}");
    }
    if let Some(stored_type) = &kernel.stored_type {
        title += &format!(" {stored_type}");
    }
    title
}

/// Returns the labelled profiles in Chrome's Trace Event format. Each is shown as one process.
pub fn chrome(profiles: &[(String, Breakdown)]) -> Value {
    let mut events = Vec::new();
    for ((label, breakdown), process) in profiles.iter().zip(1..) {
        // An event of the type "M" is metadata.
        events.push(json!({
            "ph": "M",
            "name": "process_name",
            "pid": process,
            "tid": process,
            "args": { "name": label },
        }));
        events.extend(kernel_events(breakdown, process));
    }
    json!({ "displayTimeUnit": "ns", "traceEvents": events })
}

/// Lays the kernels end to end. Neighbours of one layer and role get a parent event that spans them.
fn kernel_events(breakdown: &Breakdown, process: u32) -> Vec<Value> {
    // Times are rounded before they are added up, so that no event overlaps the next.
    let kernels =
        Vec::from_iter(breakdown.kernels().map(|(kernel, time)| (kernel, time.round() as u64)));
    let mut events = Vec::new();
    let mut now_ns = 0;
    for neighbours in kernels.chunk_by(|(a, _), (b, _)| a.layer == b.layer && a.role == b.role) {
        let (first, _) = neighbours[0];
        let name = match first.layer {
            Some(layer) => format!("{} {layer}", first.role),
            None => first.role.to_string(),
        };
        let total_ns = neighbours.iter().map(|(_, time_ns)| time_ns).sum();
        events.push(span_event(process, &name, now_ns, total_ns, json!({})));
        for &(kernel, time_ns) in neighbours {
            events.push(span_event(process, &title(kernel), now_ns, time_ns, json!(kernel)));
            now_ns += time_ns;
        }
    }
    events
}

/// An event of the type "X" has a start and a duration, both in microseconds.
fn span_event(process: u32, name: &str, start_ns: u64, length_ns: u64, details: Value) -> Value {
    json!({
        "ph": "X",
        "name": name,
        "pid": process,
        "tid": process,
        "ts": start_ns as f64 / 1e3,
        "dur": length_ns as f64 / 1e3,
        "args": details,
    })
}

/// Returns lines of the form `profile;role;kernel;layer 3 NANOSECONDS`, with the time in one step.
pub fn folded(profiles: &[(String, Breakdown)]) -> String {
    let mut stacks: BTreeMap<String, f64> = BTreeMap::new();
    for (label, breakdown) in profiles {
        for (kernel, time_ns) in breakdown.kernels() {
            let mut stack = format!("{};{};{}", frame(label), kernel.role, frame(&title(kernel)));
            if let Some(layer) = kernel.layer {
                stack += &format!(";layer {layer}");
            }
            *stacks.entry(stack).or_default() += time_ns;
        }
    }
    stacks.into_iter().map(|(stack, time_ns)| format!("{stack} {time_ns:.0}\n")).collect()
}

/// Blanks out the characters that would end a stack frame or a line.
fn frame(text: &str) -> String {
    text.replace(|character: char| character == ';' || character.is_control(), " ")
}
