//! Discrete Fourier transforms.

use latens_ir::fft::{Fft, MAX_AXES, MAX_LEN, Transform};
use latens_ir::layout::MAX_RANK;
use latens_ir::{Dims, Layout, Primitive, ensure, err};

use super::gradient::{Pullback, with_rule};
use super::host::deinterleaved;
use crate::args::AxisList;
use crate::grad::Reach;
use crate::ops::iota;
use crate::record::{Apply, op};
use crate::{Axes, DType, Result, Tensor};

/// Fourier transforms of any length, over an axis, several, or `..` for all. As in NumPy, an inverse divides by the
/// number of terms. `F64` and `ComplexF64` are worked in double precision, and all else in single.
impl Tensor {
    /// The discrete Fourier transform, as NumPy's `fftn`.
    ///
    /// ```
    /// # use latens::{Complex, Device, Tensor};
    /// let x = Tensor::new([0.0, 1.0, 0.0, 0.0], &Device::auto()?)?;
    /// let terms = [(1.0, 0.0), (0.0, -1.0), (-1.0, 0.0), (0.0, 1.0)];
    /// assert_eq!(x.fft(0)?.to_vec::<Complex<f64>>()?, terms.map(|(re, im)| Complex::new(re, im)));
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn fft(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("fft", [self], Ok(self.dtype().or_complex()), move |[x]| {
            complex_transform(as_complex(x)?, &checked_axes(x, &axes)?, Transform::Forward)
        })
    }

    /// The inverse of [`fft`](Self::fft).
    #[track_caller]
    pub fn ifft(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("ifft", [self], Ok(self.dtype().or_complex()), move |[x]| {
            normalised(complex_transform(as_complex(x)?, &checked_axes(x, &axes)?, Transform::Backward)?, &axes)
        })
    }

    /// The transform of real numbers, as NumPy's `rfftn`. Along the last of `axes` it has only the first n / 2 + 1
    /// terms, for the others are their conjugates.
    #[track_caller]
    pub fn rfft(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        let dtype = self.dtype().or_complex();
        op("rfft", [self], Ok(dtype), move |[x]| {
            let axes = checked_axes(x, &axes)?;
            let (others, last) = split_real_axes(x, &axes)?;
            let half = transform(&x.cast(dtype.part())?, &last, Transform::FromReal)?;
            complex_transform(half, &others, Transform::Forward)
        })
    }

    /// The inverse of [`rfft`](Self::rfft): real numbers, with `last_len` along the last of `axes`. That axis is first
    /// cut, or padded with zeros, to `last_len / 2 + 1` terms. What no real signal has in its spectrum, such as an
    /// imaginary mean, is ignored.
    #[track_caller]
    pub fn irfft(&self, axes: impl Axes, last_len: usize) -> Result<Tensor> {
        let axes = axes.list();
        let dtype = check_len(last_len).map(|()| self.dtype().or_complex().part());
        op("irfft", [self], dtype, move |[z]| {
            let (others, last) = split_real_axes(z, &checked_axes(z, &axes)?)?;
            let half = resized(&as_complex(z)?, last[last.len() - 1], last_len / 2 + 1)?;
            let half = complex_transform(half, &others, Transform::Backward)?;
            normalised(transform(&half, &last, Transform::ToReal { is_odd: last_len % 2 == 1 })?, &axes)
        })
    }
}

fn check_len(len: usize) -> Result<()> {
    ensure!((1..=MAX_LEN).contains(&len), Shape, "a Fourier transform needs a length from 1 to 2^31 - 1, not {len}");
    Ok(())
}

fn checked_axes(x: &Tensor, axes: &AxisList) -> Result<Dims> {
    let shape = x.shape()?;
    let axes = axes.among(shape.len())?;
    axes.iter().try_for_each(|&axis| check_len(shape[axis])).map(|()| axes)
}

/// A real tensor's imaginary part is one zero, which takes no memory.
fn as_complex(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_complex() { Ok(x.clone()) } else { Tensor::complex(x, &x.scalar_beside(0, DType::F32)?) }
}

/// `x` with `len` along `axis`: cut short, or with zeros added.
fn resized(x: &Tensor, axis: usize, len: usize) -> Result<Tensor> {
    let Some(lacking @ 1..) = len.checked_sub(x.shape()?[axis]) else { return x.narrow(axis, 0, len) };
    x.pad(Vec::from_iter((0..x.ndim()?).map(|at| (0, if at == axis { lacking } else { 0 }))), 0)
}

