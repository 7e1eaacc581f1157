//! Precision plans. The stored one stands for files that users hold, so it is never renewed.

use graphlathe::precision::Plan;
use graphlathe::{Job, LowPrecision, Model, PrecisionOptions, Task, load, load_plan, to_bytes};
use insta::assert_snapshot;

use crate::support::{compiler, fixture, has_runtime, message, must, outline};

fn layers() -> Model {
    must(load(fixture("layers.v1.glir"))).0
}

fn stored() -> Plan {
    must(load_plan(fixture("layers.v1.plan.json")))
}

#[test]
fn the_stored_plan_of_version_1_still_applies() {
    let (model, report) = must(compiler().apply_plan(layers(), &stored()));
    assert_eq!(report.plan_is_unedited, Some(true));
    assert!(report.check.is_none(), "a plan needs no run");
    assert_snapshot!(outline(&model), @r#"
    opset "" 17
    graph layers(%x: f32[batch, 4]) {
      const %w1 = f16[4, 3] [0.5, -0.25, 1.0, 0.75, 0.125, -1.0, -0.5, 1.5, 0.25, 1.0, -0.75, 0.5]
      const %w2 = f32[3, 2] [1.0, -0.5, 0.25, 0.75, -1.5, 0.5]
      %x_fp16: f16[batch, 4] = Cast(%x) {to = 10}
      %hidden: f16[batch, 3] = MatMul(%x_fp16, %w1)
      %active_fp16: f16[batch, 3] = Relu(%hidden)
      %active: f32[batch, 3] = Cast(%active_fp16) {to = 1}
      %y: f32[batch, 2] = MatMul(%active, %w2)
      return %y: f32[batch, 2]
    }
    "#);
}

#[test]
fn a_saved_plan_repeats_its_run_byte_for_byte() {
    if !has_runtime() {
        return;
    }
    let mut compiler = compiler();
    let options = PrecisionOptions::new(LowPrecision::Bf16);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plan.json");
    let job =
        Job { task: Task::Optimize(Some(options)), plan: Some(path.clone()), ..Job::default() };
    let direct = must(compiler.perform(job, layers(), None)).model;

    let (repeated, _) = must(compiler.apply_plan(layers(), &must(load_plan(&path))));
    assert!(outline(&direct).contains("bf16"));
    assert_eq!(must(to_bytes(&repeated)), must(to_bytes(&direct)));
}

#[test]
fn an_edit_is_followed_and_reported() {
    let mut plan = stored();
    plan.nodes.iter_mut().find(|node| node.node == "second").unwrap().precision = "fp16".into();
    let (model, report) = must(compiler().apply_plan(layers(), &plan));
    assert_eq!(report.plan_is_unedited, Some(false));
    assert!(outline(&model).contains("f16[batch, 2] = MatMul"), "{}", outline(&model));
}

#[test]
fn a_plan_is_refused_for_other_weights() {
    let mut model = layers();
    let weight = model.graph.values().find(|&value| model.graph[value].name == "w2").unwrap();
    let doubled = model.graph.constant(weight).unwrap().scaled(&[2.0], 1).unwrap();
    model.graph.set_weight(weight, doubled.into());
    assert_snapshot!(message(compiler().apply_plan(model, &stored())), @"the plan was checked on another model: the nodes or the weights differ");
}

#[test]
fn a_newer_plan_is_refused_for_its_version_whatever_it_holds() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("newer.json");
    std::fs::write(&path, r#"{"plan_version": 4, "layers": []}"#).unwrap();
    let error = message(load_plan(&path));
    assert!(error.contains("newer.json") && error.contains("plan of version 4"), "{error}");
}
