//! Runs the launches of a whole plan: on streams, or as a graph if the plan keeps coming back.
//!
//! A generated kernel's function, grid and words are patched, at a tenth of the cost of a launch, so one graph
//! serves every size. A call of cuBLAS or cuDNN takes other kernels at other sizes. Even at one size it must be
//! captured again to learn its new arguments, which costs several launches. A loop's addresses mostly
//! go round in a short cycle, so the captures of products are kept, and a plan may have a few graphs.

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;

use cudarc::driver::sys::CUgraphNode;
use latens_ir::backend::{Arguments, Batch, Launch, Program, Ran, Stamps, Stopped};
use latens_ir::task::Matmul;
use latens_ir::{Result, err};
use quick_cache::unsync::Cache;

use crate::convolution::{Convolver, Problem};
use crate::graph::{Capture, CapturedCall, Graph, KernelNode, call_nodes};
use crate::host_slots::{self, Readback, SlotDownload};
use crate::launch::Kernels;
use crate::product::BlasProduct;
use crate::streams::{FORKED, MAIN, Streams};

/// The most graphs of one plan.
const MAX_GRAPHS: usize = 4;
/// After this many failures to capture or patch, a plan is launched kernel by kernel.
const MAX_FAILURES: usize = 8;
/// The most products whose captures are kept, in a few kilobytes each.
const MAX_KNOWN_CALLS: usize = 2048;

/// The captures of a device's latest products, by their stream too, which has their workspace. Those of cuDNN would
/// not outlive its plans.
pub struct KnownCalls(Cache<(usize, LibraryCall), CapturedCall>);

impl Default for KnownCalls {
    fn default() -> KnownCalls {
        KnownCalls(Cache::new(MAX_KNOWN_CALLS))
    }
}

/// The sizes and the addresses of a library call.
#[derive(Clone, PartialEq, Eq, Hash)]
enum LibraryCall {
    Product(Matmul, [u64; 3]),
    Convolution(Problem, [u64; 4]),
}

impl LibraryCall {
    /// Whether only their addresses differ, so that they launch the same kernels.
    fn is_like(&self, other: &LibraryCall) -> bool {
        match (self, other) {
            (Self::Product(own, _), Self::Product(other, _)) => own == other,
            (Self::Convolution(own, _), Self::Convolution(other, _)) => own == other,
            _ => false,
        }
    }
}

/// A program that is one call of a library, and can be captured.
#[derive(Clone, Copy)]
enum LibraryProgram<'a> {
    Product(&'a BlasProduct),
    Convolution(&'a Convolver),
}

impl LibraryProgram<'_> {
    /// Its call with `arguments`, once they have been checked.
    fn call(self, arguments: &Arguments) -> Result<LibraryCall> {
        Ok(match self {
            Self::Product(product) => LibraryCall::Product(product.matmul.clone(), product.addresses(arguments)?),
            Self::Convolution(convolver) => {
                LibraryCall::Convolution(convolver.problem.clone(), convolver.addresses(arguments)?)
            }
        })
    }

    /// Launches it on the current stream.
    fn start(self, arguments: &Arguments) -> Result<()> {
        match self {
            Self::Product(product) => product.start(product.addresses(arguments)?),
            Self::Convolution(convolver) => convolver.start(convolver.addresses(arguments)?),
        }
    }
}

/// A launch's number, its stream, how many events it waits for, and the one that it signals.
type Order = (usize, usize, usize, Option<usize>);

/// What no patch can change of a node.
#[derive(Clone, Copy, PartialEq)]
enum NodeKind {
    Generated { starts_early: bool, cluster: usize },
    Library,
}

enum Work<'a> {
    Nothing,
    Generated(&'a Kernels),
    Library(LibraryProgram<'a>),
    /// It cannot be captured.
    Direct(&'a dyn Program),
}

fn work<'a>(launch: &Launch<'a>) -> Work<'a> {
    let Some(program) = launch.program else { return Work::Nothing };
    let any = program as &dyn Any;
    if let Some(kernels) = any.downcast_ref() {
        return Work::Generated(kernels);
    }
    let product = any.downcast_ref().map(LibraryProgram::Product);
    product.or_else(|| any.downcast_ref().map(LibraryProgram::Convolution)).map_or(Work::Direct(program), Work::Library)
}

/// A plan's graphs.
#[derive(Default)]
struct Replays {
    graphs: Vec<Replay>,
    failures: usize,
    /// The library calls of the last runs that had no graph of their own.
    misses: VecDeque<Vec<LibraryCall>>,
}

struct Replay {
    graph: Graph,
    /// The kind of each node, and its order. Which copies a plan needs can change from run to run.
    outline: Vec<(Order, NodeKind)>,
    kernels: Vec<KernelNode>,
    /// The nodes of each library call, or none if it cannot be patched.
    calls: Vec<(Vec<CUgraphNode>, LibraryCall)>,
}

