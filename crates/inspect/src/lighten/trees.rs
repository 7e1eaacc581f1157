//! Made-up trees for an ensemble. Random links would not form trees, so they are laid out here.

use graphlathe_ir::{AttrValue, Bytes, Node, Op, Tensor};
use itertools::Itertools;

/// Whether an attribute has an entry for each tree, branch or leaf of an ensemble.
pub(super) fn describes_trees(node: &Node, attribute: &str) -> bool {
    const PREFIXES: [&str; 6] = ["nodes_", "target_", "class_", "leaf_", "tree_", "membership_"];
    let is_ensemble = matches!(
        node.op.id(),
        Op::TreeEnsemble | Op::TreeEnsembleClassifier | Op::TreeEnsembleRegressor
    );
    is_ensemble && PREFIXES.iter().any(|prefix| attribute.starts_with(prefix))
}

/// Makes balanced trees of lists that have the right lengths. Features, thresholds and weights stay.
///
/// In each tree the branches come first, and the children of node `k` are `2k + 1` and `2k + 2`.
pub(super) fn balance(node: &mut Node) {
    match node.op.id() {
        Op::TreeEnsembleClassifier => balance_with_leaves_as_nodes(node, "class"),
        Op::TreeEnsembleRegressor => balance_with_leaves_as_nodes(node, "target"),
        _ => balance_with_leaves_apart(node),
    }
}

fn len(node: &Node, list: &str) -> usize {
    node.ints(list).map_or(0, <[i64]>::len)
}

/// How many of `branches` each tree gets.
fn shares(branches: usize, trees: usize) -> impl Iterator<Item = i64> {
    (0..trees).map(move |tree| (branches / trees + usize::from(tree < branches % trees)) as i64)
}

/// The operators before version 5. The lists of their leaves' weights start with `prefix`.
fn balance_with_leaves_as_nodes(node: &mut Node, prefix: &str) {
    let ids = node.ints("nodes_treeids").unwrap_or_default();
    let Some((first, last)) = ids.iter().minmax().into_option() else { return };
    let mut trees = (last.abs_diff(*first) as usize).min(ids.len() - 1) + 1;
    // A tree has one leaf more than it has branches, so an odd number of nodes.
    trees += (ids.len() - trees) % 2;

    let [mut tree_ids, mut node_ids, mut if_true, mut if_false] = [const { Vec::new() }; 4];
    let mut modes = Vec::new();
    let mut leaves = Vec::new();
    for (tree, branches) in (0..).zip(shares((ids.len() - trees) / 2, trees)) {
        for id in 0..=2 * branches {
            let is_branch = id < branches;
            tree_ids.push(tree);
            node_ids.push(id);
            if_true.push(if is_branch { 2 * id + 1 } else { 0 });
            if_false.push(if is_branch { 2 * id + 2 } else { 0 });
            modes.push(Bytes::from(if is_branch { "BRANCH_LEQ" } else { "LEAF" }));
            if !is_branch {
                leaves.push((tree, id));
            }
        }
    }
    let weights = len(node, &format!("{prefix}_ids"));
    let (weight_trees, weight_nodes): (Vec<i64>, Vec<i64>) =
        (0..weights).map(|weight| leaves[weight * leaves.len() / weights]).unzip();
    node.set_attribute("nodes_treeids", tree_ids);
    node.set_attribute("nodes_nodeids", node_ids);
    node.set_attribute("nodes_truenodeids", if_true);
    node.set_attribute("nodes_falsenodeids", if_false);
    node.set_attribute("nodes_modes", AttrValue::Strings(modes));
    node.set_attribute(&format!("{prefix}_treeids"), weight_trees);
    node.set_attribute(&format!("{prefix}_nodeids"), weight_nodes);
}

/// TreeEnsemble, whose nodes are all branches and are numbered through all trees.
fn balance_with_leaves_apart(node: &mut Node) {
    let all_branches = len(node, "nodes_featureids");
    let leaves = len(node, "leaf_targetids");
    let mut next_leaf = (0..leaves as i64).cycle();
    let mut roots = Vec::new();
    // For the true side and the false side.
    let [mut children, mut are_leaves] = [const { [Vec::new(), Vec::new()] }; 2];
    for branches in shares(all_branches, len(node, "tree_roots")) {
        let root = children[0].len() as i64;
        roots.push(root);
        for (id, side) in (0..branches).cartesian_product(0..2) {
            let child = 2 * id + 1 + side as i64;
            let is_leaf = child >= branches;
            children[side].push(if is_leaf { next_leaf.next().unwrap_or(0) } else { root + child });
            are_leaves[side].push(i64::from(is_leaf));
        }
    }
    node.set_attribute("tree_roots", roots);
    for ((side, children), are_leaves) in ["true", "false"].iter().zip(children).zip(are_leaves) {
        node.set_attribute(&format!("nodes_{side}nodeids"), children);
        node.set_attribute(&format!("nodes_{side}leafs"), are_leaves);
    }
    // Every branch compares with its threshold, so none has a set of members.
    node.set_attribute("nodes_modes", Tensor::vector(&vec![0u8; all_branches]));
    let others = node.attributes().iter().filter(|attribute| attribute.name != "membership_values");
    node.set_attributes(others.cloned().collect());
}
