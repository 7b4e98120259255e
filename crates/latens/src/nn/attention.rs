//! Scaled dot-product attention.

use latens_ir::attention::{Attention, MAX_SIZE, Pass, usual_scale};
use latens_ir::layout::{broadcast_shapes, check_shape, numel};
use latens_ir::{Dims, Number, Primitive, ensure, err};
use smallvec::SmallVec;

use crate::grad::{Cotangent, Vjp, with_rule};
use crate::ops::{fill, iota};
use crate::record::{Apply, Results, View, op_many};
use crate::{DType, Keep, Result, Tensor};

/// What [`attention`] does besides `softmax(q kᵀ / √size) v`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AttentionOptions {
    is_causal: bool,
    mask: Option<Tensor>,
    scale: Option<f64>,
}

impl AttentionOptions {
    /// Whether queries are blind to later keys. The last query sees every key, so earlier keys may come from a cache.
    #[must_use]
    pub fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// A `Bool` that is true where a key is visible, or a float that is added to the scores. It broadcasts to
    /// `[batch, heads, queries, keys]`, and applies along with [`causal`](Self::causal).
    #[must_use]
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// The factor of the scores, in place of one over the root of a key's size.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

/// Each query's mean of the values, weighted by the softmax of its products with the keys.
///
/// The three tensors are `[batch, heads, tokens, size]`, or have any other number of axes before their tokens. `k` and
/// `v` may have fewer heads than `q`, each of which then serves a group of neighbouring heads. A query that sees no
/// key gives zeros. 16-bit floats are summed in `F32`.
///
/// The scores are never stored, except for heads longer than 256, for the gradient of a mask, and for derivatives
/// other than the first in reverse mode.
///
/// ```
/// # use latens::nn::{self, AttentionOptions};
/// # use latens::{Device, Tensor};
/// let v = Tensor::new([[[[2.0], [4.0]]]], &Device::auto()?)?;
/// let y = nn::attention(&v.zeros_like()?, &v, &v, &AttentionOptions::default().causal(true))?;
/// assert_eq!(y.to_vec::<f64>()?, [2.0, 3.0]);
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, options: &AttentionOptions) -> Result<Tensor> {
    let &AttentionOptions { is_causal, ref mask, scale } = options;
    let dtype = q.dtype().promote(k.dtype()).promote(v.dtype()).or_float();
    let checked = || {
        let mask = mask.as_ref().map_or(DType::Bool, Tensor::dtype);
        ensure!(!mask.is_integer(), DType, "the mask is {mask}; cast it to bool, or to floats if it is a bias");
        let scale = scale.unwrap_or(1.0);
        let is_finite = Number::Float(scale).rounded(dtype.widened()).is_finite();
        ensure!(is_finite, InvalidArgument, "the scale is {scale}, but must be a finite {}", dtype.widened());
        Ok([dtype])
    };
    let inputs = SmallVec::<[_; 4]>::from_iter([q, k, v].into_iter().chain(mask));
    let [mixed] = op_many("attention", &inputs, checked(), move |inputs| {
        let shapes = Shapes::of(inputs)?;
        if numel(&shapes.result) == 0 || shapes.keys == 0 {
            return Ok([fill(&shapes.result, Number::Integer(0), dtype, &inputs[0])?]);
        }
        let prepare = |(at, x): (usize, &Tensor)| {
            let is_ready = x.dtype() == dtype || (at == MASK && x.dtype() == DType::Bool);
            let target = if at == MASK { dtype.widened() } else { dtype };
            with_four_axes(&if is_ready { x.clone() } else { x.cast(target)? }, &shapes.batch)
        };
        let inputs = inputs.iter().enumerate().map(prepare).collect::<Result<SmallVec<[_; 4]>>>()?;
        let scale = scale.unwrap_or(usual_scale(shapes.key_size.max(1)));
        let problem = Problem { is_causal, scale, batch: numel(&shapes.batch) };
        Ok([problem.solve(&SmallVec::<[_; 4]>::from_iter(&inputs))?.reshaped(&shapes.result)?])
    })?;
    Ok(mixed)
}

/// The place of the mask among the inputs. The queries, the keys and the values come before it.
const MASK: usize = 3;

/// The shapes of inputs that fit each other.
struct Shapes {
    /// The axes before the heads.
    batch: Dims,
    keys: usize,
    key_size: usize,
    result: Dims,
}

