//! Describes a convolution to cuDNN, and chooses its engine: the first fit one that the heuristics give. None is timed.

use std::ffi::c_int;

use latens_ir::convolution::{Axis, Role, Sizes, Slide};
use latens_ir::layout::numel;
use latens_ir::{DType, Result, err};

use super::cudnn::{Descriptor, Handle, Kind, Notes, Value};
use super::{Problem, TENSOR_ALIGNMENT};

// The names of attributes.
const COMPUTE_TYPE: c_int = 100;
const CONVOLUTION_MODE: c_int = 101;
const DILATIONS: c_int = 102;
const FILTER_STRIDES: c_int = 103;
const POST_PADDINGS: c_int = 104;
const PRE_PADDINGS: c_int = 105;
const SPATIAL_DIMS: c_int = 106;
const HEURISTIC_MODE: c_int = 200;
const HEURISTIC_GRAPH: c_int = 201;
const HEURISTIC_RESULTS: c_int = 202;
const CONFIGURATION_ENGINE: c_int = 300;
const PLAN_HANDLE: c_int = 400;
const PLAN_CONFIGURATION: c_int = 401;
const PLAN_WORKSPACE: c_int = 402;
const GRAPH_HANDLE: c_int = 800;
const GRAPH_OPERATIONS: c_int = 801;
const BYTE_ALIGNMENT: c_int = 900;
const DATA_TYPE: c_int = 901;
const DIMENSIONS: c_int = 902;
const STRIDES: c_int = 903;
const UNIQUE_ID: c_int = 906;

const FLOAT: c_int = 0;
const HALF: c_int = 2;
const BFLOAT16: c_int = 9;
const CROSS_CORRELATION: c_int = 1;

/// The heuristics. A takes about 3 ms, and B 20. The fallback lists slow engines that take nearly any shape.
const MODE_A: c_int = 3;
const MODE_B: c_int = 1;
const FALLBACK: c_int = 2;
/// With fewer input channels than a tile has, A's first engine can take several times as long as B's.
const MIN_INPUTS_FOR_A: usize = 32;

/// The numerical notes of an engine that is fit. Any other tells of atomics, of fewer bits in operands or in sums, or of
/// a transform that spreads a large element's error to small ones; or else it is newer than this list.
const TENSOR_CORE: c_int = 0;
const STRICT_NAN_PROPAGATION: c_int = 9;
/// The behaviour note of an engine that takes up to a second to compile for each shape.
const RUNTIME_COMPILATION: c_int = 0;

/// An engine may have a workspace of this many bytes, beside room for its three tensors in `F32`.
const SPARE_WORKSPACE: usize = 64 << 20;

/// An engine that is ready to run.
pub struct Choice {
    pub plan: Descriptor,
    pub workspace: usize,
    /// What the plan was made from, latest first.
    _sources: Vec<Descriptor>,
}

/// Gives the descriptor that cuDNN has accepted, or else returns `None`.
macro_rules! describe {
    ($kind:expr, $attributes:expr) => {
        match Descriptor::new($kind, &$attributes)? {
            Some(descriptor) => descriptor,
            None => return Ok(None),
        }
    };
}

/// The engine for `problem`, unless cuDNN has no fit one.
pub fn choose(handle: &Handle, problem: &Problem) -> Result<Option<Choice>> {
    let Some(mut sources) = graph_of(handle, problem)? else { return Ok(None) };
    let elements = [Role::Input, Role::Weight, Role::Output].map(|role| numel(&problem.sizes.shape(role)));
    let max_workspace = SPARE_WORKSPACE + elements.iter().sum::<usize>() * DType::F32.size();
    let first_mode = if problem.sizes.inputs < MIN_INPUTS_FOR_A { MODE_B } else { MODE_A };
    for mode in [first_mode, FALLBACK] {
        let asked = [(HEURISTIC_GRAPH, Value::Descriptor(&sources[0])), (HEURISTIC_MODE, Value::HeuristicMode(mode))];
        let Some(heuristics) = Descriptor::new(Kind::Heuristics, &asked)? else { continue };
        for configuration in fit_configurations(&heuristics)? {
            let parts = [(PLAN_HANDLE, Value::Handle(handle)), (PLAN_CONFIGURATION, Value::Descriptor(&configuration))];
            let Some(plan) = Descriptor::new(Kind::Plan, &parts)? else { continue };
            let workspace = plan.integer(PLAN_WORKSPACE)? as usize;
            if workspace <= max_workspace {
                sources.insert(0, configuration);
                return Ok(Some(Choice { plan, workspace, _sources: sources }));
            }
        }
    }
    Ok(None)
}

