//! `move-transposes`, on graphs that the one-way rules do not solve.

use insta::assert_snapshot;

use crate::support::{checked, compiler, count, model, outline};

const ONE_WAY: &str = "fixpoint(simplify,share)";
const SEARCH: &str = "fixpoint(move-transposes,simplify,share)";

#[track_caller]
fn searched(graph: &str) -> String {
    let [plain, best] =
        [ONE_WAY, SEARCH].map(|passes| checked(&mut compiler(), model(17, graph), passes).0);
    assert!(
        count(&plain, "Transpose") > count(&best, "Transpose"),
        "the search gains nothing over:\n{}",
        outline(&plain)
    );
    outline(&best)
}

#[track_caller]
fn assert_left_alone(graph: &str) {
    let [plain, best] = [ONE_WAY, SEARCH]
        .map(|passes| outline(&checked(&mut compiler(), model(17, graph), passes).0));
    assert_eq!(plain, best);
}

#[test]
fn a_pair_cancels_across_elementwise_operators() {
    let graph = "graph g(%x: f32[N, 2, H, W]) {
        const %bias = f32[2] [1.0, -1.0]
        %last = Transpose(%x) {perm = [0, 2, 3, 1]}
        %shifted = Add(%last, %bias)
        %active = Relu(%shifted)
        %y = Transpose(%active) {perm = [0, 3, 1, 2]}
        return %y: f32[N, 2, H, W]
    }";
    assert_snapshot!(searched(graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 2, H, W]) {
      const %y/Transpose = f32[1, 2, 1, 1] [1.0, -1.0]
      %y/Add: f32[N, 2, H, W] = Add(%x, %y/Transpose)
      %y: f32[N, 2, H, W] = Relu(%y/Add)
      return %y: f32[N, 2, H, W]
    }
    "#);
}

#[test]
fn transposes_move_down_to_meet() {
    let graph = "graph g(%a: f32[2, 3], %b: f32[2, 3], %c: f32[2, 3]) {
        %at = Transpose(%a)
        %bt = Transpose(%b)
        %ct = Transpose(%c)
        %product = Mul(%at, %bt)
        %y = Sub(%product, %ct)
        return %y: f32[3, 2]
    }";
    assert_snapshot!(searched(graph), @r#"
    opset "" 17
    graph g(%a: f32[2, 3], %b: f32[2, 3], %c: f32[2, 3]) {
      %y/Mul: f32[2, 3] = Mul(%a, %b)
      %y/Sub: f32[2, 3] = Sub(%y/Mul, %c)
      %y: f32[3, 2] = Transpose(%y/Sub) {perm = [1, 0]}
      return %y: f32[3, 2]
    }
    "#);
}

#[test]
fn a_transpose_moves_up_onto_the_odd_operand() {
    let graph = "graph g(%a: f32[2, 3], %b: f32[2, 3], %odd: f32[3, 2]) {
        %at = Transpose(%a)
        %bt = Transpose(%b)
        %product = Mul(%at, %odd)
        %difference = Sub(%product, %bt)
        %y = Transpose(%difference)
        return %y: f32[2, 3]
    }";
    assert_snapshot!(searched(graph), @r#"
    opset "" 17
    graph g(%a: f32[2, 3], %b: f32[2, 3], %odd: f32[3, 2]) {
      %y/Transpose: f32[2, 3] = Transpose(%odd) {perm = [1, 0]}
      %y/Mul: f32[2, 3] = Mul(%a, %y/Transpose)
      %y: f32[2, 3] = Sub(%y/Mul, %b)
      return %y: f32[2, 3]
    }
    "#);
}

