//! A convolution without padding, as products with copies of the input's windows.
//!
//! Its input, its weight and its output meet in one sum that is linear in each. The gradient of that sum for any of the
//! three is a product of the other two. These three products are the convolution, its transpose and the weight's
//! gradient, and each one's gradients are the other two. So no derivative keeps a copy of the windows.

use std::sync::Arc;

use latens_ir::Dims;
use latens_ir::convolution::Role;
use latens_ir::layout::numel;

use super::depthwise;
use super::sliding::{Sliding, add_to_region};
use crate::grad::{vjp, with_rule};
use crate::record::{Region, Source, Span, View, op};
use crate::{Result, Tensor};

/// The bytes of windows that are copied at a time. On a CPU they stay in its cache, and on a GPU their product takes
/// far longer than its launch.
const CPU_PIECE_BYTES: usize = 4 << 20;
const GPU_PIECE_BYTES: usize = 256 << 20;
/// Pieces grow, so that there are not many more than this.
const MAX_PIECES: usize = 1 << 10;

/// The shapes of a convolution, none of which is empty.
pub struct Correlation {
    input: Dims,
    weight: Dims,
    output: Dims,
    axes: Vec<Sliding>,
    groups: usize,
}

/// A part of the work: some of the batch, and some windows along each spatial axis.
struct Piece {
    input: Region,
    output: Region,
    axes: Vec<Sliding>,
}

impl Correlation {
    pub fn new(shapes: [&[usize]; 3], axes: Vec<Sliding>, groups: usize) -> Arc<Correlation> {
        let [input, weight, output] = shapes.map(Dims::from_slice);
        Arc::new(Correlation { input, weight, output, axes, groups })
    }

    /// The tensor in the `missing` role, from the [other two](Role::others), which have one dtype.
    pub fn complete(self: &Arc<Self>, missing: Role, given: [&Tensor; 2]) -> Result<Tensor> {
        let this = self.clone();
        op("conv", given, Ok(given[0].dtype()), move |given| {
            let is_wanted = given.map(Tensor::is_traced);
            let is_depthwise = depthwise::suits(&this.weight, this.groups);
            let forward = |given: &[&Tensor]| {
                Ok(vec![match missing {
                    Role::Input if is_depthwise => depthwise::input_of(given[0], given[1], &this.axes, &this.input)?,
                    Role::Weight if is_depthwise => depthwise::weight_of(given[0], given[1], &this.axes)?,
                    Role::Output if is_depthwise => depthwise::output_of(given[0], given[1], &this.axes)?,
                    Role::Input => this.input_of(given[0], given[1])?,
                    Role::Weight => this.weight_of(given[0], given[1])?,
                    Role::Output => this.output_of(given[0], given[1])?,
                }])
            };
            let rule = |given: &[&Tensor], _: &[Tensor]| {
                let this = this.clone();
                // Each one's cotangent needs the other.
                let kept = [0, 1].map(|at| is_wanted[at].then(|| given[1 - at].clone()));
                vjp(move |g| {
                    let roles = missing.others();
                    let cotangent = |at: usize, other: &Tensor| {
                        let g = g.cast(other.dtype())?;
                        this.complete(roles[at], if roles[1 - at] < missing { [other, &g] } else { [&g, other] })
                    };
                    (0..2).map(|at| kept[at].as_ref().map(|other| cotangent(at, other)).transpose()).collect()
                })
            };
            Ok(with_rule(&given, &forward, &rule)?.swap_remove(0))
        })
    }

    fn output_of(&self, input: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let filters = self.filters(weight)?;
        let product = |piece: &Piece| {
            let mut shape = piece.output.shape();
            shape.swap(0, 1);
            filters.matmul(&self.patches(input, piece)?)?.reshaped(&shape)?.transpose(0, 1)
        };
        let pieces = self.pieces(input);
        if let [whole] = &pieces[..] {
            return product(whole);
        }
        let empty = Source::Empty.over(&self.output, input.dtype(), input)?;
        pieces.iter().try_fold(empty, |output, piece| output.update_slice(piece.output.clone(), &product(piece)?))
    }

    fn weight_of(&self, input: &Tensor, output: &Tensor) -> Result<Tensor> {
        let product = |piece: &Piece| {
            let patches = self.patches(input, piece)?.matrix_transpose()?;
            self.columns(output, piece)?.matmul(&patches)?.cast(input.dtype().widened())
        };
        let pieces = self.pieces(input);
        let sum = pieces[1..].iter().try_fold(product(&pieces[0])?, |sum, piece| (sum + product(piece)?).checked())?;
        sum.cast(input.dtype())?.reshaped(&self.weight)
    }

