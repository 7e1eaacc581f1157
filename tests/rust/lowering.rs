//! Lowering follows from what a `Target` holds, whoever made it.

use graphlathe::Model;
use graphlathe::ir::{DType, Op};
use graphlathe::passes::{self, Refusal, SetIrVersion};
use graphlathe::rewrite::manager::PassManager;
use graphlathe::rewrite::{Context, Contrib, Error, Findings, Gap, Remedy, Target};

use crate::support::{message, model, must};

const LOWER: &str = "pack-projections,branch-on-mask,lower-to-target,remove-dead,legalize";

/// Something for each rule of `lower-to-target` that is not about attention.
const FEED_FORWARD: &str = r#"graph g(%x: f32[2, 3, 2], %skip: f32[2, 3, 2]) {
  const %row = f32[2] [0.5, -0.5]
  %biased = Add(%x, %row)
  %exact = Gelu(%biased)
  %fast = Gelu(%exact) {approximate = "tanh"}
  %swish = Swish(%fast) {alpha = 1.702}
  %sum = Add(%swish, %skip)
  %y = LayerNormalization(%sum, %row)
  return %y
}"#;

/// One head of size 8, with a mask.
const MASKED: &str = "graph g(%x: f16[1, 1, 3, 8], %mask: bool[1, 1, 3, 3]) {
  %y = Attention(%x, %x, %x, %mask)
  return %y
}";

/// One head of size 2, on three projections of one input.
const PROJECTED: &str = "graph g(%x: f32[1, 3, 2]) {
  const %wq = f32[2, 2] [0.1, 0.2, 0.3, 0.4]
  const %wk = f32[2, 2] [0.5, 0.6, 0.7, 0.8]
  const %wv = f32[2, 2] [0.9, 1.0, 1.1, 1.2]
  %q = MatMul(%x, %wq)
  %k = MatMul(%x, %wk)
  %v = MatMul(%x, %wv)
  %y = Attention(%q, %k, %v) {q_num_heads = 1, kv_num_heads = 1}
  return %y
}";

#[derive(Debug)]
struct Lowered {
    model: Model,
    findings: Findings,
}

impl Lowered {
    /// The operators of all nodes in order, those of subgraphs too.
    fn ops(&self) -> Vec<Op> {
        let graph = &self.model.graph;
        graph.walk().into_iter().map(|node| graph[node].op.id()).collect()
    }
}

fn lower(target: Target, body: &str) -> Result<Lowered, Error> {
    let mut model = model(24, body);
    let mut context = Context::new(target, &model);
    let registry = passes::registry();
    let mut manager = PassManager::new(&registry);
    manager.verify_each = true;
    manager.run(&must(LOWER.parse()), &mut model, &mut context)?;
    Ok(Lowered { model, findings: context.findings })
}

#[track_caller]
fn lowered_ops(target: Target, body: &str) -> Vec<Op> {
    must(lower(target, body)).ops()
}

fn preferring(ops: &[Op]) -> Target {
    Target { contrib: Contrib::Prefers(ops.to_vec()), ..Target::default() }
}

fn lacking(op: Op, dtype: Option<DType>) -> Target {
    Target { missing: vec![Gap { op, version: None, dtype }], ..Target::default() }
}

fn unary(op: Op, dtype: DType) -> String {
    format!("graph g(%x: {dtype}[4]) {{ %y = {op}(%x) return %y }}")
}

#[test]
fn exactly_the_preferred_operators_are_made() {
    use Op::*;
    let cases: [(&[Op], &[Op]); 5] = [
        (&[], &[Add, Gelu, Gelu, Swish, Add, LayerNormalization]),
        (&[MsBiasGelu], &[MsBiasGelu, Gelu, Swish, Add, LayerNormalization]),
        (&[MsFastGelu], &[Add, Gelu, MsFastGelu, Swish, Add, LayerNormalization]),
        (&[MsQuickGelu], &[Add, Gelu, Gelu, MsQuickGelu, Add, LayerNormalization]),
        (&[MsSkipLayerNormalization], &[Add, Gelu, Gelu, Swish, MsSkipLayerNormalization]),
    ];
    for (preferred, expected) in cases {
        assert_eq!(lowered_ops(preferring(preferred), FEED_FORWARD), expected, "{preferred:?}");
    }
}

#[test]
fn a_target_without_contrib_operators_has_them_decomposed() {
    let body = r#"opset "com.microsoft" 1 graph g(%x: f32[3, 2], %bias: f32[2]) {
      %y = com.microsoft::BiasGelu(%x, %bias)
      return %y
    }"#;
    assert_eq!(lowered_ops(Target::default(), body), [Op::MsBiasGelu]);

    let lowered = must(lower(Target { contrib: Contrib::None, ..Target::default() }, body));
    assert_eq!(lowered.ops(), [Op::Add, Op::Gelu]);
    assert_eq!(lowered.model.opsets.get("com.microsoft"), None);
}

