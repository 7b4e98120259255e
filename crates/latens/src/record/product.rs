//! Records a product of plain matrices in the form that its device is quickest at. The choice follows from the shapes.

use latens_ir::layout::{MAX_RANK, is_same, numel};
use latens_ir::task::Matmul;
use latens_ir::{Dims, Layout, MapOp, Primitive};
use latens_runtime::Value;

use super::local::{on_values, swapped, view_of};
use super::{Apply, Constant, Input, View};
use crate::{Result, Tensor};

/// A GPU's fast products of 16-bit floats need lengths that are multiples of this.
const ALIGNED: usize = 8;
/// From this length on, padding to those costs less than the slow product.
const MIN_PADDED: usize = 512;
/// With so few terms in each sum, a product of any size is bound by the writing of its result.
const MAX_FEW_TERMS: usize = 4;
/// cuBLAS takes as long for each matrix of a stack as a fused reduction does for this many terms.
const MAX_FUSED_TERMS: usize = 2048;
/// A row of this length keeps the vector loops of the CPU's interpreter busy.
const MIN_LONG_ROW: usize = 256;
/// The side of the result that a GPU's block makes, and about how many such blocks fill one.
const TILE: usize = 64;
const MIN_TILES: usize = 128;
/// A sum is cut into parts of about this many terms, which keep a block busy.
const PART: usize = 512;
/// With fewer parts, the launch that adds them would take what they save.
const MIN_PARTS: usize = 4;

/// The product of float matrices of one dtype.
pub fn product(apply: &Apply, a: &Value, b: &Value) -> Result<Tensor> {
    let (shape, k) = (apply.op.shape(&[a.shape()?, b.shape()?])?, *a.shape()?.last().expect("it is a matrix"));
    let [ref batch @ .., m, n] = shape[..] else { unreachable!("it is a matrix") };
    let is_on_gpu = crate::Device::wrap(a.device()).is_cuda();
    if is_quicker_as_map(k, n, is_on_gpu) {
        return product_as_map(Tensor::plain(a.clone()), Tensor::plain(b.clone()));
    }
    let (count, is_ragged) = (numel(batch), [m, n, k].iter().any(|len| !len.is_multiple_of(ALIGNED)));
    if is_ragged && a.dtype().size() == 2 && m.min(n).min(k) >= MIN_PADDED && is_on_gpu {
        return padded(a)?.matmul(&padded(b)?)?.narrow(batch.len(), 0, m)?.narrow(batch.len() + 1, 0, n)?.copy();
    }
    let reshaped = |x: &Value, shape: &[usize]| match is_same(x.shape()?, shape) {
        true => Ok(x.clone()),
        false => view_of(x, &View::Reshape(Dims::from_slice(shape))),
    };
    // Against one matrix, a batch is just more rows. Few rows are worth a copy, which saves reading it for each.
    let is_whole = numel(a.shape()?) == count * m * k;
    let is_one_matrix = |view: &Layout| view.reshape(&[count * m, k]).is_some();
    let may_fold = is_whole && (m <= n / Matmul::COPY_COST || a.view_layout().is_none_or(is_one_matrix));
    let factors = if numel(b.shape()?) == k * n && may_fold && count > 0 && k > 0 {
        [reshaped(a, &[count * m, k])?, reshaped(b, &[k, n])?]
    } else if is_on_gpu && shape.len() < MAX_RANK && is_quicker_as_reduction([count, m, n, k]) {
        let (rows, columns) = (Tensor::plain(a.clone()), Tensor::plain(transposed(b)?));
        return rows.expand_dims(-2)?.vecdot(&columns.expand_dims(-3)?, -1);
    } else if is_on_gpu && count > 1 && a.dtype().size() > 2 && shape.len() < MAX_RANK - 1 && is_deep([count, m, n, k])
    {
        return product_in_parts(Tensor::plain(a.clone()), Tensor::plain(b.clone()));
    } else {
        // If the batch has to be copied, a transposed matrix stays transposed.
        let stack = |x: &Value, rows: usize, columns: usize| {
            let all = spread(x, &[batch, &[rows, columns]].concat())?;
            match all.view_layout().map(|view| &view.strides[batch.len()..]) {
                Some(&[1, 2..=isize::MAX]) => transposed(&reshaped(&transposed(&all)?, &[count, columns, rows])?),
                _ => reshaped(&all, &[count, rows, columns]),
            }
        };
        [stack(a, m, k)?, stack(b, k, n)?]
    };
    let [a, b] = factors.map(|factor| {
        let Some(Layout { shape, strides, .. }) = factor.view_layout() else { return Ok(factor) };
        let at = shape.len() - 2;
        let storage = Matmul::storage([shape[at], shape[at + 1]], [strides[at], strides[at + 1]]);
        if storage.is_some() && strides[0] >= 0 { Ok(factor) } else { factor.copy() }
    });
    reshaped(&on_values(apply, Primitive::Matmul, [&a?, &b?], None)?, &shape).map(Tensor::plain)
}

