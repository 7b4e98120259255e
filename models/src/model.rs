//! GPT-2, as plain array code. The weights have the names and shapes of the published ones.

use std::collections::BTreeMap;

use latens::nn::{AttentionOptions, attention};
use latens::random::{Distribution::Normal, Rng};
use latens::{DType, Device, Result, Tensor, s};

pub type Weights = BTreeMap<String, Tensor>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub symbols: usize,
    pub context: usize,
}

impl Config {
    /// The name and the shape of every weight. Those of linear layers are [in, out].
    pub fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let Config { width, .. } = *self;
        let mut shapes =
            vec![("wte.weight".into(), vec![self.symbols, width]), ("wpe.weight".into(), vec![self.context, width])];
        let mut add = |name: String, weight: &[usize]| {
            shapes.extend([
                (format!("{name}.weight"), weight.into()),
                (format!("{name}.bias"), weight[weight.len() - 1..].into()),
            ]);
        };
        add("ln_f".into(), &[width]);
        for layer in 0..self.layers {
            add(format!("h.{layer}.ln_1"), &[width]);
            add(format!("h.{layer}.attn.c_attn"), &[width, 3 * width]);
            add(format!("h.{layer}.attn.c_proj"), &[width, width]);
            add(format!("h.{layer}.ln_2"), &[width]);
            add(format!("h.{layer}.mlp.c_fc"), &[width, 4 * width]);
            add(format!("h.{layer}.mlp.c_proj"), &[4 * width, width]);
        }
        shapes
    }

    /// `F32` weights to start training from.
    pub fn random_weights(&self, rng: &mut Rng, device: &Device) -> Result<Weights> {
        let draw = |(name, shape): (String, Vec<usize>)| {
            let weight = match shape.len() {
                1 => Tensor::full(shape, u8::from(name.ends_with("weight")), DType::F32, device)?,
                _ => rng.sample(Normal { mean: 0.0, std: 0.02 }, shape, DType::F32, device)?,
            };
            Ok((name, weight))
        };
        self.shapes().into_iter().map(draw).collect()
    }
}

/// What differs between training and generating.
pub trait Pass {
    /// The keys and values to attend to, given those of the new tokens. All are [batch, heads, tokens, size].
    fn recall(&mut self, _layer: usize, keys: Tensor, values: Tensor) -> Result<[Tensor; 2]> {
        Ok([keys, values])
    }

    /// Sees what each layer adds to the residual stream.
    fn dropout(&mut self, x: Tensor) -> Result<Tensor> {
        Ok(x)
    }
}

pub struct Model<'a> {
    pub config: Config,
    pub weights: &'a Weights,
    /// That of the products. The rest is `F32`.
    pub dtype: DType,
}

impl Model<'_> {
    /// The final states for `ids` of [batch, tokens], the first of which is at position `start`.
    pub fn states(&self, ids: &Tensor, start: usize, pass: &mut impl Pass) -> Result<Tensor> {
        let [_, tokens] = ids.dims()?;
        let places = self.weights["wpe.weight"].slice(s![start..start + tokens])?;
        let mut x = self.weights["wte.weight"].take(ids, 0)?.cast(DType::F32)? + places;
        for layer in 0..self.config.layers {
            let name = |part: &str| format!("h.{layer}.{part}");
            let qkv = self.linear(&self.norm(&x, &name("ln_1"))?, &name("attn.c_attn"))?;
            let mixed = self.attend(qkv, layer, pass)?;
            x += pass.dropout(self.linear(&mixed, &name("attn.c_proj"))?)?;
            let hidden = gelu(&self.linear(&self.norm(&x, &name("ln_2"))?, &name("mlp.c_fc"))?.cast(DType::F32)?)?;
            x += pass.dropout(self.linear(&hidden, &name("mlp.c_proj"))?)?;
        }
        self.norm(&x, "ln_f")
    }

    /// The head is the embedding again.
    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        states
            .cast(self.dtype)?
            .matmul(&self.weights["wte.weight"].cast(self.dtype)?.transpose(0, 1)?)?
            .cast(DType::F32)
    }

    fn attend(&self, qkv: Tensor, layer: usize, pass: &mut impl Pass) -> Result<Tensor> {
        let ([batch, tokens, _], Config { heads, width, .. }) = (qkv.dims()?, self.config);
        let [q, k, v] = qkv.split(2)?.map(|x| x.reshape([batch, tokens, heads, width / heads])?.transpose(1, 2));
        let [keys, values] = pass.recall(layer, k?, v?)?;
        let mixed = attention(&q?, &keys, &values, &AttentionOptions::default().causal(true))?;
        mixed.transpose(1, 2)?.reshape([batch, tokens, width])
    }

    fn linear(&self, x: &Tensor, name: &str) -> Result<Tensor> {
        let [weight, bias] = self.pair(name);
        Ok(x.cast(self.dtype)?.matmul(&weight.cast(self.dtype)?)? + bias.cast(self.dtype)?)
    }

    fn norm(&self, x: &Tensor, name: &str) -> Result<Tensor> {
        let [weight, bias] = self.pair(name);
        Ok(x.layer_norm(-1, 1e-5)? * weight + bias)
    }

    fn pair(&self, name: &str) -> [&Tensor; 2] {
        [".weight", ".bias"].map(|part| &self.weights[&[name, part].concat()])
    }
}

/// The approximation that GPT-2 was trained with.
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    Ok(0.5 * x * (1.0 + (0.797_884_560_802_865_4 * (x + 0.044_715 * x * x * x)).tanh()?))
}
