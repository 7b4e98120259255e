//! Decides which values are made at the views in which they are read, and how the others are cut.
//!
//! A *root* is an op that stays. Each of its pieces requests views of its operands, and an operand that is remade passes
//! them on. A request that lies across several parts of an assembly cuts its piece, and the walk starts again.

use foldhash::HashMap;
use latens_ir::Layout;
use latens_ir::cost::Properties;
use latens_ir::layout::numel;
use smallvec::smallvec;

use super::cones::{Cone, cones};
use super::kinds::{self, Found, Kind, MAX_PIECES, SHORT_AXIS, Term, folded_axes, picked, walked_shape};
use super::path::{are_alike, is_whole};
use super::pieces::{Piece, Request, divided};
use crate::graph::{Demand, Graph, OpKind, ValueId};

/// A piece is cut along one axis in a walk. After this many, what is still across parts reads them from memory.
const MAX_WALKS: usize = 12;
/// A value that more roots want is written. This bounds the work of a walk.
const MAX_ROOTS: usize = 4;
/// The most ops that the pieces of a root may have in all, unless they are few. Each has to be compiled.
const MAX_PIECE_OPS: usize = 512;
/// Pieces whose runs are parts of this many elements would use only parts of cache lines and of vectors.
const MIN_CUT_RUN: usize = 64;

/// Whether an op of `shape` that reads parts which are joined along `axis` can be cut into a piece for each.
#[inline]
pub fn can_cut(shape: &[usize], axis: usize) -> bool {
    shape[axis] <= SHORT_AXIS || numel(&shape[axis..]) >= MIN_CUT_RUN
}

/// What becomes of an op.
#[derive(Clone)]
pub enum Fate {
    /// Nothing needs it.
    Dropped,
    /// It stays as it is, and so do its operands.
    Kept,
    /// It is made from these pieces, each of which reads views of its operands.
    Root(Vec<Piece>),
    /// It is made at each of these views.
    Remade(Vec<Layout>),
}

pub struct Analysis<'a> {
    graph: &'a Graph,
    device: &'a Properties,
    pub kinds: Vec<Kind>,
    cones: Vec<Cone>,
    pub fates: Vec<Fate>,
    /// Those of the roots that have been cut.
    pieces: HashMap<ValueId, Vec<Piece>>,
    /// Whether a root may be cut further.
    may_cut: Vec<bool>,
}

/// The state of one walk.
struct Walk {
    is_needed: Vec<bool>,
    requests: Vec<Vec<Request>>,
    /// The borders that each piece of each root has run into, as axes and indices.
    borders: HashMap<(ValueId, usize), Vec<(usize, usize)>>,
    /// The ops that each root has had remade.
    ops: Vec<usize>,
}

impl Walk {
    /// Requests a term for the piece that `cause` is from.
    fn request(&mut self, (arg, view): Term, cause: &Request, payer: Option<ValueId>) {
        let Some(read) = arg.value() else { return };
        let known = &mut self.requests[read.index()];
        match known.iter_mut().find(|request| request.root == cause.root && request.view == view) {
            Some(same) => same.payer = same.payer.filter(|_| same.payer == payer),
            None => known.push(Request { view, root: cause.root, piece: cause.piece, payer }),
        }
    }
}

