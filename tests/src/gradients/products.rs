//! Higher derivatives of products, at zeros and at tiny elements.

use latens::{DType, Result, Tensor, grad, hessian, jacobian, jvp};

use crate::support::*;

type Function = fn(&Tensor) -> Result<Tensor>;

/// The derivative of the product of `x`, once for each of the elements at `places`.
fn derivative(x: &[f64], places: &[usize]) -> f64 {
    let is_distinct = |(at, place): (usize, &usize)| *place < x.len() && !places[..at].contains(place);
    let others = (0..x.len()).rev().filter(|at| !places.contains(at)).map(|at| x[at]);
    if places.iter().enumerate().all(is_distinct) { others.product() } else { 0.0 }
}

#[test]
fn a_product_has_its_derivatives_of_each_order_at_zeros_and_tiny_elements() -> Result<()> {
    let points = [[0.0, 0.0, 3.0, 2.0, 0.5], [0.0, 7.0, 0.0, 0.0, 3.0], [2.0, 5e-17, 3.0, 7e-250, -5.0]];
    // Each function adds up the products of the first elements, from this many on.
    let functions: [(Function, usize); 2] = [(|x| x.cumprod(0)?.sum(..), 1), (|x| x.prod(..), 5)];
    for (point, (function, shortest)) in points.iter().flat_map(|point| functions.map(|function| (point, function))) {
        let x = Tensor::new(*point, &device())?;
        let expected = |places: &[usize]| (shortest..=5).map(|len| derivative(&point[..len], places)).sum::<f64>();
        let check = |got: f64, places: &[usize]| {
            let expected = expected(places);
            assert!((got - expected).abs() <= 1e-14 * expected.abs(), "{point:?} by {places:?}: {got}, not {expected}");
        };
        for (at, got) in doubles(&hessian(&x, function)?)?.into_iter().enumerate() {
            check(got, &[at / 5, at % 5]);
        }
        for (at, got) in doubles(&jacobian(&x, |x| hessian(x, function))?)?.into_iter().enumerate() {
            check(got, &[at / 25, at / 5 % 5, at % 5]);
        }
        let units = Tensor::eye(5, DType::F64, x.device())?.unstack(0)?;
        for [first, second] in [[0, 1], [1, 0], [1, 1], [2, 0], [3, 1]] {
            let (slope, curvature) = jvp(&x, &units[second], |x| Ok(jvp(x, &units[first], function)?.1))?;
            check(slope.item()?, &[first]);
            check(curvature.item()?, &[first, second]);
        }
    }
    Ok(())
}

#[test]
fn a_products_curvature_is_right_over_any_axes_though_its_first_factors_overflow() -> Result<()> {
    let halves = Tensor::new([4.0, 0.25], &device())?.reshape([2, 1, 1])?;
    let x = halves.broadcast_to([2, 3, 1000])?.contiguous()?;
    let slope = |x: &Tensor| grad(x, |x| x.prod([2, 0])?.sum(..));
    // Along x itself, each product of 1,999 others grows by 1,999 times itself.
    assert!(jvp(&x, &x, slope)?.1.allclose(1999.0 / &x, 1e-12, 0.0)?);
    Ok(())
}

#[test]
fn derivatives_that_are_in_range_are_right_where_the_product_is_not() -> Result<()> {
    let functions: [Function; 2] = [|x| x.prod(..), |x| x.cast(DType::ComplexF64)?.prod(..)?.real()];
    for point in [[1e-200, 3e-200, 2.0, 5.0], [1e200, 3e200, 2.0, 0.0]] {
        let x = Tensor::new(point, &device())?;
        for function in functions {
            let orders = [grad(&x, function)?, hessian(&x, function)?, jacobian(&x, |x| hessian(x, function))?];
            for (order, all) in (1..).zip(orders) {
                for (at, got) in doubles(&all)?.into_iter().enumerate() {
                    let places = Vec::from_iter((0..order).map(|digit| at >> (2 * digit) & 3));
                    let expected = derivative(&point, &places);
                    let is_right = got == expected || (got - expected).abs() < 1e-14 * expected.abs();
                    assert!(is_right || expected.is_infinite(), "{point:?} by {places:?}: {got}, not {expected}");
                }
            }
        }
    }
    Ok(())
}
