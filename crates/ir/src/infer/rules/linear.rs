//! Matrix products and recurrent layers.

use std::collections::BTreeMap;

use crate::Dim;
use crate::infer::outcome::{Outcome, Stop, require};
use crate::infer::site::Site;

/// The right operand is input `right`; quantized forms have parameters in between.
pub fn matmul(site: &mut Site<'_>, right: usize) -> Outcome {
    let shape = product(site, site.shape_from_rank(0, 1)?, site.shape_from_rank(right, 1)?)?;
    site.set_shape(0, shape)
}

/// The shape of NumPy's `matmul`, for operands that are not scalars.
pub fn product(site: &Site<'_>, a: &[Dim], b: &[Dim]) -> Outcome<Vec<Dim>> {
    let (a_batch, a_matrix) = a.split_at(a.len().saturating_sub(2));
    let (b_batch, b_matrix) = b.split_at(b.len().saturating_sub(2));
    let (a_inner, rows) = a_matrix.split_last().ok_or(Stop::Unknown)?;
    let (b_inner, columns) = b_matrix.split_first().ok_or(Stop::Unknown)?;
    let fits = site.require_equal(a_inner, b_inner, "").is_ok();
    require(fits, || format!("the shapes {a:?} and {b:?} cannot be multiplied"))?;
    Ok([&site.broadcast(a_batch, b_batch)?, rows, columns].concat())
}

/// The shape of an input, with its last two axes swapped if the attribute `flag` is set.
pub fn transposed(site: &Site<'_>, input: usize, flag: &str) -> Outcome<Vec<Dim>> {
    let mut shape = site.shape_from_rank(input, 1)?.to_vec();
    if site.node.flag(flag)
        && let [.., rows, columns] = shape.as_mut_slice()
    {
        std::mem::swap(rows, columns);
    }
    Ok(shape)
}

pub fn gemm(site: &mut Site<'_>, right: usize) -> Outcome {
    if site.schema.since < 29 {
        site.set_shape(0, [Dim::Unknown, Dim::Unknown])?;
    }
    let shape =
        product(site, &transposed(site, 0, "transA")?, &transposed(site, right, "transB")?)?;
    site.set_shape(0, shape)
}

pub fn grouped_matmul(site: &mut Site<'_>) -> Outcome {
    let [_, first, second] = site.dims(1)?;
    let [rows, selections] = site.dims(2)?;
    let columns = if site.node.flag("transB") { first } else { second };
    site.set_shape(0, [rows.clone(), selections.clone(), columns.clone()])
}

pub fn det(site: &mut Site<'_>) -> Outcome {
    let shape = site.shape_from_rank(0, 2)?;
    site.set_shape(0, &shape[..shape.len() - 2])
}

pub fn einsum(site: &mut Site<'_>) -> Outcome {
    let equation =
        site.node.string("equation").ok_or(Stop::Unknown)?.replace(' ', "").replace("...", ".");
    let (terms, result) =
        equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    let bad = || format!("the equation {equation:?} does not fit its inputs");
    require(terms.split(',').count() == site.input_count(), bad)?;
    // For each letter, and for the ellipsis, its axes and how often it occurs.
    let mut letters = BTreeMap::<char, (Vec<Dim>, usize)>::new();
    let mut ambiguous = Vec::new();
    for (input, term) in terms.split(',').enumerate() {
        let mut shape = site.shape(input)?;
        let spare = (shape.len() + 1).saturating_sub(term.chars().count());
        for letter in term.chars() {
            let axes = shape
                .split_off(..if letter == '.' { spare } else { 1 })
                .ok_or_else(|| Stop::Invalid(bad()))?;
            let (known, count) = letters.entry(letter).or_default();
            let joined = site.broadcast(known, axes)?;
            // `onnx` takes a letter's first size, where ONNX Runtime broadcasts it.
            if letter != '.' && *known == [Dim::ONE] && joined != [Dim::ONE] {
                ambiguous.push(letter);
            }
            *known = joined;
            *count += 1;
        }
        require(shape.is_empty(), bad)?;
    }
    for letter in ambiguous {
        letters.entry(letter).or_default().0 = vec![Dim::Unknown];
    }
    // The ellipsis sorts before every letter.
    let implicit: String = letters
        .iter()
        .filter(|(c, (_, count))| **c == '.' || *count == 1)
        .map(|(c, _)| c)
        .collect();
    let result = result.unwrap_or(&implicit);
    require(result.chars().all(|letter| letter == '.' || letters.contains_key(&letter)), bad)?;
    let axes =
        result.chars().filter_map(|letter| letters.get(&letter)).flat_map(|(axes, _)| axes.clone());
    site.set_shape(0, axes.collect::<Vec<_>>())
}

pub fn recurrent(site: &mut Site<'_>) -> Outcome {
    let [first, second, _] = site.dims(0)?.clone();
    let directions =
        Dim::Fixed(if site.node.string("direction") == Some("bidirectional") { 2 } else { 1 });
    let hidden = site
        .int("hidden_size")
        .map(Dim::Fixed)
        .or_else(|_| site.dims::<3>(2).map(|r| r[2].clone()))?;
    let (batch, state_axis) = if site.node.flag("layout") { (&first, 0) } else { (&second, 1) };
    for state in [5, 6] {
        if let Ok(shape) = site.dims::<3>(state) {
            site.require_equal(
                batch,
                &shape[state_axis],
                "the batches of its input and its state",
            )?;
        }
    }
    let (all, last) = if site.node.flag("layout") {
        ([&first, &second, &directions, &hidden], [&first, &directions, &hidden])
    } else {
        ([&first, &directions, &second, &hidden], [&directions, &second, &hidden])
    };
    site.set_shape(0, all.map(Dim::clone))?;
    for output in 1..3 {
        site.set_shape(output, last.map(Dim::clone))?;
    }
    Ok(())
}
