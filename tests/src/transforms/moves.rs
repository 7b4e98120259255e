//! Rolls, joins and temporaries under transforms, which have short paths of their own.

use latens::{DType, Result, Tensor, grad, jacobian, jvp, vjp, vmap};

use crate::support::*;

#[test]
fn a_roll_has_a_permutation_for_its_jacobian() -> Result<()> {
    everywhere(|device| {
        for len in [3, 40, 70] {
            let x = noise(&[len], DType::F64, 0, device)?;
            let roll = |x: &Tensor| x.roll(2, 0);
            let is_one = |at: usize| at / len == (at % len + 2) % len;
            let expected = Vec::from_iter((0..len * len).map(|at| f64::from(is_one(at))));
            let units = Tensor::eye(len, DType::F64, device)?;
            let by_rows = vmap(&units, |unit| vjp(&x, roll)?.1.apply(unit))?;
            let by_columns = vmap(&units, |unit| Ok(jvp(&x, unit, roll)?.1))?.transpose(0, 1)?;
            for got in [by_rows, by_columns, jacobian(&x, roll)?] {
                assert_eq!(doubles(&got)?, expected, "{len}");
            }
        }
        Ok(())
    })
}

#[test]
fn a_join_takes_marked_and_plain_parts_of_any_dtype() -> Result<()> {
    everywhere(|device| {
        let (x, plain) = (Tensor::new([1.0_f32, 2.0], device)?, Tensor::new([7.0], device)?);
        let join = |x: &Tensor| Tensor::concat([x, &plain, &x.square()?, x], 0);
        let weights = Tensor::arange(1..8, DType::F64, device)?;
        let slope = grad(&x, |x| (join(x)? * &weights).sum(..))?;
        assert_eq!(slope.to_vec::<f32>()?, [1.0 + 2.0 * 4.0 + 6.0, 2.0 + 4.0 * 5.0 + 7.0]);
        let tangent = jvp(&x, &Tensor::new([1.0_f32, -1.0], device)?, join)?.1;
        assert_eq!(tangent.to_vec::<f64>()?, [1.0, -1.0, 0.0, 2.0, -4.0, 1.0, -1.0]);
        let each = vmap(&Tensor::new([[1.0_f32], [3.0]], device)?, join)?;
        assert_eq!(each.to_vec::<f64>()?, [1.0, 7.0, 1.0, 1.0, 3.0, 7.0, 9.0, 3.0]);
        Ok(())
    })
}

#[test]
fn a_temporary_under_vmap_broadcasts_as_an_example_and_changes_no_other_tensor() -> Result<()> {
    everywhere(|device| {
        let (a, b) = (Tensor::new([1, 2], device)?, Tensor::new([10, 20], device)?);
        let [shared, nested, inner_first] = [
            vmap(&a, |a| Ok(a * 1 + &b))?,
            vmap(&a, |a| vmap(&b, |b| Ok(a * 1 + b)))?,
            vmap(&a, |a| vmap(&b, |b| Ok(b * 1 + a)))?,
        ];
        for table in [shared, nested, inner_first] {
            assert_eq!(table.to_string(), "[[11 21]\n [12 22]]");
        }
        let (kept, changed) = vmap(&a, |a| {
            let kept = a * 3;
            Ok((kept.clone(), kept + 1 + (a.clone() + 1)))
        })?;
        assert_eq!([kept.to_vec::<i32>()?, changed.to_vec()?, a.to_vec()?], [[3, 6], [6, 10], [1, 2]]);
        Ok(())
    })
}

#[test]
fn a_temporary_on_a_tape_changes_nothing_that_a_rule_or_a_caller_keeps() -> Result<()> {
    everywhere(|device| {
        let (x, wide) = (Tensor::new([1.0, 4.0], device)?, Tensor::new([[1.0], [2.0]], device)?);
        let slope = |function: &dyn Fn(&Tensor) -> Result<Tensor>| doubles(&grad(&x, |x| function(x)?.sum(..))?);
        assert_eq!(slope(&|x| Ok(7.0 - (x * 3.0 + x) / 2.0 - x))?, [-3.0, -3.0]);
        // The rule of a root keeps its result, and that of a quotient its divisor.
        assert_eq!(slope(&|x| Ok(x.sqrt()? * 4.0 + 1.0))?, [2.0, 1.0]);
        assert_eq!(slope(&|x| Ok(16.0 / (x * 1.0)))?, [-16.0, -1.0]);
        assert_eq!(slope(&|x| Ok(x * 3.0 + &wide))?, [6.0, 6.0]);
        assert_eq!(slope(&|x| Ok(&wide * x + x.sum(..)?))?, [7.0, 7.0]);
        let with_a_copy = |x: &Tensor| {
            let kept = x * 3.0;
            Ok((kept.clone() * 2.0) * kept)
        };
        assert_eq!(slope(&with_a_copy)?, [36.0, 144.0]);
        // The temporary is on the outer tape alone, on the inner one alone, and on both.
        let nested = |a: &Tensor| grad(a, |b| ((a * 2.0 + b) * (b * 3.0 + a) + (a * b * 5.0 - a)).sum(..));
        assert_eq!((doubles(&nested(&x)?)?, slope(&nested)?), (vec![18.0, 72.0], vec![18.0, 18.0]));
        let each = vmap(&x, |a| grad(a, |b| (b * 2.0 + a - 1.0).square()))?;
        assert_eq!(doubles(&each)?, [8.0, 44.0]);
        let (value, tangent) = jvp(&x, &x, |a| grad(a, |b| (b * 2.0 + a - 1.0).square()?.sum(..)))?;
        assert_eq!([doubles(&value)?, doubles(&tangent)?], [[8.0, 44.0], [12.0, 48.0]]);
        Ok(())
    })
}
