//! The library's remedies, as flags.

use graphlathe::rewrite::Remedy;

/// What to type for a remedy.
pub fn spell(remedy: &Remedy) -> String {
    match remedy {
        Remedy::Opset(opset) => format!("give --opset {opset}"),
        Remedy::HigherOpset => "give a higher --opset".into(),
        Remedy::LowerOpset => "give a lower --opset".into(),
        Remedy::ConvertOnly => "use `convert` without --opset".into(),
        Remedy::FreezeWeights => "give --freeze-weights".into(),
        Remedy::FixShapes { dim } => {
            let dim = dim.as_deref().unwrap_or("NAME").escape_debug();
            format!("give --input-shape NAME=1,3,224,224 or --dim {dim}=1")
        }
        Remedy::Samples => "give real inputs with --calibration".into(),
        Remedy::Verify => "see --verify".into(),
    }
}
