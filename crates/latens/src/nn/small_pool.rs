//! The maxima of small windows of a channel-last tensor, over all their axes at once.
//!
//! The maxima are one map, which also notes the tap that wins. The gradient writes each element once, from the few
//! windows that cover it. Both step along the pooled axes, so they are quick only if the channels come after those.

use latens_ir::MapOp;
use latens_ir::layout::numel;

use super::sliding::{Sliding, padded, spaced};
use crate::grad::{vjp, with_moving_rule};
use crate::record::{Region, Source, Span, View, op};
use crate::{DType, Result, Tensor};

/// Past this many taps, a pass for each axis loads far fewer elements.
const MAX_TAPS: usize = 27;

/// The windows along the axes that come just before the last one.
#[derive(Clone)]
pub struct SmallPool {
    first_axis: usize,
    axes: Vec<Sliding>,
}

/// Each way to take an index below each of `lens`, in row-major order.
fn indices(lens: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    lens.fold(vec![Vec::new()], |outer, len| {
        outer.iter().flat_map(|outer| (0..len).map(move |at| [&outer[..], &[at]].concat())).collect()
    })
}

/// How many windows before an element's own can cover it too.
fn overlap(sliding: &Sliding) -> usize {
    (sliding.taps - 1) / sliding.stride
}

impl SmallPool {
    /// That of a tensor of `rank` axes, if the windows are small and have no gaps.
    pub fn of(rank: usize, axes: Vec<Sliding>) -> Option<SmallPool> {
        let is_small = axes.iter().map(|axis| axis.taps).fold(1, usize::saturating_mul) <= MAX_TAPS;
        let suits = is_small && axes.iter().all(|axis| axis.dilation == 1);
        suits.then(|| SmallPool { first_axis: rank - 1 - axes.len(), axes })
    }

    /// Each tap's place along each axis.
    fn taps(&self) -> Vec<Vec<usize>> {
        indices(self.axes.iter().map(|sliding| sliding.taps))
    }

    /// The region of `shape` that has, along each pooled axis, the `span` of its windows and its number in `numbers`.
    fn region(&self, shape: &[usize], numbers: &[usize], span: impl Fn(&Sliding, usize) -> Span) -> Region {
        let mut region = Region::whole(shape);
        for ((own, sliding), &number) in region.0[self.first_axis..].iter_mut().zip(&self.axes).zip(numbers) {
            *own = span(sliding, number);
        }
        region
    }

    /// The largest of each window of `x`, which has been padded.
    pub fn largest(&self, x: &Tensor) -> Result<Tensor> {
        let shape = x.shape()?.to_vec();
        let of_each_window = |sliding: &Sliding, at| spaced(at, sliding.count, sliding.stride);
        let at_tap = |tap: &Vec<usize>| x.untraced().view(View::Slice(self.region(&shape, tap, of_each_window)));
        let taps = self.taps().iter().map(at_tap).collect::<Result<Vec<_>>>()?;
        let mut best = taps[0].clone();
        if !x.is_traced() {
            return taps[1..].iter().try_fold(best, |best, next| best.binary(MapOp::Maximum, next));
        }
        let mut winners = Source::Fill(0).over(best.shape()?, DType::U8, &best)?;
        for (number, next) in taps.iter().enumerate().skip(1) {
            winners = (next.gt(&best)? | next.isnan()?).select(number, winners)?;
            best = best.binary(MapOp::Maximum, next)?;
        }
        let rule = |_: &[&Tensor], _: &[Tensor]| {
            let this = self.clone();
            let winners = winners.clone();
            let shape = shape.clone();
            vjp(move |g| {
                let this = this.clone();
                let shape = shape.clone();
                let spread = move |[g, winners]: [&Tensor; 2]| this.spread(g, winners, &shape);
                Ok(vec![Some(op("max_pool", [g, &winners], Ok(g.dtype()), spread)?)])
            })
        };
        Ok(with_moving_rule(&[x], &|_| Ok(vec![best.clone()]), &rule)?.swap_remove(0))
    }

    /// Sends each window's `g` to its winner, in a tensor of `shape`. Elements that are whole strides apart, which make
    /// a phase, are met by the same taps.
    fn spread(&self, g: &Tensor, winners: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let margins = Vec::from_iter(self.axes.iter().map(|axis| (overlap(axis), overlap(axis))).chain([(0, 0)]));
        let [g, winners] = [padded(g, &margins, 0)?, padded(winners, &margins, 0)?];
        let phase_len = |sliding: &Sliding, phase: usize| (sliding.reach() - phase).div_ceil(sliding.stride);
        let of_phase = |sliding: &Sliding, phase| spaced(phase, phase_len(sliding, phase), sliding.stride);
        // The windows whose tap meets each element of that tap's phase.
        let meeting = |sliding: &Sliding, tap: usize| {
            Span::from(overlap(sliding) - tap / sliding.stride, phase_len(sliding, tap % sliding.stride))
        };
        let share = |(number, tap): (usize, Vec<usize>)| {
            let windows = View::Slice(self.region(g.shape()?, &tap, meeting));
            winners.view(windows.clone())?.eq(number)?.select(g.view(windows)?, false)?.cast(g.dtype().widened())
        };
        let mut parts = Vec::new();
        for phase in indices(self.axes.iter().map(|sliding| sliding.taps.min(sliding.stride))) {
            let is_in_phase = |tap: &[usize]| (0..tap.len()).all(|at| tap[at] % self.axes[at].stride == phase[at]);
            let shares = self.taps().into_iter().enumerate().filter(|(_, tap)| is_in_phase(tap)).map(share);
            let sum = shares.reduce(|sum, share| (sum? + share?).checked()).expect("a phase starts with a tap")?;
            parts.push((self.region(shape, &phase, of_phase), sum.cast(g.dtype())?));
        }
        let is_covered = parts.iter().map(|(region, _)| numel(&region.shape())).sum::<usize>() == numel(shape);
        let base = if is_covered { Source::Empty } else { Source::Fill(0) }.over(shape, g.dtype(), &g)?;
        parts.into_iter().try_fold(base, |whole, (region, part)| whole.update_slice(region, &part))
    }
}
