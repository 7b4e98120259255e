//! Derivatives through a shape that depends on data, which level 2 defers and the other levels wait for.

use latens::{DType, Device, Result, Tensor, custom_grad, grad, jvp, vjp, vmap};

use crate::support::*;

type Function = fn(&Tensor) -> Result<Tensor>;

/// The first, second and mixed derivatives of `function`.
fn derivatives(function: Function, device: &Device) -> Result<Vec<Vec<u64>>> {
    let (x, t) = (Tensor::new([-1.0, 2.0, 0.0], device)?, Tensor::new([0.0, -3.0, 1.0], device)?);
    let total = |x: &Tensor| function(x)?.sum(..);
    let all = [
        grad(&x, total)?,
        jvp(&x, &t, function)?.1,
        jvp(&x, &t, |x| Ok(-grad(x, total)?))?.1,
        grad(&x, |x| Ok(jvp(x, &t, total)?.1))?,
        grad(&x, |x| (grad(x, total)? * &t).sum(..))?,
    ];
    all.iter().map(bits).collect()
}

fn all_of(x: &Tensor) -> Result<Tensor> {
    x.masked_select(&x.lt(9)?)
}

#[test]
fn even_the_signs_of_zeros_are_the_same_at_every_level() -> Result<()> {
    let functions: [Function; 5] = [
        all_of,
        |x| Ok(x * all_of(&x.detach()?)? * -1),
        |x| Ok(-all_of(&(x * -2))? + x * 0.0),
        |x| all_of(x)?.floor()?.abs()?.sqrt(),
        |x| Ok(all_of(&(x * x))? * 0.0 - all_of(&-x)?),
    ];
    for (at, function) in functions.into_iter().enumerate() {
        let [first, second, third] = LEVELS.map(|level| {
            let device = at_level(level);
            device.set_host_compute(false);
            derivatives(function, &device).unwrap()
        });
        assert!(first == second && first == third, "{at}: {first:x?} and {third:x?}");
    }
    Ok(())
}

#[test]
fn a_custom_gradient_under_vmap_takes_a_cotangent_that_has_waited() -> Result<()> {
    let thrice = |x: &Tensor| Tensor::stack([x, x, x], 0)?.broadcast_to([2, 3])?.pow(3)?.sum(..);
    let own = move |x: &Tensor| custom_grad(x, thrice, move |x, _, dy| vjp(x, thrice)?.1.apply(dy));
    everywhere(|device| {
        let x = Tensor::arange(1..3, DType::F64, device)?;
        let total = |x: &Tensor| all_of(&(vmap(x, own)? / 6))?.square()?.sum(..);
        // The second derivative of the sixth power.
        assert!(jvp(&x, &x.ones_like()?, |x| grad(x, total))?.1.allclose(30 * x.pow(4)?, 1e-14, 0.0)?);
        Ok(())
    })
}
