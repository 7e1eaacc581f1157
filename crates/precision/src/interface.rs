//! Inputs and outputs in the low type, on request.
//!
//! Each gets a Cast next to it here, which vanishes if its neighbours turn out to be low as well.

use graphlathe_ir::{DType, Graph, Op, Place, Source, Use, User, ValueId, Weight, attrs, name};
use itertools::Itertools;

use crate::error::Error;
use crate::options::PrecisionOptions;
use crate::ranges::Ranges;

/// Gives the low type to the inputs and outputs that the options select.
pub(crate) fn narrow(
    graph: &mut Graph,
    ranges: &mut Ranges,
    options: &PrecisionOptions,
) -> Result<(), Error> {
    let low = options.precision.dtype();
    for value in selected_ports(graph, options)? {
        if graph[value].source() == Source::Input {
            narrow_input(graph, ranges, value, low);
        } else {
            narrow_output(graph, value, low);
        }
    }
    graph.update_ports(Graph::MAIN, |declared, ty| {
        if ty.dtype() == Some(low) { declared.with_dtype(low) } else { declared.clone() }
    });
    Ok(())
}

fn selected_ports(graph: &Graph, options: &PrecisionOptions) -> Result<Vec<ValueId>, Error> {
    let ports = graph.inputs().iter().chain(graph.outputs()).map(|port| port.value());
    let mut floats =
        ports.filter(|&value| graph[value].ty.dtype() == Some(DType::F32)).unique().collect_vec();
    for selector in &options.low_io {
        let is_used = floats.iter().any(|&value| selector.matches_name(&graph[value].name));
        if !is_used && !options.lenient {
            return Err(Error::NoSuchPort { selector: selector.to_string() });
        }
    }
    floats.retain(|&value| {
        options.low_io.iter().any(|selector| selector.matches_name(&graph[value].name))
    });
    Ok(floats)
}

/// Retypes the input, and has the nodes read it through a Cast to f32.
fn narrow_input(graph: &mut Graph, ranges: &mut Ranges, input: ValueId, low: DType) {
    let inner_uses =
        graph[input].uses().iter().copied().filter(|&used| !is_output(used)).collect_vec();
    let result = (name!("{}_fp32", graph[input].name), graph[input].ty.clone());
    graph[input].ty = graph[input].ty.with_dtype(low);
    if let Some(Weight::Dense(default)) = &mut graph[input].weight
        && let Some(converted) = default.converted(low)
    {
        *default = converted;
    }
    let widened = graph.add_op(
        Place::Start(Graph::MAIN),
        Op::Cast,
        &[input],
        attrs![to = DType::F32],
        result,
    );
    ranges.copy_scaled(input, widened, 1.0);
    for used in inner_uses {
        graph.set_use(used, widened);
    }
}

/// Makes a Cast of `value` the output, under the name that `value` had.
fn narrow_output(graph: &mut Graph, value: ValueId, low: DType) {
    let outputs = graph[value].uses().iter().copied().filter(|&used| is_output(used)).collect_vec();
    let result = (graph[value].name.clone(), graph[value].ty.with_dtype(low));
    graph[value].name = name!("{}_inner", graph[value].name);
    let narrowed =
        graph.add_op(Place::End(Graph::MAIN), Op::Cast, &[value], attrs![to = low], result);
    for used in outputs {
        graph.set_use(used, narrowed);
    }
}

fn is_output(used: Use) -> bool {
    used.user == User::Block(Graph::MAIN)
}
