//! A small transformer, split as Megatron-LM does it: each rank has some of the attention heads and some of the hidden
//! units, and each half of a block ends in one sum over the ranks.

use anyhow::{Result, ensure};
use candle_core::{D, Device, Tensor};
use candle_nn::ops::{rms_norm_slow, softmax_last_dim};

pub const WIDTH: usize = 96;
const HEADS: usize = 12;
const HEAD_WIDTH: usize = WIDTH / HEADS;
const HIDDEN: usize = 4 * WIDTH;
const BLOCKS: u64 = 3;

/// Returns a pseudo-random matrix that depends only on the arguments, and so is the same in every process.
pub fn seeded(seed: u64, rows: usize, columns: usize, device: &Device) -> Result<Tensor> {
    let value = |index: u64| {
        let mixed = (index + (seed << 32) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let unit = ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 24) as f32;
        (2.0 * unit - 1.0) * (3.0 / rows as f32).sqrt()
    };
    Ok(Tensor::from_vec((0..(rows * columns) as u64).map(value).collect(), (rows, columns), device)?)
}

struct Block {
    /// The projections into a half of the block, these and `up`, are split by columns among the ranks.
    query_key_value: [Tensor; 3],
    up: Tensor,
    /// The projections out of a half of the block, this and `down`, are split by the matching rows.
    attention_out: Tensor,
    down: Tensor,
}

pub struct Shard {
    blocks: Vec<Block>,
}

impl Shard {
    pub fn new(rank: usize, ranks: usize, device: &Device) -> Result<Self> {
        ensure!(HEADS.is_multiple_of(ranks), "there are {ranks} ranks; expected a divisor of the {HEADS} heads");
        let share = |whole: Tensor, dimension: usize| -> Result<Tensor> {
            let length = whole.dim(dimension)? / ranks;
            Ok(whole.narrow(dimension, rank * length, length)?.contiguous()?)
        };
        let block = |index: u64| {
            let columns = |part: u64, count| share(seeded(10 * index + part, WIDTH, count, device)?, 1);
            let rows = |part: u64, count| share(seeded(10 * index + part, count, WIDTH, device)?, 0);
            Ok(Block {
                query_key_value: [columns(0, WIDTH)?, columns(1, WIDTH)?, columns(2, WIDTH)?],
                up: columns(3, HIDDEN)?,
                attention_out: rows(4, WIDTH)?,
                down: rows(5, HIDDEN)?,
            })
        };
        Ok(Self { blocks: (1..=BLOCKS).map(block).collect::<Result<_>>()? })
    }

    /// `tokens` has a row for each token. `sum` adds a tensor up over the ranks.
    pub fn forward(&self, tokens: &Tensor, mut sum: impl FnMut(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let (mut state, count) = (tokens.clone(), tokens.dim(0)?);
        let gain = Tensor::ones(WIDTH, tokens.dtype(), tokens.device())?;
        for block in &self.blocks {
            let normed = rms_norm_slow(&state, &gain, 1e-5)?;
            let by_head = |weights: &Tensor| {
                normed.matmul(weights)?.reshape((count, (), HEAD_WIDTH))?.transpose(0, 1)?.contiguous()
            };
            let [query, key, value] = block.query_key_value.each_ref().map(by_head);
            let scores = (query?.matmul(&key?.transpose(D::Minus2, D::Minus1)?)? / (HEAD_WIDTH as f64).sqrt())?;
            let attended = softmax_last_dim(&scores)?.matmul(&value?)?.transpose(0, 1)?.reshape((count, ()))?;
            state = (state + sum(attended.matmul(&block.attention_out)?)?)?;

            let hidden = rms_norm_slow(&state, &gain, 1e-5)?.matmul(&block.up)?.gelu()?;
            state = (state + sum(hidden.matmul(&block.down)?)?)?;
        }
        Ok(state)
    }
}
