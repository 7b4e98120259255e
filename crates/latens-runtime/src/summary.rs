//! Says what a step of a plan does, in the user's terms.

use latens_ir::Site;
use latens_ir::kernel::Kernel;
use latens_ir::task::Task;
use latens_plan::{Ending, Graph, Step, ValueId};
use serde_json::json;

use crate::trace::Label;

/// The most calls that a launch is named by.
const NAMED: usize = 4;

/// The user's calls that a step computes, each once and in order.
pub fn calls(step: &Step, sites: &[Site]) -> Vec<Site> {
    let mut calls = Vec::<Site>::new();
    for site in step.members.iter().map(|member| sites[member.index()]) {
        if !calls.iter().any(|call| (call.op, call.location) == (site.op, site.location)) {
            calls.push(site);
        }
    }
    calls
}

pub fn kind(task: Option<&Task>) -> String {
    let reduces = |kernel: &Kernel| kernel.reductions().next().is_some();
    match task {
        None => "allocation".into(),
        Some(Task::Fused(bundle)) => match &bundle.kernels[..] {
            [kernel] => {
                let what = if reduces(kernel) { "reduction" } else { "map" };
                format!("fused {what} of {} by {}", kernel.row_count(), kernel.row_len())
            }
            kernels => {
                let elements: usize = kernels.iter().map(|kernel| kernel.row_count() * kernel.row_len()).sum();
                let what = if kernels.iter().any(reduces) { "kernels" } else { "maps" };
                format!("{} fused {what} side by side, of {elements} in all", kernels.len())
            }
        },
        Some(Task::Call(call)) => call.to_string(),
    }
}

/// Why a kernel has no more ops, if another could have joined it.
pub fn ending(ending: Ending, sites: &[Site]) -> Option<String> {
    let (reader, reason) = match ending {
        Ending::Unread | Ending::Alone => return None,
        Ending::Update => return Some("it writes a part of a tensor".into()),
        Ending::UnfusedReader(op) => (op, "does not fuse"),
        Ending::OtherPositions(op) => (op, "reads its result at other positions"),
        Ending::OtherDomain(op) => (op, "walks other elements, or folds other axes"),
        Ending::LongRow(op) => (op, "needs a row again that is too long to keep"),
        Ending::Overlap(op) => (op, "overwrites what it reads"),
        Ending::Full(op) => (op, "would make it too large"),
        Ending::MemoryLimit(op) => (op, "would make its results too large for the memory limit"),
    };
    let site = sites[reader.index()];
    Some(format!("{} at {} {reason}", site.op, site.location))
}

/// A value's dtype and shape.
pub fn tensor(graph: &Graph, value: ValueId) -> String {
    format!("{} {:?}", graph.op(value).dtype, graph.shape(value))
}

/// The label of a step's launch.
#[cold]
pub fn label(step: &Step, task: Option<&Task>, graph: &Graph, sites: &[Site]) -> Label {
    let calls = calls(step, sites);
    let mut ops = Vec::new();
    for call in &calls {
        if !ops.contains(&call.op) {
            ops.push(call.op);
        }
    }
    let more = if ops.len() > NAMED { " …" } else { "" };
    let place = calls.last().map(|call| {
        let file = call.location.file().rsplit(['/', '\\']).next().unwrap_or_default();
        format!(" at {file}:{}", call.location.line())
    });
    let name = format!("{}{more}{}", ops[..ops.len().min(NAMED)].join(" "), place.unwrap_or_default());
    let outputs = Vec::from_iter(step.outputs.iter().map(|output| output.value));
    let tensors = |values: &[ValueId]| Vec::from_iter(values.iter().map(|&value| tensor(graph, value)));
    let details = json!({
        "kind": kind(task),
        "calls": Vec::from_iter(calls.iter().map(|call| format!("{} at {}", call.op, call.location))),
        "reads": tensors(&step.inputs),
        "writes": tensors(&outputs),
        "bytes": step.inputs.iter().chain(&outputs).map(|&value| graph.bytes(value)).sum::<usize>(),
    });
    Label { category: "kernel", name, details }
}
