//! Every differentiable op against central differences in `F64`, to the first and the second derivative.

use latens::linalg::Triangle;
use latens::random::Rng;
use latens::{DType, Device, Indexing, Keep, PadMode, Result, Tensor, einsum, grad, s};

use crate::support::*;

pub type Function = fn(&[Tensor]) -> Result<Tensor>;

/// A weighted sum, so that every element's gradient counts in its own way. The square gives even a linear op a
/// second derivative.
pub fn scalar(y: &Tensor) -> Result<Tensor> {
    let flat = y.flatten()?;
    let weights = (flat.detach()?.ones_like()?.cumsum(0)? * 1.7).sin()?;
    ((&flat + 0.25 * flat.square()?) * weights).sum(..)
}

/// Compares the gradient with differences along a few random directions in each input.
fn compare(name: &str, function: &dyn Fn(&[Tensor]) -> Result<Tensor>, inputs: &[Tensor]) -> Result<()> {
    const STEP: f64 = 1e-6;
    let grads = grad(inputs, function)?;
    for (at, (input, grad)) in inputs.iter().zip(&grads).enumerate() {
        assert_eq!((grad.shape()?, grad.dtype()), (input.shape()?, DType::F64), "{name}");
        for seed in 0..2 {
            let direction = noise(input.shape()?, DType::F64, 100 + seed, input.device())?;
            let moved = |step: f64| {
                let mut inputs = inputs.to_vec();
                inputs[at] = input + step * &direction;
                function(&inputs)?.item::<f64>()
            };
            let expected = (moved(STEP)? - moved(-STEP)?) / (2.0 * STEP);
            let got: f64 = doubles(grad)?.iter().zip(doubles(&direction)?).map(|(a, b)| a * b).sum();
            assert!(
                (got - expected).abs() <= 1e-6 * (1.0 + expected.abs()),
                "{name}, input {at}: {got} is not {expected}"
            );
        }
    }
    Ok(())
}

pub fn inputs(shapes: &[&[usize]], device: &Device) -> Result<Vec<Tensor>> {
    shapes.iter().zip(1..).map(|(shape, seed)| noise(shape, DType::F64, seed, device)).collect()
}

pub fn check(cases: &[Case]) -> Result<()> {
    let device = device();
    for &(name, shapes, function) in cases {
        let (inputs, first) = (inputs(shapes, &device)?, |x: &[Tensor]| scalar(&function(x)?));
        compare(name, &first, &inputs)?;
        let second = |x: &[Tensor]| {
            grad(x, first)?.iter().try_fold(x[0].detach()?.sum(..)?.zeros_like()?, |all, g| Ok(all + scalar(g)?))
        };
        compare(&format!("{name}, twice"), &second, &inputs)?;
    }
    Ok(())
}

