//! Times every op on 2^24 `f32` elements, along every kind of axis. `peers/sweep.py` reads the
//! output, does the same in PyTorch, and compares the times and the checksums.

use std::sync::Mutex;
use std::time::Instant;

use latens::{DType, Device, Result, Side, Tensor, s};

const COUNT: usize = 1 << 24;
const AXES: [(&[usize], usize); 8] = [
    (&[COUNT], 0),
    (&[4096, 4096], 0),
    (&[4096, 4096], 1),
    (&[COUNT / 4, 4], 0),
    (&[COUNT / 4, 4], 1),
    (&[4, COUNT / 4], 0),
    (&[4, COUNT / 4], 1),
    (&[256, 256, 256], 1),
];

/// Two tensors of values in (0, 1), indices along the axis, a vector of such indices, and a mask.
struct Inputs {
    x: Tensor,
    y: Tensor,
    index: Tensor,
    picks: Tensor,
    mask: Tensor,
    axis: usize,
}

type Op = (&'static str, fn(&Inputs) -> Result<Tensor>);

macro_rules! methods {
    ($i:ident, $arguments:tt: $($name:ident)*) => { &[$((stringify!($name), |$i| $i.x.$name $arguments)),*] };
}

const WHOLE: &[&[Op]] = &[
    methods!(i, (): sqrt exp log tanh erf expm1 log1p log2 log10 sin cos tan asin acos atan sinh cosh asinh atanh abs floor ceil
        round trunc square reciprocal sign signbit isnan isinf isfinite logical_not relu sigmoid gelu nonzero unique),
    methods!(i, (&i.y): maximum minimum floor_div lt eq atan2 hypot copysign pow logaddexp nextafter logical_and),
    &[
        ("add", |i| Ok(&i.x + &i.y)),
        ("div", |i| Ok(&i.x / &i.y)),
        ("rem", |i| Ok(&i.x % &i.y)),
        ("cast", |i| i.x.cast(DType::F16)),
        ("clip", |i| i.x.clip(0.25, 0.75)),
        ("select", |i| i.mask.select(&i.x, &i.y)),
        ("isclose", |i| i.x.isclose(&i.y, 0.1, 0.1)),
        ("tril", |i| i.x.reshape([4096, 4096])?.tril(0)),
        ("one_hot", |i| (i.index.slice(s![..COUNT / 16])? % 16).one_hot(16, DType::I64)),
        ("masked_select", |i| i.x.masked_select(&i.mask)),
        ("searchsorted", |i| Tensor::linspace(0, 1, 1 << 20, DType::F32, i.x.device())?.searchsorted(&i.y, Side::Left)),
        ("isin", |i| i.index.isin(&i.index.slice(s![..4096])?)),
    ],
];

const ALONG: &[&[Op]] = &[
    methods!(i, (i.axis): sum prod mean max min var std norm any all count_nonzero argmax argmin cumsum cumprod softmax
        log_softmax logsumexp sort argsort),
    &[
        ("layer_norm", |i| i.x.layer_norm(i.axis, 1e-5)),
        ("vecdot", |i| i.x.vecdot(&i.y, i.axis)),
        ("top_k", |i| Ok(i.x.top_k(i.x.shape()?[i.axis].min(16) / 2, i.axis)?.0)),
        ("take", |i| i.x.take(&i.picks, i.axis)),
        ("take_along_axis", |i| i.x.take_along_axis(&i.index, i.axis)),
        ("scatter_add", |i| i.x.scatter_add(&i.index, &i.y, i.axis)),
        ("flip", |i| i.x.flip(i.axis)?.contiguous()),
        ("roll", |i| i.x.roll(1, i.axis)),
        ("diff", |i| i.x.diff(1, i.axis)),
        ("concat", |i| Tensor::concat([&i.x, &i.y], i.axis)),
        ("stack", |i| Tensor::stack([&i.x, &i.y], i.axis + 1)),
        ("repeat", |i| i.x.repeat(2, i.axis)),
        ("pad", |i| {
            i.x.pad((0..i.x.ndim()?).map(|axis| if axis == i.axis { (1, 1) } else { (0, 0) }).collect::<Vec<_>>(), 0)
        }),
        ("swap_with_last", |i| Ok(i.x.transpose(i.axis, -1)? * 1)),
    ],
];

/// Values that PyTorch can reproduce exactly: a hash of each position, below 2^24.
fn hashed(shape: &[usize], seed: i64, device: &Device) -> Result<Tensor> {
    let mix = |x: Tensor| Ok::<_, latens::Error>(((x.shift_right(15)? ^ x) * 0x2c1b_3c6d) & 0xffff_ffff_i64);
    mix(mix(mix(Tensor::arange(0..COUNT, DType::I64, device)? + (seed << 24))?)?)?.shift_right(8)?.reshape(shape)
}

fn inputs((shape, axis): (&[usize], usize), device: &Device) -> Result<Inputs> {
    let unit = |seed| Ok::<_, latens::Error>((hashed(shape, seed, device)? | 1) / COUNT);
    let index = hashed(shape, 3, device)? % shape[axis];
    let picks = index.flatten()?.slice(s![..shape[axis]])? + 0;
    let inputs = Inputs { x: unit(1)?, y: unit(2)?, mask: unit(4)?.lt(0.5)?, index, picks, axis };
    [&inputs.x, &inputs.y, &inputs.index, &inputs.picks, &inputs.mask].into_iter().try_for_each(Tensor::wait)?;
    Ok(inputs)
}

/// The median time of a call, in milliseconds.
fn time(op: Op, inputs: &Inputs) -> Result<f64> {
    const CALLS: usize = 10;
    let run = |_| {
        let (start, mut result) = (Instant::now(), op.1(inputs)?);
        for _ in 1..CALLS {
            // A result whose shape is still unknown would be pruned once its handle is gone.
            result.shape()?;
            inputs.x.device().flush();
            result = op.1(inputs)?;
        }
        result.wait().map(|()| start.elapsed().as_secs_f64() * 1e3 / CALLS as f64)
    };
    let mut times = (0..4).map(run).skip(1).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[1])
}

