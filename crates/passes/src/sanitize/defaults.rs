//! Weights that are also listed as inputs. A caller may override those, so they are not constants.

use graphlathe_ir::{Graph, Model};
use graphlathe_rewrite::{Context, Error, Note, Remedy};

/// Removes them from the inputs, which makes them constants.
pub fn freeze(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let count = count_defaults(&model.graph);
    model.graph.retain_inputs(Graph::MAIN, |_, input| input.weight.is_none());
    if count > 0 {
        // Before version 4 every weight has to be an input.
        model.info.ir_version = model.info.ir_version.max(4);
    }
    context.count("freeze-weights", count);
    Ok(())
}

/// Notes how many there are, if any.
pub fn suggest_freezing(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let subject = match count_defaults(&model.graph) {
        0 => return Ok(()),
        1 => "1 weight is also listed as an input".into(),
        count => format!("{count} weights are also listed as inputs"),
    };
    let text =
        format!("{subject}, which blocks folding, since a caller could override such a weight");
    context.note(Note::with_remedy(text, Remedy::FreezeWeights));
    Ok(())
}

fn count_defaults(graph: &Graph) -> usize {
    graph.inputs().iter().filter(|port| graph[port.value()].weight.is_some()).count()
}