/// Those with tensor cores come first. The heuristics can put another ahead that takes several times as long.
fn fit_configurations(heuristics: &Descriptor) -> Result<Vec<Descriptor>> {
    let mut with_tensor_cores = Vec::new();
    let mut others = Vec::new();
    for configuration in heuristics.descriptors(HEURISTIC_RESULTS, Kind::Configuration)? {
        let Some(engine) = configuration.descriptor(CONFIGURATION_ENGINE, Kind::Engine)? else { continue };
        let notes = engine.notes(Notes::Numerical)?;
        let is_exact = notes.iter().all(|note| [TENSOR_CORE, STRICT_NAN_PROPAGATION].contains(note));
        if is_exact && !engine.notes(Notes::Behaviour)?.contains(&RUNTIME_COMPILATION) {
            if notes.contains(&TENSOR_CORE) { &mut with_tensor_cores } else { &mut others }.push(configuration);
        }
    }
    with_tensor_cores.extend(others);
    Ok(with_tensor_cores)
}

/// A graph of the one operation, and then all that it refers to.
fn graph_of(handle: &Handle, Problem { missing, dtype, sizes }: &Problem) -> Result<Option<Vec<Descriptor>>> {
    let sizes = with_two_axes_or_more(sizes);
    let data_type = match dtype {
        DType::F16 => HALF,
        DType::BF16 => BFLOAT16,
        _ => return Err(err!(Internal, "cuDNN is given no convolution in {dtype}")),
    };
    let mut tensors = Vec::new();
    for role in [Role::Weight, Role::Input, Role::Output] {
        let [lens, strides] = channel_last(&sizes, role);
        tensors.push(describe!(
            Kind::Tensor,
            [
                (DATA_TYPE, Value::DataType(data_type)),
                (DIMENSIONS, Value::Integers(&lens)),
                (STRIDES, Value::Integers(&strides)),
                (UNIQUE_ID, Value::Integers(&[unique_id(role)])),
                (BYTE_ALIGNMENT, Value::Integers(&[TENSOR_ALIGNMENT as i64])),
            ]
        ));
    }
    let along = |number: fn(&Slide) -> u8| Vec::from_iter(sizes.axes.iter().map(|axis| i64::from(number(&axis.slide))));
    let paddings = along(|slide| slide.padding);
    let convolution = describe!(
        Kind::Convolution,
        [
            (COMPUTE_TYPE, Value::DataType(FLOAT)),
            (CONVOLUTION_MODE, Value::ConvolutionMode(CROSS_CORRELATION)),
            (SPATIAL_DIMS, Value::Integers(&[sizes.axes.len() as i64])),
            (DILATIONS, Value::Integers(&along(|slide| slide.dilation))),
            (FILTER_STRIDES, Value::Integers(&along(|slide| slide.stride))),
            (POST_PADDINGS, Value::Integers(&paddings)),
            (PRE_PADDINGS, Value::Integers(&paddings)),
        ]
    );
    // Each kind's attributes are numbered in this order: alpha, beta, the convolution, the weight, input and output.
    let (kind, first_name) = match missing {
        Role::Output => (Kind::Forward, 700),
        Role::Input => (Kind::BackwardData, 706),
        Role::Weight => (Kind::BackwardFilter, 712),
    };
    let values = [Value::Float(1.0), Value::Float(0.0), Value::Descriptor(&convolution)];
    let values = values.into_iter().chain(tensors.iter().map(Value::Descriptor));
    let operation = describe!(kind, Vec::from_iter((first_name..).zip(values)));
    let graph = describe!(
        Kind::Graph,
        [(GRAPH_HANDLE, Value::Handle(handle)), (GRAPH_OPERATIONS, Value::Descriptor(&operation))]
    );
    Ok(Some([graph, operation, convolution].into_iter().chain(tensors).collect()))
}

/// The number by which a plan knows a tensor.
pub fn unique_id(role: Role) -> i64 {
    role as i64 + 1
}

/// cuDNN has no convolution along a single axis.
fn with_two_axes_or_more(sizes: &Sizes) -> Sizes {
    let mut sizes = sizes.clone();
    if sizes.axes.len() == 1 {
        sizes.axes.insert(0, Axis::SINGLE);
    }
    sizes
}

/// The lengths and the strides of a tensor, with its channels as the second axis. cuDNN infers the groups.
fn channel_last(sizes: &Sizes, role: Role) -> [Vec<i64>; 2] {
    let shape = sizes.shape(role);
    let rank = shape.len();
    let (outer, spatial, channels) = match role {
        Role::Weight => (shape[0] * shape[1], &shape[2..rank - 1], shape[rank - 1]),
        Role::Input | Role::Output => (shape[0], &shape[1..rank - 2], shape[rank - 2] * shape[rank - 1]),
    };
    let stride_before = |axis: usize| numel(&spatial[axis..]) * channels;
    let lens = [outer, channels].into_iter().chain(spatial.iter().copied());
    let strides = [stride_before(0), 1].into_iter().chain((1..=spatial.len()).map(stride_before));
    [lens.map(|len| len as i64).collect(), strides.map(|stride| stride as i64).collect()]
}
