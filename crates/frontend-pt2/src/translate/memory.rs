//! Which tensors share memory, so that in-place operators can become ordinary ones.
//!
//! The views of one storage form a tree. A write to a view is carried up to the root by the inverse
//! of each view operator. Any other view is computed again from the root when it is next read.

use std::rc::Rc;

use crate::build::Val;
use crate::call::{Arg, Call, Lowered, ensure};
use crate::ops::{Inverse, Rule};

/// One tensor of the program. Several names can mean the same one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slot(usize);

/// How a tensor was made from the one that it views.
#[derive(Clone)]
pub struct View<'a> {
    pub parent: Slot,
    pub rule: &'static Rule,
    pub inverse: Inverse,
    pub call: Rc<Call<'a>>,
    /// Which of the call's results it is.
    pub index: usize,
}

struct Tensor<'a> {
    value: Val<'a>,
    view: Option<View<'a>>,
    storage: usize,
    /// How many writes to the storage `value` reflects.
    writes: usize,
}

#[derive(Default)]
struct Storage {
    writes: usize,
    /// Why it may not be written.
    frozen: Option<&'static str>,
}

#[derive(Default)]
pub struct Memory<'a> {
    tensors: Vec<Tensor<'a>>,
    storages: Vec<Storage>,
}

impl<'a> Memory<'a> {
    /// A tensor with a storage of its own, unless it is a view.
    pub fn add(&mut self, value: Val<'a>, view: Option<View<'a>>) -> Slot {
        let shared = view.as_ref().map(|view| self.tensors[view.parent.0].storage);
        let storage = shared.unwrap_or_else(|| {
            self.storages.push(Storage::default());
            self.storages.len() - 1
        });
        self.tensors.push(Tensor { value, view, storage, writes: self.storages[storage].writes });
        Slot(self.tensors.len() - 1)
    }

    /// Makes any write to the tensor's storage fail with `reason`.
    pub fn freeze(&mut self, slot: Slot, reason: &'static str) {
        self.storages[self.tensors[slot.0].storage].frozen = Some(reason);
    }

    pub fn was_written(&self, slot: Slot) -> bool {
        self.storages[self.tensors[slot.0].storage].writes > 0
    }

    /// The tensor's value after all writes so far.
    pub fn read(&mut self, mut slot: Slot) -> Lowered<Val<'a>> {
        let writes = self.storages[self.tensors[slot.0].storage].writes;
        let mut stale = Vec::new();
        while let Tensor { view: Some(view), writes: seen, .. } = &self.tensors[slot.0]
            && *seen != writes
        {
            stale.push((slot, view.clone()));
            slot = view.parent;
        }
        let mut value = self.tensors[slot.0].value;
        for (slot, view) in stale.into_iter().rev() {
            value = view.apply(value)?;
            value.retype(&self.tensors[slot.0].value.ty());
            (self.tensors[slot.0].value, self.tensors[slot.0].writes) = (value, writes);
        }
        Ok(value)
    }

    pub fn write(&mut self, mut slot: Slot, mut value: Val<'a>) -> Lowered<()> {
        // The inverses need every ancestor as it is just before the write.
        self.read(slot)?;
        let storage = &mut self.storages[self.tensors[slot.0].storage];
        storage.frozen.map_or(Ok(()), Err)?;
        storage.writes += 1;
        loop {
            let tensor = &mut self.tensors[slot.0];
            value.retype(&tensor.value.ty());
            (tensor.value, tensor.writes) = (value, storage.writes);
            let Some(view) = tensor.view.clone() else { return Ok(()) };
            slot = view.parent;
            value = view.undo(self.tensors[slot.0].value, value)?;
        }
    }
}

impl<'a> View<'a> {
    /// The view's call, on another value of the parent.
    fn call_on(&self, parent: Val<'a>) -> Call<'a> {
        let mut call = Call::clone(&self.call);
        if let Some((_, Arg::Tensor(source, _), _)) = call.args.first_mut() {
            *source = parent;
        }
        call
    }

    fn apply(&self, parent: Val<'a>) -> Lowered<Val<'a>> {
        let results = self.rule.apply(&self.call_on(parent))?;
        ensure(self.index < results.len(), "it writes to a view that has no translation")?;
        Ok(results[self.index])
    }

    /// `parent`, with `part` in the place that the view shows.
    fn undo(&self, parent: Val<'a>, part: Val<'a>) -> Lowered<Val<'a>> {
        match self.inverse {
            Inverse::Reshape => Ok(part.reshape(&parent.sizes())),
            Inverse::By(inverse) => inverse(&self.call_on(parent), part),
            Inverse::Scatter => Ok(parent.put(self.apply(parent.positions())?, part, "none")),
        }
    }
}
