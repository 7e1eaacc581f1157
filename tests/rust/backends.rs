//! A caller's own targets, and what reaches the pipelines of back ends.

use std::ops::ControlFlow;

use graphlathe::ir::Op;
use graphlathe::rewrite::manager::PassInfo;
use graphlathe::rewrite::{Context, Contrib, Gap, Remedy, Target};
use graphlathe::{
    Compiler, Destination, Error, Format, Job, LowPrecision, Model, Outcome, PlanError,
    PrecisionOptions,
};

use crate::support::{compiler, count, has_runtime, message, model, must};

const BIASED_GELU: &str = "graph g(%x: f32[2, 3]) {
    const %b = f32[3] [0.1, 0.2, 0.3]
    %sum = Add(%x, %b)
    %y = Gelu(%sum)
    return %y: f32[2, 3]
}";
/// Circle applies the Relu inside the addition, and MDF's engine needs slices for the Split.
const ACTIVATED: &str = "graph g(%x: f32[2, 4]) {
    %a, %b = Split(%x) {axis = 1, num_outputs = 2}
    %sum = Add(%a, %b)
    %y = Relu(%sum)
    return %y: f32[2, 2]
}";

/// The opset of MDF's engine has no GridSample.
const INEXPRESSIBLE: &str = "graph g(%x: f32[1, 1, 2, 2], %grid: f32[1, 2, 2, 2]) {
    %y = GridSample(%x, %grid)
    return %y: f32[1, 1, 2, 2]
}";
/// For MDF's engine it draws in f32, and so gives other numbers.
const RANDOM: &str = "graph g(%x: f32[8]) {
    %y = RandomUniformLike(%x) {dtype = 11}
    return %y: f64[8]
}";

fn optimized_for(target: Target) -> Model {
    let mut compiler = compiler();
    compiler.settings.target = Some(target.into());
    must(compiler.optimize(model(20, BIASED_GELU), None)).0
}

fn write(compiler: &mut Compiler<'_>, body: &str, name: &str) -> Result<Outcome, Error> {
    let folder = must(tempfile::tempdir());
    let job = Job { output: Some(folder.path().join(name)), ..Job::default() };
    compiler.perform(job, model(20, body), None)
}

fn circle_nodes(compiler: &mut Compiler<'_>) -> usize {
    must(write(compiler, ACTIVATED, "m.circle")).report.lowering.unwrap().after.nodes
}

#[test]
fn what_is_made_for_a_callers_target_follows_from_what_it_holds() {
    let plain = optimized_for(Target::default());
    assert_eq!([count(&plain, "Gelu"), count(&plain, "BiasGelu")], [1, 0]);

    let contrib = Contrib::Prefers(vec![Op::MsBiasGelu]);
    let fused = optimized_for(Target { contrib, ..Target::default() });
    assert_eq!([count(&fused, "Gelu"), count(&fused, "BiasGelu")], [0, 1]);

    let missing = vec![Gap { op: Op::Gelu, version: None, dtype: None }];
    let decomposed = optimized_for(Target { missing, ..Target::default() }.at_opset(21));
    assert_eq!([count(&decomposed, "Gelu"), count(&decomposed, "Erf")], [0, 1]);
    assert_eq!(decomposed.opset(), Some(21));
}

#[test]
fn a_plan_for_a_callers_target_needs_that_target_again() {
    if !has_runtime() {
        return;
    }
    let original = model(20, BIASED_GELU);
    let mut planner = compiler();
    planner.settings.target = Some(Target::default().at_opset(21).into());
    let options = PrecisionOptions::new(LowPrecision::Fp16);
    let (_, report) = must(planner.optimize(original.clone(), Some(&options)));
    let plan = planner.plan(&original, &report).unwrap();

    let without = compiler().apply_plan(original.clone(), &plan);
    assert!(matches!(without, Err(Error::Plan(PlanError::NeedsCustomTarget))));
    assert_eq!(must(planner.apply_plan(original, &plan)).0.opset(), Some(21));
}

