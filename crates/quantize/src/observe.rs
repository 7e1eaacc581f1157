//! Gathers what fitting needs of a layer's input, one batch at a time.

use graphlathe_ir::Tensor;
use itertools::{Itertools, izip};

use crate::ranges::{Layout, channels_and_run};
use crate::weights::words;

/// Steps of this share of a range spread out evenly, and fall in with no period of the data.
const GOLDEN_SECTION: f64 = 0.618_033_988_749_895;

/// How a kernel moves along one axis of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Its taps along that axis.
    pub size: usize,
    /// The distance of one position from the next.
    pub stride: usize,
    /// The distance of one tap from the next.
    pub dilation: usize,
    /// The zeros before and after the image.
    pub pads: [usize; 2],
}

impl Window {
    /// The same positions, with a single tap.
    pub fn centre(self) -> Window {
        Window { size: 1, pads: [0, 0], ..self }
    }

    fn positions(&self, length: usize) -> usize {
        let extent = (self.size - 1) * self.dilation + 1;
        (length + self.pads[0] + self.pads[1]).saturating_sub(extent) / self.stride + 1
    }

    /// What a tap reads at one position; `None` for padding.
    fn coordinate(&self, position: usize, tap: usize, length: usize) -> Option<usize> {
        let coordinate =
            (position * self.stride + tap * self.dilation).checked_sub(self.pads[0])?;
        if coordinate < length { Some(coordinate) } else { None }
    }
}

/// Keeps some of the rows that a layer multiplies its weights by. For a convolution, a row is
/// what the kernel sees at one position.
pub struct Observer {
    /// One for each axis of an image, and none for a product.
    windows: Vec<Window>,
    rows_per_batch: usize,
    pub(crate) channels: usize,
    /// One after the other.
    pub(crate) rows: Vec<f32>,
    /// The batches so far, and all their rows, kept or not.
    batches: usize,
    rows_seen: usize,
}

impl Observer {
    /// Keeps up to `rows_per_batch` rows of each batch, spread over all of it.
    pub fn new(channels: usize, windows: Vec<Window>, rows_per_batch: usize) -> Observer {
        Observer { windows, rows_per_batch, channels, rows: Vec::new(), batches: 0, rows_seen: 0 }
    }

    /// The length of a row.
    pub(crate) fn depth(&self) -> usize {
        self.channels * self.windows.iter().map(|window| window.size).product::<usize>()
    }

    /// How many rows the layer works on in one run, on average.
    pub fn rows_per_run(&self) -> f64 {
        self.rows_seen as f64 / self.batches.max(1) as f64
    }

    /// Takes in the layer's input on one batch.
    pub fn add(&mut self, tensor: &Tensor) {
        let layout = if self.windows.is_empty() { Layout::Rows } else { Layout::Image };
        let Some((channels, pixels)) = channels_and_run(tensor, layout) else { return };
        if channels != self.channels {
            return;
        }
        let lengths = &tensor.shape()[tensor.shape().len() - self.windows.len()..];
        let positions = izip!(&self.windows, lengths).map(|(window, &n)| window.positions(n));
        let positions = positions.collect_vec();
        let rows_per_image: usize = positions.iter().product();
        let count = tensor.len() / (channels * pixels) * rows_per_image;

        let bytes = tensor.bytes();
        for row in self.chosen_rows(count) {
            let image = &words(&bytes)[row / rows_per_image * channels * pixels..];
            for offset in self.taps(row % rows_per_image, &positions, lengths) {
                let Some(offset) = offset else {
                    self.rows.resize(self.rows.len() + channels, 0.0);
                    continue;
                };
                let pixel = image[offset..].iter().step_by(pixels).take(channels);
                self.rows.extend(pixel.map(|word| f32::from_le_bytes(*word)));
            }
        }
        self.batches += 1;
        self.rows_seen += count;
    }

    /// One row from each of several stretches of equal length.
    fn chosen_rows(&self, count: usize) -> Vec<usize> {
        let kept = self.rows_per_batch.min(count);
        let row = |index: usize| {
            let (start, end) = (index * count / kept, (index + 1) * count / kept);
            let share = ((self.rows_seen + index) as f64 * GOLDEN_SECTION).fract();
            start + (share * (end - start) as f64) as usize
        };
        (0..kept).map(row).collect()
    }

    /// For each tap, the pixel that it reads at `position`. A product has one tap.
    fn taps(&self, position: usize, positions: &[usize], lengths: &[usize]) -> Vec<Option<usize>> {
        let mut offsets = vec![Some(0)];
        for (axis, (window, &length)) in izip!(&self.windows, lengths).enumerate() {
            let along =
                position / positions[axis + 1..].iter().product::<usize>() % positions[axis];
            let extended = |(outer, tap): (Option<usize>, usize)| {
                Some(outer? * length + window.coordinate(along, tap, length)?)
            };
            offsets = offsets.into_iter().cartesian_product(0..window.size).map(extended).collect();
        }
        offsets
    }
}
