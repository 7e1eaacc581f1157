//! Random expressions of sizes, held against plain integer arithmetic.

use fastrand::Rng;
use graphlathe::ir::{Dim, Name};

use crate::support::model;

const SYMBOLS: [&str; 3] = ["a", "b", "c"];
/// Most wrong simplifications only show at 0 or 1.
const SIZES: [i64; 4] = [0, 1, 2, 7];

/// An expression, and its value at each of [`points`]; `None` where a model would fail to run.
struct Sample {
    dim: Dim,
    spelling: String,
    values: Vec<Option<i64>>,
}

type Operation = (&'static str, fn(Dim, Dim) -> Dim, fn(i64, i64) -> Option<i64>);

const OPERATIONS: [Operation; 9] = [
    ("add", |a, b| a + b, i64::checked_add),
    ("sub", |a, b| a - b, i64::checked_sub),
    ("mul", |a, b| a * b, i64::checked_mul),
    ("min", |a, b| a.minimum(b), |a, b| Some(a.min(b))),
    ("max", |a, b| a.maximum(b), |a, b| Some(a.max(b))),
    ("floor", |a, b| a.floor_div(b), |a, b| (b != 0).then(|| (a as f64 / b as f64).floor() as i64)),
    ("ceil", |a, b| a.ceil_div(b), |a, b| (b > 0).then(|| (a as f64 / b as f64).ceil() as i64)),
    (
        "nonzero",
        |a, b| a.nonzero_or(&b),
        |a, b| (a.min(b) >= 0).then_some(if a == 0 { b } else { a }),
    ),
    ("broadcast", |a, b| a.broadcast(&b).unwrap_or(Dim::Unknown), broadcast),
];

fn broadcast(a: i64, b: i64) -> Option<i64> {
    match (a, b) {
        (1, size) | (size, 1) => Some(size),
        _ => (a == b).then_some(a),
    }
    .filter(|&size| size >= 0)
}

fn points() -> impl Iterator<Item = [i64; 3]> {
    SIZES.into_iter().flat_map(|a| SIZES.into_iter().flat_map(move |b| SIZES.map(|c| [a, b, c])))
}

fn sample(random: &mut Rng, depth: usize) -> Sample {
    if depth > 0 && random.u8(..5) > 0 {
        let (name, symbolic, plain) = OPERATIONS[random.usize(..OPERATIONS.len())];
        let (a, b) = (sample(random, depth - 1), sample(random, depth - 1));
        Sample {
            dim: symbolic(a.dim, b.dim),
            spelling: format!("{name}({}, {})", a.spelling, b.spelling),
            values: a.values.iter().zip(b.values).map(|(&a, b)| plain(a?, b?)).collect(),
        }
    } else if random.bool() {
        let index = random.usize(..SYMBOLS.len());
        let values = points().map(|point| Some(point[index])).collect();
        Sample { dim: Dim::symbol(SYMBOLS[index]), spelling: SYMBOLS[index].into(), values }
    } else {
        let n = random.i64(-2..=4);
        Sample {
            dim: n.into(),
            spelling: n.to_string(),
            values: points().map(|_| Some(n)).collect(),
        }
    }
}

fn samples(count: usize, depth: usize) -> Vec<Sample> {
    let mut random = Rng::with_seed(1);
    let mut samples: Vec<_> = (0..count).map(|_| sample(&mut random, depth)).collect();
    samples.retain(|sample| sample.dim.is_known());
    assert!(samples.len() > count * 3 / 4, "giving up is sound, but must be rare");
    samples
}

#[test]
fn expressions_evaluate_as_integers_do() {
    for Sample { dim, spelling, values } in samples(3000, 3) {
        for (point, value) in points().zip(values) {
            let Some(value) = value else { continue };
            let size = |name: &Name| Some(point[SYMBOLS.iter().position(|s| name == s)?].into());
            assert_eq!(dim.substitute(&size), value.into(), "{spelling} = {dim} at {point:?}");
        }
    }
}

/// Random trees seldom nest divisions, which is what every stack of strided layers does.
#[test]
fn stacked_divisions_evaluate_as_integers_do() {
    let mut random = Rng::with_seed(2);
    for _ in 0..300 {
        let (mut dim, mut values) = (Dim::symbol("a"), (0..40).collect::<Vec<i64>>());
        for _ in 0..4 {
            let (factor, offset, stride) =
                (random.i64(1..=2), random.i64(-4..=4), random.i64(1..=4));
            dim = (dim * factor + offset).floor_div(stride);
            for (size, value) in (0..).zip(&mut values) {
                *value = (*value * factor + offset).div_euclid(stride);
                assert_eq!(
                    dim.substitute(&|_| Some(size.into())),
                    (*value).into(),
                    "{dim} at {size}"
                );
            }
        }
    }
}

#[test]
fn bounds_hold() {
    for Sample { dim, spelling, values } in samples(3000, 3) {
        let (low, high) = dim.bounds();
        for value in values.into_iter().flatten() {
            assert!((low..=high).contains(&value), "{spelling} = {dim} can be {value}");
        }
    }
}

#[test]
fn proved_comparisons_hold() {
    let mut proofs = 0;
    for pair in samples(4000, 2).windows(2) {
        let (a, b) = (&pair[0], &pair[1]);
        let (at_most, equal) = (a.dim.at_most(&b.dim), a.dim.equals(&b.dim));
        proofs += usize::from(at_most && a.dim.fixed().and(b.dim.fixed()).is_none());
        for (x, y) in a.values.iter().zip(&b.values).filter_map(|(x, y)| x.zip(*y)) {
            let holds = (!at_most || x <= y) && equal.is_none_or(|equal| equal == (x == y));
            assert!(holds, "{} and {} can be {x} and {y}", a.spelling, b.spelling);
        }
    }
    assert!(proofs > 200, "only {proofs} symbolic comparisons were proved");
}

#[test]
fn printed_expressions_parse_to_themselves() {
    for Sample { dim, spelling, .. } in samples(1000, 3) {
        let graph = model(17, &format!("graph g(%x: f32[{dim}]) {{ return }}")).graph;
        assert_eq!(graph.inputs()[0].declared.leaf_dims(), [dim], "{spelling}");
    }
}

#[test]
fn overflow_gives_an_unknown_size() {
    assert_eq!(Dim::Fixed(i64::MAX) + 1, Dim::Unknown);
    assert_eq!(Dim::symbol("a") * i64::MAX * 2, Dim::Unknown);
    assert_eq!(Dim::Fixed(i64::MIN).floor_div(-1), Dim::Unknown);
}
