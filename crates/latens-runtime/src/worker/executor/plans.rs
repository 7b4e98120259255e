//! The cache of plans. They are found by structure, and fitted to sizes.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::fast::FixedState;
use latens_ir::kernel::Bundle;
use latens_ir::task::Task;
use latens_plan::{Graph, OffsetFacts, Options, Plan, Resized, Step, Structure};
use quick_cache::unsync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, Weighter};

use super::compiled::{Compiled, Resize};
use super::programs::{Compiler, Programs, host_bytes};
use super::recurring::Recurring;
use super::trend;
use crate::record::Shared;
use crate::trace::{self, Label};

/// The host memory that cached plans may take.
const CACHE_BYTES: u64 = 64 << 20;
/// The sizes that one structure keeps ready, over all of its plans.
const MAX_SIZES: usize = 16;
/// A plan keeps this many sizes ready, for a loop that goes round a few. Any other is made from one of them.
const MAX_SIZES_OF_PLAN: usize = 4;
/// The most queued windows whose kernels are compiled along with those of the running one.
const LOOKAHEAD: usize = 16;

#[derive(PartialEq, Eq)]
struct Key(Structure, Options);

/// Finds a [`Key`] without making one.
#[derive(Hash)]
struct Probe<'a>(&'a Structure, Options);

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Probe(&self.0, self.1).hash(state);
    }
}

impl Equivalent<Key> for Probe<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        self.1 == key.1 && *self.0 == key.0
    }
}

/// The plans for one structure, at their latest sizes, from the one used last.
#[derive(Default)]
struct Family(RefCell<Vec<Rc<Compiled>>>);

impl Family {
    /// The one whose programs suit `graph` as they are.
    fn find(&self, graph: &Graph) -> Option<Rc<Compiled>> {
        let mut all = self.0.borrow_mut();
        let at = all.iter().position(|compiled| compiled.suits(graph))?;
        all[..=at].rotate_right(1);
        Some(all[0].clone())
    }

    /// The latest size of each plan.
    fn plans(&self) -> Vec<Rc<Compiled>> {
        let mut latest = Vec::<Rc<Compiled>>::new();
        for compiled in self.0.borrow().iter() {
            if !latest.iter().any(|known| Rc::ptr_eq(&known.plan, &compiled.plan)) {
                latest.push(compiled.clone());
            }
        }
        latest
    }

    fn add(&self, compiled: &Rc<Compiled>) {
        let mut all = self.0.borrow_mut();
        all.insert(0, compiled.clone());
        let mut alike = 0;
        all.retain(|other| {
            let is_alike = Rc::ptr_eq(&other.plan, &compiled.plan);
            alike += usize::from(is_alike);
            !is_alike || alike <= MAX_SIZES_OF_PLAN
        });
        if all.len() > MAX_SIZES {
            // A plan takes far longer to make again than one of its sizes.
            let has_sibling = |&at: &usize| all[..at].iter().any(|other| Rc::ptr_eq(&other.plan, &all[at].plan));
            let victim = (1..all.len()).rfind(has_sibling).unwrap_or(all.len() - 1);
            all.remove(victim);
        }
    }
}

/// A family, and about the host memory that it took when its last plan was made.
struct Entry {
    family: Rc<Family>,
    bytes: usize,
}

impl Entry {
    fn new(family: Rc<Family>, structure: &Structure) -> Entry {
        let of_plan = |compiled: &Rc<Compiled>| {
            structure.host_bytes() + compiled.plan.steps.iter().flat_map(Step::tasks).map(host_bytes).sum::<usize>()
        };
        let bytes = size_of::<Compiled>() + structure.host_bytes() + family.plans().iter().map(of_plan).sum::<usize>();
        Entry { family, bytes }
    }
}

#[derive(Clone)]
struct HostBytes;

impl Weighter<Key, Entry> for HostBytes {
    fn weight(&self, _: &Key, entry: &Entry) -> u64 {
        entry.bytes as u64
    }
}

/// The graphs of the windows that are to run next.
pub type Queued<'a> = &'a dyn Fn() -> Vec<&'a Graph>;

pub struct Plans {
    shared: Arc<Shared>,
    cache: Cache<Key, Entry, HostBytes, FixedState>,
    programs: Programs,
    recurring: Recurring,
}

