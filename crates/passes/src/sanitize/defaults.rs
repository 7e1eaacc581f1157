//! Weights that are also listed as inputs. A caller may override those, so they are not constants.

use graphlathe_ir::{Graph, Model};
use graphlathe_rewrite::{Context, Error};

pub fn freeze(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let count = count(&model.graph);
    model.graph.retain_inputs(Graph::MAIN, |_, input| input.weight.is_none());
    if count > 0 {
        // Before version 4 every weight has to be an input.
        model.info.ir_version = model.info.ir_version.max(4);
    }
    context.count("freeze-weights", count);
    Ok(())
}

pub fn suggest_freezing(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let subject = match count(&model.graph) {
        0 => return Ok(()),
        1 => "1 weight is also listed as an input".into(),
        count => format!("{count} weights are also listed as inputs"),
    };
    context.note(format!(
        "{subject}, which blocks folding, since a caller could override such a weight; \
        --freeze-weights makes it a constant"
    ));
    Ok(())
}

fn count(graph: &Graph) -> usize {
    graph.inputs().iter().filter(|port| graph[port.value()].weight.is_some()).count()
}
