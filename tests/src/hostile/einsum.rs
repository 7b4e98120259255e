//! Random equations: valid ones against a loop over every index, and junk.

use std::cell::Cell;

use latens::ndarray::{ArrayD, Dimension, IxDyn, indices};
use latens::{DType, Device, ErrorKind, Result, Tensor, einsum};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{device, for_all};

/// The labels are these letters, in NumPy's order, and then the two axes that `...` may stand for.
const LETTERS: [char; 5] = ['A', 'Z', 'a', 'i', 'j'];
const DOTTED: [usize; 2] = [5, 6];

#[derive(Clone, Debug)]
struct Term {
    letters: Vec<usize>,
    /// The place of `...`, and the number of axes that it stands for.
    dots: Option<(usize, usize)>,
    /// A label that has length 1 in this operand.
    broadcast: usize,
}

impl Term {
    fn labels(&self) -> Vec<usize> {
        let (at, count) = self.dots.map_or((0, 0), |(at, count)| (at.min(self.letters.len()), count));
        [&self.letters[..at], &DOTTED[2 - count..], &self.letters[at..]].concat()
    }

    fn text(&self, space: &str) -> String {
        let mut pieces = Vec::from_iter(self.letters.iter().map(|&letter| LETTERS[letter].to_string()));
        if let Some((at, _)) = self.dots {
            pieces.insert(at.min(self.letters.len()), "...".into());
        }
        pieces.join(space)
    }
}

fn term() -> impl Strategy<Value = Term> {
    (vec(0..LETTERS.len(), 0..4), proptest::option::weighted(0.3, (0..4_usize, 0..=2_usize)), 0..20_usize)
        .prop_map(|(letters, dots, broadcast)| Term { letters, dots, broadcast })
}

fn by_loops(operands: &[(ArrayD<i64>, Vec<usize>)], output: &[usize]) -> ArrayD<i64> {
    let len = |label: usize| {
        let axes = operands.iter().flat_map(|(array, labels)| array.shape().iter().zip(labels));
        axes.filter(|axis| *axis.1 == label).map(|axis| *axis.0).find(|&len| len != 1).unwrap_or(1)
    };
    let mut result = ArrayD::zeros(Vec::from_iter(output.iter().map(|&label| len(label))));
    for index in indices(Vec::from_iter((0..LETTERS.len() + DOTTED.len()).map(len))) {
        let place = |shape: &[usize], labels: &[usize]| {
            IxDyn(&Vec::from_iter(labels.iter().zip(shape).map(|(&label, len)| index.slice()[label] % len)))
        };
        let at = place(result.shape(), output);
        result[at] += operands.iter().map(|(array, labels)| array[place(array.shape(), labels)]).product::<i64>();
    }
    result
}

#[test]
fn valid_equations_agree_with_loops() {
    let device = device();
    let lens = vec(select(vec![0, 1, 2, 2, 2, 2, 2, 3, 3, 3]), LETTERS.len() + DOTTED.len());
    let output = proptest::option::of((vec(0..LETTERS.len(), 0..4), 0..4_usize));
    let cases = (vec(term(), 1..=4), output, lens, select(vec!["", " "]), select(vec![DType::I64, DType::F64]));
    for_all(if device.is_cuda() { 15 } else { 500 }, cases, |(terms, output, lens, space, dtype)| {
        let count = |letter: &usize| terms.iter().flat_map(|term| &term.letters).filter(|own| *own == letter).count();
        let dotted = terms.iter().filter_map(|term| term.dots).map(|dots| dots.1).max();
        let mut equation = Vec::from_iter(terms.iter().map(|term| term.text(space))).join(&format!(",{space}"));
        let once = (0..LETTERS.len()).filter(|letter| count(letter) == 1).collect();
        let mut result = Term { letters: once, dots: dotted.map(|count| (0, count)), broadcast: 0 };
        if let Some((wanted, at)) = output {
            let is_new = |at: &usize| count(&wanted[*at]) > 0 && !wanted[..*at].contains(&wanted[*at]);
            result.letters = (0..wanted.len()).filter(is_new).map(|at| wanted[at]).collect();
            result.dots = dotted.map(|count| (at, count));
            equation += &format!("{space}->{space}{}", result.text(space));
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let operands = Vec::from_iter(terms.iter().map(|term| {
            let len = |label| if label == term.broadcast { 1 } else { lens[label] };
            let shape = Vec::from_iter(term.labels().into_iter().map(len));
            (ArrayD::from_shape_simple_fn(shape, || rng.i64(-9..=9)), term.labels())
        }));
        let tensors = operands.iter().map(|(array, _)| Tensor::new(array, &device)?.cast(dtype));
        let got = einsum(&equation, tensors.collect::<Result<Vec<_>>>()?)?.cast(DType::I64)?.to_ndarray::<i64>()?;
        prop_assert_eq!(got, by_loops(&operands, &result.labels()), "{}", equation);
        Ok(())
    });
}

#[test]
fn junk_is_refused_or_computed() -> Result<()> {
    let (device, accepted) = (Device::cpu()?.isolated()?, Cell::new(0));
    let known = select(vec!["i", "j", "ij", "Z", ",", "->", "...", ".", "-", ">", " ", "\t", "\0", "é", "…", "1"]);
    let pieces = vec(prop_oneof![20 => known.prop_map(String::from), 1 => any::<char>().prop_map(String::from)], 0..6);
    for_all(4000, (pieces, vec(0..3_usize, 0..3)), |(pieces, ranks)| {
        let operands = ranks.iter().map(|&rank| Tensor::ones(&[2, 2][..rank], DType::F32, &device));
        let equation = pieces.concat();
        match einsum(&equation, operands.collect::<Result<Vec<_>>>()?) {
            Ok(result) => {
                let is_allowed = |c: char| c.is_ascii_alphabetic() || c.is_whitespace() || ",->.".contains(c);
                prop_assert!(equation.chars().all(is_allowed) && result.min(..)?.item::<u8>()?.is_power_of_two());
                accepted.set(accepted.get() + 1);
            }
            Err(error) => prop_assert!(matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Shape)),
        }
        Ok(())
    });
    assert!(accepted.get() > 50, "only {} equations were well formed", accepted.get());
    Ok(())
}