impl Shapes {
    fn of(inputs: &[Tensor]) -> Result<Shapes> {
        let [q, k, v] = [inputs[0].shape()?, inputs[1].shape()?, inputs[2].shape()?];
        let misfit = |rule: &str| err!(Shape, "q, k and v have shapes {q:?}, {k:?} and {v:?}, but {rule}");
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(misfit(rule)) };
        require(q.len().min(k.len()).min(v.len()) >= 2, "each must be like [batch, heads, tokens, size]")?;
        let (q_batch, [heads, queries, query_size]) = split_axes(q);
        let (k_batch, [key_heads, keys, key_size]) = split_axes(k);
        let (v_batch, [value_heads, values, value_size]) = split_axes(v);
        require(query_size == key_size, "the last axes of q and k must be equal")?;
        require([key_heads, keys] == [value_heads, values], "k and v must have as many heads and tokens")?;
        require(heads.is_multiple_of(key_heads), "the heads of q must be a multiple of those of k")?;
        let batch = broadcast_shapes(q_batch, k_batch).and_then(|batch| broadcast_shapes(&batch, v_batch));
        let batch = batch.map_err(|_| misfit("the axes before their heads must broadcast"))?;

        let has_heads = q.len().max(k.len()).max(v.len()) > 2;
        let ending_in =
            |last| Dims::from_iter(batch.iter().copied().chain(has_heads.then_some(heads)).chain([queries, last]));
        if let Some(mask) = inputs.get(MASK) {
            let (mask, scores) = (mask.shape()?, ending_in(keys));
            let mut pairs = mask.iter().rev().zip(scores.iter().rev());
            let fits = mask.len() <= scores.len() && pairs.all(|(&own, &whole)| own == 1 || own == whole);
            ensure!(fits, Shape, "a mask of shape {mask:?} does not broadcast to the scores' shape, {scores:?}");
        }
        let result = ending_in(value_size);
        check_shape(&result)?;
        Ok(Shapes { batch, keys, key_size, result })
    }
}

/// The axes before the last three, and those three. One that is lacking has length 1.
fn split_axes(shape: &[usize]) -> (&[usize], [usize; 3]) {
    let (batch, own) = shape.split_at(shape.len().saturating_sub(3));
    let mut last = [1; 3];
    last[3 - own.len()..].copy_from_slice(own);
    (batch, last)
}

/// `x` with one axis for the whole `batch`. It has length 1 if all the batch shares `x`.
fn with_four_axes(x: &Tensor, batch: &[usize]) -> Result<Tensor> {
    let (own, [heads, rows, columns]) = split_axes(x.shape()?);
    if numel(own) == 1 || own == batch {
        return x.reshaped(&[numel(own), heads, rows, columns]);
    }
    x.broadcast_to([batch, &[heads, rows, columns]].concat())?.reshaped(&[numel(batch), heads, rows, columns])
}

/// An attention whose inputs have four axes, and are not empty.
#[derive(Clone, Copy)]
struct Problem {
    is_causal: bool,
    scale: f64,
    batch: usize,
}

impl Problem {
    fn solve(self, inputs: &[&Tensor]) -> Result<Tensor> {
        let sizes = [inputs[1].shape()?[3], inputs[2].shape()?[3]];
        if !sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)) {
            return Formula::new(self, inputs)?.mixed()?.cast(inputs[0].dtype());
        }
        let untraced = SmallVec::<[_; 4]>::from_iter(inputs.iter().map(|input| input.untraced()));
        let forward = self.primitive(Pass::Forward, &untraced, &[])?;
        let is_bias_traced = inputs.get(MASK).is_some_and(|mask| mask.is_traced());
        let rule = |inputs: &[&Tensor], results: &[Tensor]| -> Vjp {
            let inputs = Vec::from_iter(inputs.iter().copied().cloned());
            let kept = [results[0].clone(), forward[1].clone()];
            Box::new(move |grads| {
                let g = grads[0].as_ref().expect("a rule runs only if its result has a gradient");
                let inputs = Vec::from_iter(&inputs);
                // The primitive has no gradient of its own.
                let needs_formula = is_bias_traced || g.is_traced() || inputs.iter().any(|input| input.is_traced());
                let mut cotangents = match needs_formula {
                    true => Formula::new(self, &inputs)?.cotangents(g)?,
                    false => self.cotangents(&inputs, &kept, g)?,
                };
                cotangents.truncate(MASK + usize::from(is_bias_traced));
                let mut cotangents = cotangents.into_iter().map(Cotangent::Dense);
                Ok(inputs.iter().map(|_| cotangents.next()).collect())
            })
        };
        Ok(with_rule(inputs, &|_| Ok(vec![swap_heads_and_tokens(&forward[0])?]), &rule)?.swap_remove(0))
    }

    /// Those of the queries, the keys and the values, by the primitive.
    fn cotangents(self, inputs: &[&Tensor], [mixed, statistics]: &[Tensor; 2], g: &Tensor) -> Result<Vec<Tensor>> {
        let dtype = inputs[0].dtype();
        let g = g.cast(dtype)?;
        let centres = g.cast(dtype.widened())?.vecdot(mixed, -1)?.expand_dims(-1)?;
        let statistics = swap_heads_and_tokens(statistics)?;
        self.primitive(Pass::Backward, inputs, &[&g, &statistics, &centres])?
            .iter()
            .map(swap_heads_and_tokens)
            .collect()
    }

    fn primitive(self, pass: Pass, inputs: &[&Tensor], others: &[&Tensor]) -> Result<Results> {
        let [q, k, v] = [inputs[0], inputs[1], inputs[2]];
        let mask = inputs.get(MASK).copied();
        let has_scale = self.scale != usual_scale(k.shape()?[3]);
        let scale = has_scale.then(|| fill(&[1], Number::Float(self.scale), q.dtype().widened(), q)).transpose()?;
        let operands = [k, v, q].into_iter().chain(others.iter().copied()).chain(mask).chain(&scale);
        let attention = Attention { pass, is_causal: self.is_causal, has_mask: mask.is_some(), has_scale };
        Apply::new(Primitive::Attention(attention), q.dtype()).all_on(&SmallVec::<[_; 8]>::from_iter(operands))
    }
}

