//! Prints tensors as NumPy's `print` does.

mod numbers;

use std::fmt;

use latens_ir::Layout;

use crate::record::call;
use crate::{Result, Tensor};

/// A tensor with more elements than this is shortened.
const THRESHOLD: usize = 1000;
/// The items that a shortened axis shows at each end.
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
/// The most digits after the point, unless the format gives a precision.
const PRECISION: usize = 8;

/// Waits for the tensor and prints its elements, or else its error. A large tensor is shortened, and
/// only what is shown is read. `{:.3}` limits the digits.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match call("print", || render(self, f.precision())) {
            Ok(text) => f.write_str(&text),
            Err(error) => write!(f, "<failed tensor: {error}>"),
        }
    }
}

/// Prints the shape, the dtype and the device. This never waits.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dtype, device) = (self.dtype(), self.device());
        match (self.check(), self.known_shape()) {
            (Err(error), _) => write!(f, "Tensor(failed: {error})"),
            (_, Some(shape)) if let Some((mesh, placements)) = self.mesh().zip(self.placements()) => {
                write!(f, "Tensor({shape:?}, {dtype}, {placements:?} on {mesh:?})")
            }
            (_, Some(shape)) => write!(f, "Tensor({shape:?}, {dtype}, {device})"),
            (_, None) => write!(f, "Tensor(unknown shape, {dtype}, {device})"),
        }
    }
}

fn render(tensor: &Tensor, precision: Option<usize>) -> Result<String> {
    let (shape, size) = (tensor.shape()?, tensor.size()?);
    let is_cut: Vec<_> = shape.iter().map(|&len| size > THRESHOLD && len > 2 * EDGE).collect();
    let whole = tensor.whole()?;
    let shown = if size > THRESHOLD { &whole.view(edges(&*whole.layout()?, &is_cut))? } else { &*whole };
    let values: Vec<_> = shown.fetch()?.wait()?.into_array()?.numbers().collect();
    Ok(match values[..] {
        [] => "[]".into(),
        [value] if shape.is_empty() => numbers::scalar(value, tensor.dtype(), precision),
        _ => {
            let words = numbers::aligned(&values, tensor.dtype(), precision.unwrap_or(PRECISION));
            let mut text = String::new();
            nest(&mut text, &mut words.iter().map(String::as_str), shape, &is_cut, 0);
            text
        }
    })
}

/// The view of both ends of each axis that is cut.
fn edges(layout: &Layout, is_cut: &[bool]) -> Layout {
    let axes =
        layout.shape.iter().zip(&layout.strides).zip(is_cut).flat_map(|((&len, &stride), &is_cut)| match is_cut {
            true => [(2, (len - EDGE) as isize * stride), (EDGE, stride)],
            false => [(1, 0), (len, stride)],
        });
    let (shape, strides) = axes.filter(|(len, _)| *len != 1).unzip();
    Layout { shape, strides, offset: layout.offset }
}

/// Writes one bracket at `axis`. The depth is at most the rank.
fn nest<'a>(
    text: &mut String,
    words: &mut impl Iterator<Item = &'a str>,
    shape: &[usize],
    is_cut: &[bool],
    axis: usize,
) {
    let (inner_axes, indent) = (shape.len() - axis - 1, " ".repeat(axis + 1));
    let mut column = indent.len();
    text.push('[');
    for item in 0..if is_cut[axis] { 2 * EDGE + 1 } else { shape[axis] } {
        let is_gap = is_cut[axis] && item == EDGE;
        if inner_axes > 0 {
            if item > 0 {
                *text += &("\n".repeat(inner_axes) + &indent);
            }
            if is_gap {
                *text += "..."
            } else {
                nest(text, words, shape, is_cut, axis + 1)
            }
            continue;
        }
        let word = if is_gap { "..." } else { words.next().unwrap_or_default() };
        // Every closing bracket must still fit on the line.
        if item > 0 && column + 1 + word.len() > LINE_WIDTH.saturating_sub(shape.len()) {
            text.truncate(text.trim_end().len());
            *text += &format!("\n{indent}");
            column = indent.len();
        } else if item > 0 {
            text.push(' ');
            column += 1;
        }
        *text += word;
        column += word.len();
    }
    text.push(']');
}
