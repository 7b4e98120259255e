//! Every op against NumPy. `tests/scripts/conformance.py` writes the cases.

mod array;
mod calls;
mod errors;

use std::sync::LazyLock;

use latens::{AsyncLevel, Device, Result, Tensor};
use serde_json::Value;

use crate::support::{LEVELS, at_level};
use array::{Array, Tolerance};
use calls::{Call, Outcome};

const SHARDS: usize = 16;

/// The input arrays, as strings, and then the cases.
static LINES: LazyLock<Vec<Value>> = LazyLock::new(|| {
    include_str!("../../data/conformance.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
});

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn count(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

fn lengths(value: &Value) -> Vec<usize> {
    list(value).iter().map(count).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// An operand is the line of an array, a layout, and perhaps a shape to broadcast to.
fn upload(operand: &Value, device: &Device) -> Result<Tensor> {
    let tensor = Array::parse(text(&LINES[count(&operand[0])])).upload(text(&operand[1]), device)?;
    if operand[2].is_null() { Ok(tensor) } else { tensor.broadcast_to(lengths(&operand[2])) }
}

/// The same tensor, with a shape that only the device knows.
fn hide_shape(x: &Tensor) -> Result<Tensor> {
    let longer: Vec<_> = x.shape()?.iter().map(|&len| len as i64 + 1).collect();
    x.reshape(Tensor::new(longer, x.device())? - 1)
}

/// How the case's results differ from NumPy's, if they do.
fn difference(case: &Value, device: &Device, is_hidden: bool) -> Result<Option<String>> {
    let mut inputs = list(&case["in"]).iter().map(|operand| upload(operand, device)).collect::<Result<Vec<_>>>()?;
    if let Some(first) = inputs.first_mut().filter(|_| is_hidden) {
        *first = hide_shape(first)?;
    }
    let expected = list(&case["out"]);
    let results = match (Call { op: text(&case["op"]), inputs: &inputs, args: list(&case["args"]), device }).run()? {
        Outcome::Text(got) => return Ok((got != expected[0]).then(|| format!("got {got:?}, not {}", expected[0]))),
        Outcome::Tensors(results) => results,
    };
    if results.len() != expected.len() {
        return Ok(Some(format!("got {} results, not {}", results.len(), expected.len())));
    }
    let tolerance = case["ulps"].as_f64().map(|ulps| Tolerance { ulps, scale: case["scale"].as_f64().unwrap_or(0.0) });
    for (result, expected) in results.iter().zip(expected) {
        if let Some(difference) = Array::read(result)?.difference(&Array::parse(text(expected)), tolerance) {
            return Ok(Some(difference));
        }
    }
    Ok(None)
}

fn run_shard(shard: usize) {
    let devices = LEVELS.map(at_level);
    devices.iter().for_each(|device| device.set_host_compute(false));
    let runs = [(&devices[0], false), (&devices[1], false), (&devices[2], false), (&devices[2], true)];
    let cases = LINES.iter().enumerate().filter(|(_, line)| line.is_object()).skip(shard).step_by(SHARDS);
    let failure = |(at, case): (usize, &Value)| {
        runs.iter().find_map(|&(device, is_hidden)| {
            let problem = difference(case, device, is_hidden).unwrap_or_else(|error| Some(error.to_string()))?;
            let heading = |operand: &Value| text(&LINES[count(&operand[0])]).split(':').next().unwrap();
            let inputs: Vec<_> = list(&case["in"]).iter().map(|x| format!("{} {}", heading(x), text(&x[1]))).collect();
            let (op, args, level) = (text(&case["op"]), &case["args"], device.async_level());
            let hidden = if is_hidden { " with an unknown shape" } else { "" };
            Some(format!("conformance.jsonl:{}: {op} of {inputs:?}, {args} at {level:?}{hidden}: {problem}", at + 1))
        })
    };
    let failures: Vec<_> = cases.filter_map(failure).collect();
    assert!(failures.is_empty(), "{} cases differ from NumPy:\n{}", failures.len(), failures.join("\n"));
}

macro_rules! shards {
    ($($name:ident)*) => {
        mod ops_agree_with_numpy {
            const NAMES: [&str; super::SHARDS] = [$(stringify!($name)),*];
            $(
                #[test]
                fn $name() {
                    super::run_shard(NAMES.iter().position(|name| *name == stringify!($name)).unwrap());
                }
            )*
        }
    };
}

shards! {
    shard_00 shard_01 shard_02 shard_03 shard_04 shard_05 shard_06 shard_07
    shard_08 shard_09 shard_10 shard_11 shard_12 shard_13 shard_14 shard_15
}

#[test]
fn a_hidden_shape_is_unknown_until_the_device_has_run() -> Result<()> {
    let device = at_level(AsyncLevel::Deferred);
    device.set_host_compute(false);
    for shape in [&[][..], &[2, 3]] {
        let pause = latens::testing::pause(&device);
        let hidden = hide_shape(&Tensor::zeros(shape, latens::DType::F32, &device)?)?;
        assert_eq!(hidden.known_shape(), None);
        drop(pause);
        assert_eq!(hidden.shape()?, shape);
    }
    Ok(())
}
