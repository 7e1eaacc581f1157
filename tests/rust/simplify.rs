//! `simplify` and its neighbours.

use insta::assert_snapshot;

use crate::support::transform;

#[test]
fn constants_fold_and_neutral_operands_go() {
    let graph = "graph g(%x: f32[N, 2]) {
        const %a = f32[2] [1.0, 2.0]
        const %b = f32[2] [3.0, 4.0]
        const %one = f32[] [1.0]
        %product = Mul(%a, %b)
        %same = Mul(%x, %one)
        %cast = Cast(%same) {to = 1}
        %y = Add(%cast, %product)
        return %y: f32[N, 2]
    }";
    assert_snapshot!(transform(17, "simplify", graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 2]) {
      const %product = f32[2] [3.0, 8.0]
      %y: f32[N, 2] = Add(%x, %product)
      return %y: f32[N, 2]
    }
    "#);
}

#[test]
fn ones_that_broadcast_are_not_neutral() {
    let graph = "graph g(%x: f32[N, 1]) {
        const %ones = f32[3] [1.0, 1.0, 1.0]
        %y = Mul(%x, %ones)
        return %y: f32[N, 3]
    }";
    assert_snapshot!(transform(17, "simplify", graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 1]) {
      const %ones = f32[3] [1.0, 1.0, 1.0]
      %y: f32[N, 3] = Mul(%x, %ones)
      return %y: f32[N, 3]
    }
    "#);
}

#[test]
fn an_input_with_a_default_is_not_a_constant() {
    let graph = "graph g(%x: f32[N], %gain: f32[] = f32[] [1.0]) {
        %y = Mul(%x, %gain)
        return %y: f32[N]
    }";
    assert_snapshot!(transform(17, "simplify", graph), @r#"
    opset "" 17
    graph g(%x: f32[N], %gain: f32[] = f32[] [1.0]) {
      %y: f32[N] = Mul(%x, %gain)
      return %y: f32[N]
    }
    "#);
}

#[test]
fn a_computed_shape_becomes_a_constant() {
    let graph = "graph g(%x: f32[B, S, 8]) {
        const %leading = i64[2] [0, 1]
        const %heads = i64[2] [2, 4]
        %shape = Shape(%x)
        %kept = Gather(%shape, %leading)
        %wanted = Concat(%kept, %heads) {axis = 0}
        %y = Reshape(%x, %wanted)
        return %y: f32[B, S, 2, 4]
    }";
    assert_snapshot!(transform(17, "simplify", graph), @r#"
    opset "" 17
    graph g(%x: f32[B, S, 8]) {
      const %y/constant = i64[4] [0, 0, 2, 4]
      %y: f32[B, S, 2, 4] = Reshape(%x, %y/constant)
      return %y: f32[B, S, 2, 4]
    }
    "#);
}

#[test]
fn a_narrowing_cast_and_its_inverse_both_stay() {
    let graph = "graph g(%x: f32[N]) {
        %whole = Cast(%x) {to = 6}
        %y = Cast(%whole) {to = 1}
        return %y: f32[N]
    }";
    assert_snapshot!(transform(17, "simplify", graph), @r#"
    opset "" 17
    graph g(%x: f32[N]) {
      %whole: i32[N] = Cast(%x) {to = 6}
      %y: f32[N] = Cast(%whole) {to = 1}
      return %y: f32[N]
    }
    "#);
}

#[test]
fn an_if_on_a_known_size_becomes_its_branch() {
    let graph = "graph g(%x: f32[N, 4]) {
        const %four = i64[1] [4]
        %width = Shape(%x) {start = 1}
        %fits = Equal(%width, %four)
        %y = If(%fits) {
            then_branch = graph yes() { %a = Relu(%x) return %a: f32[N, 4] },
            else_branch = graph no() { %b = Neg(%x) return %b: f32[N, 4] }
        }
        return %y: f32[N, 4]
    }";
    assert_snapshot!(transform(17, "fixpoint(simplify,resolve-control-flow),remove-dead", graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 4]) {
      %y: f32[N, 4] = Relu(%x)
      return %y: f32[N, 4]
    }
    "#);
}

#[test]
fn equal_weights_and_nodes_are_shared() {
    let graph = "graph g(%x: f32[N, 2]) {
        const %a = f32[2] [1.5, 2.5]
        const %b = f32[2] [1.5, 2.5]
        %left = Mul(%x, %a)
        %right = Mul(%x, %b)
        %y = Concat(%left, %right) {axis = 1}
        return %y: f32[N, 4]
    }";
    assert_snapshot!(transform(17, "share,remove-dead", graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 2]) {
      const %a = f32[2] [1.5, 2.5]
      %left: f32[N, 2] = Mul(%x, %a)
      %y: f32[N, 4] = Concat(%left, %left) {axis = 1}
      return %y: f32[N, 4]
    }
    "#);
}

#[test]
fn batch_norm_folds_into_a_convolution() {
    // The factors are scale / sqrt(variance + epsilon) = [2, 0.25].
    let graph = "graph g(%x: f32[N, 1, 3, 3]) {
        const %w = f32[2, 1, 1, 1] [3.0, 8.0]
        const %scale = f32[2] [4.0, 1.0]
        const %bias = f32[2] [1.0, 0.0]
        const %mean = f32[2] [2.0, -4.0]
        const %variance = f32[2] [3.0, 15.0]
        %c = Conv(%x, %w)
        %y = BatchNormalization(%c, %scale, %bias, %mean, %variance) {epsilon = 1.0}
        return %y: f32[N, 2, 3, 3]
    }";
    assert_snapshot!(transform(17, "fold-linear,simplify", graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 1, 3, 3]) {
      const %y/constant = f32[2, 1, 1, 1] [6.0, 2.0]
      const %y/constant_1 = f32[2] [-3.0, 1.0]
      %y: f32[N, 2, 3, 3] = Conv(%x, %y/constant, %y/constant_1)
      return %y: f32[N, 2, 3, 3]
    }
    "#);
}
