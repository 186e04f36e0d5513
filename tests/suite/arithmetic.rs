//! What reductions promise about their bits: NaN and signed zeros, rounding, averages, and the order of the ranks.

use anyccl::{Communicator, Element, F8E4M3, F8E5M2, Io, ReduceOp, bf16, f16};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::on_threads;
use crate::support::reference::mix;

fn reduced<T: Element>(comm: &mut dyn Communicator, mut values: Vec<T>, op: ReduceOp) -> Vec<T> {
    comm.all_reduce(Io::in_place(&mut values), op).unwrap();
    values
}

fn assert_all_equal<T: PartialEq>(results: &[T]) {
    assert!(results.iter().all(|result| *result == results[0]), "the ranks' bits differ");
}

/// Returns floats whose magnitudes differ from rank to rank, so that their sum depends on the order of the ranks.
fn order_sensitive(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|index| (mix(rank as u64, index as u64) as i32 as f32) * 10f32.powi(rank as i32 % 3 - 9)).collect()
}

#[apply(host_backends)]
#[case::tcp_ring("tcp algorithm=ring")]
#[case::outside("outside")]
fn nan_wins_and_zeros_are_ordered(#[case] setup: &str) {
    fn check<T: Element + bytemuck::Pod>(comm: &mut dyn Communicator, to: fn(f32) -> T, from: fn(T) -> f32) -> Vec<u8> {
        let mut bits = Vec::new();
        for (odd_one, op) in (0..comm.size()).flat_map(|rank| [(rank, ReduceOp::Min), (rank, ReduceOp::Max)]) {
            // These positions lie in a whole tile of the kernels, in a short tile and in the tail.
            let (nans, zeros) = ([3, 65, 74], [4, 66, 73]);
            let (mut values, is_odd) = (vec![to(comm.rank() as f32); 75], comm.rank() == odd_one);
            nans.iter().filter(|_| is_odd).for_each(|&at| values[at] = to(-f32::NAN));
            zeros.iter().for_each(|&at| values[at] = to(if is_odd == (op == ReduceOp::Min) { -0.0 } else { 0.0 }));
            let result = reduced(comm, values, op);
            for (at, value) in result.iter().map(|&value| from(value)).enumerate() {
                assert_eq!(value.is_nan(), nans.contains(&at), "{op} at {at} is {value}");
                assert!(!zeros.contains(&at) || (value == 0.0 && value.is_sign_negative() == (op == ReduceOp::Min)));
            }
            bits.extend_from_slice(bytemuck::cast_slice(&result));
        }
        bits
    }
    assert_all_equal(&on_threads(setup, 4, |comm| {
        [
            check(comm, |value| value, |value| value),
            check(comm, f64::from, |value| value as f32),
            check(comm, f16::from_f32, f16::to_f32),
            check(comm, bf16::from_f32, bf16::to_f32),
        ]
    }));
}

#[rstest]
#[case::shm("shm")]
#[case::tcp_exact_order("tcp exact_order=true")]
#[case::outside_exact_order("outside exact_order=true")]
#[ignore = "needs UCX"]
#[case::ucx_exact_order("ucx exact_order=true")]
fn bf16_rounds_once(#[case] setup: &str) {
    on_threads(setup, 8, |comm| {
        for (big, count) in (0..8).flat_map(|big| [(big, 1), (big, 40_000)]) {
            let values = vec![bf16::from_f32(if comm.rank() == big { 256.0 } else { 1.0 }); count];
            assert!(reduced(comm, values, ReduceOp::Sum).iter().all(|sum| sum.to_f32() == 264.0));
        }
    });
}

