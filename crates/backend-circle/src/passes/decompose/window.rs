//! Sliding windows, and the one kind of padding that Circle's operators do by themselves.

use graphlathe_ir::{Graph, Node, NodeId, ValueId};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite};

use crate::opcode::{SAME, VALID};
use crate::passes::axes::element_count;
use crate::passes::emit::{pad, reshape};
use crate::passes::matchers::{result_sizes, sizes};

/// The bound on each number of a window, which keeps their products from overflowing.
const MAX_SIZE: i64 = 1 << 20;

/// A window along one axis.
#[derive(Clone, Copy)]
pub struct Window {
    pub input: i64,
    pub output: i64,
    pub kernel: i64,
    pub stride: i64,
    pub dilation: i64,
    /// The padding before and after, as the node states or implies it.
    pub pads: [i64; 2],
}

impl Window {
    /// The window along the axis of size 1 that is added to an input with one spatial axis.
    const FLAT: Window =
        Window { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pads: [0, 0] };

    /// One for each axis of a node's input behind its channels.
    pub fn all(graph: &Graph, id: NodeId, kernel: &[i64]) -> Rewrite<Vec<Window>> {
        let [x] = graph.operands(id)?;
        let from = sizes(graph, x)?;
        let to = result_sizes(graph, id)?;
        let window = |axis: usize| Window::along(&graph[id], &from, &to, kernel, axis);
        let windows = (0..kernel.len()).map(window).collect::<Option<_>>();
        windows.or_decline("its window or its padding is out of range")
    }

    /// The window along a spatial `axis`, of a node that takes the shape `from` to the shape `to`.
    fn along(node: &Node, from: &[i64], to: &[i64], kernel: &[i64], axis: usize) -> Option<Window> {
        let listed = |name: &str, index: usize, default: i64| {
            node.ints(name).and_then(|all| all.get(index).copied()).unwrap_or(default)
        };
        let mut window = Window {
            input: *from.get(axis + 2)?,
            output: *to.get(axis + 2)?,
            kernel: kernel[axis],
            stride: listed("strides", axis, 1),
            dilation: listed("dilations", axis, 1),
            pads: [listed("pads", axis, 0), listed("pads", axis + kernel.len(), 0)],
        };
        let all = window.overhang();
        let half = all / 2;
        match node.string("auto_pad")? {
            "SAME_UPPER" => window.pads = [half, all - half],
            "SAME_LOWER" => window.pads = [all - half, half],
            "VALID" => window.pads = [0, 0],
            _ => {}
        }
        if window.is_in_range() { Some(window) } else { None }
    }

    fn is_in_range(self) -> bool {
        [self.kernel, self.stride, self.dilation].iter().all(|size| (1..=MAX_SIZE).contains(size))
            && self.pads.iter().all(|pad| (0..MAX_SIZE).contains(pad))
    }

    /// From its first element to its last.
    pub fn extent(self) -> i64 {
        (self.kernel - 1).saturating_mul(self.dilation).saturating_add(1)
    }

    /// By how much all its positions together are longer than the input.
    fn overhang(self) -> i64 {
        let covered = (self.output - 1).saturating_mul(self.stride).saturating_add(self.extent());
        (covered - self.input).max(0)
    }

    /// The padding that some position reads.
    pub fn read_pads(self) -> [i64; 2] {
        [self.pads[0], (self.overhang() - self.pads[0]).max(0)]
    }

    /// Whether Circle's `SAME` pads like this.
    pub fn is_same(self) -> bool {
        self.output == (self.input - 1) / self.stride + 1 && self.pads[0] == self.overhang() / 2
    }

    /// Where each element lies at one position; it may be in the padding.
    pub fn taps(self, position: i64) -> impl Iterator<Item = i64> + Clone {
        let start = position * self.stride - self.pads[0];
        (0..self.kernel).map(move |tap| start + tap * self.dilation)
    }

    /// Those of [`Window::taps`] that are not in the padding.
    pub fn taps_in_input(self, position: i64) -> impl Iterator<Item = i64> + Clone {
        self.taps(position).filter(move |at| (0..self.input).contains(at))
    }
}

/// An operand with its channels last, as the four axes that a kernel takes.
pub struct Image {
    pub value: ValueId,
    /// [`SAME`] or [`VALID`], for the kernel's attribute.
    pub padding: &'static str,
    windows: [Window; 2],
}

impl Image {
    /// `x` has one or two axes of `windows` before its channels, and all before those are a batch.
    /// It is padded with `fill`, unless the kernel `may_pad` and does so in the same way.
    pub fn new(
        patch: &mut Patch<'_>,
        x: ValueId,
        windows: &[Window],
        may_pad: bool,
        fill: f64,
    ) -> Rewrite<Image> {
        let shape = sizes(patch, x)?;
        let batch = element_count(&shape[..shape.len() - 1 - windows.len()]);
        let windows = match *windows {
            [only] => [Window::FLAT, only],
            [rows, columns] => [rows, columns],
            _ => return Err(Declined::NoMatch),
        };
        let [rows, columns] = windows;
        let image = reshape(patch, x, &[batch, rows.input, columns.input, shape[shape.len() - 1]]);
        let pads = [[0, 0], rows.read_pads(), columns.read_pads(), [0, 0]];
        let needs_padding = pads != [[0, 0]; 4];
        if needs_padding && may_pad && rows.is_same() && columns.is_same() {
            return Ok(Image { value: image, padding: SAME, windows });
        }
        Ok(Image { value: pad(patch, image, &pads, fill), padding: VALID, windows })
    }

    /// One number for the height and one for the width.
    pub fn each(&self, field: fn(Window) -> i64) -> Vec<i64> {
        self.windows.map(field).to_vec()
    }
}

/// The shape of a node's result with its channels last.
pub fn channels_last(graph: &Graph, node: NodeId) -> Rewrite<Vec<i64>> {
    let mut shape = result_sizes(graph, node)?;
    shape[1..].rotate_left(1);
    Ok(shape)
}