    fn input_of(&self, weight: &Tensor, output: &Tensor) -> Result<Tensor> {
        let filters = self.filters(weight)?.matrix_transpose()?;
        let spread = |piece: &Piece| {
            let counts = piece.output.shape();
            let shape = [&self.input[1..2], &self.weight[2..], &counts[..1], &counts[2..]].concat();
            let mut sums = filters.matmul(&self.columns(output, piece)?)?.reshaped(&shape)?;
            // Each step takes an axis of taps away, so the next windows are again at the same axis.
            for sliding in &piece.axes {
                sums = sliding.overlap_add(&sums, 1, self.input.len())?;
            }
            sums.transpose(0, 1)
        };
        let pieces = self.pieces(output);
        let sums = match &pieces[..] {
            [whole] if whole.input.shape() == self.input => spread(whole),
            _ => pieces
                .iter()
                .try_fold(Source::Fill(0).over(&self.input, output.dtype().widened(), output)?, |sums, piece| {
                    add_to_region(&sums, piece.input.clone(), &spread(piece)?)
                }),
        };
        sums?.cast(output.dtype())
    }

    /// The weight as `[groups, outputs, terms]`.
    fn filters(&self, weight: &Tensor) -> Result<Tensor> {
        weight.reshaped(&[self.groups, self.weight[0] / self.groups, numel(&self.weight[1..])])
    }

    /// A piece's windows as `[groups, terms, places]`. Neighbouring places are neighbours in the input too.
    fn patches(&self, input: &Tensor, piece: &Piece) -> Result<Tensor> {
        let mut windows = input.view(View::Slice(piece.input.clone()))?;
        for (at, sliding) in piece.axes.iter().enumerate() {
            windows = sliding.windows(&windows, 2 + at)?;
        }
        // From [batch, channels, ..windows, ..taps] to [channels, ..taps, batch, ..windows].
        let rank = self.input.len();
        let order = [1].into_iter().chain(rank..windows.ndim()?).chain([0]).chain(2..rank);
        windows.view(View::Permute(order.collect()))?.reshaped(&[self.groups, numel(&self.weight[1..]), piece.places()])
    }

    /// A piece of the output as `[groups, outputs, places]`.
    fn columns(&self, output: &Tensor, piece: &Piece) -> Result<Tensor> {
        let part = output.view(View::Slice(piece.output.clone()))?.transpose(0, 1)?;
        part.reshaped(&[self.groups, self.weight[0] / self.groups, piece.places()])
    }

    /// The batch is cut late, since it may be sharded, and the last axis only then, since its runs are what is copied.
    fn pieces(&self, like: &Tensor) -> Vec<Piece> {
        let place_bytes = self.groups * numel(&self.weight[1..]) * like.dtype().size();
        let piece_bytes = if like.device().is_cuda() { GPU_PIECE_BYTES } else { CPU_PIECE_BYTES };
        let mut places = numel(&self.output) / self.output[1];
        let most = (piece_bytes / place_bytes).max(places.div_ceil(MAX_PIECES));
        let last = self.output.len() - 1;
        let mut regions = vec![Region::whole(&self.output)];
        for axis in (2..last).chain([0, last]) {
            let len = self.output[axis];
            let others = places / len;
            let each = len.div_ceil(len.div_ceil((most / others).max(1)));
            places = others * each;
            let cut = |region: Region| {
                (0..len).step_by(each).map(move |start| {
                    let mut part = region.clone();
                    part.0[axis] = Span::from(start, each.min(len - start));
                    part
                })
            };
            regions = regions.into_iter().flat_map(cut).collect();
        }
        regions.into_iter().map(|output| self.piece(output)).collect()
    }

    fn piece(&self, output: Region) -> Piece {
        let mut input = Region([output.0[0], Span::from(0, self.input[1])].into_iter().collect());
        let mut axes = Vec::new();
        for (whole, windows) in self.axes.iter().zip(&output.0[2..]) {
            let sliding = Sliding { count: windows.len, ..*whole };
            input.0.push(Span::from(windows.start * sliding.stride, sliding.reach()));
            axes.push(sliding);
        }
        Piece { input, output, axes }
    }
}

impl Piece {
    /// The elements of each channel of its output.
    fn places(&self) -> usize {
        numel(&self.output.shape()) / self.output.0[1].len
    }
}
