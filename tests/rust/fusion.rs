//! Fusions, each with a near miss that must stay as it is.

use insta::assert_snapshot;

use crate::support::{checked, compiler, count, model, transform};

const LAYER_NORM: &str = "graph g(%x: f32[B, 4, 4]) {
    const %two = f32[] [2.0]
    const %epsilon = f32[] [0.001]
    const %scale = f32[4] [1.0, 2.0, 3.0, 4.0]
    const %bias = f32[4] [0.5, 0.0, -0.5, 1.0]
    %mean = ReduceMean(%x) {axes = [-1]}
    %centred = Sub(%x, %mean)
    %squares = Pow(%centred, %two)
    %variance = ReduceMean(%squares) {axes = [2]}
    %padded = Add(%variance, %epsilon)
    %deviation = Sqrt(%padded)
    %normal = Div(%centred, %deviation)
    %scaled = Mul(%normal, %scale)
    %y = Add(%scaled, %bias)
    return %y: f32[B, 4, 4]
}";

const GELU: &str = "graph g(%x: f32[N, 8]) {
    const %root_two = f32[] [1.4142135]
    const %one = f32[] [1.0]
    const %half = f32[] [0.5]
    %scaled = Div(%x, %root_two)
    %erf = Erf(%scaled)
    %gate = Add(%erf, %one)
    %gated = Mul(%x, %gate)
    %y = Mul(%gated, %half)
    return %y: f32[N, 8]
}";

const ATTENTION: &str = "graph g(
    %q: f32[B, 2, 4, 4], %k: f32[B, 2, 4, 4], %v: f32[B, 2, 4, 4]
) {
    const %root = f32[] [4.0]
    const %bias = f32[4, 4] [0, -1, -2, -3, -1, 0, -1, -2, -2, -1, 0, -1, -3, -2, -1, 0]
    %keys = Transpose(%k) {perm = [0, 1, 3, 2]}
    %product = MatMul(%q, %keys)
    %scaled = Div(%product, %root)
    %scores = Add(%scaled, %bias)
    %weights = Softmax(%scores) {axis = -1}
    %y = MatMul(%weights, %v)
    return %y: f32[B, 2, 4, 4]
}";

/// How many `op` nodes the fusions make.
#[track_caller]
fn fused(op: &str, opset: i64, graph: &str) -> usize {
    count(&checked(&mut compiler(), model(opset, graph), "fuse-layer-norm,fuse").0, op)
}

#[test]
fn layer_norm_fuses_and_raises_the_opset() {
    assert_snapshot!(transform(13, "fuse-layer-norm", LAYER_NORM), @r#"
    opset "" 17
    graph g(%x: f32[B, 4, 4]) {
      const %scale = f32[4] [1.0, 2.0, 3.0, 4.0]
      const %bias = f32[4] [0.5, 0.0, -0.5, 1.0]
      %y: f32[B, 4, 4] = LayerNormalization(%x, %scale, %bias) {axis = -1, epsilon = 0.001}
      return %y: f32[B, 4, 4]
    }
    "#);
}

#[test]
fn a_variance_over_another_axis_is_no_layer_norm() {
    let graph = LAYER_NORM.replace("axes = [2]", "axes = [1]");
    assert_eq!(fused("LayerNormalization", 17, LAYER_NORM), 1);
    assert_eq!(fused("LayerNormalization", 17, &graph), 0);
}

#[test]
fn rms_norm_fuses() {
    let graph = "graph g(%x: f32[N, 4]) {
        const %last = i64[1] [-1]
        const %epsilon = f32[] [0.001]
        const %scale = f32[4] [1.0, 2.0, 3.0, 4.0]
        %squares = Mul(%x, %x)
        %mean = ReduceMean(%squares, %last)
        %padded = Add(%mean, %epsilon)
        %root = Sqrt(%padded)
        %inverse = Reciprocal(%root)
        %normal = Mul(%x, %inverse)
        %y = Mul(%scale, %normal)
        return %y: f32[N, 4]
    }";
    assert_snapshot!(transform(23, "fuse", graph), @r#"
    opset "" 23
    graph g(%x: f32[N, 4]) {
      const %scale = f32[4] [1.0, 2.0, 3.0, 4.0]
      %y: f32[N, 4] = RMSNormalization(%x, %scale) {axis = -1, epsilon = 0.001}
      return %y: f32[N, 4]
    }
    "#);
}

#[test]
fn gelu_fuses() {
    assert_snapshot!(transform(20, "fuse", GELU), @r#"
    opset "" 20
    graph g(%x: f32[N, 8]) {
      %y: f32[N, 8] = Gelu(%x)
      return %y: f32[N, 8]
    }
    "#);
}

#[test]
fn gelu_needs_its_constant_and_its_opset() {
    assert_eq!(fused("Gelu", 20, &GELU.replace("1.4142135", "1.42")), 0);
    assert_eq!(fused("Gelu", 19, GELU), 0);
}

#[test]
fn attention_fuses_with_its_scale_and_bias() {
    assert_snapshot!(transform(23, "fuse,simplify", &ATTENTION.replace("[B,", "[3,")), @r#"
    opset "" 23
    graph g(%q: f32[3, 2, 4, 4], %k: f32[3, 2, 4, 4], %v: f32[3, 2, 4, 4]) {
      const %y/Unsqueeze = f32[1, 1, 4, 4] [0.0, -1.0, -2.0, -3.0, -1.0, 0.0, -1.0, -2.0, -2.0, -1.0, 0.0, -1.0, -3.0, -2.0, -1.0, 0.0]
      %y: f32[3, 2, 4, 4] = Attention(%q, %k, %v, %y/Unsqueeze) {scale = 0.25}
      return %y: f32[3, 2, 4, 4]
    }
    "#);
}

#[test]
fn attention_expands_operands_that_its_products_may_broadcast() {
    let result = transform(23, "fuse,simplify", ATTENTION);
    for operand in ["%q", "%k", "%v"] {
        assert!(result.contains(&format!("Expand({operand}, ")), "{result}");
    }
    assert!(result.contains("= Attention("), "{result}");
}

#[test]
fn a_softmax_over_the_queries_is_no_attention() {
    assert_eq!(fused("Attention", 23, &ATTENTION.replace("axis = -1", "axis = -2")), 0);
}

#[test]
fn attention_whose_weights_are_an_output_stays() {
    let graph = ATTENTION.replace("return", "return %weights: f32[B, 2, 4, 4],");
    assert_eq!(fused("Attention", 23, &graph), 0);
}