#[test]
fn only_a_flash_head_size_gets_a_branch_without_the_mask() {
    let with_head_size = |size| Target { flash_head_sizes: vec![size], ..Target::default() };
    assert_eq!(lowered_ops(Target::default(), MASKED), [Op::Attention]);
    assert_eq!(lowered_ops(with_head_size(64), MASKED), [Op::Attention]);

    let lowered = must(lower(with_head_size(8), MASKED));
    assert!(lowered.ops().contains(&Op::If));
    assert!(lowered.ops().iter().all(|op| op.is_standard()));
    let graph = &lowered.model.graph;
    let attentions = graph.walk().into_iter().filter(|&node| graph[node].op.is(Op::Attention));
    let have_mask: Vec<bool> = attentions.map(|node| graph[node].input(3).is_some()).collect();
    assert_eq!(have_mask, [true, false]);
}

#[test]
fn packed_attention_needs_both_the_operator_and_the_head_size() {
    use Op::*;
    let target = |ops, size| Target { flash_head_sizes: vec![size], ..preferring(ops) };
    assert_eq!(lowered_ops(target(&[], 2), PROJECTED), [MatMul, MatMul, MatMul, Attention]);
    assert_eq!(lowered_ops(target(&[MsAttention], 8), PROJECTED), [MatMul, Split, Attention]);
    assert_eq!(lowered_ops(target(&[MsAttention], 2), PROJECTED), [MsAttention]);
}

#[test]
fn a_gap_is_decomposed_and_nothing_else_is() {
    let target = || lacking(Op::HardSwish, None);
    assert_eq!(
        lowered_ops(target(), &unary(Op::HardSwish, DType::F32)),
        [Op::HardSigmoid, Op::Mul]
    );
    assert_eq!(lowered_ops(target(), &unary(Op::Mish, DType::F32)), [Op::Mish]);
}

#[test]
fn a_gap_for_one_type_is_computed_in_a_wider_one() {
    let target = || lacking(Op::Erf, Some(DType::F16));
    assert_eq!(lowered_ops(target(), &unary(Op::Erf, DType::F16)), [Op::Cast, Op::Erf, Op::Cast]);
    assert_eq!(lowered_ops(target(), &unary(Op::Erf, DType::F32)), [Op::Erf]);
}

#[test]
fn a_gap_without_a_decomposition_is_refused_unless_there_is_a_fallback() {
    let body = unary(Op::Erf, DType::F32);
    let refused = lower(lacking(Op::Erf, None), &body);
    assert!(matches!(refused, Err(Error::Inexpressible { opset: 24, .. })), "{refused:?}");
    assert!(message(refused).contains("Erf"));

    let lowered = must(lower(Target { has_fallback: true, ..lacking(Op::Erf, None) }, &body));
    assert_eq!(lowered.ops(), [Op::Erf]);
    let [note] = &lowered.findings.notes[..] else { panic!("{:?}", lowered.findings.notes) };
    assert!(note.text.ends_with("Erf on f32"), "{note}");
}

#[test]
fn an_opset_out_of_range_is_refused_with_the_nearest_as_remedy() {
    let error = lower(Target::default().at_opset(9), &unary(Op::Erf, DType::F32)).unwrap_err();
    let refusal: Refusal = must(error.downcast());
    assert!(matches!(refusal, Refusal::OpsetOutOfRange { lowest: 11, requested: 9 }));
    assert_eq!(refusal.remedy(), Some(Remedy::Opset(11)));
}

#[test]
fn a_lower_opset_is_no_remedy_for_the_import_of_another_domain() {
    let mut model = model(13, &format!("opset ai.onnx.ml 5 {}", unary(Op::Erf, DType::F32)));
    let error = passes::run(&mut model, "set-ir-version{max=8}").unwrap_err();
    let refusal: Refusal = must(error.downcast());
    assert!(refusal.to_string().contains("version 5 of the domain \"ai.onnx.ml\""), "{refusal}");
    assert_eq!(refusal.remedy(), None);
}

#[test]
fn a_bound_limit_on_the_ir_version_needs_no_options() {
    let mut model = model(24, &unary(Op::Erf, DType::F32));
    let mut context = Context::new(Target::default(), &model);
    let registry = passes::registry();
    let mut manager = PassManager::new(&registry);
    manager.bind(SetIrVersion::NAME, |_| Ok(SetIrVersion { max: Some(8) }));
    let outcome = manager.run(&must(SetIrVersion::NAME.parse()), &mut model, &mut context);
    let refusal: Refusal = must(outcome.unwrap_err().downcast());
    assert!(matches!(refusal, Refusal::IrVersionTooLow { needed: 12, max: 8, .. }));
    assert_eq!(refusal.remedy(), Some(Remedy::LowerOpset));
}