impl<'a> Analysis<'a> {
    pub fn of(graph: &'a Graph, device: &'a Properties) -> Analysis<'a> {
        let kinds = kinds::kinds(graph);
        let cones = cones(graph, &kinds, device);
        // The maps behind an anchored one are not remade at its pieces, so a cut would give each a kernel of its own.
        let may_cut = |value: ValueId| !cones[value.index()].is_anchored(numel(graph.shape(value)));
        let mut analysis = Analysis {
            graph,
            device,
            may_cut: graph.values().map(may_cut).collect(),
            cones,
            kinds,
            fates: vec![Fate::Dropped; graph.len()],
            pieces: HashMap::default(),
        };
        for walks in 1.. {
            let walk = analysis.walk();
            if !analysis.cut(walk) {
                break;
            }
            if walks == MAX_WALKS {
                analysis.may_cut.fill(false);
            }
        }
        analysis
    }

    /// Whether any value is made otherwise than it would have been.
    pub fn changes_anything(&self) -> bool {
        self.graph.values().any(|value| match &self.fates[value.index()] {
            Fate::Remade(views) => {
                self.kinds[value.index()] != Kind::Map
                    || views.iter().any(|view| !is_whole(view, self.graph.shape(value)))
            }
            _ => false,
        })
    }

    /// Settles the fate of each op, from the last.
    fn walk(&mut self) -> Walk {
        let (graph, count) = (self.graph, self.graph.len());
        let mut walk = Walk {
            is_needed: vec![false; count],
            requests: vec![Vec::new(); count],
            borders: HashMap::default(),
            ops: vec![0; count],
        };
        for value in graph.values().rev() {
            let op = graph.op(value);
            let requests = std::mem::take(&mut walk.requests[value.index()]);
            let must_stay = walk.is_needed[value.index()]
                || op.demand != Demand::Unseen
                || !matches!(op.kind, OpKind::Primitive(_) | OpKind::Result);
            self.fates[value.index()] = if !must_stay && requests.is_empty() {
                Fate::Dropped
            } else if !must_stay && self.remake(value, &requests, &mut walk) {
                requests.iter().for_each(|request| walk.ops[request.root.index()] += 1);
                Fate::Remade(requests.into_iter().map(|request| request.view).collect())
            } else if let Some(pieces) = self.root(value, &mut walk) {
                Fate::Root(pieces)
            } else {
                graph.reads(value).for_each(|read| walk.is_needed[read.index()] = true);
                // The results of one op stay together.
                graph.results(value).for_each(|result| self.fates[result.index()] = Fate::Kept);
                Fate::Kept
            };
        }
        walk
    }

    /// Passes on the requests of a root's pieces, unless it cannot be one.
    fn root(&self, root: ValueId, walk: &mut Walk) -> Option<Vec<Piece>> {
        let kind = Some(self.kinds[root.index()]).filter(|&kind| kind != Kind::Opaque)?;
        let shape = walked_shape(self.graph, root);
        let whole = || vec![Piece { start: smallvec![0; shape.len()], shape: shape.into() }];
        let pieces = self.pieces.get(&root).cloned().unwrap_or_else(whole);
        let request = |(piece, own): (usize, &Piece)| Request { view: own.view(shape), root, piece, payer: None };
        let requests = Vec::from_iter(pieces.iter().enumerate().map(request));
        let is_passed = match kind {
            Kind::Assembly => self.pass_to_parts(root, &requests, walk),
            _ => pass_on(&kinds::terms(self.graph, root, shape), &requests, |_| None, walk),
        };
        is_passed.then_some(pieces)
    }

    /// Passes on the `requests` for a value that need not stay, if it is better made at each of them.
    fn remake(&self, value: ValueId, requests: &[Request], walk: &mut Walk) -> bool {
        let graph = self.graph;
        let is_reduced = |request: &Request| folded_axes(graph, request.root).is_some();
        let is_first = |&at: &usize| requests[..at].iter().all(|earlier| earlier.root != requests[at].root);
        let terms = match self.kinds[value.index()] {
            Kind::Assembly => return self.pass_to_parts(value, requests, walk),
            _ if (0..requests.len()).filter(is_first).count() > MAX_ROOTS => return false,
            Kind::Map => kinds::terms(graph, value, graph.shape(value)),
            // Otherwise it can share the kernel of its readers as it is.
            Kind::ShortSum if requests.iter().all(is_reduced) => kinds::unrolled_terms(graph, value),
            _ => return false,
        };
        if requests.iter().any(|request| request.view.repeats()) {
            requests.iter().for_each(|request| self.unroll_coordinates(request, walk));
            return false;
        }
        let is_new =
            |&(at, request): &(usize, &Request)| !requests[..at].iter().any(|old| are_alike(&old.view, &request.view));
        let distinct = Vec::from_iter(requests.iter().enumerate().filter(is_new).map(|(_, request)| request));
        let is_as_it_was = distinct.iter().all(|request| is_whole(&request.view, graph.shape(value)));
        let cone = &self.cones[value.index()];
        let payer = match requests[0].payer {
            Some(payer) if requests.iter().all(|request| request.payer == Some(payer)) => Some(payer),
            _ if is_as_it_was => None,
            _ if cone.is_worth_remaking((graph, value), requests, &distinct, self.device) => Some(value),
            _ => return false,
        };
        pass_on(&terms, requests, |operand| payer.filter(|_| cone.has(operand)), walk)
    }

    /// A reduction that has a few rows for each element of a map, as for the coordinates of a force, is cut into one for
    /// each. Those then share the map's kernel.
    fn unroll_coordinates(&self, Request { view, root, piece, .. }: &Request, walk: &mut Walk) {
        let Some(folded) = folded_axes(self.graph, *root).filter(|_| self.may_cut[root.index()]) else { return };
        let mut repeated = (0..view.shape.len()).filter(|&axis| view.shape[axis] > 1 && view.strides[axis] == 0);
        let Some(axis) = repeated.next().filter(|_| repeated.next().is_none()) else { return };
        let is_innermost = numel(&view.shape[axis + 1..]) == 1;
        if is_innermost && view.shape[axis] <= SHORT_AXIS && !folded.contains(axis) {
            walk.borders.entry((*root, *piece)).or_default().push((axis, 1));
        }
    }

    /// Passes each request for an assembly on to its part, or notes where its piece has to be cut first.
    fn pass_to_parts(&self, assembly: ValueId, requests: &[Request], walk: &mut Walk) -> bool {
        let places = Vec::from_iter(requests.iter().map(|request| kinds::find(self.graph, assembly, &request.view)));
        let is_possible = |(Request { view, root, .. }, place): (&Request, &Found)| match place {
            Found::In(_) => true,
            Found::Across(borders) => {
                let is_good = |&(axis, _): &(usize, usize)| *root == assembly || can_cut(&view.shape, axis);
                self.may_cut[root.index()]
                    && folded_axes(self.graph, *root).is_none()
                    && view.numel() <= numel(self.graph.shape(assembly))
                    && borders.iter().all(is_good)
            }
            Found::Scattered => false,
        };
        if !requests.iter().zip(&places).all(is_possible) {
            return false;
        }
        for (request, place) in requests.iter().zip(places) {
            match place {
                Found::In(term) => walk.request(term, request, None),
                Found::Across(borders) => {
                    walk.borders.entry((request.root, request.piece)).or_default().extend(borders);
                    // There will be another walk. This one goes on through the parts, to find the cuts behind them.
                    let parts =
                        kinds::chain(self.graph, assembly).filter_map(|update| self.graph.args(update)[1].value());
                    parts.for_each(|part| walk.is_needed[part.index()] = true);
                }
                Found::Scattered => unreachable!("it is not possible"),
            }
        }
        true
    }

    /// Cuts the pieces that a walk has found to need it, and undoes the cuts that go too far. Returns whether it has done
    /// either.
    fn cut(&mut self, walk: Walk) -> bool {
        let mut has_changed = false;
        for root in self.graph.values() {
            let Fate::Root(old) = &self.fates[root.index()] else { continue };
            let divide = |(at, piece): (usize, &Piece)| match walk.borders.get(&(root, at)) {
                Some(borders) => divided(piece, borders),
                None => vec![piece.clone()],
            };
            let pieces = Vec::from_iter(old.iter().enumerate().flat_map(divide));
            // Each part of an assembly has ops of its own.
            let parts = kinds::chain(self.graph, root).count();
            let is_too_long = old.len() > SHORT_AXIS.max(parts) && walk.ops[root.index()] > parts * MAX_PIECE_OPS;
            if pieces.len() > MAX_PIECES || is_too_long {
                self.pieces.remove(&root);
                self.may_cut[root.index()] = false;
                has_changed = true;
            } else if pieces.len() > old.len() {
                self.pieces.insert(root, pieces);
                has_changed = true;
            }
        }
        has_changed
    }
}

/// Requests `terms` at each of the `requests` for their op, if strides can express them all.
fn pass_on(terms: &[Term], requests: &[Request], payer: impl Fn(ValueId) -> Option<ValueId>, walk: &mut Walk) -> bool {
    let Some(all) = requests.iter().map(|request| picked(terms, &request.view)).collect::<Option<Vec<_>>>() else {
        return false;
    };
    for (request, terms) in requests.iter().zip(all) {
        for term in terms {
            let payer = term.0.value().and_then(&payer);
            walk.request(term, request, payer);
        }
    }
    true
}
