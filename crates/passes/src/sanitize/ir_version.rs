//! The lowest IR version that holds a model, so that as many runtimes as possible load it.

use graphlathe_ir::dialect::{ML, STANDARD};
use graphlathe_ir::{DType, Graph, Model, Notes, RELEASES, Source, Type, Weight};
use graphlathe_rewrite::manager::{Options, PassInfo};
use graphlathe_rewrite::{Context, Error};

/// From this version on, graphs, nodes, values and tensors can have metadata.
const METADATA: i64 = 10;

pub fn info() -> PassInfo {
    let build = |options: &Options| {
        let max = options.get("max")?;
        Ok(move |model: &mut Model, context: &mut Context<'_>| run(model, context, max))
    };
    PassInfo::with_options(
        "set-ir-version",
        "Sets the lowest IR version that holds the model.",
        build,
    )
    .option(
        "max",
        "fail if a higher version is needed; metadata of nodes is dropped to stay below 10",
    )
}

/// The newest opset that a model of this IR version can import.
pub fn newest_opset_at(ir_version: i64) -> Option<i64> {
    RELEASES.iter().rfind(|release| release.0 <= ir_version).map(|release| release.1)
}

fn run(model: &mut Model, context: &mut Context<'_>, max: Option<i64>) -> Result<(), Error> {
    let (needed, cause) = needed(model);
    let max = max.unwrap_or(i64::MAX);
    if needed > max {
        return Err(Error::Refused(format!(
            "the model needs IR version {needed} for {cause}, and the most allowed is {max}"
        )));
    }
    let mut has_metadata = false;
    for graph in model.graphs_mut() {
        for_each_notes(graph, &mut |notes| {
            has_metadata |= !notes.metadata.is_empty();
            notes.metadata.retain(|_| max >= METADATA);
        });
    }
    if has_metadata && max < METADATA {
        context.note(format!(
            "dropped the metadata of graphs, nodes and values, which needs IR version {METADATA}"
        ));
    }
    model.info.ir_version =
        if has_metadata && max >= METADATA { needed.max(METADATA) } else { needed };
    Ok(())
}

fn for_each_notes(graph: &mut Graph, visit: &mut dyn FnMut(&mut Notes)) {
    for block in graph.blocks() {
        visit(&mut graph[block].notes);
        graph[block]
            .inputs_mut()
            .iter_mut()
            .filter_map(|port| port.notes.as_deref_mut())
            .for_each(&mut *visit);
        graph[block]
            .outputs_mut()
            .iter_mut()
            .filter_map(|port| port.notes.as_deref_mut())
            .for_each(&mut *visit);
    }
    for node in graph.walk() {
        graph[node].notes.as_deref_mut().into_iter().for_each(&mut *visit);
    }
    for value in graph.values().collect::<Vec<_>>() {
        graph[value].notes.as_deref_mut().into_iter().for_each(&mut *visit);
    }
}

/// The version that the model needs, metadata aside, and what for.
pub fn needed(model: &Model) -> (i64, String) {
    let mut most = (3, "its imports".to_string());
    let mut need = |version: i64, cause: &dyn Fn() -> String| {
        if version > most.0 {
            most = (version, cause());
        }
    };
    for (domain, opset) in &model.opsets.0 {
        let fits = |release: &&(i64, i64, i64)| match domain.as_str() {
            STANDARD => release.1 >= *opset,
            ML => release.2 >= *opset,
            _ => true,
        };
        need(RELEASES.iter().find(fits).map_or(0, |release| release.0), &|| {
            format!("opset {opset}")
        });
    }
    for function in &model.functions {
        let version = if function.op.overload().is_empty() {
            8 + i64::from(!function.defaults.is_empty())
        } else {
            10
        };
        need(version, &|| format!("the function {}", function.op));
    }
    if !model.info.notes.carried.is_empty() {
        need(model.info.ir_version, &|| "its training or device information".into());
    }
    for graph in model.graphs() {
        for value in graph.values().map(|value| &graph[value]) {
            need(of_type(&value.ty), &|| format!("the type {}", value.ty));
            match &value.weight {
                Some(Weight::Sparse(_)) => need(6, &|| "a sparse weight".into()),
                // Below version 4 an input's default would turn into a constant.
                Some(_) if value.source() == Source::Constant || model.info.ir_version >= 4 => {
                    need(4, &|| "its weights".into())
                }
                _ => {}
            }
        }
    }
    most
}

fn of_type(ty: &Type) -> i64 {
    use DType::*;
    let element = match ty.leaf_dtype() {
        Some(BF16) => 4,
        Some(F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ) => 9,
        Some(U4 | I4) => 10,
        Some(F4E2M1) => 11,
        Some(F8E8M0) => 12,
        Some(U2 | I2) => 13,
        Some(F6E2M3 | F6E3M2) => 14,
        _ => 3,
    };
    if matches!(ty, Type::Optional(_) | Type::Sparse(_)) { element.max(8) } else { element }
}
