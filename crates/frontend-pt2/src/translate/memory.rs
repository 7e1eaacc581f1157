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

impl<'a> Tensor<'a> {
    fn update(&mut self, value: Val<'a>, writes: usize) {
        value.retype(&self.value.ty());
        self.value = value;
        self.writes = writes;
    }
}

#[derive(Default)]
struct Storage {
    writes: usize,
    /// Why it may not be written, if it may not.
    read_only: Option<&'static str>,
}

/// The current value of every tensor of the program.
#[derive(Default)]
pub struct Memory<'a> {
    tensors: Vec<Tensor<'a>>,
    storages: Vec<Storage>,
}

impl<'a> Memory<'a> {
    /// A tensor with a storage of its own.
    pub fn add(&mut self, value: Val<'a>) -> Slot {
        self.storages.push(Storage::default());
        self.push(Tensor { value, view: None, storage: self.storages.len() - 1, writes: 0 })
    }

    /// A tensor that shares the storage of the view's parent.
    pub fn add_view(&mut self, value: Val<'a>, view: View<'a>) -> Slot {
        let storage = self.tensors[view.parent.0].storage;
        let writes = self.storages[storage].writes;
        self.push(Tensor { value, view: Some(view), storage, writes })
    }

    fn push(&mut self, tensor: Tensor<'a>) -> Slot {
        self.tensors.push(tensor);
        Slot(self.tensors.len() - 1)
    }

    /// Makes any write to the tensor's storage fail with `reason`.
    pub fn forbid_writes(&mut self, slot: Slot, reason: &'static str) {
        self.storages[self.tensors[slot.0].storage].read_only = Some(reason);
    }

    /// Whether the tensor, or another view of its storage, has been written.
    pub fn was_written(&self, slot: Slot) -> bool {
        self.storages[self.tensors[slot.0].storage].writes > 0
    }

    /// The tensor's value after all writes so far.
    pub fn read(&mut self, mut slot: Slot) -> Lowered<Val<'a>> {
        let writes = self.storages[self.tensors[slot.0].storage].writes;
        // Climb to the nearest ancestor that is up to date, then apply the views on the way again.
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
            self.tensors[slot.0].update(value, writes);
        }
        Ok(value)
    }

    /// Gives the tensor a new value, and with it each tensor that it is a view of.
    pub fn write(&mut self, mut slot: Slot, mut value: Val<'a>) -> Lowered<()> {
        // The inverses need every ancestor as it is just before the write.
        self.read(slot)?;
        let storage = &mut self.storages[self.tensors[slot.0].storage];
        if let Some(reason) = storage.read_only {
            return Err(reason.into());
        }
        storage.writes += 1;
        loop {
            let tensor = &mut self.tensors[slot.0];
            tensor.update(value, storage.writes);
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
        if let Some(first) = call.args.first_mut()
            && let Arg::Tensor(source, _) = &mut first.value
        {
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
