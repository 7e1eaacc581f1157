//! Puts boxes into rows, and orders each row so that few arrows cross.
//!
//! All long arrows from one box share a lane, which has a vertex in each row that it passes. A mask
//! that every layer of a network reads is then one line, and the work is linear in its length.

use itertools::Itertools;

const SWEEPS: usize = 6;

/// Which neighbours a row is sorted by.
enum Side {
    Above,
    Below,
}

pub(super) struct Layers {
    /// Vertices from left to right. Those past the last box are parts of lanes.
    pub rows: Vec<Vec<usize>>,
    pub row_of: Vec<usize>,
    /// Each vertex's position in its row.
    pub position: Vec<usize>,
    pub above: Vec<Vec<usize>>,
    pub below: Vec<Vec<usize>>,
    /// For each box: itself, then its lane's vertex in each further row.
    pub lanes: Vec<Vec<usize>>,
}

impl Layers {
    /// Each edge leads from a lower number to a higher one.
    pub fn new(boxes: usize, edges: &[(usize, usize)]) -> Layers {
        let mut layers = Layers {
            rows: Vec::new(),
            row_of: rank(boxes, edges),
            position: Vec::new(),
            above: vec![Vec::new(); boxes],
            below: vec![Vec::new(); boxes],
            lanes: (0..boxes).map(|index| vec![index]).collect(),
        };
        for &(from, to) in edges {
            let length = layers.row_of[to] - layers.row_of[from];
            while layers.lanes[from].len() < length {
                layers.extend_lane(from);
            }
            layers.join(layers.lanes[from][length - 1], to);
        }
        layers.rows = vec![Vec::new(); layers.row_of.iter().max().map_or(0, |last| last + 1)];
        for (vertex, &row) in layers.row_of.iter().enumerate() {
            layers.position.push(layers.rows[row].len());
            layers.rows[row].push(vertex);
        }
        layers.reduce_crossings();
        layers
    }

    pub fn is_box(&self, vertex: usize) -> bool {
        vertex < self.lanes.len()
    }

    fn extend_lane(&mut self, owner: usize) {
        let vertex = self.row_of.len();
        let length = self.lanes[owner].len();
        self.row_of.push(self.row_of[owner] + length);
        self.above.push(Vec::new());
        self.below.push(Vec::new());
        self.join(self.lanes[owner][length - 1], vertex);
        self.lanes[owner].push(vertex);
    }

    fn join(&mut self, upper: usize, lower: usize) {
        self.below[upper].push(lower);
        self.above[lower].push(upper);
    }

    /// Sorts each row by the mean position of its neighbours, upwards and downwards in turn.
    fn reduce_crossings(&mut self) {
        for _ in 0..SWEEPS {
            for row in (0..self.rows.len()).rev() {
                self.sort_row(row, Side::Below);
            }
            for row in 0..self.rows.len() {
                self.sort_row(row, Side::Above);
            }
        }
    }

    fn sort_row(&mut self, row: usize, by: Side) {
        let neighbours = match by {
            Side::Above => &self.above,
            Side::Below => &self.below,
        };
        let centre = |vertex: usize| {
            // A lane follows itself, or each box that it feeds would bend it.
            let continues = |other: &&usize| !self.is_box(vertex) && !self.is_box(**other);
            match (neighbours[vertex].iter().find(continues), &neighbours[vertex]) {
                (Some(&next), _) => Some(self.position[next] as f64),
                (_, all) if all.is_empty() => None,
                (_, all) => Some(
                    all.iter().map(|&n| self.position[n] as f64).sum::<f64>() / all.len() as f64,
                ),
            }
        };
        // A vertex with no neighbour on that side keeps its place.
        let (places, mut movable): (Vec<_>, Vec<_>) = (self.rows[row].iter().enumerate())
            .filter_map(|(place, &vertex)| Some((place, (centre(vertex)?, vertex))))
            .unzip();
        movable.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (place, (_, vertex)) in places.into_iter().zip(movable) {
            self.rows[row][place] = vertex;
            self.position[vertex] = place;
        }
    }
}

/// How many vertices the lanes would have.
pub(super) fn lane_length(boxes: usize, edges: &[(usize, usize)]) -> usize {
    let rows = rank(boxes, edges);
    let lengths = edges.iter().map(|&(from, to)| (from, rows[to] - rows[from] - 1));
    lengths.into_grouping_map().max().into_values().sum()
}

/// Each box goes as high as it can, and then down to its first reader, so that the arithmetic on
/// shapes and masks stands beside what needs it.
fn rank(boxes: usize, edges: &[(usize, usize)]) -> Vec<usize> {
    let edges = edges.iter().copied().sorted_unstable().collect_vec();
    let mut rows = vec![0; boxes];
    for &(from, to) in &edges {
        rows[to] = rows[to].max(rows[from] + 1);
    }
    for leaving in edges.chunk_by(|a, b| a.0 == b.0).rev() {
        rows[leaving[0].0] = leaving.iter().map(|&(_, to)| rows[to] - 1).min().unwrap_or(0);
    }
    rows
}