#[test]
fn a_transpose_is_doubled_before_it_cancels() {
    // Moving the last one up first makes two of it, which a greedy search would not do.
    let graph = "graph g(%a: f32[2, 3], %b: f32[2, 3]) {
        const %u = f32[3, 2] [1, 2, 3, 4, 5, 6]
        %at = Transpose(%a)
        %bt = Transpose(%b)
        %left = Tanh(%at)
        %weighted = Mul(%bt, %u)
        %right = Sigmoid(%weighted)
        %gated = Mul(%left, %right)
        %y = Transpose(%gated)
        return %y: f32[2, 3]
    }";
    assert_snapshot!(searched(graph), @r#"
    opset "" 17
    graph g(%a: f32[2, 3], %b: f32[2, 3]) {
      const %y/Transpose = f32[2, 3] [1.0, 3.0, 5.0, 2.0, 4.0, 6.0]
      %y/Mul: f32[2, 3] = Mul(%b, %y/Transpose)
      %y/Sigmoid: f32[2, 3] = Sigmoid(%y/Mul)
      %y/Tanh: f32[2, 3] = Tanh(%a)
      %y: f32[2, 3] = Mul(%y/Tanh, %y/Sigmoid)
      return %y: f32[2, 3]
    }
    "#);
}

#[test]
fn different_orders_compose() {
    let graph = "graph g(%x: f32[2, 3, 4]) {
        %first = Transpose(%x) {perm = [1, 0, 2]}
        %active = Relu(%first)
        %y = Transpose(%active) {perm = [0, 2, 1]}
        return %y: f32[3, 4, 2]
    }";
    assert_snapshot!(searched(graph), @r#"
    opset "" 17
    graph g(%x: f32[2, 3, 4]) {
      %y/Relu: f32[2, 3, 4] = Relu(%x)
      %y: f32[3, 4, 2] = Transpose(%y/Relu) {perm = [1, 2, 0]}
      return %y: f32[3, 4, 2]
    }
    "#);
}

#[test]
fn a_condition_that_broadcasts_moves_with_its_values() {
    let graph = "graph g(%keep: bool[1, 1, 4], %x: f32[N, 3, 4]) {
        const %fill = f32[] [-1.0]
        %mask = Transpose(%keep) {perm = [0, 2, 1]}
        %values = Transpose(%x) {perm = [0, 2, 1]}
        %chosen = Where(%mask, %values, %fill)
        %y = Transpose(%chosen) {perm = [0, 2, 1]}
        return %y: f32[N, 3, 4]
    }";
    assert_snapshot!(searched(graph), @r#"
    opset "" 17
    graph g(%keep: bool[1, 1, 4], %x: f32[N, 3, 4]) {
      const %fill = f32[] [-1.0]
      %y: f32[N, 3, 4] = Where(%keep, %x, %fill)
      return %y: f32[N, 3, 4]
    }
    "#);
}

#[test]
fn nothing_moves_through_an_operator_with_an_axis() {
    assert_left_alone(
        "graph g(%x: f32[3, 3]) {
            %t = Transpose(%x)
            %p = Softmax(%t) {axis = 1}
            %y = Transpose(%p)
            return %y: f32[3, 3]
        }",
    );
}

#[test]
fn shared_work_is_not_repeated_to_save_a_transpose() {
    assert_left_alone(
        "graph g(%x: f32[2, 3]) {
            %t = Transpose(%x)
            %shared = Exp(%t)
            %y = Transpose(%shared)
            return %y: f32[2, 3], %shared: f32[3, 2]
        }",
    );
}

#[test]
fn the_search_ends_on_a_product_with_zeros() {
    let graph = "graph g(%x: f32[3, B, A, 2]) {
        const %zeros = f32[1, 1, 3, 2] [0, 0, 0, 0, 0, 0]
        %t = Transpose(%x) {perm = [2, 1, 0, 3]}
        %product = Mul(%zeros, %t)
        %y = Transpose(%product) {perm = [1, 0, 2, 3]}
        return %y: f32[B, A, 3, 2]
    }";
    assert_snapshot!(searched(graph), @r#"
    opset "" 17
    graph g(%x: f32[3, B, A, 2]) {
      const %y/Transpose = f32[1, 1, 3, 2] [0.0, 0.0, 0.0, 0.0, 0.0, 0.0]
      %y/Transpose_1: f32[B, A, 3, 2] = Transpose(%x) {perm = [1, 2, 0, 3]}
      %y: f32[B, A, 3, 2] = Mul(%y/Transpose, %y/Transpose_1)
      return %y: f32[B, A, 3, 2]
    }
    "#);
}
