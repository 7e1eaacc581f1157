//! Dinic's maximum flow, without recursion: the paths are as long as the model is deep.

use std::collections::VecDeque;

/// A capacity that no cut can afford.
pub(super) const UNBOUNDED: i64 = i64::MAX / 4;

#[derive(Default)]
pub(super) struct Network {
    /// The edges that leave each vertex. Edge `e ^ 1` is the reverse of edge `e`.
    edges_from: Vec<Vec<usize>>,
    heads: Vec<usize>,
    residuals: Vec<i64>,
}

impl Network {
    pub fn add_vertex(&mut self) -> usize {
        self.edges_from.push(Vec::new());
        self.edges_from.len() - 1
    }

    pub fn add_edge(&mut self, from: usize, to: usize, capacity: i64) {
        if from == to {
            return;
        }
        for (tail, head, residual) in [(from, to, capacity), (to, from, 0)] {
            self.edges_from[tail].push(self.heads.len());
            self.heads.push(head);
            self.residuals.push(residual);
        }
    }

    /// For each vertex, whether it is on the source's side of the minimum cut nearest the source.
    pub fn source_side(mut self, source: usize, sink: usize) -> Vec<bool> {
        loop {
            let levels = self.levels(source, sink);
            if levels[sink].is_none() {
                return levels.iter().map(Option::is_some).collect();
            }
            self.saturate(source, sink, &levels);
        }
    }

    fn levels(&self, source: usize, sink: usize) -> Vec<Option<usize>> {
        let mut levels = vec![None; self.edges_from.len()];
        levels[source] = Some(0);
        let mut queue = VecDeque::from([source]);
        while let Some(vertex) = queue.pop_front() {
            for &edge in &self.edges_from[vertex] {
                let head = self.heads[edge];
                if self.residuals[edge] > 0 && levels[head].is_none() {
                    levels[head] = levels[vertex].map(|level| level + 1);
                    queue.extend((head != sink).then_some(head));
                }
            }
        }
        levels
    }

    /// Pushes flow along rising levels until none gets through. An edge to the sink counts from any
    /// level: nearly every vertex has one, and taking them level by level would need a phase for each.
    fn saturate(&mut self, source: usize, sink: usize, levels: &[Option<usize>]) {
        let mut next = vec![0; self.edges_from.len()];
        let mut path: Vec<usize> = Vec::new();
        loop {
            let vertex = path.last().map_or(source, |&edge| self.heads[edge]);
            if vertex == sink {
                let flow = path.iter().map(|&edge| self.residuals[edge]).min().unwrap_or(0);
                for &edge in &path {
                    self.residuals[edge] -= flow;
                    self.residuals[edge ^ 1] += flow;
                }
                path.truncate(path.iter().position(|&edge| self.residuals[edge] == 0).unwrap_or(0));
                continue;
            }
            let rises = |edge: usize| {
                self.heads[edge] == sink
                    || levels[self.heads[edge]] == levels[vertex].map(|level| level + 1)
            };
            match self.edges_from[vertex].get(next[vertex]) {
                Some(&edge) if self.residuals[edge] > 0 && rises(edge) => path.push(edge),
                Some(_) => next[vertex] += 1,
                None => match path.pop() {
                    Some(edge) => next[self.heads[edge ^ 1]] += 1,
                    None => return,
                },
            }
        }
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
            let best = (0..1usize << count)
                .filter(|set| set & 3 == 1)
                .map(|set| cost(&|vertex| set >> vertex & 1 == 1))
                .min();

            let mut network = Network::default();
            (0..count).for_each(|_| _ = network.add_vertex());
            edges.iter().for_each(|&(from, to, capacity)| network.add_edge(from, to, capacity));
            let side = network.source_side(0, 1);
            assert!(side[0] && !side[1]);
            assert_eq!(Some(cost(&|vertex| side[vertex])), best, "{edges:?}");
        }
    }
}
