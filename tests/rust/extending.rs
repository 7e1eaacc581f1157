//! A caller's own passes, rules, hooks, dialects and precision rules.

use std::sync::Arc;

use graphlathe::ir::evaluate::Feeds;
use graphlathe::ir::infer::{Outcome, Site};
use graphlathe::ir::{NodeId, Op, Tensor, dialect, op};
use graphlathe::precision::{NodeFacts, Verdict};
use graphlathe::rewrite::manager::{Hook, Options, PassInfo, PassRecord};
use graphlathe::rewrite::{Context, Matching, OrDecline, Patch, Rewrite, Rule};
use graphlathe::{Compiler, LowPrecision, Model, PrecisionOptions, load};
use insta::assert_snapshot;

use crate::support::{
    checked, compiler, count, fixture, has_runtime, message, model, must, outline, refusal,
};

const ADD_NEGATED: &str = "graph g(%a: f32[N], %b: f32[1]) {
    %negated = Neg(%b) #{name = neg}
    %y = Add(%negated, %a) #{name = add}
    return %y: f32[N]
}";

fn subtract(patch: &mut Patch<'_>, add: NodeId) -> Rewrite {
    let found = patch.commuted(add).find_map(|(a, b)| Some((a, patch.made_by(b, Op::Neg)?)));
    let (a, neg) = found.or_no_match()?;
    let [b] = patch.operands(neg)?;
    patch.absorb(neg);
    let difference = op!(patch, Sub(a, b));
    patch.finish(difference)
}

/// A compiler with the pass `mine`, whose one rule is tried at each Add.
fn with_rule<'a>(rewrite: fn(&mut Patch<'_>, NodeId) -> Rewrite) -> Compiler<'a> {
    let mut compiler = compiler();
    compiler.settings.trace = true;
    let rule = Rule { name: "my-rule", roots: &[Op::Add], rewrite };
    compiler.registry.register(PassInfo::of_rules("mine", "A test's own.", vec![rule]));
    compiler
}

