//! Recipes: how a node that is not in memory is made again, and what is kept for that.

use std::sync::{Arc, Weak};

use foldhash::HashSet;
use latens_ir::cost::Nanos;
use latens_ir::{DType, Dims, Layout, Primitive, Site};
use latens_plan::Operand;
use smallvec::SmallVec;

use super::node::{Node, State};
use super::rebuild::Missing;

/// Where a node's data comes from, and which recipes need it.
#[derive(Default)]
pub struct Lineage {
    pub recipe: Option<Recipe>,
    /// The nodes whose recipes have read it.
    dependents: SmallVec<[Weak<Node>; 2]>,
    /// The number of its recipe, in order of recording.
    pub born: u64,
    /// The eviction clock when a step last used it, or 0 if it has never been in memory.
    pub last_use: u64,
    /// Whether it is in the worker's list of what can be evicted.
    pub is_listed: bool,
    /// Whether the planner left it unwritten, and it is far larger than what it is made from.
    pub is_widened: bool,
    /// While it is wanted and not in memory, what it is to be made from.
    sources: Vec<Weak<Node>>,
    /// While it is wanted, what it and the nodes after it are to be made from, whenever they are evicted.
    checkpoints: Vec<Weak<Node>>,
    /// How many have it in either list. It can be evicted or dropped, but is not freed for want of handles.
    keepers: u32,
}

/// One result of an op.
#[derive(Clone)]
pub struct Recipe {
    pub op: Arc<RecipeOp>,
    pub result: usize,
}

/// An op that has run, or could.
pub struct RecipeOp {
    pub primitive: Primitive,
    pub compute: DType,
    pub operands: SmallVec<[Operand<Arc<Node>, Box<Layout>>; 2]>,
    /// Each of its results, if it has more than one.
    pub results: Vec<(Dims, DType, Weak<Node>)>,
    pub site: Site,
    /// The length of the longest chain of recipes that ends here.
    pub depth: u32,
    /// How long it takes, with a launch of its own.
    pub time: Nanos,
}

impl Recipe {
    pub fn inputs(&self) -> impl DoubleEndedIterator<Item = &Arc<Node>> {
        self.op.operands.iter().filter_map(Operand::value)
    }
}

impl State {
    pub fn lineage(&mut self) -> &mut Lineage {
        self.lineage.get_or_insert_default()
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        self.lineage.as_ref()?.recipe.as_ref()
    }

    /// Drop the result only once this is unlocked: it may be the last reference to other nodes.
    pub fn take_recipe(&mut self) -> Option<Recipe> {
        self.lineage.as_mut()?.recipe.take()
    }

    /// Whether an absent tensor that somebody wants is to be made from it.
    pub fn is_kept(&self) -> bool {
        self.lineage.as_ref().is_some_and(|lineage| lineage.keepers > 0)
    }

    /// Whether it has ever been in memory with a recipe.
    pub fn was_written(&self) -> bool {
        self.lineage.as_ref().is_some_and(|lineage| lineage.last_use > 0)
    }

    /// Whether it was fused away, with nobody wanting it for itself.
    pub fn is_intermediate(&self) -> bool {
        !self.was_written() && !self.is_kept() && self.lineage.as_ref().is_none_or(|lineage| lineage.sources.is_empty())
    }

    /// The result must go to [`release_sources`], once this is unlocked.
    pub fn take_sources(&mut self) -> Vec<Weak<Node>> {
        self.lineage.as_mut().map(|lineage| std::mem::take(&mut lineage.sources)).unwrap_or_default()
    }

    /// The same for its checkpoints.
    pub fn take_checkpoints(&mut self) -> Vec<Weak<Node>> {
        self.lineage.as_mut().map(|lineage| std::mem::take(&mut lineage.checkpoints)).unwrap_or_default()
    }
}

impl Node {
    /// The nodes that its recipe reads.
    pub fn recipe_inputs(&self) -> SmallVec<[Arc<Node>; 3]> {
        self.state.lock().recipe().into_iter().flat_map(Recipe::inputs).cloned().collect()
    }

    /// Ends the chain of recipes here, unless the node could then never be made again.
    pub fn forget_recipe_if_resident(&self) {
        let mut state = self.state.lock();
        let recipe = state.storage().is_some().then(|| state.take_recipe());
        drop(state);
        drop(recipe);
    }