#[test]
fn hooks_and_records_follow_a_back_end_and_the_file_is_written_last() {
    let mut steps = Vec::new();
    let mut hook = |step: &str| {
        steps.push(step.to_owned());
        ControlFlow::Continue(())
    };
    let mut compiler = compiler();
    compiler.hooks.push(&mut hook);
    let report = must(write(&mut compiler, ACTIVATED, "m.circle")).report;
    assert!(report.passes.iter().any(|record| record.pass == "circle-select"));
    assert!(steps.iter().any(|step| step == "circle-select"));
    assert_eq!(steps.last().unwrap(), "write");
}

#[test]
fn skipping_and_a_limit_on_rewrites_reach_a_back_end() {
    let fused = circle_nodes(&mut compiler());
    let mut skipping = compiler();
    skipping.settings.skip = vec!["fuse-activation".into()];
    assert_eq!(circle_nodes(&mut skipping), fused + 1);
    let mut limited = compiler();
    limited.settings.stop_after = Some(0);
    assert_eq!(circle_nodes(&mut limited), fused + 1);
}

/// Gives a model that computes something else.
fn negate(model: &mut Model, context: &mut Context<'_>) -> Result<(), graphlathe::rewrite::Error> {
    for node in model.graph.walk() {
        if model.graph[node].kind() == Op::Relu {
            model.graph[node].op = Op::Neg.into();
            context.count("negate", 1);
        }
    }
    Ok(())
}

fn with_negating_backend<'a>() -> Compiler<'a> {
    let mut backend = must(Format::Mdf.backend()).unwrap();
    must(backend.finish.append("negate"));
    let mut compiler = compiler();
    compiler.registry.register(PassInfo::new("negate", "A test's own.", negate).canonical());
    compiler.backends.push(backend);
    compiler
}

#[test]
fn a_callers_pass_runs_in_a_back_end() {
    let source = model(20, ACTIVATED);
    let lowered = must(with_negating_backend().lower(&source, Format::Mdf));
    assert_eq!([count(&lowered.model, "Relu"), count(&lowered.model, "Neg")], [0, 1]);

    let folder = must(tempfile::tempdir());
    let as_circle = must(Destination::new(folder.path().join("m.circle"))).save_lowered(&lowered);
    assert!(message(as_circle).ends_with("the model has been lowered to MDF"));
    must(must(Destination::new(folder.path().join("m.mdf.json"))).save_lowered(&lowered));
}

#[test]
fn a_back_end_lowers_for_its_own_target() {
    let source = model(20, "graph g(%x: f32[2, 4]) { %y = Elu(%x) return %y: f32[2, 4] }");
    assert_eq!(count(&must(compiler().lower(&source, Format::Circle)).model, "ELU"), 1);

    let mut backend = must(Format::Circle.backend()).unwrap();
    backend.target.missing.push(Gap { op: Op::Elu, version: None, dtype: None });
    let mut compiler = compiler();
    compiler.backends.push(backend);
    let lowered = must(compiler.lower(&source, Format::Circle)).model;
    assert_eq!([count(&lowered, "ELU"), count(&lowered, "EXP")], [0, 1]);
}

#[test]
fn verifying_covers_a_back_end_or_says_that_it_does_not() {
    if !has_runtime() {
        return;
    }
    let mut wrong = with_negating_backend();
    wrong.settings.verify = true;
    assert!(matches!(write(&mut wrong, ACTIVATED, "m.mdf.json"), Err(Error::Miss { .. })));

    let mut right = compiler();
    right.settings.verify = true;
    let mdf = must(write(&mut right, ACTIVATED, "m.mdf.json")).report;
    assert!(mdf.lowering.unwrap().check.unwrap().passed());
    for body in [INEXPRESSIBLE, RANDOM] {
        let unchecked = must(write(&mut right, body, "m.mdf.json")).report;
        assert!(unchecked.check.is_some() && unchecked.lowering.unwrap().check.is_none());
    }
    let circle = must(write(&mut right, ACTIVATED, "m.circle")).report;
    assert!(circle.to_string().contains("this step was checked by the verifier, and was not run"));
}

#[test]
fn an_error_has_a_remedy_and_names_no_flag() {
    let dynamic = "graph g(%x: f32[batch, 4]) { %y = Relu(%x) return %y: f32[batch, 4] }";
    let error = write(&mut compiler(), dynamic, "m.circle").unwrap_err();
    assert_eq!(error.remedy(), Some(Remedy::FixShapes { dim: Some("batch".into()) }));
    assert!(!error.to_string().contains("--"), "{error}");
}