#[apply(host_backends)]
#[case::tcp_ring("tcp algorithm=chunked_ring")]
#[case::outside("outside")]
fn an_8_bit_float_rounds_once(#[case] setup: &str) {
    on_threads(setup, 5, |comm| {
        for (big, count) in (0..5).flat_map(|big| [(big, 1), (big, 200_000)]) {
            // Adding the ones one at a time would leave 16 as it is.
            let own = if comm.rank() == big { 16.0 } else { 1.0 };
            assert!(
                reduced(comm, vec![F8E4M3::from_f32(own); count], ReduceOp::Sum).iter().all(|sum| sum.to_f32() == 20.0)
            );
            let mut values = vec![F8E5M2::from_f32(own); count];
            comm.scan(Io::in_place(&mut values), ReduceOp::Sum).unwrap();
            assert!(comm.rank() < 4 || values.iter().all(|sum| sum.to_f32() == 20.0));
        }
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn avg_divides_once(#[case] setup: &str, #[values(3, 300_000)] count: usize) {
    on_threads(setup, 3, |comm| {
        let input = vec![[1.0f32, 2.0, 6.0][comm.rank()]; count];
        assert_eq!(reduced(comm, input.clone(), ReduceOp::Avg), vec![3.0; count]);
        let mut output = vec![3.0 * f32::from(comm.rank() != 1); count];
        comm.reduce(Io::new(&input, &mut output), ReduceOp::Avg, 1).unwrap();
        assert_eq!(output, vec![3.0; count]);
        let mut block = vec![0.0; count / 3];
        comm.reduce_scatter(Io::new(&input, &mut block), ReduceOp::Avg).unwrap();
        assert_eq!(block, vec![3.0; count / 3]);
        let negative = [-1, -2, -5][comm.rank()];
        assert_eq!(reduced(comm, vec![negative], ReduceOp::Avg), [-2]);
    });
}

#[apply(host_backends)]
#[case::tcp_ring("tcp algorithm=ring")]
#[case::outside("outside")]
fn a_16_bit_avg_does_not_overflow(#[case] setup: &str, #[values(2, 5)] ranks: usize) {
    on_threads(setup, ranks, |comm| {
        for count in [1, 100_000] {
            let values = vec![f16::from_f32(60000.0); count];
            assert!(reduced(comm, values.clone(), ReduceOp::Avg) == values);
            for extreme in [bf16::MAX, bf16::MIN_POSITIVE_SUBNORMAL] {
                assert!(reduced(comm, vec![extreme; count], ReduceOp::Avg) == vec![extreme; count]);
            }
        }
    });
}

#[apply(host_backends)]
#[case::tcp_ring("tcp algorithm=ring")]
#[case::tcp_tree("tcp algorithm=tree")]
#[case::tcp_restless("tcp tune=restless")]
#[case::outside("outside")]
fn an_integer_avg_is_the_true_mean(#[case] setup: &str, #[values(2, 5)] ranks: usize) {
    fn check<T: Element + PartialEq + Into<i128> + TryFrom<i128>>(comm: &mut dyn Communicator, least: T, most: T) {
        let (least, most, ranks) = (least.into(), most.into(), comm.size());
        let value = |rank: usize, at: usize| match at % 5 {
            0 => most,
            1 => least,
            2 => most - rank as i128,
            3 => least + rank as i128,
            _ => [least, most][rank % 2],
        };
        let narrow = |value: i128| T::try_from(value).ok().unwrap();
        for block in [7, 4001] {
            let input: Vec<_> = (0..block * ranks).map(|at| narrow(value(comm.rank(), at))).collect();
            let mean = |at| narrow((0..ranks).map(|rank| value(rank, at)).sum::<i128>() / ranks as i128);
            let (means, mut output): (Vec<_>, _) = ((0..input.len()).map(mean).collect(), input.clone());
            assert!(reduced(comm, input.clone(), ReduceOp::Avg) == means, "all_reduce of {}", T::DTYPE);
            comm.reduce(Io::in_place(&mut output), ReduceOp::Avg, 1).unwrap();
            assert!(comm.rank() != 1 || output == means, "reduce of {}", T::DTYPE);
            comm.reduce_scatter(Io::new(&input, &mut output[..block]), ReduceOp::Avg).unwrap();
            assert!(output[..block] == means[comm.rank() * block..][..block], "reduce_scatter of {}", T::DTYPE);
        }
    }
    on_threads(setup, ranks, |comm| {
        check(comm, i8::MIN, i8::MAX);
        check(comm, u8::MIN, u8::MAX);
        check(comm, i16::MIN, i16::MAX);
        check(comm, u16::MIN, u16::MAX);
        check(comm, i32::MIN, i32::MAX);
        check(comm, u32::MIN, u32::MAX);
        check(comm, i64::MIN, i64::MAX);
        check(comm, u64::MIN, u64::MAX);
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn exact_order_ignores_size_place_and_backend(#[case] setup: &str) {
    const ROW: usize = 257;
    let serial: Vec<_> =
        (0..ROW).map(|at| (0..5).map(|rank| order_sensitive(rank, ROW)[at]).reduce(|a, b| a + b).unwrap()).collect();
    let reversed: Vec<_> =
        (0..ROW).map(|at| (0..5).rev().map(|rank| order_sensitive(rank, ROW)[at]).sum::<f32>()).collect();
    assert_ne!(serial, reversed, "the data has to be sensitive to order");
    on_threads(&format!("{setup} exact_order=true tune=full"), 5, |comm| {
        for (count, calls) in [(ROW, 1), (16 << 10, 40), (4 << 20, 2)] {
            let mut values = vec![1.0; count];
            let offsets = if count == ROW { vec![0] } else { vec![1, count / 5 - 100, count / 2 + 3, count - ROW] };
            offsets.iter().for_each(|&at| values[at..at + ROW].copy_from_slice(&order_sensitive(comm.rank(), ROW)));
            for _ in 0..calls {
                let sums = reduced(comm, values.clone(), ReduceOp::Sum);
                assert!(offsets.iter().all(|&at| sums[at..at + ROW] == serial), "{setup} at {count} elements");
            }
        }
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn all_ranks_and_a_second_run_get_the_same_bits(#[case] setup: &str, #[values(3, 6)] ranks: usize) {
    let run = || {
        on_threads(setup, ranks, |comm| {
            [100, 200_000]
                .map(|count| order_sensitive(comm.rank(), count))
                .map(|values| reduced(comm, values, ReduceOp::Sum))
        })
    };
    assert_all_equal(&[run(), run()].concat());
}
