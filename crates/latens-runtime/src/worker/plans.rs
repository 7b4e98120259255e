//! The cache of plans, each with its compiled programs.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use latens_ir::Result;
use latens_ir::backend::{Backend, Program};
use latens_ir::task::Task;
use latens_plan::{Plan, Structure, plan};

use super::faults::{Fault, Faults};
use super::replay::Whole;
use crate::stats::Counters;
use crate::trace::{self, Label};

/// The ops in the plans of one generation. Two are kept, so a plan that is in use stays.
const GENERATION_OPS: usize = 1 << 17;
/// What a plan counts for beside its ops.
const PLAN_OVERHEAD: usize = 32;
/// How many kernels are remembered, so that each is counted once.
const COUNTED_KERNELS: usize = 1 << 16;

pub struct Compiled {
    /// First, so that its graphs go before the programs that they launch.
    pub whole: Option<Whole>,
    pub plan: Plan,
    /// Those of each step's tasks.
    pub programs: Vec<Vec<Result<Box<dyn Program>>>>,
    /// The bytes that the steps write.
    pub written_bytes: usize,
    /// The weight of each step's task, and of all.
    pub weights: Vec<u64>,
    pub weight: u64,
}

#[derive(Default)]
pub struct Plans {
    young: HashMap<Structure, Rc<Compiled>>,
    old: HashMap<Structure, Rc<Compiled>>,
    young_ops: usize,
    kernels: HashSet<u64>,
}

impl Plans {
    pub fn get(
        &mut self,
        structure: &Structure,
        backend: &mut dyn Backend,
        counters: &Counters,
        faults: &mut Faults,
    ) -> Rc<Compiled> {
        if let Some(compiled) = self.young.get(structure) {
            counters.plan_cache_hits.add(1);
            return compiled.clone();
        }
        let cached = self.old.remove(structure).inspect(|_| _ = counters.plan_cache_hits.add(1));
        let compiled = cached.unwrap_or_else(|| Rc::new(self.compile(structure, backend, counters, faults)));
        // The cause of a failed compile may pass.
        if compiled.programs.iter().flatten().all(Result::is_ok) {
            if self.young_ops > GENERATION_OPS {
                (self.old, self.young_ops) = (std::mem::take(&mut self.young), 0);
            }
            self.young_ops += structure.ops.len() + PLAN_OVERHEAD;
            self.young.insert(structure.clone(), compiled.clone());
        }
        compiled
    }

    fn compile(
        &mut self,
        structure: &Structure,
        backend: &mut dyn Backend,
        counters: &Counters,
        faults: &mut Faults,
    ) -> Compiled {
        let span = trace::span(|| Label::new("plan", format!("plan {} ops", structure.ops.len())));
        let plan = plan(structure);
        drop(span);
        let tasks: Vec<_> = plan.steps.iter().flat_map(|step| step.tasks()).collect();
        tracing::debug!(ops = structure.ops.len(), kernels = tasks.len(), "planned a new window");
        let _span = trace::span(|| Label::new("compile", format!("compile {} kernels", tasks.len())));
        let programs = backend.compile(&tasks).into_iter();
        let programs: Vec<_> = programs.map(|program| faults.pass(Fault::Compile).and(program)).collect();
        if self.kernels.len() > COUNTED_KERNELS {
            self.kernels.clear();
        }
        let hashes = programs.iter().flatten().filter_map(|program| program.code_hash());
        counters.kernels_compiled.add(hashes.filter(|&hash| self.kernels.insert(hash)).count());
        let mut programs = programs.into_iter();
        let programs: Vec<Vec<_>> =
            plan.steps.iter().map(|step| programs.by_ref().take(step.tasks().count()).collect()).collect();
        let weights: Vec<u64> = plan.steps.iter().map(|step| step.tasks().take(1).map(Task::weight).sum()).collect();
        Compiled {
            whole: Whole::new(structure, &plan, &programs),
            weight: weights.iter().sum(),
            weights,
            programs,
            written_bytes: plan.steps.iter().flat_map(|step| &step.outputs).map(|out| structure.bytes(out.value)).sum(),
            plan,
        }
    }
}
