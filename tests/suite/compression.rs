//! What compressed calls promise: the bound on their error, the same bits on all ranks, and where they apply.

use anyccl::Operation::{AllGather, AllReduce, Reduce, ReduceScatter};
use anyccl::{
    BufMut, Call, Communicator, Compression, DType, Element, ErrorKind, F8E5M2, Io, Layout, LogicalType, Operation,
    ReduceOp, bf16, f16,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};
use rstest::rstest;

use crate::support::reference::mix;
use crate::support::{allocations, assert_error, connect_all, each_on_a_thread, on_threads};

const OPERATIONS: [Operation; 4] = [AllReduce, Reduce, ReduceScatter, AllGather];

trait Float: Element + bytemuck::Pod {
    const MAX: f64;
    /// The smallest subnormal.
    const TINIEST: f64;
    /// The largest relative error of rounding to this type.
    const ROUNDING: f64;
    fn of(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! floats {
    ($($type:ty: $max:expr, $tiniest:expr, $bits:literal, $of:expr;)+) => {$(
        impl Float for $type {
            const MAX: f64 = $max;
            const TINIEST: f64 = $tiniest;
            const ROUNDING: f64 = 1.0 / (1u64 << $bits) as f64;
            fn of(value: f64) -> Self {
                $of(value)
            }
            fn value(self) -> f64 {
                self.into()
            }
        }
    )+};
}

floats! {
    f16: 65504.0, f16::MIN_POSITIVE_SUBNORMAL.to_f64_const(), 11, f16::from_f64;
    bf16: bf16::MAX.to_f64_const(), bf16::MIN_POSITIVE_SUBNORMAL.to_f64_const(), 8, bf16::from_f64;
    f32: f32::MAX as f64, f32::from_bits(1) as f64, 24, |value| value as f32;
    f64: f64::MAX, f64::from_bits(1), 53, |value| value;
}

fn uniform(seed: u64, index: usize) -> f64 {
    ((mix(seed, index as u64) >> 11) + 1) as f64 / (1u64 << 53) as f64
}

pub fn normal(seed: u64, index: usize) -> f64 {
    (-2.0 * uniform(seed, 2 * index).ln()).sqrt() * (std::f64::consts::TAU * uniform(seed, 2 * index + 1)).cos()
}

pub fn normal_floats(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|index| normal(rank as u64, index) as f32).collect()
}

/// Every 700 elements the data changes to another kind. All ranks change together, so that no kind hides another.
fn awkward<T: Float>(seed: u64, rank: usize, index: usize, largest: f64) -> T {
    let (own, stretch) = (mix(seed, rank as u64), mix(seed, index as u64 / 700));
    let (value, is_rare) = (normal(own, index), mix(!own, index as u64).is_multiple_of(150));
    T::of(match stretch % 8 {
        0 => 0.0,
        1 if is_rare => value * 300.0,
        2 => value * T::TINIEST * 100.0,
        3 => (value * largest / 2.0).clamp(-largest, largest),
        4 => largest,
        5 if is_rare => [f64::NAN, f64::INFINITY, f64::NEG_INFINITY][rank % 3],
        6 => {
            value.clamp(-1.0, 1.0)
                * (T::TINIEST.log2() + (largest.log2() - T::TINIEST.log2()) * uniform(stretch, 0)).exp2()
        }
        _ => value,
    })
}

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub operation: Operation,
    pub op: ReduceOp,
    pub dtype: DType,
    pub compression: Compression,
    /// The elements in a rank's block. An operation that has no blocks gets one more than all blocks together.
    pub block: usize,
    pub in_place: bool,
    pub seed: u64,
}

impl Trial {
    /// Makes the call, checks its result against the bound in the docs, and returns the result's bytes.
    pub fn check(self, comm: &mut dyn Communicator) -> Vec<u8> {
        match self.dtype {
            DType::F16 => self.check_as::<f16>(comm),
            DType::BF16 => self.check_as::<bf16>(comm),
            DType::F32 => self.check_as::<f32>(comm),
            _ => self.check_as::<f64>(comm),
        }
    }

