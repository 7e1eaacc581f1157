//! Random edits of a graph, held against the verifier and against a plain list of nodes.

use fastrand::Rng;
use graphlathe::Model;
use graphlathe::ir::verify::{Stage, verify};
use graphlathe::ir::{Graph, NodeId, Op, Place, Type, Use, ValueId};

use crate::support::{model, outline};

#[derive(Debug, PartialEq)]
struct Row {
    node: NodeId,
    operands: Vec<ValueId>,
    result: ValueId,
}

/// A model, and what its graph should hold.
struct Mirror {
    model: Model,
    rows: Vec<Row>,
    outputs: Vec<ValueId>,
    random: Rng,
}

fn rows(graph: &Graph) -> Vec<Row> {
    let row = |node: NodeId| Row {
        node,
        operands: graph[node].operands().collect(),
        result: graph[node].output(0).unwrap(),
    };
    graph.nodes(Graph::MAIN).map(row).collect()
}

impl Mirror {
    fn new(seed: u64) -> Mirror {
        let model = model(17, "graph g(%x) { %y = Sum(%x, %x) return %y }");
        let rows = rows(&model.graph);
        Mirror { model, outputs: vec![rows[0].result], rows, random: Rng::with_seed(seed) }
    }

    /// A value that the node at `position` may read.
    fn earlier(&mut self, position: usize) -> ValueId {
        match self.random.usize(..=position).checked_sub(1) {
            Some(index) => self.rows[index].result,
            None => self.model.graph.inputs()[0].value(),
        }
    }

    fn edit(&mut self) {
        let position = self.random.usize(..self.rows.len());
        let Row { node, result, .. } = self.rows[position];
        let other = self.earlier(position);
        let operands: Vec<_> =
            (0..self.random.usize(1..4)).map(|_| self.earlier(position)).collect();
        let graph = &mut self.model.graph;
        match self.random.u8(..8) {
            0..=2 => {
                let (place, position) = match self.random.u8(..3) {
                    0 => (Place::Before(node), position),
                    1 => (Place::After(node), position + 1),
                    _ => (Place::End(Graph::MAIN), self.rows.len()),
                };
                let unnamed = ("".into(), Type::Unknown);
                let result = graph.add_op(place, Op::Sum, &operands, vec![], unnamed);
                let node = graph.producer(result).unwrap();
                self.rows.insert(position, Row { node, operands, result });
            }
            3 => {
                graph.set_inputs(node, operands.iter().copied().map(Some));
                self.rows[position].operands = operands;
            }
            4 => {
                let index = self.random.usize(..self.rows[position].operands.len());
                graph.set_use(Use::by_node(node, index), other);
                self.rows[position].operands[index] = other;
            }
            5 => {
                let dropped = self.random.usize(..self.outputs.len() * 2);
                graph.add_output(Graph::MAIN, result, Type::Unknown);
                graph.retain_outputs(Graph::MAIN, |index, _| index != dropped);
                self.outputs.push(result);
                if dropped < self.outputs.len() {
                    self.outputs.remove(dropped);
                }
            }
            _ => {
                graph.replace_uses(result, other);
                let uses = self.rows.iter_mut().flat_map(|row| &mut row.operands);
                for used in uses.chain(&mut self.outputs).filter(|used| **used == result) {
                    *used = other;
                }
                if self.rows.len() > 1 {
                    graph.remove_node(node);
                    self.rows.remove(position);
                }
            }
        }
    }

    #[track_caller]
    fn assert_valid(&self) {
        if let Err(problems) = verify(&self.model, Stage::Sanitized) {
            panic!("{problems}\n{}", outline(&self.model));
        }
    }
}

#[test]
fn edits_do_what_they_say_and_keep_the_graph_valid() {
    for seed in 0..40 {
        let mut mirror = Mirror::new(seed);
        for _ in 0..100 {
            mirror.edit();
            mirror.assert_valid();
            let graph = &mirror.model.graph;
            let outputs: Vec<_> = graph.outputs().iter().map(|port| port.value()).collect();
            assert_eq!((&rows(graph), &outputs), (&mirror.rows, &mirror.outputs), "seed {seed}");
        }
    }
}

#[test]
fn sorting_repairs_any_order_and_leaves_a_good_one_alone() {
    let mut repairs = 0;
    for seed in 0..40 {
        let mut mirror = Mirror::new(seed);
        (0..100).for_each(|_| mirror.edit());
        assert_eq!(mirror.model.graph.sort(), Ok(false));
        assert_eq!(rows(&mirror.model.graph), mirror.rows);

        mirror.random.shuffle(&mut mirror.rows);
        for row in &mirror.rows {
            mirror.model.graph.move_node(row.node, Place::End(Graph::MAIN));
        }
        repairs += usize::from(mirror.model.graph.sort().unwrap());
        mirror.assert_valid();
        let sorted = rows(&mirror.model.graph);
        assert!(
            sorted.len() == mirror.rows.len() && sorted.iter().all(|row| mirror.rows.contains(row))
        );
    }
    assert!(repairs > 20, "only {repairs} shuffles broke the order");
}

#[test]
fn uses_inside_subgraphs_follow_edits_outside() {
    let mut model = model(
        17,
        "graph g(%c, %x, %z) {
            %y = If(%c) {
                then_branch = graph yes() { %a = Add(%x, %x) return %a },
                else_branch = graph no() { %b = Neg(%x) return %b }
            }
            return %y
        }",
    );
    let graph = &mut model.graph;
    let (x, z) = (graph.inputs()[1].value(), graph.inputs()[2].value());
    graph.replace_uses(x, z);
    assert_eq!((graph[x].uses().len(), graph[z].uses().len()), (0, 3));

    let branching = graph.producer(graph.outputs()[0].value()).unwrap();
    graph.retain_outputs(Graph::MAIN, |_, _| false);
    graph.remove_node(branching);
    assert!(graph[z].uses().is_empty() && graph.walk().is_empty());
    verify(&model, Stage::Sanitized).unwrap();
}