struct Runner<'a> {
    streams: &'a Streams,
    launches: &'a [Launch<'a>],
    count: usize,
    /// What the last launch is to send to the host.
    readback: Readback,
    /// The launch to blame for a failure.
    current: Cell<usize>,
}

/// # Safety
/// As for `Backend::run`.
pub unsafe fn run(
    streams: &Streams,
    known: &mut KnownCalls,
    Batch { launches, streams: count, memo, read, stamps }: Batch,
) -> Result<Ran, Stopped> {
    let main = &streams.pool.stream;
    let _entered = main.gpu.enter().map_err(|error| Stopped { launch: 0, error })?;
    let can_read_back = count == 1
        && launches
            .last()
            .is_some_and(|last| matches!(work(last), Work::Generated(kernels) if kernels.can_read_back()));
    let kernels = launches.iter().map(|launch| match work(launch) {
        Work::Nothing => 0,
        Work::Generated(kernels) => kernels.launches().len(),
        Work::Library(_) | Work::Direct(_) => 1,
    });
    let memo = memo.filter(|_| kernels.sum::<usize>() > 1 && stamps.is_none());
    let mut runner = Runner { streams, launches, count, readback: Readback::default(), current: Cell::new(0) };
    let start = |readback| {
        runner.readback = readback;
        let replays = memo.map(|memo| memo.get_or_insert_with(|| Box::new(Replays::default())));
        match replays.and_then(|replays| runner.prepare(replays.downcast_mut()?, known)) {
            // SAFETY: every node has been patched with arguments that have passed their checks.
            Some(graph) => unsafe { graph.launch(main) }.map(|()| true),
            None => runner.launch_directly(stamps).map(|()| false),
        }
    };
    let ran = match read.filter(|bytes| can_read_back && bytes.bytes <= host_slots::CAPACITY) {
        Some(bytes) => SlotDownload::read_back_by(main, bytes, start)
            .map(|(slot, is_replay)| Ran { is_replay, download: Some(Box::new(slot)) }),
        None => start(Readback::default()).map(|is_replay| Ran { is_replay, download: None }),
    };
    ran.map_err(|error| Stopped { launch: runner.current.get(), error })
}

