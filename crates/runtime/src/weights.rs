//! Weights are fed to the runtime like inputs. It then neither parses nor copies them, and the
//! limit of 2 GiB on a model's message does not apply.

use std::io;
use std::ops::Range;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{DType, Graph, Model, Name, Names, Source, Tensor, Weight};
use memmap2::MmapMut;
use rayon::prelude::*;

/// Smaller weights stay in the model, where the runtime's shape inference can read them.
const DETACH_FROM: usize = 8192;
const ALIGNMENT: usize = 64;

/// The model with its large weights as inputs, and their values. Notes are dropped.
pub(crate) fn detach_weights(model: &Model) -> (Model, Feeds) {
    let mut skeleton = model.clone();
    let graph = &mut skeleton.graph;
    let mut detached = Vec::new();
    for value in graph.values().collect::<Vec<_>>() {
        graph[value].notes = None;
        let Some(Weight::Dense(tensor)) = graph[value].weight.clone() else { continue };
        let plain = tensor.dtype() != DType::Str && tensor.dtype().bits() >= 8;
        if tensor.byte_len() < DETACH_FROM || !plain || graph.is_output(value) {
            continue;
        }
        match graph[value].source() {
            Source::Constant => drop(graph.make_input(value, Graph::MAIN)),
            _ if graph[value].block() == Graph::MAIN => graph[value].weight = None,
            _ => continue,
        }
        detached.push((value, tensor));
    }
    graph.walk().into_iter().for_each(|node| graph[node].notes = None);
    let names = Names::scoped(graph);
    let weights =
        detached.into_iter().map(|(value, tensor)| (names[value].clone(), tensor)).collect();
    (skeleton, weights)
}

/// Tensors whose bytes are in memory and aligned. Those that were so already are not copied.
pub(crate) struct Resident {
    /// With the place of the copy, if there is one.
    tensors: Vec<(Name, Tensor, Option<Range<usize>>)>,
    copies: MmapMut,
}

impl Resident {
    pub fn new(tensors: Feeds) -> io::Result<Resident> {
        let mut end = 0;
        let place = |(name, tensor): (Name, Tensor)| {
            let width = tensor.dtype().bits().div_ceil(8);
            let usable = width == 0
                || tensor.as_bytes().is_some_and(|bytes| bytes.as_ptr().addr() % width == 0);
            let copy = (!usable).then(|| end..end + tensor.byte_len());
            end = copy.as_ref().map_or(end, |copy| copy.end.next_multiple_of(ALIGNMENT));
            (name, tensor, copy)
        };
        let tensors: Vec<_> = tensors.into_iter().map(place).collect();
        let mut copies = MmapMut::map_anon(end.max(1))?;
        // Only advice: with small pages, faults take longer than the copy itself.
        #[cfg(target_os = "linux")]
        let _ = copies.advise(memmap2::Advice::HugePage);

        let (mut rest, mut jobs) = (&mut copies[..], Vec::new());
        for (_, tensor, _) in tensors.iter().filter(|(.., copy)| copy.is_some()) {
            let (padded, later) = rest.split_at_mut(tensor.byte_len().next_multiple_of(ALIGNMENT));
            let pieces =
                padded[..tensor.byte_len()].chunks_mut(Tensor::CHUNK * tensor.dtype().bits() / 8);
            jobs.extend(tensor.chunks().zip(pieces).map(|(chunk, piece)| (tensor, chunk, piece)));
            rest = later;
        }
        jobs.into_par_iter().for_each(|(tensor, chunk, piece)| {
            tensor.read_into(chunk.clone(), piece);
            tensor.release(chunk);
        });
        Ok(Resident { tensors, copies })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Tensor, &[u8])> {
        self.tensors.iter().map(|(name, tensor, copy)| {
            (
                name,
                tensor,
                copy.clone()
                    .map_or(tensor.as_bytes().unwrap_or_default(), |copy| &self.copies[copy]),
            )
        })
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        self.tensors
            .iter()
            .filter(|(.., copy)| copy.is_none())
            .for_each(|(_, tensor, _)| tensor.release(0..tensor.len()));
    }
}
