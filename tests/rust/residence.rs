//! Passes release the weights that they read, since reading even a bias can map megabytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use graphlathe::ir::Storage;
use graphlathe::prelude::*;

struct Watched {
    bytes: Vec<u8>,
    resident: AtomicBool,
}

impl Storage for Watched {
    fn bytes(&self) -> &[u8] {
        self.resident.store(true, Ordering::Relaxed);
        &self.bytes
    }

    fn release(&self, _: Range<usize>) {
        self.resident.store(false, Ordering::Relaxed);
    }
}

#[test]
fn simplify_leaves_no_weight_resident() -> Result<(), Error> {
    let mut builder = Builder::new("layers", 17);
    let mut x = builder.input("x", Type::tensor(DType::F32, [4, 64]));
    let mut watched = Vec::new();
    for (index, op) in [Op::MatMul, Op::Add, Op::Mul, Op::Sub, Op::Div].into_iter().enumerate() {
        let shape: &[usize] = if op == Op::MatMul { &[64, 64] } else { &[64] };
        let numbers = (1..=shape.iter().product::<usize>()).map(|n| (n + index) as f32);
        let bytes: Vec<u8> = numbers.flat_map(f32::to_le_bytes).collect();
        let all = 0..bytes.len();
        let storage = Arc::new(Watched { bytes, resident: false.into() });
        let tensor = Tensor::view(DType::F32, shape, storage.clone(), all.clone())?;
        storage.release(all);
        let weight = builder.weight(format!("w{index}"), tensor);
        x = builder.op(op, &[x, weight], attrs![])?;
        x = builder.op(Op::Tanh, &[x], attrs![])?;
        watched.push((op, storage));
    }
    builder.output("y", x);
    // Only this pass: a later one could release what it left resident.
    graphlathe::passes::run(&mut builder.finish()?, "infer-shapes,simplify")?;
    watched.retain(|(_, storage)| storage.resident.load(Ordering::Relaxed));
    assert_eq!(watched.iter().map(|(op, _)| *op).collect::<Vec<_>>(), [Op::Other; 0]);
    Ok(())
}
