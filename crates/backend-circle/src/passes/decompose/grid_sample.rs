//! GridSample, as a weighted sum of the pixels around each point, gathered from a table of all pixels.

use graphlathe_ir::{DType, Node, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};
use itertools::Itertools;

use crate::passes::axes::Run;
use crate::passes::emit::{check_table_size, constant_along, on_last_axis, reshape, slice, sum};
use crate::passes::matchers::sizes;

pub const RULES: &[Rule] =
    &[Rule { name: "grid-sample", roots: &[Op::GridSample], rewrite: grid_sample }];

/// For each point of the grid, a coordinate near it along one axis of the image.
#[derive(Clone, Copy)]
struct Neighbour {
    /// A whole number, as a float.
    pixel: ValueId,
    weight: ValueId,
}

fn grid_sample(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, grid] = patch.operands(id)?;
    let node = patch[id].clone();
    let shape = sizes(patch, x)?.into_iter().collect_array();
    let [batch, channels, height, width] = shape.or_decline("it samples a volume")?;
    let is_cubic = node.string("mode") == Some("cubic");
    let reflects = node.string("padding_mode") == Some("reflection");
    ensure(!is_cubic && !reflects, "it is cubic, or reflects")?;
    check_table_size(batch * height * width)?;
    let grid_shape = sizes(patch, grid)?;
    let grid_fits = matches!(grid_shape[..], [images, _, _, 2] if images == batch);
    ensure(grid_fits, "its grid does not fit its input")?;

    let across = slice(patch, grid, 3, Run::of(0, 1));
    let columns = neighbours(patch, &node, across, width);
    let down = slice(patch, grid, 3, Run::of(1, 1));
    let rows = neighbours(patch, &node, down, height);
    let starts = (0..batch).map(|image| (image * height * width) as f64).collect_vec();
    let y = on_last_axis(patch, x, 1, |patch, x| {
        let pixels = reshape(patch, x, &[batch * height * width, channels]);
        let mut terms = Vec::new();
        for (row, column) in rows.into_iter().cartesian_product(columns) {
            let in_image = op!(patch, Add(op!(patch, Mul(row.pixel, width as f64)), column.pixel));
            let in_table = op!(patch, Add(in_image, constant_along(0, 4, &starts)));
            let index = op!(patch, Cast(in_table; to = DType::I32));
            let values = op!(patch, Gather(pixels, reshape(patch, index, &grid_shape[..3])));
            terms.push(op!(patch, Mul(values, op!(patch, Mul(row.weight, column.weight)))));
        }
        sum(patch, terms)
    })?;
    patch.finish(y)
}

/// The one or two neighbours along an axis of `size`, for `coordinates` from -1 to 1.
fn neighbours(
    patch: &mut Patch<'_>,
    node: &Node,
    coordinates: ValueId,
    size: i64,
) -> Vec<Neighbour> {
    let last = (size - 1) as f64;
    let span = if node.flag("align_corners") { last } else { size as f64 };
    let mut at = op!(patch, Add(op!(patch, Mul(coordinates, span / 2.0)), last / 2.0));
    if node.string("padding_mode") == Some("border") {
        at = op!(patch, Clip(at, 0.0, last));
    }
    let mut neighbours = if node.string("mode") == Some("nearest") {
        vec![Neighbour {
            pixel: op!(patch, Round(at)),
            weight: patch.number(Some(DType::F32), 1.0),
        }]
    } else {
        let low = op!(patch, Floor(at));
        let fraction = op!(patch, Sub(at, low));
        vec![
            Neighbour { pixel: low, weight: op!(patch, Sub(1.0, fraction)) },
            Neighbour { pixel: op!(patch, Add(low, 1.0)), weight: fraction },
        ]
    };
    // One that lies outside the image reads the nearest pixel inside, with a weight of 0.
    for Neighbour { pixel, weight } in &mut neighbours {
        let inside = op!(patch, Clip(*pixel, 0.0, last));
        *weight = op!(patch, Where(op!(patch, Equal(inside, *pixel)), *weight, 0.0));
        *pixel = inside;
    }
    neighbours
}
