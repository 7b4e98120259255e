//! Says what a step of a plan does, in the user's terms.

use latens_ir::Site;
use latens_ir::task::Task;
use latens_plan::{Step, Structure, ValueId};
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

pub fn kind(step: &Step) -> String {
    match &step.task {
        None => "allocation".into(),
        Some(Task::Fused(kernel)) => {
            let what = if kernel.reductions().next().is_some() { "reduction" } else { "map" };
            format!("fused {what} of {} by {}", kernel.row_count(), kernel.row_len())
        }
        Some(Task::Matmul(task)) => {
            format!("library product of [{0}, {1}, {2}] and [{0}, {2}, {3}]", task.batch, task.m, task.k, task.n)
        }
        Some(Task::Scan(_)) => "scan".into(),
        Some(Task::Argsort(_)) => "sort".into(),
        Some(Task::Compact(_)) => "compaction".into(),
        Some(Task::RangeSum(_)) => "sums of ranges".into(),
        Some(Task::Factor(task)) => format!("factorisation, {:?}", task.factor),
    }
}

/// A value's dtype and shape.
pub fn tensor(structure: &Structure, value: ValueId) -> String {
    format!("{} {:?}", structure.op(value).dtype(), structure.shape(value))
}

/// The label of a step's launch.
#[cold]
pub fn label(step: &Step, structure: &Structure, sites: &[Site]) -> Label {
    let (calls, mut ops) = (calls(step, sites), Vec::new());
    calls.iter().for_each(|call| ops.extend((!ops.contains(&call.op)).then_some(call.op)));
    let more = if ops.len() > NAMED { " …" } else { "" };
    let place = calls.last().map(|call| {
        let file = call.location.file().rsplit(['/', '\\']).next().unwrap_or_default();
        format!(" at {file}:{}", call.location.line())
    });
    let name = format!("{}{more}{}", ops[..ops.len().min(NAMED)].join(" "), place.unwrap_or_default());
    let outputs = Vec::from_iter(step.outputs.iter().map(|output| output.value));
    let tensors = |values: &[ValueId]| Vec::from_iter(values.iter().map(|&value| tensor(structure, value)));
    let details = json!({
        "kind": kind(step),
        "calls": Vec::from_iter(calls.iter().map(|call| format!("{} at {}", call.op, call.location))),
        "reads": tensors(&step.inputs),
        "writes": tensors(&outputs),
        "bytes": step.inputs.iter().chain(&outputs).map(|&value| structure.bytes(value)).sum::<usize>(),
    });
    Label { category: "kernel", name, details }
}
