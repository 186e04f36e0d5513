//! The serial reference for reductions. It works on raw bits, and shares no code with the library's kernels.

use anyccl::{DType, ReduceOp, bf16, f16};

/// Hashes a seed and an index to pseudo-random bits.
pub fn mix(seed: u64, index: u64) -> u64 {
    let mut x = seed.wrapping_mul(0x2545_f491_4f6c_dd1d).wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// The magnitude that the low seven bits of an 8-bit float stand for, as if none were an infinity or a NaN.
fn float8_magnitude(dtype: DType, bits: u64) -> f64 {
    let (steps, bias) = if dtype == DType::F8E4M3 { (8, 7) } else { (4, 15) };
    let (exponent, fraction) = ((bits / steps) as i32, (bits % steps) as f64 / steps as f64);
    (f64::from(exponent > 0) + fraction) * 2f64.powi(exponent.max(1) - bias)
}

/// Searches for the nearest 8-bit float, in a tie the even one. The last that it tries is 448, or the infinity.
fn float8_bits(dtype: DType, value: f64) -> u64 {
    let (mut low, mut high) = (0, if dtype == DType::F8E4M3 { 0x7e } else { 0x7c });
    while low < high {
        let bits = (low + high) / 2;
        let middle = (float8_magnitude(dtype, bits) + float8_magnitude(dtype, bits + 1)) / 2.0;
        let is_above = value.abs() > middle || value.abs() == middle && bits % 2 == 1;
        (low, high) = if is_above { (bits + 1, high) } else { (low, bits) };
    }
    low | u64::from(value.is_sign_negative()) << 7
}

fn float_bits(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F8E4M3 | DType::F8E5M2 => float8_bits(dtype, (value as f32).into()),
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn float_value(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F8E4M3 | DType::F8E5M2 => {
            float8_magnitude(dtype, bits & 0x7f) * if bits & 0x80 == 0 { 1.0 } else { -1.0 }
        }
        DType::F16 => f16::from_bits(bits as u16).to_f64(),
        DType::BF16 => bf16::from_bits(bits as u16).to_f64(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// Wraps `value` into the range of the integer type `dtype`.
fn wrapped(dtype: DType, value: i128) -> i128 {
    let unused = 128 - 8 * dtype.size() as u32;
    if matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64) {
        value << unused >> unused
    } else {
        ((value as u128) << unused >> unused) as i128
    }
}

/// Makes the bits of an element from `random`. An integer may be any. With `rounds`, a float is one that rounds when
/// combined. Otherwise it is one that never does, for a backend that is free to reorder.
pub fn sample(dtype: DType, random: u64, rounds: bool) -> u64 {
    match dtype.is_float() {
        true if rounds => float_bits(dtype, ((random >> 11) as f64 / (1u64 << 53) as f64 - 0.5) * 5.0),
        true => float_bits(dtype, [-2.0, -1.0, 0.5, 1.0, 2.0][(random % 5) as usize]),
        false => random,
    }
}

/// Folds the ranks' values in order. All floats but f64 are combined in f32, and rounded once.
pub fn reduce(dtype: DType, op: ReduceOp, values: impl ExactSizeIterator<Item = u64>) -> u64 {
    let divisor = if op == ReduceOp::Avg { values.len() } else { 1 };
    if dtype.is_float() {
        let rounded = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
        let combine = |a: f64, b: f64| match op {
            ReduceOp::Prod => rounded(a * b),
            ReduceOp::Min => a.min(b),
            ReduceOp::Max => a.max(b),
            _ => rounded(a + b),
        };
        let total = values.map(|bits| float_value(dtype, bits)).reduce(combine).unwrap();
        return float_bits(dtype, total / divisor as f64);
    }
    let combine = |a: i128, b: i128| match op {
        ReduceOp::Prod => wrapped(dtype, a.wrapping_mul(b)),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        ReduceOp::Avg => a + b,
        _ => wrapped(dtype, a + b),
    };
    let total = values.map(|bits| wrapped(dtype, bits.into())).reduce(combine).unwrap();
    (if op == ReduceOp::Avg { total / divisor as i128 } else { total }) as u64
}
