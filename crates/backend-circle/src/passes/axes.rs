//! Arithmetic on fixed shapes and on orders of axes.

use itertools::Itertools;

/// How many elements a tensor of this shape has.
pub fn element_count(sizes: &[i64]) -> i64 {
    sizes.iter().product()
}

/// The order that undoes `order`.
pub fn inverse(order: &[i64]) -> Vec<i64> {
    (0..order.len() as i64).sorted_by_key(|&axis| order[axis as usize]).collect()
}

/// The order that moves one axis behind all others.
pub fn to_last(axis: usize, rank: usize) -> Vec<i64> {
    (0..rank).filter(|&other| other != axis).chain([axis]).map(|axis| axis as i64).collect()
}

/// Pads for one axis of a tensor of `rank`.
pub fn pads_on(axis: usize, rank: usize, pads: [i64; 2]) -> Vec<[i64; 2]> {
    (0..rank).map(|other| if other == axis { pads } else { [0, 0] }).collect()
}

/// Evenly spaced positions along an axis.
#[derive(Clone, Copy, PartialEq)]
pub struct Run {
    pub start: i64,
    pub length: i64,
    pub step: i64,
}

impl Run {
    /// `length` positions in a row.
    pub fn of(start: i64, length: i64) -> Run {
        Run { start, length, step: 1 }
    }

    pub fn positions(self) -> impl Iterator<Item = i64> {
        (0..self.length).map(move |index| self.start + index * self.step)
    }

    /// The position next to its last one, in the direction in which it runs.
    pub fn end(self) -> i64 {
        self.start + (self.length - 1) * self.step + self.step.signum()
    }
}

/// The shape to which all of `shapes` broadcast.
pub fn broadcast(shapes: &[&[i64]]) -> Option<Vec<i64>> {
    let rank = shapes.iter().map(|shape| shape.len()).max()?;
    let mut whole = vec![1; rank];
    for shape in shapes {
        for (common, &size) in whole.iter_mut().rev().zip(shape.iter().rev()) {
            if *common == 1 {
                *common = size;
            } else if size != 1 && size != *common {
                return None;
            }
        }
    }
    Some(whole)
}

/// `shape` with axes of size 1 in front, so that it has at least `rank` axes.
pub fn with_leading_ones(shape: &[i64], rank: usize) -> Vec<i64> {
    [&vec![1; rank.saturating_sub(shape.len())], shape].concat()
}