    fn check_as<T: Float>(self, comm: &mut dyn Communicator) -> Vec<u8> {
        let Self { operation, op, block, seed, .. } = self;
        let (rank, ranks, root) = (comm.rank(), comm.size(), seed as usize % comm.size());
        let whole = block * ranks + usize::from(matches!(operation, AllReduce | Reduce));
        let (own, len) = (rank * block..(rank + 1) * block, if operation == AllGather { block } else { whole });
        // A sum is kept finite. An average and a copy have to stay finite by themselves.
        let is_sum = operation != AllGather && op == ReduceOp::Sum;
        let largest = if is_sum { T::MAX / (2 * ranks) as f64 } else { T::MAX };
        let inputs: Vec<Vec<T>> =
            (0..ranks).map(|rank| (0..len).map(|index| awkward(seed, rank, index, largest)).collect()).collect();

        let (in_place, mut output) = (self.in_place != (rank == 1), vec![T::of(7.0); whole]);
        let place = if operation == ReduceScatter { own.clone() } else { 0..whole };
        if in_place {
            output[if operation == AllGather { own } else { 0..whole }].copy_from_slice(&inputs[rank]);
        }
        let io = if in_place { Io::in_place(&mut output) } else { Io::new(&inputs[rank], &mut output[place.clone()]) };
        let call = match operation {
            AllReduce => Call::all_reduce(io, op),
            Reduce => Call::reduce(io, op, root),
            ReduceScatter => Call::reduce_scatter(io, op),
            _ => Call::all_gather(io),
        };
        comm.run(call.compress(self.compression)).unwrap();

        match operation {
            Reduce if rank != root => return Vec::new(),
            AllGather => (0..ranks)
                .for_each(|peer| self.assert_near(&output[peer * block..][..block], &inputs[peer..=peer], 0, 1.0)),
            _ => {
                self.assert_near(&output[place.clone()], &inputs, place.start, if is_sum { 1.0 } else { ranks as f64 })
            }
        }
        bytemuck::cast_slice(&output).to_vec()
    }

    fn assert_near<T: Float>(self, result: &[T], inputs: &[Vec<T>], start: usize, divisor: f64) {
        // Everything is halved, so that the reference cannot overflow. That costs a subnormal its last bit.
        let half = |value: &T| value.value() / (2.0 * divisor);
        let magnitude = |value: &T| Some(half(value).abs()).filter(|value| value.is_finite()).unwrap_or(0.0);
        let neighbourhoods: Vec<_> =
            inputs.iter().map(|input| largest_within_127(input.iter().map(magnitude).collect())).collect();
        let (is_f64, ranks) = (T::DTYPE == DType::F64, inputs.len() as f64);
        for (at, got) in (start..).zip(result) {
            let exact: f64 = inputs.iter().map(|input| half(&input[at])).sum();
            if !exact.is_finite() {
                assert!(
                    got.value() == exact || got.value().is_nan() && exact.is_nan(),
                    "{} at {at} in {self:?}",
                    got.value()
                );
                continue;
            }
            let nearby: f64 = neighbourhoods.iter().map(|largest| largest[at]).sum();
            let here: f64 = inputs.iter().map(|input| magnitude(&input[at])).sum();
            let bound = match self.compression {
                Compression::Int8 => nearby / 124.0,
                _ => here / 127.0 + 2f64.powi(-132) * if is_f64 { nearby } else { ranks },
            };
            let rounding = (exact.abs() + bound) * T::ROUNDING + 2.0 * ranks * T::TINIEST;
            let error = (got.value() / 2.0 - exact).abs();
            assert!(error <= bound + rounding, "{:e} is not {:e} at {at} in {self:?}", got.value(), 2.0 * exact);
        }
    }
}

/// For each place, the largest of the values that are at most 127 places away.
fn largest_within_127(mut values: Vec<f64>) -> Vec<f64> {
    for reach in [1, 2, 4, 8, 16, 32, 64] {
        let at = |index: usize| values[index.min(values.len() - 1)];
        values = (0..values.len())
            .map(|index| at(index.saturating_sub(reach)).max(at(index)).max(at(index + reach)))
            .collect();
    }
    values
}