/// Whether a stack of products would leave nearly all of each of cuBLAS's tiles idle.
fn is_quicker_as_reduction([count, m, n, k]: [usize; 4]) -> bool {
    count > 1 && m * n * k > 0 && (m.min(n) == 1 || m * n * k <= MAX_FUSED_TERMS)
}

/// Whether a stack of products has long sums, and too few tiles to fill a GPU. cuBLAS splits the sums of a lone one only.
fn is_deep([count, m, n, k]: [usize; 4]) -> bool {
    k >= MIN_PARTS * PART && (1..MIN_TILES).contains(&(count * m.div_ceil(TILE) * n.div_ceil(TILE)))
}

/// A product as the sum of those of parts of its inner axis.
fn product_in_parts(a: Tensor, b: Tensor) -> Result<Tensor> {
    let (columns, rows) = (a.ndim()? - 1, b.ndim()? - 2);
    let k = a.shape()?[columns];
    // With terms left over, the parts of a stack would not be evenly spaced, and so be copied.
    let exact = (PART / 2..2 * PART).filter(|&part| k.is_multiple_of(part)).min_by_key(|part| part.abs_diff(PART));
    let part = exact.unwrap_or(PART);
    let whole = k / part * part;
    let parts = |x: &Tensor, axis: usize| {
        let shape = x.shape()?;
        x.narrow(axis, 0, whole)?.reshaped(&[&shape[..axis], &[k / part, part], &shape[axis + 1..]].concat())
    };
    let sum = parts(&a, columns)?.with_swapped(columns - 1, columns)?.matmul(parts(&b, rows)?)?.sum(-3)?;
    if whole == k {
        return Ok(sum);
    }
    (sum + a.narrow(columns, whole, k - whole)?.matmul(b.narrow(rows, whole, k - whole)?)?).checked()
}

/// Whether [`product_as_map`] beats the back end's product, for sums of `k` terms and rows of `n` results.
fn is_quicker_as_map(k: usize, n: usize, is_on_gpu: bool) -> bool {
    if is_on_gpu {
        k > 0 && (k <= MAX_FEW_TERMS || k.max(n) <= Matmul::MAX_TINY_SIDE)
    } else {
        // The interpreter makes a pass for each term.
        k == 1 && n >= MIN_LONG_ROW
    }
}

/// A product as a sum of columns times rows. That is a map, so it fuses with what reads it.
fn product_as_map(a: Tensor, b: Tensor) -> Result<Tensor> {
    let (columns, rows) = (a.ndim()? - 1, b.ndim()? - 2);
    let (m, k, n) = (a.shape()?[columns - 1], a.shape()?[columns], b.shape()?[rows + 1]);
    // A long row that is read many times should be read in order.
    let is_scattered = b.first_value().layout()?.strides[rows + 1].abs() > 1;
    let b = if is_scattered && m.min(n) > Matmul::MAX_TINY_SIDE { b.contiguous()? } else { b };
    let wide = a.dtype().widened();
    let add_term = |term: usize, sum: Input| {
        let (column, row) = (a.narrow(columns, term, 1)?, b.narrow(rows, term, 1)?);
        Apply::new(Primitive::Map(MapOp::MulAdd), wide).to(&[Input::Tensor(&column), Input::Tensor(&row), sum])
    };
    let first = add_term(0, Input::Constant(Constant { bits: 0, dtype: wide, is_literal: true }))?;
    (1..k).try_fold(first, |sum, term| add_term(term, Input::Tensor(&sum)))?.cast(a.dtype())
}

/// `x` with zeros added to its matrices, up to [`ALIGNED`] lengths.
fn padded(x: &Value) -> Result<Tensor> {
    let (shape, x) = (x.shape()?, Tensor::plain(x.clone()));
    let spare =
        |(axis, &len): (usize, &usize)| if axis + 2 < shape.len() { 0 } else { len.next_multiple_of(ALIGNED) - len };
    let widths: Vec<_> = shape.iter().enumerate().map(|axis| (0, spare(axis))).collect();
    if widths.iter().all(|width| width.1 == 0) { Ok(x) } else { x.pad(widths, 0) }
}

fn spread(value: &Value, shape: &[usize]) -> Result<Value> {
    if value.shape()? == shape { Ok(value.clone()) } else { value.view(value.layout()?.broadcast(shape)?) }
}

fn transposed(value: &Value) -> Result<Value> {
    let last = value.shape()?.len() - 1;
    swapped(value, last - 1, last)
}
