//! Dinic's maximum flow, without recursion: the paths are as long as the model is deep.

use std::collections::VecDeque;

/// A capacity that no cut can afford.
pub(crate) const UNBOUNDED: i64 = i64::MAX / 4;

/// Vertices are numbered from 0, in the order in which they are added.
pub(crate) type Vertex = usize;
/// Edges are added in pairs, each with its [`reverse`].
type Edge = usize;

/// A directed graph with a capacity on each edge.
#[derive(Default)]
pub(crate) struct Network {
    /// For each vertex, the edges that leave it.
    edges_from: Vec<Vec<Edge>>,
    /// For each edge, the vertex that it leads to.
    heads: Vec<Vertex>,
    /// For each edge, the capacity that is left.
    residuals: Vec<i64>,
}

fn reverse(edge: Edge) -> Edge {
    edge ^ 1
}

impl Network {
    pub fn add_vertex(&mut self) -> Vertex {
        self.edges_from.push(Vec::new());
        self.edges_from.len() - 1
    }

    pub fn add_edge(&mut self, from: Vertex, to: Vertex, capacity: i64) {
        if from != to {
            self.push_edge(from, to, capacity);
            self.push_edge(to, from, 0);
        }
    }

    fn push_edge(&mut self, tail: Vertex, head: Vertex, residual: i64) {
        self.edges_from[tail].push(self.heads.len());
        self.heads.push(head);
        self.residuals.push(residual);
    }

    /// For each vertex, whether it is on the source's side of the minimum cut nearest the source.
    pub fn source_side(mut self, source: Vertex, sink: Vertex) -> Vec<bool> {
        loop {
            let levels = self.levels(source, sink);
            if levels[sink].is_none() {
                return levels.iter().map(Option::is_some).collect();
            }
            self.saturate(source, sink, &levels);
        }
    }

    /// For each vertex, its distance from the source over edges that have capacity left.
    fn levels(&self, source: Vertex, sink: Vertex) -> Vec<Option<usize>> {
        let mut levels = vec![None; self.edges_from.len()];
        levels[source] = Some(0);
        let mut queue = VecDeque::from([source]);
        while let Some(vertex) = queue.pop_front() {
            for &edge in &self.edges_from[vertex] {
                let head = self.heads[edge];
                if self.residuals[edge] > 0 && levels[head].is_none() {
                    levels[head] = levels[vertex].map(|level| level + 1);
                    if head != sink {
                        queue.push_back(head);
                    }
                }
            }
        }
        levels
    }

    /// Pushes flow along rising levels until none gets through. An edge to the sink counts from any
    /// level: nearly every vertex has one, and taking them level by level would need a phase for each.
    fn saturate(&mut self, source: Vertex, sink: Vertex, levels: &[Option<usize>]) {
        // For each vertex, how many of its edges are known to lead nowhere.
        let mut exhausted = vec![0; self.edges_from.len()];
        let mut path: Vec<Edge> = Vec::new();
        loop {
            let vertex = path.last().map_or(source, |&edge| self.heads[edge]);
            if vertex == sink {
                self.augment(&mut path);
            } else if let Some(&edge) = self.edges_from[vertex].get(exhausted[vertex]) {
                let head = self.heads[edge];
                let rises = head == sink || levels[head] == levels[vertex].map(|level| level + 1);
                if self.residuals[edge] > 0 && rises {
                    path.push(edge);
                } else {
                    exhausted[vertex] += 1;
                }
            } else {
                // A dead end: step back, and do not take that edge again.
                let Some(edge) = path.pop() else { return };
                exhausted[self.heads[reverse(edge)]] += 1;
            }
        }
    }

    /// Sends as much along `path` as fits, and cuts the path off before its first full edge.
    fn augment(&mut self, path: &mut Vec<Edge>) {
        let flow = path.iter().map(|&edge| self.residuals[edge]).min().unwrap_or(0);
        for &edge in path.iter() {
            self.residuals[edge] -= flow;
            self.residuals[reverse(edge)] += flow;
        }
        path.truncate(path.iter().position(|&edge| self.residuals[edge] == 0).unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_cheapest_of_all_cuts() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let count = random.usize(2..9);
            let edges: Vec<_> = (0..random.usize(..24))
                .map(|_| (random.usize(..count), random.usize(..count), random.i64(1..20)))
                .collect();
            let cost = |inside: &dyn Fn(usize) -> bool| {
                edges.iter().filter(|e| inside(e.0) && !inside(e.1)).map(|e| e.2).sum::<i64>()
            };
            // Every set of vertices, as bits, that holds vertex 0 and not vertex 1.
            let best = (0..1usize << count)
                .filter(|set| set & 3 == 1)
                .map(|set| cost(&|vertex| set >> vertex & 1 == 1))
                .min();

            let mut network = Network::default();
            for _ in 0..count {
                network.add_vertex();
            }
            for &(from, to, capacity) in &edges {
                network.add_edge(from, to, capacity);
            }
            let side = network.source_side(0, 1);
            assert!(side[0] && !side[1]);
            assert_eq!(Some(cost(&|vertex| side[vertex])), best, "{edges:?}");
        }
    }
}
