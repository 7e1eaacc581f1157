//! Questions about models that change none.

use graphlathe_ir::evaluate::{Evaluator, Samples};
use graphlathe_ir::verify::Diagnostic;
use graphlathe_ir::{Model, Type};
use graphlathe_passes::check::{Checker, Comparison, Tolerance, Tolerances, generate_inputs};
use graphlathe_passes::manager::{PassManager, Registry};
use graphlathe_passes::{self as passes, Context, Target};

use crate::compiler::EXACT_TOLERANCE;
use crate::{Error, LowPrecision, PrecisionOptions};

/// What is wrong with a model.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct CheckReport {
    /// With one of these the model cannot run.
    pub errors: Vec<Diagnostic>,
    /// Some runtimes would reject these, and `optimize` mends most of them.
    pub warnings: Vec<Diagnostic>,
}

fn run(model: &mut Model, pipeline: &str) -> Result<passes::Findings, passes::Error> {
    let mut context = Context::new(Target::onnx(model));
    PassManager::new(&Registry::default()).run(&pipeline.parse()?, model, &mut context)?;
    Ok(context.findings)
}

/// The model in order and with inferred types, or `None` if it has errors.
pub fn with_types(model: &Model) -> Option<Model> {
    let mut typed = model.clone();
    run(&mut typed, "infer-shapes{outputs=false}").ok().map(|_| typed)
}

/// Verifies a model and infers its types, and lists all that this finds, by node.
pub fn check(model: &Model) -> CheckReport {
    let general = |message: String| Diagnostic { subject: String::new(), message };
    let mut typed = model.clone();
    let findings = match run(&mut typed, "infer-shapes{outputs=false},report-custom-ops") {
        Ok(findings) => findings,
        Err(passes::Error::Invalid(errors)) => {
            return CheckReport { errors: errors.0, warnings: Vec::new() };
        }
        Err(other) => {
            return CheckReport { errors: vec![general(other.to_string())], warnings: Vec::new() };
        }
    };
    let mut warnings: Vec<_> = findings.notes.into_iter().map(general).collect();
    warnings.extend(
        findings
            .rewrites
            .contains_key("sort")
            .then(|| general("the nodes are not in topological order".into())),
    );
    let graph = &typed.graph;
    let mut names = std::collections::HashSet::new();
    for node in graph.walk() {
        if !graph[node].name.is_empty() && !names.insert((graph[node].block(), &graph[node].name)) {
            warnings.push(Diagnostic::at(graph, node, "another node has the same name"));
        }
        if graph[node].op.schema().is_some_and(|schema| schema.deprecated) {
            warnings.push(Diagnostic::at(graph, node, "the operator is deprecated at this opset"));
        }
        for value in graph[node].results() {
            let (declared, inferred) = (known(&model.graph[value].ty), &graph[value].ty);
            if declared.conflicts_with(inferred) {
                warnings.push(Diagnostic::at(
                    graph,
                    node,
                    format!("{:?} is declared as {declared}, but is {inferred}", graph[value].name),
                ));
            }
        }
    }
    CheckReport { errors: Vec::new(), warnings }
}

/// Some exporters write -1 for a dynamic axis.
fn known(declared: &Type) -> Type {
    declared.map_dims(
        |dim| if dim.is_non_negative() { dim.clone() } else { graphlathe_ir::Dim::Unknown },
    )
}

/// The model whose inputs samples for both must fit, as either may fix dimensions that the other leaves open.
pub fn stricter<'a>(reference: &'a Model, candidate: &'a Model) -> &'a Model {
    std::cmp::max_by_key(candidate, reference, |model| {
        let dims = model.graph.inputs().iter().flat_map(|port| port.declared.leaf_dims());
        dims.filter(|dim| dim.fixed() >= Some(0)).count()
    })
}

/// Runs two models on the same inputs, which are generated if none are given, and compares the
/// second's outputs with the first's. The default tolerance is that of the narrowest float type in either.
pub fn validate(
    evaluator: &dyn Evaluator,
    (reference, candidate): (&Model, &Model),
    samples: Option<&dyn Samples>,
    tolerances: &[Tolerance],
) -> Result<Comparison, Error> {
    let mut models = [reference.clone(), candidate.clone()];
    models.iter_mut().try_for_each(|model| run(model, "infer-shapes{outputs=false}").map(drop))?;
    let holds = |precision: &LowPrecision| {
        let mut graphs = models.iter().flat_map(Model::graphs);
        graphs.any(|graph| {
            graph.values().any(|value| graph[value].ty.leaf_dtype() == Some(precision.dtype()))
        })
    };
    let narrowest = [LowPrecision::Bf16, LowPrecision::Fp16].into_iter().find(holds);
    let tolerances = narrowest.map_or(Tolerances::new(EXACT_TOLERANCE, tolerances), |precision| {
        let mut options = PrecisionOptions::new(precision);
        options.tolerance = tolerances.to_vec();
        options.tolerances(samples.is_none())
    });
    let generated;
    let samples = match samples {
        Some(samples) => samples,
        None => {
            generated = generate_inputs(&stricter(reference, candidate).graph)?;
            &generated
        }
    };
    Ok(Checker::new(evaluator, reference, samples).compare(candidate, &tolerances)?)
}