fn any_trial() -> impl Strategy<Value = Trial> {
    let (ops, dtypes) = (&[ReduceOp::Sum, ReduceOp::Avg], &[DType::F16, DType::BF16, DType::F32, DType::F64]);
    let kinds = (select(&OPERATIONS as &[_]), select(ops as &[_]), select(dtypes as &[_]), select(Compression::ALL));
    (kinds, 4_100..9_000usize, any::<bool>(), any::<u64>())
        .prop_map(|((operation, op, dtype, compression), block, in_place, seed)| Trial {
            operation,
            op,
            dtype,
            compression,
            block,
            in_place,
            seed,
        })
        .prop_filter("bf16 is no shorter than 16 bits", |trial| {
            trial.dtype.size() > 2 || trial.compression == Compression::Int8
        })
}

fn check_on_all(comms: &mut [Box<dyn Communicator>], trial: Trial) -> Vec<Vec<u8>> {
    let results = each_on_a_thread(comms, |comm| trial.check(&mut **comm));
    let have_one_result = matches!(trial.operation, AllReduce | AllGather);
    assert!(
        !have_one_result || results.iter().all(|result| *result == results[0]),
        "the ranks' bits differ in {trial:?}"
    );
    results
}

/// A failure prints the trial, which is all that is needed to repeat it.
#[rstest]
#[case::two_hosts("tcp hosts=ab", 2)]
#[case::three_hosts("tcp hosts=abc", 3)]
#[case::uneven_hosts("hybrid hosts=abaacb", 6)]
#[case::outside("outside hosts=aab", 3)]
#[ignore = "needs UCX"]
#[case::ucx("ucx hosts=aba", 3)]
fn every_element_is_within_the_bound(#[case] setup: &str, #[case] ranks: usize) {
    let comms = std::cell::RefCell::new(connect_all(setup, ranks));
    let config = Config { cases: 60, failure_persistence: None, max_shrink_iters: 0, ..Config::default() };
    let check = |trial| {
        check_on_all(&mut comms.borrow_mut(), trial);
        Ok(())
    };
    TestRunner::new(config).run(&any_trial(), check).unwrap();
}

/// The two transports cut these calls into segments of different lengths.
#[rstest]
fn the_bits_depend_only_on_the_hosts(#[values(AllReduce, Reduce, ReduceScatter, AllGather)] operation: Operation) {
    let (op, dtype, compression) = (ReduceOp::Avg, DType::F64, Compression::Int8);
    let trial = Trial { operation, op, dtype, compression, block: 270_001, in_place: false, seed: 2 };
    let [tcp, hybrid] =
        ["tcp", "hybrid"].map(|backend| check_on_all(&mut connect_all(&format!("{backend} hosts=aba"), 3), trial));
    assert!(tcp == hybrid);
}

/// The norm of the error of a sum of `normal_floats`, divided by that of the sum.
pub fn relative_error(sums: &[f32], ranks: usize) -> f64 {
    let exact = |index| (0..ranks).map(|rank| f64::from(normal(rank as u64, index) as f32)).sum::<f64>();
    let squares =
        |(index, &sum): (usize, &f32)| [f64::from(sum) - exact(index), exact(index)].map(|value| value * value);
    let [error, norm] = sums.iter().enumerate().map(squares).fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
    (error / norm).sqrt()
}

#[rstest]
#[case::int8(Compression::Int8, 0.005..0.01)]
#[case::bf16(Compression::Bf16, 0.001..0.003)]
fn the_error_does_not_grow_with_the_ranks(
    #[case] compression: Compression,
    #[case] expected: std::ops::Range<f64>,
    #[values(2, 20)] ranks: usize,
) {
    let sums = on_threads("tcp hosts=abcdefghijklmnopqrst", ranks, |comm| {
        let mut values = normal_floats(comm.rank(), 20_000);
        comm.run(Call::all_reduce(Io::in_place(&mut values), ReduceOp::Sum).compress(compression)).unwrap();
        values
    });
    let error = relative_error(&sums[0], ranks);
    assert!(expected.contains(&error), "{error}");
}