#[test]
fn a_rule_is_applied_and_leaves_its_origin() {
    let (model, report) = checked(&mut with_rule(subtract), model(17, ADD_NEGATED), "mine");
    assert_eq!(report.findings.rewrites["my-rule"], 1);
    let mut origin = model.graph.origin(model.graph.walk()[0]);
    origin.sources.sort();
    assert_eq!(origin.rule.as_deref(), Some("my-rule"));
    assert_eq!(origin.sources, ["add", "neg"]);
    assert_snapshot!(outline(&model), @r#"
    opset "" 17
    graph g(%a: f32[N], %b: f32[1]) {
      %y: f32[N] = Sub(%a, %b)
      return %y: f32[N]
    }
    "#);
}

#[test]
fn the_engine_declines_a_match_whose_inner_value_escapes() {
    let graph = ADD_NEGATED.replace("return", "return %negated: f32[N],");
    let (model, report) = checked(&mut with_rule(subtract), model(17, &graph), "mine");
    assert_eq!((count(&model, "Add"), count(&model, "Sub")), (1, 0));
    assert_snapshot!(report.findings.trace.join("\n"), @r#"my-rule declined Add "add": "negated" is also used outside the match"#);
}

#[test]
fn the_engine_declines_a_replacement_of_another_type() {
    let mut compiler = with_rule(|patch, add| {
        let [a, b] = patch.operands(add)?;
        let truth = op!(patch, Less(a, b));
        patch.finish(truth)
    });
    let (model, report) = checked(&mut compiler, model(17, ADD_NEGATED), "mine");
    assert_eq!((count(&model, "Add"), count(&model, "Less")), (1, 0));
    assert_snapshot!(report.findings.trace.join("\n"), @r#"my-rule declined Add "add": its replacement would be bool[N], not f32[N]"#);
}

#[test]
fn verifying_catches_a_rule_that_changes_the_result() {
    if !has_runtime() {
        return;
    }
    let mut compiler = with_rule(|patch, add| {
        let [a, b] = patch.operands(add)?;
        let product = op!(patch, Mul(a, b));
        patch.finish(product)
    });
    compiler.settings.verify = true;
    let error = compiler.transform(model(17, ADD_NEGATED), must("mine".parse())).err();
    let Some(graphlathe::Error::Miss { check, .. }) = error else {
        panic!("expected a miss, not {error:?}");
    };
    assert!(check.outputs[0].name == "y" && check.outputs[0].error > 0.5);
}

#[test]
fn a_pass_takes_options_and_is_seen_by_hooks() {
    struct Log(Vec<(String, usize)>);
    impl Hook for Log {
        fn after_pass(&mut self, record: &PassRecord, _: &Model) {
            self.0.push((record.pass.clone(), record.rewrites));
        }
    }
    let prefix = |options: &Options| {
        let prefix: String = options.required("with")?;
        Ok(move |model: &mut Model, context: &mut Context<'_>| {
            for node in model.graph.walk() {
                model.graph[node].name = format!("{prefix}{}", model.graph[node].name).into();
                context.count("prefix", 1);
            }
            Ok(())
        })
    };
    let mut log = Log(Vec::new());
    let mut compiler = compiler();
    let pass = PassInfo::with_options("prefix", "Renames nodes.", prefix).option("with", "text");
    compiler.registry.register(pass);
    compiler.hooks.push(&mut log);
    let passes = must("sort,prefix{with=my/}".parse());
    let graph = must(compiler.transform(model(17, ADD_NEGATED), passes)).0.graph;
    let names: Vec<_> = graph.walk().into_iter().map(|node| graph[node].name.clone()).collect();
    assert_eq!(names, ["my/neg", "my/add"]);
    assert_eq!(log.0, [("sort".into(), 0), ("prefix{with=my/}".into(), 2)]);
}

#[test]
fn a_pass_that_breaks_the_model_is_blamed() {
    let mut compiler = compiler();
    compiler.registry.register(PassInfo::new("careless", "Drops an operand.", |model, _| {
        let add = model.graph.walk()[1];
        let first = model.graph[add].input(0);
        model.graph.set_inputs(add, [first]);
        Ok(())
    }));
    let result = compiler.transform(model(17, ADD_NEGATED), must("sort,careless,sort".parse()));
    assert_snapshot!(message(result), @r#"pass careless left the model invalid, which is a fault in the pass: Add "add": input "B" is required"#);
}

#[test]
fn a_dialect_is_typed_and_verified() {
    fn shapes(site: &mut Site<'_>) -> Outcome {
        let [rows, width] = site.dims(0)?;
        site.set_shape(0, vec![rows.clone(), width.clone() * site.int("times")?])
    }
    let table = "Widen\t1\t1 1\tX:T\tY:T\ttimes:int=2\tT=tensor:f16,f32";
    let graph = "opset org.example.wide 1 graph g(%x: f32[N, W]) {
        %twice = org.example.wide::Widen(%x)
        %more = org.example.wide::Widen(%twice) {times = 3}
        %y = ReduceMax(%more) {axes = [1]}
        return %y
    }";
    must(dialect::register("org.example.wide", table, shapes));
    let (typed, _) = must(compiler().transform(model(17, graph), must("infer-shapes".parse())));
    assert_snapshot!(outline(&typed), @r#"
    opset "" 17
    opset org.example.wide 1
    graph g(%x: f32[N, W]) {
      %twice: f32[N, 2*W] = org.example.wide::Widen(%x)
      %more: f32[N, 6*W] = org.example.wide::Widen(%twice) {times = 3}
      %y: f32[N, 1] = ReduceMax(%more) {axes = [1]}
      return %y: f32[N, 1]
    }
    "#);
    let mistaken = graph.replace("times = 3", "times = 3.0");
    assert_snapshot!(refusal(17, "infer-shapes", &mistaken), @r#"the model is invalid: org.example.wide.Widen "more": attribute "times" must be int, not float"#);
    assert_snapshot!(message(dialect::register("org.example.wide", table, shapes)), @r#"the dialect "org.example.wide" is registered already"#);
    assert_snapshot!(message(dialect::register("org.example.bad", "Widen\t1", shapes)), @r#"not a row of an operator table: "Widen\t1""#);
}

#[test]
fn a_precision_rule_sees_calibration_and_has_its_way() {
    if !has_runtime() {
        return;
    }
    // This picks the first row of the weights, whose largest element is 1.
    let samples: Vec<Feeds> =
        vec![vec![("x".into(), Tensor::new(&[1, 4], [50f32, 0.0, 0.0, 0.0]))]];
    let rule = |facts: &NodeFacts<'_>| {
        let node = &facts.graph[facts.node];
        let peak = facts.peak(node.output(0)?);
        (node.name == "first").then(|| Verdict::KeepFp32(format!("it reaches {peak}")))
    };
    let mut compiler = compiler();
    compiler.samples = Some(&samples);
    compiler.precision_rules.push(Arc::new(rule));
    let (layers, _) = must(load(fixture("layers.v1.glir")));
    let options = PrecisionOptions::new(LowPrecision::Fp16);
    let (model, report) = must(compiler.optimize(layers, Some(&options)));

    let first = &report.precision.unwrap().decisions[0];
    assert_eq!(
        (first.node.as_str(), first.why.as_str()),
        ("first", "the caller's rule: it reaches 50")
    );
    let text = outline(&model);
    assert!(
        text.contains("f32[batch, 3] = MatMul") && text.contains("f16[batch, 2] = MatMul"),
        "{text}"
    );
}