pub type Case = (&'static str, &'static [&'static [usize]], Function);

macro_rules! cases {
    ($table:ident, $test:ident: $($([$($len:literal),*])+ |$($x:ident),*| $body:expr;)*) => {
        pub const $table: &[Case] = &[$((stringify!($body), &[$(&[$($len),*]),+], |inputs| {
            let [$($x),*] = inputs else { panic!() };
            Ok($body)
        })),*];

        #[test]
        fn $test() -> Result<()> {
            check($table)
        }
    };
}

fn index(values: &[i64], shape: &[usize], like: &Tensor) -> Result<Tensor> {
    Tensor::from_vec(values.to_vec(), shape, like.device())
}

/// Matrices that are far from singular.
fn strong(a: &Tensor) -> Result<Tensor> {
    let [.., rows, columns] = *a.shape()? else { panic!() };
    Ok(a + 3 * Tensor::eye_with([rows, columns], 0, DType::F64, a.device())?)
}

cases! { UNARY, of_one_operand:
    [5] |x| -x + x.abs()? + x.floor()? + x.ceil()? + x.trunc()? + x.round()? + x.sign()? + x.relu()?;
    [5] |x| (x + 2).sqrt()? + (x + 2).log()? + (x + 2).log2()? + (x + 2).log10()? + x.log1p()? + (x + 3).reciprocal()?;
    [5] |x| x.exp()? + 2 * x.expm1()? + 3 * x.erf()? + x.sigmoid()? + x.gelu()?;
    [5] |x| x.sin()? + 2 * x.cos()? + x.tan()? + x.asin()? + 3 * x.acos()? + x.atan()?;
    [5] |x| x.sinh()? + x.cosh()? + x.tanh()? + x.asinh()? + (x + 3).acosh()? + (x * 0.9).atanh()?;
    [5] |x| x.pow(3)? + (x + 2).pow(0.7)? + x.pow(0)? + 2.0 / (x + 2) + (x * 3) % 0.7 + x.clip(-0.5, 0.5)?;
    [2, 6] |x| Rng::new(1).dropout(x, 0.4)?.0;
}

cases! { BINARY, of_operands_that_broadcast:
    [2, 1, 3] [4, 1] |a, b| (a + b) * (a - b) / (b + 3);
    [2, 3] [3] |a, b| a.maximum(b)? + 2 * a.minimum(b)? + a.gt(0)?.select(a, b)? + a.copysign(b)? + a.nextafter(b)?;
    [2, 3] [] |a, b| (a + 2).pow(b)? + a.atan2(b)? + a.hypot(b)? + a.logaddexp(b)? + (a * 9) % (b + 2) + a.floor_div(b)?;
}

cases! { VIEWS, through_views_and_assembly:
    [2, 3, 4] |x| x.permute([2, 0, 1])?.reshape([6, 4])?.flip(0)?.contiguous()?;
    [2, 1, 3] |x| x.broadcast_to([4, 2, 5, 3])?.slice(s![1.., .., ..;-2, NewAxis, 1])?;
    [6, 4] |x| x.slice(s![..-1])? * x.slice(s![1..])? + x.slice(s![0])? + x.slice(s![3..3])?.sum(0)?;
    [2, 6] |x| { let [a, b, c] = x.split(1)?; a * b + c };
    [4, 3] |x| Tensor::stack(x.unstack(0)?.iter().rev(), 1)?;
    [2, 4, 3] |x| x.diagonal()? + x.matrix_transpose()?.diagonal()? + x.tril(0)?.sum(1)? + x.triu(1)?.sum(1)?;
    [4, 5] [2] |x, v| x.slice_set(s![1..;2, 2], v)?.slice_set(s![0], 3.0)?.slice_set(s![2, ..], x.slice(s![3, 0])?)?;
    [2, 3] [2, 1] |a, b| Tensor::concat([a, b, a], 1)?.roll(2, 1)?.pad([(1, 0), (2, 1)], 0.5)?.diff(2, 1)?;
    [2] [3] |a, b| { let [a, b] = Tensor::meshgrid([a, b], Indexing::Cartesian)?; a * b };
    [2, 9] |x| x.windows(1, 4, 1)?.sum(1)? * x.windows(1, 4, 3)?.sum(1)? + x.windows(1, 2, 5)?.flatten_from(1)? + x.windows(1, 8, 1)?.sum(..)?;
    [3, 2] |x| x.pad_with([(2, 1), (3, 0)], PadMode::Reflect)?.tile([2, 1])?.repeat(2, 1)?;
}

cases! { REDUCTIONS, through_reductions_and_scans:
    [2, 3, 4] |x| x.sum([0, 2])? + x.mean(Keep(..))? + x.norm(0)?.sum(1)?;
    [2, 3, 4] |x| x.max(1)? + 2 * x.min(Keep(1))?.squeeze(1)? + x.prod(1)? + x.var(1)? + x.std(..)?;
    [3, 4] |x| x.softmax(1)? + x.log_softmax(0)? + x.logsumexp(Keep(1))? + x.layer_norm(1, 1e-3)?;
    [3, 4] |x| x.cumsum(0)? + x.cumprod(1)?;
    [3, 4] |x| x.cummax(0)? * x.cummin(1)?;
    [3, 4] |x| x.sort(1)? * x.sort_descending(0)? + x.top_k(2, 1)?.0.sum(Keep(1))?;
}

cases! { PRODUCTS, through_products:
    [3, 4] [4, 2] |a, b| a.matmul(b)?;
    [2, 3, 4] [1, 4, 2] [2, 1, 2, 3] |a, b, c| c.matmul(&a.matmul(b)?)?;
    [2, 3, 4] [4] [3] |a, v, w| a.matmul(v)?.sum(0)? * w.matmul(a)?.sum(..)? + v.dot(v)?;
    [2, 1, 4] [4, 3] [3, 1] |a, b, c| a.matmul(b)? + b.matmul(c)?.sum(..)? + a.vecdot(&b.transpose(0, 1)?, -1)?.sum(..)?;
    [3, 3, 2] [2, 4] |a, b| einsum("iij,jk->ki", [a, b])? + a.tensordot(b, [2], [0])?.sum(0)?.transpose(0, 1)?;
}

cases! { INDICES, through_repeated_indices:
    [3, 4] |x| x.take(&index(&[2, 0, -1, 2, 1, 2], &[2, 3], x)?, 0)? + x.take(&index(&[3], &[], x)?, 1)?.sum(..)?;
    [2, 4, 3] |x| x.take(&index(&[3, 3, 0], &[3], x)?, 1)?;
    [3, 1] [3, 4] |a, b| b.take_along_axis(&index(&[1, 1, 3, -1, 0, 0], &[3, 2], a)?, 1)? * a.take_along_axis(&index(&[2, 2, 0], &[1, 3], a)?, 0)?.sum(..)?;
    [3, 4, 2] |x| x.index([index(&[2, -1], &[2, 1], x)?, index(&[0, 3, 0], &[3], x)?])?;
    [3, 4] |x| x.index_one_hot(&index(&[1, -1, 1], &[3], x)?, 1)?;
    [3, 2] [4, 2] [1] |x, v, w| x.scatter_add(&index(&[2, 0, 2, 2], &[4], x)?, v, 0)?.scatter_add(&index(&[0, 0, 1, 0, 1, 1], &[3, 2], x)?, w, 1)?;
}

cases! { UNKNOWN_SHAPES, through_shapes_that_depend_on_data:
    [3, 4] [] |x, k| (x.exp()?.masked_select(&x.gt(0)?)? * k).softmax(0)?.cumsum(0)?;
    [3, 4] [4, 2] |x, w| { let y = x.slice(s![..;-1])?.matmul(w)?; y.masked_select(&y.lt(0.3)?)?.sort(0)?.slice(s![1..])? };
    [6] |x| x.unique()?.sum(..)? * x.reshape(&index(&[2, 0, 3, 0], &[2, 2], x)?.sum(1)?)?.max(0)?;
    [3] |x| x.repeat_by(&index(&[2, 0, 3], &[3], x)?, 0)?;
}

cases! { FACTORS, through_linear_algebra:
    [2, 3, 3] |a| strong(a)?.cholesky()?;
    [2, 3, 3] [3, 2] [3] |a, b, v| strong(a)?.solve(b)? + strong(a)?.solve(v)?.expand_dims(-1)?;
    [3, 3] [2, 3, 2] [3] |a, b, v| strong(a)?.solve_triangular(b, Triangle::Lower)? + strong(a)?.solve_triangular(v, Triangle::Upper)?.expand_dims(-1)?;
    [2, 3, 3] |a| strong(a)?.inv()?.sum([1, 2])? + 0.1 * strong(a)?.det()? + strong(a)?.slogdet()?.logabsdet;
    [2, 3, 3] |a| { let polar = strong(a)?.polar()?; polar.u + polar.h };
    [4, 2] |a| { let polar = strong(a)?.polar()?; polar.u.matmul(&polar.h.sin()?)? };
    [2, 4] |a| { let polar = strong(a)?.polar()?; polar.u.matmul(&polar.h.sin()?)? };
    [4, 2] [2, 3] |a, b| strong(a)?.polar()?.h.sum(..)? * strong(b)?.polar()?.u;
    [10, 10] [10] |a, b| (strong(a)? + strong(a)?.diagonal()?.sum(..)? * a.ones_like()?.triu(0)?.tril(0)?).solve(b)?;
}

// Squares hide the signs of the vectors.
cases! { DECOMPOSITIONS, through_decompositions:
    [2, 3, 3] |a| { let qr = strong(a)?.qr()?; qr.q.square()? + qr.r.square()? };
    [4, 2] [2, 4] |a, b| { let (a, b) = (strong(a)?.qr()?, strong(b)?.qr()?); a.q.square()?.matmul(&a.r.square()?)?.matmul(&b.q.square()?)?.matmul(&b.r.square()?)? * 0.01 };
    [2, 3, 3] |a| { let eigh = a.eigh()?; eigh.eigenvectors.square()? * eigh.eigenvalues.expand_dims(-1)? };
    [2, 3, 3] |a| { let svd = a.svd()?; svd.u.square()? + svd.s.expand_dims(-1)? * svd.vh.square()? + svd.u.matmul(&svd.vh)? };
    [4, 2] [2, 4] |a, b| { let (a, b) = (a.svd()?, b.svd()?); (a.u * a.s.sin()?).matmul(&a.vh)?.matmul(&(b.u * b.s.cos()?).matmul(&b.vh)?)? };
    [5, 2] [5] |a, b| { let fit = strong(a)?.lstsq(b)?; fit.solution + fit.residuals + fit.singular_values };
    [2, 2, 4] [2, 3] |a, b| strong(a)?.lstsq(b)?.solution;
    [4, 1] [1, 3] [4, 2] |a, b, c| { let fit = ((a + 2) * (b + 2)).lstsq(c)?; fit.solution + fit.residuals };
}