fn normalised(sums: Tensor, axes: &AxisList) -> Result<Tensor> {
    let count = sums.count_along(axes)?;
    Ok(sums * (1.0 / count as f64))
}

/// How many axes one primitive takes. A sharded tensor's go one by one, so that it stays cut along another.
fn axes_at_once(x: &Tensor) -> usize {
    if x.mesh().is_some() { 1 } else { MAX_AXES }
}

/// The axes of a real transform that are left to complex ones, and those that its own primitive takes.
fn split_real_axes(x: &Tensor, axes: &[usize]) -> Result<(Dims, Dims)> {
    let mut axes = Dims::from_slice(axes);
    let (_, others) = axes.split_last_mut().ok_or_else(|| err!(Shape, "a real Fourier transform needs an axis"))?;
    others.sort_unstable();
    let (others, last) = axes.split_at(axes.len().saturating_sub(axes_at_once(x)));
    Ok((others.into(), last.into()))
}

/// The order of the axes changes only roundings, so they are taken in that of memory.
fn complex_transform(z: Tensor, axes: &[usize], direction: Transform) -> Result<Tensor> {
    let mut axes = Dims::from_slice(axes);
    axes.sort_unstable();
    axes.rchunks(axes_at_once(&z)).try_fold(z, |z, axes| transform(&z, axes, direction))
}

/// One primitive, on a view that has `axes` last.
fn transform(x: &Tensor, axes: &[usize], transform: Transform) -> Result<Tensor> {
    let rank = x.ndim()?;
    let fft = Fft { transform, axes: axes.len() as u8 };
    let last = Vec::from_iter(rank - axes.len()..rank);
    let moved = x.moveaxis(axes, &last)?;
    let result =
        if axes.len() < rank { record(&moved, fft)? } else { record(&moved.expand_dims(0)?, fft)?.squeeze(0)? };
    result.moveaxis(last, axes)
}

fn record(x: &Tensor, fft: Fft) -> Result<Tensor> {
    let operand_dtype = x.dtype();
    let part = operand_dtype.part();
    let is_real = matches!(fft.transform, Transform::ToReal { .. });
    let len = fft.transform.signal_len(x.shape()?[x.ndim()? - 1]);
    let forward = |inputs: &[Tensor]| {
        let operand = if gains_by_packing(&inputs[0], fft)? { packed(&inputs[0])? } else { inputs[0].clone() };
        let result = Apply::new(Primitive::Fft(fft), part).on(&Vec::from_iter(operand.reals()))?;
        if is_real { Ok(result) } else { deinterleaved(&result) }
    };
    let rule = |_, _| -> Pullback {
        Box::new(move |g| Ok(vec![op("fft", [g], Ok(operand_dtype), move |[g]| adjoint(g, fft, len))?]))
    };
    with_rule(Reach::Whole, &[x], forward, rule)
}

/// Whether cuFFT could take `z` as it is, if only its parts were not apart.
fn gains_by_packing(z: &Tensor, fft: Fft) -> Result<bool> {
    if !matches!(fft.transform, Transform::Forward | Transform::Backward) || !z.device().is_cuda() {
        return Ok(false);
    }
    let is_apart =
        |part: &Tensor| part.plain_value().is_some_and(|value| value.view_layout().is_none_or(Layout::is_contiguous));
    Ok(z.ndim()? < MAX_RANK && z.reals().iter().all(is_apart))
}

/// `z` with each real part beside its imaginary part. The kernel that makes them can write them so.
fn packed(z: &Tensor) -> Result<Tensor> {
    let pairs = Tensor::stack(z.reals(), -1)?;
    deinterleaved(&pairs.flatten_from(-2)?)
}

/// The conjugate transpose of `fft`, whose signal has `len` along its last axis.
fn adjoint(g: &Tensor, fft: Fft, len: usize) -> Result<Tensor> {
    let apply = |x: &Tensor, transform| record(x, Fft { transform, ..fft });
    // How often each term of half a spectrum occurs in the whole.
    let counts = || {
        let frequencies = iota(&[len / 2 + 1], g.device())?;
        (frequencies.eq(0)? | (frequencies * 2).eq(len)?).select(1.0, 2.0)
    };
    match fft.transform {
        Transform::Forward => apply(g, Transform::Backward),
        Transform::Backward => apply(g, Transform::Forward),
        Transform::FromReal => apply(&(g / counts()?).checked()?, Transform::ToReal { is_odd: len % 2 == 1 }),
        Transform::ToReal { .. } => Ok(apply(g, Transform::FromReal)? * counts()?),
    }
}