impl Runner<'_> {
    fn readback_of(&self, at: usize) -> Readback {
        if at + 1 == self.launches.len() { self.readback } else { Readback::default() }
    }

    fn launch_directly(&self, mut stamps: Option<&mut Vec<Stamps>>) -> Result<()> {
        let launch = |at: usize| match (work(&self.launches[at]), &self.launches[at]) {
            (Work::Generated(kernels), launch) => {
                kernels.start(&launch.arguments, self.readback_of(at), |_, _, _| Ok(()))
            }
            (Work::Library(program), launch) => program.start(&launch.arguments),
            // SAFETY: the promise of `run`.
            (Work::Direct(program), launch) => unsafe { program.launch(&launch.arguments) },
            (Work::Nothing, _) => Ok(()),
        };
        let start = |at: usize| {
            self.current.set(at);
            let Some(stamps) = stamps.as_mut().filter(|_| self.launches[at].program.is_some()) else {
                return launch(at);
            };
            let before = self.streams.stamp()?;
            launch(at).and_then(|()| self.streams.stamp()).map(|after| stamps.push([before, after]))
        };
        if self.count <= 1 {
            return (0..self.launches.len()).try_for_each(start);
        }
        self.streams.order(MAIN, FORKED)?;
        self.streams.spread(FORKED, self.count, self.launches, start).and(self.streams.order(FORKED, MAIN))
    }

    /// The kind of each node, with what orders it.
    fn outline(&self) -> Vec<(Order, NodeKind)> {
        let mut outline = Vec::with_capacity(self.launches.len());
        for (at, launch) in self.launches.iter().enumerate() {
            let order = (at, launch.stream, launch.waits.len(), launch.signal);
            match work(launch) {
                Work::Nothing | Work::Direct(_) => {}
                Work::Generated(kernels) => {
                    let kinds = kernels.launches().iter().map(|kernel| NodeKind::Generated {
                        starts_early: kernel.starts_early,
                        cluster: kernel.cluster,
                    });
                    outline.extend(kinds.map(|kind| (order, kind)));
                }
                Work::Library(_) => outline.push((order, NodeKind::Library)),
            }
        }
        outline
    }

    /// A graph that is ready to launch, unless launching directly is quicker, or all that works.
    fn prepare<'r>(&self, replays: &'r mut Replays, known: &mut KnownCalls) -> Option<&'r Graph> {
        if replays.failures >= MAX_FAILURES {
            return None;
        }
        let library_call = |launch: &Launch| {
            let Work::Library(program) = work(launch) else { return None };
            Some(program.call(&launch.arguments))
        };
        let calls = self.launches.iter().filter_map(library_call).collect::<Result<Vec<_>>>().ok()?;
        let outline = self.outline();
        let is_library = |launch: &&Launch| matches!(work(launch), Work::Library(_));
        // The calls that would have to be captured, and all that would be patched.
        let changes = |replay: &Replay| {
            let pairs = replay.calls.iter().zip(&calls).zip(self.launches.iter().filter(is_library));
            let mut changed = pairs.filter(|(((_, old), new), _)| old != *new);
            let counts = changed.try_fold([0, 0], |[captures, patches], (((nodes, old), new), launch)| {
                let is_known = known.0.peek(&(launch.stream, new.clone())).is_some();
                (!nodes.is_empty() && old.is_like(new)).then_some([captures + usize::from(!is_known), patches + 1])
            });
            counts.filter(|_| outline == replay.outline)
        };
        let nearest = replays.graphs.iter().enumerate().filter_map(|(at, replay)| Some((changes(replay)?, at))).min();
        // Making a graph costs far more than patching one, so it takes calls that have come back.
        let is_due =
            replays.graphs.is_empty() || (replays.graphs.len() < MAX_GRAPHS && replays.misses.contains(&calls));
        if nearest.is_none_or(|([captures, _], _)| captures > 0) {
            replays.misses.truncate(2 * MAX_GRAPHS);
            replays.misses.push_front(calls.clone());
        }
        // Capturing a library call costs several launches, so accept fewer when a new graph is an option.
        let max_captures = self.launches.len() / if is_due { 16 } else { 2 };
        let outcome = match nearest.filter(|&([captures, _], _)| captures <= max_captures) {
            Some((_, at)) => self
                .patch(&mut replays.graphs[at], &calls, known)
                .inspect_err(|_| drop(replays.graphs.remove(at)))
                .map(|()| at),
            None if !is_due => return None,
            None => self.capture().map(|replay| {
                replays.graphs.push(replay);
                replays.graphs.len() - 1
            }),
        };
        if let Err(error) = &outcome {
            tracing::debug!(%error, "a plan could not be replayed as a graph, so it is launched directly");
            replays.failures += 1;
        }
        Some(&replays.graphs[outcome.ok()?].graph)
    }

    fn capture(&self) -> Result<Replay> {
        // Nothing can be allocated during a capture.
        let is_product = |launch: &&Launch| matches!(work(launch), Work::Library(LibraryProgram::Product(_)));
        for launch in self.launches.iter().filter(is_product) {
            self.streams.libraries(FORKED + launch.stream)?;
        }
        let (mut kernels, mut calls) = (Vec::new(), Vec::new());
        let start = |at: usize| {
            let (launch, stream) = (&self.launches[at], self.streams.stream(self.streams.current.get())?);
            match work(launch) {
                Work::Nothing => Ok(()),
                Work::Direct(_) => Err(err!(Internal, "a task cannot be captured")),
                Work::Generated(program) => {
                    program.start(&launch.arguments, self.readback_of(at), |stream, kernel, words| {
                        KernelNode::last(stream, kernel, words).map(|node| kernels.push(node))
                    })
                }
                Work::Library(program) => {
                    let call = program.call(&launch.arguments)?;
                    call_nodes(stream, || program.start(&launch.arguments)).map(|nodes| calls.push((nodes, call)))
                }
            }
        };
        let (capture, ()) = Capture::of(self.streams.stream(FORKED)?, || {
            self.streams.spread(FORKED, self.count, self.launches, start)
        })?;
        Ok(Replay { graph: Graph::new(capture)?, outline: self.outline(), kernels, calls })
    }

    fn patch(
        &self,
        Replay { graph, kernels, calls, .. }: &mut Replay,
        wanted: &[LibraryCall],
        known: &mut KnownCalls,
    ) -> Result<()> {
        let (mut kernels, mut calls) = (kernels.iter_mut(), calls.iter_mut().zip(wanted));
        let outcome = self.launches.iter().enumerate().try_for_each(|(at, launch)| {
            self.streams.current.set(FORKED + launch.stream);
            match work(launch) {
                Work::Nothing | Work::Direct(_) => Ok(()),
                Work::Generated(program) => program.each(&launch.arguments, self.readback_of(at), |kernel, words| {
                    graph.set_kernel(kernels.next().expect("the outlines are the same"), kernel, words)
                }),
                Work::Library(program) => match calls.next().expect("the outlines are the same") {
                    ((_, old), new) if old == new => Ok(()),
                    ((nodes, old), new) => {
                        let stream = self.streams.stream(FORKED + launch.stream)?;
                        let key = (launch.stream, new.clone());
                        if let Some(call) = known.0.get(&key) {
                            return graph.set_call(nodes, call).map(|()| old.clone_from(new));
                        }
                        let call = CapturedCall::of(stream, || program.start(&launch.arguments))?;
                        graph.set_call(nodes, &call)?;
                        if matches!(new, LibraryCall::Product(..)) {
                            known.0.insert(key, call);
                        }
                        old.clone_from(new);
                        Ok(())
                    }
                },
            }
        });
        self.streams.current.set(MAIN);
        outcome
    }
}