    /// The nodes whose recipes read it.
    pub fn dependents(&self) -> Vec<Arc<Node>> {
        let listed = self.state.lock().lineage.as_ref().map(|lineage| lineage.dependents.clone());
        listed.iter().flatten().filter_map(Weak::upgrade).filter(|dependent| dependent.has_recipe()).collect()
    }

    /// Notes that the recipe of `dependent` reads this node, and returns the depth of this node's own.
    pub fn add_dependent(&self, dependent: &Arc<Node>) -> u32 {
        /// A shorter list is not worth clearing of the dead.
        const MIN_PRUNED: usize = 8;
        self.mark_in_recipe();
        let mut state = self.state.lock();
        let dependents = &mut state.lineage().dependents;
        if dependents.len() == dependents.capacity() && dependents.len() >= MIN_PRUNED {
            dependents.retain(|dependent| dependent.strong_count() > 0);
            dependents.reserve(dependents.len());
        }
        dependents.push(Arc::downgrade(dependent));
        state.recipe().map_or(0, |recipe| recipe.op.depth)
    }

    /// Keeps `sources` in memory until it is there itself, or is no longer wanted. Otherwise they would go with
    /// their handles, and making it might take the program's whole history.
    pub fn keep(self: &Arc<Self>, sources: &[Arc<Node>]) {
        sources.iter().for_each(|source| source.state.lock().lineage().keepers += 1);
        self.state.lock().lineage().sources.extend(sources.iter().map(Arc::downgrade));
        self.free_if_unwanted();
    }

    /// Keeps `checkpoint` for as long as it has a handle or a hold itself.
    pub fn keep_checkpoint(self: &Arc<Self>, checkpoint: &Arc<Node>) {
        checkpoint.state.lock().lineage().keepers += 1;
        self.state.lock().lineage().checkpoints.push(Arc::downgrade(checkpoint));
        self.free_if_unwanted();
    }
}

/// Undoes [`Node::keep`] or [`Node::keep_checkpoint`].
pub fn release_sources(mut sources: Vec<Weak<Node>>) {
    while let Some(source) = sources.pop() {
        if let Some(source) = source.upgrade() {
            source.state.lock().lineage().keepers -= 1;
            sources.extend(source.free_own_if_unwanted());
        }
    }
}

/// `target` and the nodes behind it that are not in memory and that it `follows`, each after its inputs, unless there
/// are more than `most`.
pub fn missing_ancestors(target: &Arc<Node>, most: usize, follows: impl Fn(&Node) -> bool) -> Option<Vec<Missing>> {
    enum Visit {
        Enter(Arc<Node>),
        Leave(Missing),
    }
    let mut missing = Vec::new();
    let mut seen = HashSet::default();
    let mut stack = vec![Visit::Enter(target.clone())];
    while let Some(visit) = stack.pop() {
        match visit {
            Visit::Leave(found) => missing.push(found),
            Visit::Enter(node) if follows(&node) => {
                let state = node.state.lock();
                let recipe = state.recipe().filter(|_| state.storage().is_none()).cloned();
                drop(state);
                if let Some(recipe) = recipe.filter(|_| seen.insert(Arc::as_ptr(&node))) {
                    stack.push(Visit::Leave(Missing { node, recipe: recipe.clone() }));
                    stack.extend(recipe.inputs().rev().cloned().map(Visit::Enter));
                }
                if seen.len() > most {
                    return None;
                }
            }
            Visit::Enter(_) => {}
        }
    }
    Some(missing)
}

impl Drop for Node {
    /// Unlinks a chain of recipes one node at a time, since it may be too long for the stack.
    #[inline]
    fn drop(&mut self) {
        let Some(lineage) = &mut self.state.get_mut().lineage else { return };
        release_sources(std::mem::take(&mut lineage.sources));
        release_sources(std::mem::take(&mut lineage.checkpoints));
        let mut recipes = SmallVec::<[Recipe; 2]>::from_iter(lineage.recipe.take());
        while let Some(recipe) = recipes.pop() {
            for operand in Arc::into_inner(recipe.op).into_iter().flat_map(|op| op.operands) {
                if let Operand::Value(input, _) = operand {
                    recipes.extend(Arc::into_inner(input).and_then(|mut input| input.state.get_mut().take_recipe()));
                }
            }
        }
    }
}
