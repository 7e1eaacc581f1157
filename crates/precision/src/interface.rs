//! Inputs and outputs in the low type, on request.
//!
//! Each gets a Cast next to it here, which vanishes if its neighbours turn out to be low as well.

use graphlathe_ir::{DType, Graph, Op, Place, Source, Use, User, ValueId, Weight, attrs, name};
use graphlathe_rewrite::Error;
use itertools::Itertools;

use super::options::PrecisionOptions;
use super::ranges::Ranges;

pub(super) fn narrow(
    graph: &mut Graph,
    ranges: &mut Ranges,
    options: &PrecisionOptions,
) -> Result<(), Error> {
    let low = options.precision.dtype();
    let ports = graph.inputs().iter().chain(graph.outputs()).map(|port| port.value());
    let floats =
        ports.filter(|&value| graph[value].ty.dtype() == Some(DType::F32)).unique().collect_vec();
    let unmatched = |pattern: &&super::Selector| {
        !floats.iter().any(|&value| pattern.matches_name(&graph[value].name))
    };
    if let Some(pattern) = options.low_io.iter().find(unmatched).filter(|_| !options.lenient) {
        return Err(Error::Refused(format!(
            "no f32 input or output has a name that starts with {:?}",
            pattern.to_string()
        )));
    }
    let chosen = |value: &ValueId| {
        options.low_io.iter().any(|pattern| pattern.matches_name(&graph[*value].name))
    };
    for value in floats.into_iter().filter(chosen).collect_vec() {
        let (name, wide) = (graph[value].name.clone(), graph[value].ty.clone());
        let (outputs, others): (Vec<Use>, Vec<Use>) =
            graph[value].uses().iter().partition(|used| used.user == User::Block(Graph::MAIN));
        if graph[value].source() == Source::Input {
            graph[value].ty = wide.with_dtype(low);
            if let Some(Weight::Dense(default)) = &mut graph[value].weight {
                *default = default.converted(low).unwrap_or(default.clone());
            }
            let widened = graph.add_op(
                Place::Start(Graph::MAIN),
                Op::Cast,
                &[value],
                attrs![to = DType::F32],
                (name!("{name}_fp32"), wide),
            );
            ranges.scale(value, widened, 1.0);
            others.into_iter().for_each(|used| graph.set_use(used, widened));
        } else {
            graph[value].name = name!("{name}_inner");
            let narrowed = graph.add_op(
                Place::End(Graph::MAIN),
                Op::Cast,
                &[value],
                attrs![to = low],
                (name, wide.with_dtype(low)),
            );
            outputs.into_iter().for_each(|used| graph.set_use(used, narrowed));
        }
    }
    graph.update_ports(Graph::MAIN, |declared, ty| {
        if ty.dtype() == Some(low) { declared.with_dtype(low) } else { declared.clone() }
    });
    Ok(())
}
