//! Tensors that are computed as they are read, held against doing it at once.

use fastrand::Rng;
use graphlathe::ir::{Bytes, DType, Element, Tensor};
use graphlathe::{load_bytes, to_bytes};
use half::{bf16, f16};

use crate::support::{model, must};

/// Some axes are longer than the tiles in which a transpose is read.
fn shape(random: &mut Rng) -> Vec<usize> {
    let mut shape: Vec<_> = (0..random.usize(1..=4)).map(|_| random.usize(1..=5)).collect();
    shape[0] = random.usize(1..=40);
    random.shuffle(&mut shape);
    shape
}

/// From below fp16's smallest number to above its largest.
fn floats(random: &mut Rng, shape: &[usize]) -> Vec<f32> {
    let count = shape.iter().product();
    (0..count).map(|_| (random.f32() - 0.5) * 2f32.powi(random.i32(-28..20))).collect()
}

/// At an odd address, as weights in a mapped file mostly are.
fn misaligned<T: Element>(shape: &[usize], values: &[T]) -> Tensor {
    let padded = [&[0][..], &Tensor::vector(values).bytes()].concat();
    must(Tensor::from_bytes(T::DTYPE, shape, Bytes::from(padded).slice(1..)))
}

/// Permutes the axes and reverses some: the recipe, and the elements that it should give.
fn rearranged<T: Element>(random: &mut Rng, shape: &[usize], values: &[T]) -> (Tensor, Vec<T>) {
    let mut axes: Vec<_> = (0..shape.len()).collect();
    random.shuffle(&mut axes);
    let (mut sizes, mut strides, mut offset, mut positions) = (vec![], vec![], 0, vec![0]);
    for axis in axes {
        let (size, stride) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
        let reversed = random.u8(..4) == 0;
        sizes.push(size);
        strides.push(if reversed { -(stride as isize) } else { stride as isize });
        offset += if reversed { (size - 1) * stride } else { 0 };
        let step = move |index| stride * if reversed { size - 1 - index } else { index };
        positions = positions.iter().flat_map(|at| (0..size).map(move |i| at + step(i))).collect();
    }
    let deferred = misaligned(shape, values).strided(&sizes, offset, &strides).unwrap();
    (deferred, positions.into_iter().map(|position| values[position]).collect())
}

/// Writers read in chunks that start anywhere, so parts are compared too.
#[track_caller]
fn assert_reads_as<T: Element>(random: &mut Rng, deferred: &Tensor, expected: &[T]) {
    assert!(deferred.as_bytes().is_none(), "it was computed at once");
    assert_eq!((deferred.dtype(), deferred.len()), (T::DTYPE, expected.len()));
    let start = random.usize(..expected.len());
    for part in [0..expected.len(), start..random.usize(start..=expected.len())] {
        let eager = Tensor::vector(&expected[part.clone()]);
        assert!(deferred.read(part.clone()) == eager.bytes(), "{part:?} of {}", deferred.ty());
    }
}

#[test]
fn transposes_of_every_width() {
    fn check<T: Element>(random: &mut Rng, element: fn(usize) -> T) {
        let shape = shape(random);
        let values: Vec<_> = (0..shape.iter().product()).map(element).collect();
        let (deferred, expected) = rearranged(random, &shape, &values);
        assert_reads_as(random, &deferred, &expected);
    }
    let random = &mut Rng::with_seed(1);
    for _ in 0..100 {
        check(random, |index| index as u8);
        check(random, |index| index as u16);
        check(random, |index| index as f32);
        check(random, |index| index as i64);
    }
}

#[test]
fn conversions_round_to_nearest() {
    let random = &mut Rng::with_seed(2);
    for _ in 0..100 {
        let shape = shape(random);
        let values = floats(random, &shape);
        let tensor = misaligned(&shape, &values);
        let halves: Vec<_> = values.iter().map(|&x| f16::from_f32(x)).collect();
        let brains: Vec<_> = values.iter().map(|&x| bf16::from_f32(x)).collect();
        assert_reads_as(random, &tensor.converted(DType::F16).unwrap(), &halves);
        assert_reads_as(random, &tensor.converted(DType::BF16).unwrap(), &brains);
        let widened: Vec<_> = halves.iter().map(|x| x.to_f32()).collect();
        let deferred = misaligned(&shape, &halves).converted(DType::F32).unwrap();
        assert_reads_as(random, &deferred, &widened);
    }
}

#[test]
fn recipes_stack() {
    let random = &mut Rng::with_seed(3);
    for _ in 0..200 {
        let shape = shape(random);
        let values = floats(random, &shape);
        let (moved, values) = rearranged(random, &shape, &values);
        let axis = random.usize(..shape.len());
        let factors = floats(random, &moved.shape()[axis..=axis]);
        let run = moved.shape()[axis + 1..].iter().product();
        let scaled = moved.scaled(&factors, run).unwrap();
        let each = factors.iter().flat_map(|factor| std::iter::repeat_n(factor, run)).cycle();
        let products: Vec<_> = values.iter().zip(each).map(|(x, factor)| x * factor).collect();
        assert_reads_as(random, &scaled, &products);
        let halves: Vec<_> = products.into_iter().map(f16::from_f32).collect();
        assert_reads_as(random, &scaled.converted(DType::F16).unwrap(), &halves);
    }
}

#[test]
fn a_recipe_of_several_chunks_is_written_whole() {
    let (random, shape) = (&mut Rng::with_seed(4), [701, 3, 257]);
    let values = floats(random, &shape);
    let (moved, values) = rearranged(random, &shape, &values);
    let expected = Tensor::new(moved.shape(), values.into_iter().map(f16::from_f32));
    assert!(expected.chunks().len() > 2);

    let mut model = model(17, "graph g() { const %w = f16[0] [] return %w }");
    let weight = model.graph.outputs()[0].value();
    model.graph.set_weight(weight, moved.converted(DType::F16).unwrap().into());
    let graph = must(load_bytes(must(to_bytes(&model)))).graph;
    assert!(graph.constant(graph.outputs()[0].value()) == Some(expected));
}

#[test]
fn a_view_cannot_leave_its_tensor() {
    let tensor = Tensor::vector(&[0f32; 6]);
    assert!(tensor.strided(&[3, 2], 0, &[1, 3]).is_some());
    assert!(tensor.strided(&[3, 2], 1, &[1, 3]).is_none());
    assert!(tensor.strided(&[3], 1, &[-1]).is_none());
}