fn checksum(result: &Tensor) -> Result<f64> {
    result.wait()?;
    let values = result.cast(DType::F64)?.flatten()?;
    (Tensor::arange(0..values.size()?, DType::F64, result.device())? % 7 + 1).dot(&values)?.item()
}

pub fn run(shared: &Device) -> Result<()> {
    let groups = AXES
        .into_iter()
        .enumerate()
        .map(|(at, axis)| (axis, [ALONG, if at == 0 { WHOLE } else { &[] }].concat().concat()));
    let groups: Vec<_> = groups.collect();
    // Kernels compile on many threads first.
    let queue = Mutex::new(groups.iter().flat_map(|(axis, ops)| ops.chunks(9).map(move |ops| (*axis, ops))));
    let compile = || -> Result<()> {
        for (axis, ops) in std::iter::from_fn(|| queue.lock().ok()?.next()) {
            let inputs = inputs(axis, &shared.isolated()?)?;
            ops.iter().try_for_each(|op| op.1(&inputs).and_then(|result| checksum(&result)).map(drop))?;
        }
        Ok(())
    };
    let threads = std::thread::available_parallelism()?.get().min(16);
    std::thread::scope(|scope| {
        let compilers: Vec<_> = (0..threads).map(|_| scope.spawn(compile)).collect();
        compilers.into_iter().try_for_each(|compiler| compiler.join().expect("no op panics"))
    })?;
    for ((shape, axis), ops) in groups {
        let inputs = inputs((shape, axis), &shared.isolated()?)?;
        let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
        for op in ops {
            println!("{} {} {axis} {:.4} {:e}", op.0, shape.join("x"), time(op, &inputs)?, checksum(&op.1(&inputs)?)?);
        }
    }
    Ok(())
}
