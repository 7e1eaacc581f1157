//! Fuses `x / (1 + |x|)` into Softsign, with a rule that runs beside the built-in ones.

use graphlathe::prelude::*;

fn softsign(patch: &mut Patch<'_>, div: NodeId) -> Rewrite {
    let [x, denominator] = patch.operands(div)?;
    let add = patch.made_by(denominator, Op::Add).or_no_match()?;
    let abs = |(one, size)| Some((one, patch.made_by(size, Op::Abs)?));
    let (one, abs) = patch.commuted(add).find_map(abs).or_no_match()?;
    matches(patch.operands(abs)? == [x])?;
    ensure(patch.item(one) == Some(1.0), "the constant is not 1")?;
    patch.require(Op::Softsign, patch.dtype(x)?)?;

    patch.absorb(add);
    patch.absorb(abs);
    let fused = op!(patch, Softsign(x));
    patch.finish(fused)
}

fn main() -> Result<(), Error> {
    let model: Model = r#"graphlathe 1 model {ir_version = 8} opset "" 17
        graph g(%x: f32[N, 4]) {
            const %one = f32[] [1.0]
            %size = Abs(%x)  %sum = Add(%size, %one)  %y = Div(%x, %sum)
            return %y: f32[N, 4]
        }"#
    .parse()?;
    let rule = Rule { name: "softsign", roots: &[Op::Div], rewrite: softsign };
    let mut compiler = Compiler::default();
    compiler.registry.register(PassInfo::of_rules("fuse-softsign", "Makes Softsign.", vec![rule]));
    let (model, report) = compiler.transform(model, "simplify,fuse-softsign".parse()?)?;
    assert_eq!(report.after.size.nodes, 1);
    println!("{model}");
    Ok(())
}