impl Plans {
    pub fn new(shared: &Arc<Shared>) -> Plans {
        let cache = Cache::with(CACHE_BYTES, HostBytes, FixedState::default(), DefaultLifecycle::default());
        Plans { shared: shared.clone(), cache, programs: Programs::new(shared), recurring: Recurring::new() }
    }

    pub fn get(&mut self, graph: &Graph, options: Options, compiler: Compiler, queued: Queued) -> Rc<Compiled> {
        let Plans { shared, cache, programs, recurring } = self;
        let probe = Probe(graph.structure(), options);
        let family = cache.get(&probe).map(|entry| entry.family.clone()).unwrap_or_default();
        let kept = || family.plans().iter().find_map(|latest| recurring.get(&latest.plan, graph));
        if let Some(compiled) = family.find(graph).or_else(kept) {
            shared.ledger.counters.plan_cache_hits.add(1);
            return compiled;
        }
        let upcoming = || {
            let graphs = queued().into_iter().filter(|graph| !graph.is_empty()).take(LOOKAHEAD);
            let new_tasks = |graph: &Graph| {
                let rewrite = shared.rewrite(graph);
                let graph = rewrite.as_ref().map_or(graph, |rewrite| &rewrite.graph);
                let is_new = cache.peek(&Probe(graph.structure(), options)).is_none();
                let plan = is_new.then(|| latens_plan::plan(graph, &options, &shared.properties));
                Vec::<Task>::from_iter(plan.iter().flat_map(|plan| &plan.steps).flat_map(Step::tasks).cloned())
            };
            graphs.flat_map(new_tasks).collect()
        };
        let resized = family.plans().into_iter().find_map(|old| Some((resize(&old, graph)?, old)));
        let is_new_plan = resized.is_none();
        let recurs = resized.as_ref().is_some_and(|(_, old)| recurring.note(&old.plan, graph));
        let compiled = Rc::new(match resized {
            Some(((Resized { lowered, changes }, facts), old)) => {
                shared.ledger.counters.plan_cache_hits.add(1);
                if trend::is_due(old.resizes + 1) {
                    compiler.backend.anticipate(kernels_ahead(&old, &lowered, &changes));
                }
                let new = programs.compile(&lowered, compiler, &upcoming);
                old.resized(Resize { graph, facts, has_limit: options.limit.is_some(), recurs }, &new, &changes)
            }
            None => {
                shared.ledger.counters.plan_cache_misses.add(1);
                let span = trace::span(|| Label::new("plan", format!("plan {} ops", graph.len())));
                let plan = latens_plan::plan(graph, &options, &shared.properties);
                drop(span);
                tracing::debug!(ops = graph.len(), steps = plan.steps.len(), "planned a new window");
                let all = programs.compile(&plan.steps, compiler, &upcoming);
                Compiled::new(plan, graph, all, &shared.properties)
            }
        });
        // The cause of a failed compile may pass.
        if compiled.is_whole() {
            family.add(&compiled);
            if recurs {
                recurring.insert(&compiled, graph);
            }
            if is_new_plan {
                cache.insert(Key(graph.structure().clone(), options), Entry::new(family, graph.structure()));
            }
        }
        compiled
    }
}

fn resize(old: &Compiled, graph: &Graph) -> Option<(Resized, OffsetFacts)> {
    let Plan { steps, resizer, .. } = &*old.plan;
    let facts = resizer.suits(graph.sizes()).then(|| OffsetFacts::of(graph, steps))?;
    Some((resizer.resize(steps, (&old.sizes, &old.facts), graph, &facts)?, facts))
}

/// What the steps that change from `old` are likely to become later.
fn kernels_ahead(old: &Compiled, lowered: &[Step], changes: &[(usize, usize)]) -> Vec<Bundle> {
    let of_class = |(place, new): (usize, &Step)| {
        let (step, _) = changes.iter().find(|change| change.1 == place)?;
        match (&old.programs[*step].task, &new.task) {
            (Some(Task::Fused(before)), Some(Task::Fused(now))) if before != now => {
                Some(Vec::from_iter(trend::ahead(before, now, old.resizes + 1)))
            }
            _ => None,
        }
    };
    lowered.iter().enumerate().filter_map(of_class).flatten().collect()
}