fn swap_heads_and_tokens(x: &Tensor) -> Result<Tensor> {
    x.view(View::Permute(Dims::from_slice(&[0, 2, 1, 3])))
}

/// Attention as plain ops, in the widened dtype. The queries of a group are the rows of one matrix.
struct Formula {
    problem: Problem,
    heads: usize,
    queries: usize,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
}

impl Formula {
    fn new(problem: Problem, inputs: &[&Tensor]) -> Result<Formula> {
        let wide = inputs[0].dtype().widened();
        let [_, heads, queries, size] = inputs[0].dims()?;
        let [_, key_heads, keys, _] = inputs[1].dims()?;
        let rows = heads / key_heads * queries;
        let q = inputs[0].cast(wide)?.broadcast_to([problem.batch, heads, queries, size])?;
        let q = q.reshape([problem.batch, key_heads, rows, size])?;
        let k = inputs[1].cast(wide)?;

        let mut scores =
            q.matmul(&k.matrix_transpose()?)?.reshape([problem.batch, heads, queries, keys])? * problem.scale;
        match inputs.get(MASK) {
            Some(mask) if mask.dtype() == DType::Bool => scores = mask.select(scores, f64::NEG_INFINITY)?,
            Some(&bias) => scores += bias,
            None => {}
        }
        if problem.is_causal {
            let last_seen = iota(&[queries, 1], &scores)? + (keys as i64 - queries as i64);
            scores = iota(&[keys], &scores)?.le(last_seen)?.select(scores, f64::NEG_INFINITY)?;
        }
        let is_blind = scores.eq(f64::NEG_INFINITY)?.all(Keep(-1))?;
        let weights = is_blind.select(0, is_blind.select(0, scores)?.softmax(-1)?)?;
        let weights = weights.reshape([problem.batch, key_heads, rows, keys])?;
        Ok(Formula { problem, heads, queries, q, k, v: inputs[2].cast(wide)?, weights })
    }

    /// `x`, whose rows are `size` long, with an axis for all the heads.
    fn ungrouped(&self, x: &Tensor, size: usize) -> Result<Tensor> {
        x.reshape([self.problem.batch, self.heads, self.queries, size])
    }

    fn mixed(&self) -> Result<Tensor> {
        self.ungrouped(&self.weights.matmul(&self.v)?, self.v.shape()?[3])
    }

    /// Those of the queries, the keys, the values and the scores.
    fn cotangents(&self, g: &Tensor) -> Result<Vec<Tensor>> {
        let [batch, key_heads, rows, keys] = self.weights.dims()?;
        let g = g.cast(self.v.dtype())?.reshape([batch, key_heads, rows, self.v.shape()?[3]])?;
        let of_weights = g.matmul(&self.v.matrix_transpose()?)?;
        let of_scores = (&of_weights - (&of_weights * &self.weights).sum(Keep(-1))?) * &self.weights;
        Ok(vec![
            self.ungrouped(&(of_scores.matmul(&self.k)? * self.problem.scale), self.k.shape()?[3])?,
            (of_scores.matrix_transpose()?.matmul(&self.q)? * self.problem.scale).checked()?,
            self.weights.matrix_transpose()?.matmul(&g)?,
            self.ungrouped(&of_scores, keys)?,
        ])
    }
}
