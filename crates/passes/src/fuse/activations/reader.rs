//! Reads the nodes between two values as a [`Form`].

use graphlathe_ir::{Graph, NodeId, Op, Source, ValueId};
use graphlathe_rewrite::matchers::values::clamp;
use smallvec::SmallVec;

use super::form::{Form, Function, X};
use crate::fuse::patterns::plain_number;

/// How many nodes or values are visited from one root. A node counts once for each path to it.
const MAX_VISITS: usize = 32;

/// The function that `op` calls, if it is more than arithmetic.
fn function(op: Op) -> Option<Function> {
    Some(match op {
        Op::Abs => Function::Abs,
        Op::Erf => Function::Erf,
        Op::Exp => Function::Exp,
        Op::Sigmoid => Function::Sigmoid,
        Op::Softplus => Function::Softplus,
        Op::Tanh => Function::Tanh,
        Op::Clip | Op::HardSigmoid => Function::Clamp,
        _ => return None,
    })
}

/// Whether [`Reader::form`] knows `op`.
fn is_readable(op: Op) -> bool {
    use Op::{Add, Div, Log, Mul, Neg, Pow, Reciprocal, Sub};
    function(op).is_some() || matches!(op, Add | Div | Log | Mul | Neg | Pow | Reciprocal | Sub)
}

/// The values that `root` may be a function of, nearest first. There are none if only arithmetic
/// leads to it, since each activation calls a [`Function`].
pub fn possible_arguments(graph: &Graph, root: NodeId) -> SmallVec<[ValueId; MAX_VISITS]> {
    let mut values: SmallVec<[ValueId; MAX_VISITS]> = graph[root].operands().collect();
    let mut calls_a_function = function(graph[root].kind()).is_some();
    for index in 0..MAX_VISITS {
        let Some(&value) = values.get(index) else { break };
        let Some(id) = graph.producer(value) else { continue };
        let node = &graph[id];
        if !is_readable(node.kind()) {
            continue;
        }
        calls_a_function |= function(node.kind()).is_some();
        for operand in node.operands() {
            if !values.contains(&operand) {
                values.push(operand);
            }
        }
    }
    if !calls_a_function {
        values.clear();
    }
    values.retain(|value| graph[*value].source() != Source::Constant);
    values
}

/// Reads values as functions of `x`.
pub struct Reader<'a> {
    pub graph: &'a Graph,
    pub x: ValueId,
    /// Those that have been read, once for each visit.
    pub nodes: Vec<NodeId>,
}

impl Reader<'_> {
    /// `None` if `value` depends on anything but `x` and numbers, or has no form.
    pub fn form(&mut self, value: ValueId) -> Option<Form> {
        let graph = self.graph;
        if value == self.x {
            return Some(Form::polynomial(X));
        }
        let Some(id) = graph.producer(value) else {
            return plain_number(graph, value, self.x).map(Form::number);
        };
        let node = &graph[id];
        if !is_readable(node.kind()) || self.nodes.len() == MAX_VISITS {
            return None;
        }
        self.nodes.push(id);
        let first = self.form(node.input(0)?)?;
        let mut second = || self.form(node.input(1)?);
        match node.kind() {
            Op::Add => first.plus(second()?),
            Op::Sub => first.plus(second()?.scaled(-1.0)),
            Op::Mul => first.times(second()?),
            Op::Div => first.times(second()?.inverse()),
            Op::Neg => Some(first.scaled(-1.0)),
            Op::Reciprocal => Some(first.inverse()),
            Op::Log => first.log(),
            Op::Pow => match plain_number(graph, node.input(1)?, self.x)? {
                2.0 => first.clone().times(first),
                3.0 => first.clone().times(first.clone())?.times(first),
                _ => None,
            },
            Op::Clip => {
                let (_, low, high) = clamp(graph, id)?;
                first.clamped(low, high)
            }
            Op::HardSigmoid => {
                let slope = f64::from(node.float("alpha")?);
                let offset = f64::from(node.float("beta")?);
                Some(first.scaled(slope).plus(Form::number(offset))?.apply(Function::Clamp))
            }
            op => Some(first.apply(function(op)?)),
        }
    }
}
