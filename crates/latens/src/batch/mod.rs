//! What `vmap` does to tensors. A mapped tensor looks like one example, and wraps the stack of them all.

mod rules;

use std::cell::RefCell;
use std::sync::OnceLock;

use latens_ir::{Dims, err};

pub use self::rules::record;
use crate::grad::{note_moves, tangents};
use crate::record::{Input, View};
use crate::traced::{Mark, Transform, next_serial};
use crate::{Error, Result, Tensor};

thread_local! {
    /// The batches whose functions this thread is in, from the first on. A draw differs for each of their examples.
    static OPEN: RefCell<Vec<Batch>> = const { RefCell::new(Vec::new()) };
}

/// The examples of one call of `vmap`.
#[derive(Clone, Copy)]
pub struct Batch {
    pub serial: u64,
    pub len: usize,
}

impl Batch {
    pub fn new(len: usize) -> Batch {
        Batch { serial: next_serial(), len }
    }

    /// Runs the function that is being mapped.
    pub fn over<T>(self, function: impl FnOnce() -> T) -> T {
        with_open([&open()[..], &[self]].concat(), function)
    }

    pub fn maps(self, tensor: &Tensor) -> bool {
        Transform::Batch(self).find(tensor).is_some()
    }

    /// Whether the stacks of these operands broadcast as their examples do: no mapped one lacks an axis.
    #[inline]
    pub fn lines_up<const N: usize>(self, inputs: &[Input; N]) -> bool {
        if N == 1 {
            return true;
        }
        let ranks = inputs.map(|input| input.tensor()?.known_shape().map(<[usize]>::len));
        let most = ranks.iter().copied().max().flatten();
        (0..N).all(|at| ranks[at] == most || inputs[at].tensor().is_none_or(|tensor| !self.maps(tensor)))
    }

    /// An example of `stack`, which has no mark of a later transform.
    #[inline]
    pub fn mark(self, stack: Tensor) -> Tensor {
        Mark::Mapped { batch: self, untraced: OnceLock::new() }.on(stack)
    }

    /// The stack of the examples of `tensor`, which has no mark of a later transform. It repeats one that is shared.
    pub fn stack(self, tensor: &Tensor) -> Result<Tensor> {
        match Transform::Batch(self).find(tensor) {
            Some(traced) => Ok(traced.inner.live().clone()),
            None => tensor.broadcast_to(self.ahead_of(tensor.shape()?)),
        }
    }

    /// The shape of a stack of examples of `shape`.
    pub fn ahead_of(self, shape: &[usize]) -> Dims {
        let mut stack = Dims::from_slice(shape);
        stack.insert(0, self.len);
        stack
    }

    /// As [`mark`](Self::mark), for any stack. A gradient's rule needs this, since its cotangent may come from a
    /// transform that began after this `vmap` had returned.
    pub fn enter(self, stack: &Tensor) -> Result<Tensor> {
        stack.shape()?;
        match self.later_transform(stack) {
            None => Ok(self.mark(stack.live().clone())),
            Some(Transform::Batch(later)) => Ok(later.mark(self.enter(&swapped(&later.stack(stack)?)?)?)),
            Some(later) => self.under(later, stack, Batch::enter, Batch::exit),
        }
    }

    /// The stack of the examples of any tensor. It is the inverse of [`enter`](Self::enter).
    pub fn exit(self, tensor: &Tensor) -> Result<Tensor> {
        match self.later_transform(tensor) {
            None => self.stack(tensor),
            Some(Transform::Batch(later)) => Ok(later.mark(swapped(&self.exit(&later.stack(tensor)?)?)?)),
            Some(later) => self.under(later, tensor, Batch::exit, Batch::enter),
        }
    }

    fn later_transform(self, tensor: &Tensor) -> Option<Transform<'_>> {
        Transform::innermost([tensor]).filter(|transform| transform.serial() > self.serial)
    }

    /// `change` of `tensor`, as an op that the `later` derivative sees. `inverse` takes its cotangent back.
    fn under(self, later: Transform, tensor: &Tensor, change: Change, inverse: Change) -> Result<Tensor> {
        let result = change(self, later.below(tensor))?;
        Ok(match later {
            Transform::Forward(pass) => {
                let changed = |tangent| tangents::moved(tangent, tensor.shape()?, move |x| change(self, x));
                pass.mark(result, pass.tangent(tensor).map(changed).transpose()?)
            }
            Transform::Reverse(tape) => note_moves(tape, [(tensor, move |g: &Tensor| inverse(self, g))], result)?,
            Transform::Batch(_) => unreachable!("it is no derivative"),
        })
    }
}

type Change = fn(Batch, &Tensor) -> Result<Tensor>;

fn swapped(stack: &Tensor) -> Result<Tensor> {
    stack.view(View::Permute([1, 0].into_iter().chain(2..stack.ndim()?).collect()))
}

/// The batches whose functions this thread is in.
#[inline]
pub fn open() -> Vec<Batch> {
    OPEN.try_with(|open| open.borrow().clone()).unwrap_or_default()
}

/// Runs `body` as if outside every `vmap`.
pub fn unmapped<T>(body: impl FnOnce() -> T) -> T {
    with_open(Vec::new(), body)
}

fn with_open<T>(batches: Vec<Batch>, body: impl FnOnce() -> T) -> T {
    struct Restore(Vec<Batch>);
    impl Drop for Restore {
        fn drop(&mut self) {
            _ = OPEN.try_with(|open| open.replace(std::mem::take(&mut self.0)));
        }
    }
    let _restore = Restore(OPEN.try_with(|open| open.replace(batches)).unwrap_or_default());
    body()
}

/// An example of what `make` gives for a shape that has an axis for each of `batches`, from the first on.
pub fn made_for(batches: &[Batch], shape: &[usize], make: impl FnOnce(&[usize]) -> Result<Tensor>) -> Result<Tensor> {
    let whole = Dims::from_iter(batches.iter().map(|batch| batch.len).chain(shape.iter().copied()));
    Ok(batches.iter().fold(make(&whole)?, |stack, batch| batch.mark(stack)))
}

/// The error for reading a mapped tensor.
pub fn has_no_one_value() -> Error {
    err!(
        InvalidArgument,
        "this tensor comes from inside vmap or jacobian, and differs for each example; only what the function returns \
         can be read"
    )
}