#[rstest]
#[case::between_hosts("tcp hosts=ab", 2, 4096, true)]
#[case::short("tcp hosts=ab", 2, 4095, false)]
#[case::enough_for_each_rank("hybrid hosts=ab", 10, 5120, true)]
#[case::short_for_each_rank("hybrid hosts=ab", 10, 5119, false)]
#[case::exact_order("tcp hosts=ab exact_order=true", 2, 50_000, false)]
#[case::tcp_on_one_host("tcp", 2, 50_000, false)]
#[case::shm("shm", 2, 50_000, false)]
fn it_applies_where_the_docs_say(
    #[case] setup: &str,
    #[case] ranks: usize,
    #[case] count: usize,
    #[case] applies: bool,
) {
    on_threads(setup, ranks, |comm| {
        let (input, mut plain) = (normal_floats(comm.rank(), count), vec![0.0; count]);
        let (mut lossy, mut residual) = (plain.clone(), plain.clone());
        comm.all_reduce(Io::new(&input, &mut plain), ReduceOp::Sum).unwrap();
        let call = Call::all_reduce(Io::new(&input, &mut lossy), ReduceOp::Sum).compress(Compression::Int8);
        comm.run(call.error_feedback(BufMut::new(&mut residual))).unwrap();
        assert_eq!([plain != lossy, residual.iter().any(|&lost| lost != 0.0)], [applies; 2]);

        let mut halves = vec![f16::from_bits(0x3c01); 2 * count];
        comm.run(Call::all_reduce(Io::in_place(&mut halves), ReduceOp::Avg).compress(Compression::Bf16)).unwrap();
        assert!(halves.iter().all(|half| half.to_bits() == 0x3c01));
    });
}

#[test]
fn a_sum_that_overflows_its_type_is_infinite_and_spoils_no_neighbour() {
    on_threads("tcp hosts=abc", 3, |comm| {
        let mut values = vec![f16::ONE; 9000];
        values[5] = f16::from_f32(if comm.rank() == 0 { -60000.0 } else { -3000.0 });
        comm.run(Call::all_reduce(Io::in_place(&mut values), ReduceOp::Sum).compress(Compression::Int8)).unwrap();
        assert_eq!(values[5], f16::NEG_INFINITY);
        // The other two hosts' ones are lost beside their 3,000, but the owner's is not.
        assert_eq!(values[6], f16::ONE);
    });
}

#[rstest]
fn with_error_feedback_the_errors_do_not_add_up(
    #[values(AllReduce, Reduce, ReduceScatter, AllGather)] operation: Operation,
    #[values(Compression::Int8, Compression::Bf16)] compression: Compression,
) {
    const CALLS: usize = 40;
    on_threads("hybrid hosts=abac", 4, |comm| {
        let (block, whole) = (3001, 4 * 3001);
        let (input_len, output_len) = match operation {
            ReduceScatter => (whole, block),
            AllGather => (block, whole),
            _ => (whole, whole),
        };
        let (input, mut residual) = (normal_floats(comm.rank(), input_len), vec![0f32; input_len]);
        let mut run = |input: &[f32], is_lossy: bool, residual: Option<&mut [f32]>| {
            let mut output = vec![0f32; output_len];
            let io = Io::new(input, &mut output);
            let call = match operation {
                AllReduce => Call::all_reduce(io, ReduceOp::Avg),
                Reduce => Call::reduce(io, ReduceOp::Avg, 0),
                ReduceScatter => Call::reduce_scatter(io, ReduceOp::Avg),
                _ => Call::all_gather(io),
            };
            let call = if is_lossy { call.compress(compression) } else { call };
            comm.run(residual.map(BufMut::new).into_iter().fold(call, Call::error_feedback)).unwrap();
            output
        };
        // An infinity is delivered, and leaves nothing behind.
        run(&vec![f32::INFINITY; input_len], true, Some(&mut residual));
        assert!(residual.iter().all(|&lost| lost == 0.0));

        let (exact, once, mut mean) = (run(&input, false, None), run(&input, true, None), vec![0.0; output_len]);
        for _ in 0..CALLS {
            let result = run(&input, true, Some(&mut residual));
            mean.iter_mut().zip(result).for_each(|(mean, value)| *mean += value / CALLS as f32);
        }
        let worst = |result: &[f32]| result.iter().zip(&exact).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(worst(&mean) <= worst(&once) * 2.0 / CALLS as f32, "{} and {}", worst(&mean), worst(&once));
        assert!(worst(&once) > 0.0 || operation == Reduce && comm.rank() != 0);
    });
}

