//! Assembles the plan, and works out how long each value lives.

use latens_ir::cost::Properties;

use crate::bundle::Bundler;
use crate::fuse::fuse;
use crate::graph::{Demand, Graph};
use crate::lower::lower;
use crate::options::{Fusion, Options};
use crate::rematerialise::rematerialise;
use crate::resize::Resizer;
use crate::siblings::Siblings;
use crate::stage::{Stage, stages};
use crate::step::Step;
use crate::written::Unwritten;
use crate::{assembly, role, written};

/// The launches that compute a window.
#[derive(Debug, Default)]
pub struct Plan {
    /// In order.
    pub steps: Vec<Step>,
    /// In order. Each step is in one.
    pub stages: Vec<Stage>,
    /// Held values that no step writes. The runtime keeps their recipes.
    pub unwritten: Vec<Unwritten>,
    /// Fits it to other sizes.
    pub resizer: Resizer,
}

/// Plans a graph.
pub fn plan(graph: &Graph, options: &Options, device: &Properties) -> Plan {
    let roles = role::assign(graph);
    let is_fused = options.fusion == Fusion::Full;
    let is_link = if is_fused { assembly::links(graph) } else { vec![false; graph.len()] };
    let mut groups = fuse(graph, &roles, &is_link, options, device);
    if is_fused {
        rematerialise(graph, &roles, &mut groups);
    }
    let (written, unwritten) = written::choose(graph, &roles, &groups);
    for group in &mut groups {
        group.members = group.needed(graph, &roles, |member| written[member.index()]);
    }
    groups.retain(|group| !group.members.is_empty());
    let bundler = Bundler { graph, roles: &roles, is_link: &is_link, written: &written, device };
    // Where tensors are evicted, the fewest should be needed at once.
    let bundles = match is_fused && options.kernel_bytes().is_none() {
        true => bundler.bundle(Siblings { graph, roles: &roles, written: &written, device }.merge(groups)),
        false => groups.into_iter().map(|group| vec![group]).collect(),
    };
    let mut steps = Vec::from_iter(bundles.iter().map(|groups| lower(graph, &roles, groups, &bundler.outputs(groups))));
    let unwritten = Vec::from_iter(unwritten.into_iter().map(|value| written::describe(graph, value, &written)));
    note_last_uses(graph, &mut steps);
    let stages = stages(graph, &steps, &kept(graph, &steps, &unwritten), options, device);
    let resizer = Resizer::new(graph, roles, &steps, options, device);
    Plan { steps, stages, unwritten, resizer }
}

fn note_last_uses(graph: &Graph, steps: &mut [Step]) {
    let mut is_read_later = vec![false; graph.len()];
    for Step { inputs, outputs, last_uses, .. } in steps.iter_mut().rev() {
        for output in &mut *outputs {
            output.donors.retain(|&input| !is_read_later[inputs[input].index()]);
        }
        let used = inputs.iter().copied().chain(outputs.iter().map(|output| output.value));
        *last_uses = used.filter(|value| !std::mem::replace(&mut is_read_later[value.index()], true)).collect();
    }
}

/// Whether each value must be in memory after the plan: for a handle, or for an unwritten one's recipe.
fn kept(graph: &Graph, steps: &[Step], unwritten: &[Unwritten]) -> Vec<bool> {
    let mut is_written = vec![false; graph.len()];
    steps.iter().flat_map(|step| &step.outputs).for_each(|output| is_written[output.value.index()] = true);
    let mut in_recipe = vec![false; graph.len()];
    unwritten.iter().for_each(|unwritten| in_recipe[unwritten.value.index()] = true);
    for value in graph.values().rev().filter(|value| !is_written[value.index()]) {
        if in_recipe[value.index()] {
            graph.reads(value).for_each(|read| in_recipe[read.index()] = true);
        }
    }
    graph.values().map(|value| in_recipe[value.index()] || graph.op(value).demand != Demand::Unseen).collect()
}
