//! Builds a small classifier from nothing, optimizes it, and saves it: `build_model [FILE]`.

use graphlathe::prelude::*;

fn main() -> Result<(), Error> {
    let mut builder = Builder::new("classifier", 17);
    let x = builder.input("x", Type::tensor(DType::F32, [Dim::symbol("batch"), Dim::Fixed(3)]));
    let weights = builder.weight("w", Tensor::from_slice(&[3, 2], &[1f32, 0., 0., 1., -1., 1.])?);
    let bias = builder.weight("b", Tensor::vector(&[0.5f32, -0.5]));
    let product = builder.op(Op::MatMul, &[x, weights], attrs![])?;
    let scores = builder.op(Op::Add, &[product, bias], attrs![])?;
    let odds = builder.op(Op::Softmax, &[scores], attrs![axis = -1])?;
    builder.output("odds", odds);

    let mut steps = 0;
    let mut count = |_: &str| {
        steps += 1;
        std::ops::ControlFlow::Continue(())
    };
    let mut compiler = Compiler::default();
    compiler.hooks.push(&mut count);
    let (model, report) = compiler.optimize(builder.finish()?, None)?;
    println!("{model}\n{report}steps      {steps}");

    if let Some(path) = std::env::args_os().nth(1) {
        print!("{}", graphlathe::save(&model, path)?);
    }
    Ok(())
}