#[test]
fn a_warm_call_allocates_nothing() {
    on_threads("tcp hosts=aab", 3, |comm| {
        let (mut values, mut residual) = (vec![1f32; 60_000], vec![0f32; 60_000]);
        let mut call = || {
            let call = Call::all_reduce(Io::in_place(&mut values), ReduceOp::Avg).compress(Compression::Int8);
            comm.run(call.error_feedback(BufMut::new(&mut residual))).unwrap();
        };
        call();
        allocations::assert_none(|| (0..5).for_each(|_| call()));
    });
}

#[rstest]
fn ranks_have_to_allow_the_same(
    #[values("shm", "tcp hosts=ab")] setup: &str,
    #[values(None, Some(Compression::Bf16))] other: Option<Compression>,
) {
    on_threads(setup, 2, |comm| {
        comm.barrier().unwrap();
        let (mut values, own) = (vec![1f32; 50_000], [Some(Compression::Int8), other][comm.rank()]);
        let call = own.into_iter().fold(Call::all_reduce(Io::in_place(&mut values), ReduceOp::Sum), Call::compress);
        let theirs = if other.is_some() { "count 50000, sum, compress bf16)" } else { "count 50000, sum)" };
        assert_error(&comm.run(call).unwrap_err(), ErrorKind::Mismatch, &["count 50000, sum, compress int8)", theirs]);
    });
}

#[test]
fn any_other_call_is_refused() {
    on_threads("tcp hosts=ab", 2, |comm| {
        let mut refused = |call: Call<'_, '_>, words: &str| {
            assert_error(&comm.run(call).unwrap_err(), ErrorKind::InvalidArgument, &[words]);
        };
        let (floats, int8, sum) = (&mut [0f32; 4], Compression::Int8, ReduceOp::Sum);
        let only = "only of all_reduce, reduce, reduce_scatter or all_gather";
        refused(Call::barrier().compress(int8), only);
        refused(Call::batch(&mut []).compress(int8), only);
        refused(Call::broadcast(BufMut::new(floats), 0).compress(int8), only);
        refused(Call::scan(Io::in_place(floats), sum).compress(int8), only);
        refused(Call::all_gather_v(Io::in_place(floats), Layout::counts(&[2, 2])).compress(int8), only);
        refused(Call::all_reduce(Io::in_place(floats), ReduceOp::Max).compress(int8), "max cannot be compressed");
        refused(Call::all_reduce(Io::in_place(&mut [0i32]), sum).compress(int8), "i32 cannot be compressed");
        refused(Call::all_gather(Io::in_place(&mut [F8E5M2::default(); 2])).compress(int8), "f8e5m2 cannot be");
        let complex = BufMut::new(floats).with_logical_type(LogicalType::ComplexF32);
        refused(Call::all_reduce(complex.into(), sum).compress(int8), "complex f32 cannot be compressed");

        let (short, wide) = (&mut [0f32; 3], &mut [0f64; 4]);
        let call = Call::all_reduce(Io::in_place(floats), sum).error_feedback(BufMut::new(short));
        refused(call, "only of a call that allows compression");
        let call = Call::all_reduce(Io::in_place(floats), sum).compress(int8).error_feedback(BufMut::new(short));
        refused(call, "f32, count 3; expected f32, count 4");
        let call = Call::all_reduce(Io::in_place(floats), sum).compress(int8).error_feedback(BufMut::new(wide));
        refused(call, "f64, count 4; expected f32, count 4");
        comm.barrier().unwrap();
    });
}
