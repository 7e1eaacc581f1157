//! Sizes as SymPy prints them: `Mul(Integer(3), Symbol('s77', positive=True, integer=True))`.

use graphlathe_ir::Dim;

const MAX_DEPTH: usize = 32;
const MAX_POWER: i64 = 8;

/// Unknown if the text is anything but integer arithmetic.
pub fn parse(mut text: &str) -> Dim {
    expression(&mut text, 0).filter(|_| text.is_empty()).unwrap_or(Dim::Unknown)
}

/// Takes one call off the front of `text`.
fn expression(text: &mut &str, depth: usize) -> Option<Dim> {
    let (function, rest) = text.split_once('(').filter(|_| depth < MAX_DEPTH)?;
    *text = rest;
    if let "Integer" | "Symbol" = function {
        let (inside, rest) = text.split_once(')')?;
        *text = rest;
        return match function {
            "Integer" => inside.parse().ok().map(Dim::Fixed),
            _ => inside.split('\'').nth(1).map(Dim::symbol),
        };
    }
    let mut value = expression(text, depth + 1)?;
    while let Some(rest) = text.strip_prefix(", ") {
        *text = rest;
        value = apply(function, value, expression(text, depth + 1)?)?;
    }
    *text = text.strip_prefix(')')?;
    // A function of one argument is a rounding or a conversion.
    apply(function, Dim::ONE, Dim::ONE).map(|_| value)
}

fn apply(function: &str, a: Dim, b: Dim) -> Option<Dim> {
    Some(match (function, &b) {
        ("Add", _) => a + b,
        ("Mul", _) => a * b,
        ("Max", _) => a.maximum(b),
        ("Min", _) => a.minimum(b),
        ("FloorDiv" | "CleanDiv", _) => a.floor_div(b),
        ("Mod" | "PythonMod", _) => a.clone() - a.floor_div(&b) * b,
        ("Pow" | "PowByNatural", &Dim::Fixed(power @ 0..=MAX_POWER)) => {
            Dim::product(std::iter::repeat_n(&a, power as usize))
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_integer_arithmetic() {
        let (s, text) = (Dim::symbol("s7"), "Symbol('s7', positive=True, integer=True)");
        let read = |pattern: &str| parse(&pattern.replace('#', text));
        assert_eq!(read("Add(Mul(Integer(3), #, #), Integer(-1))"), s.clone() * &s * 3 - 1);
        assert_eq!(read("FloorDiv(Pow(#, Integer(2)), Integer(4))"), (s.clone() * &s).floor_div(4));
        assert_eq!(read("PythonMod(Integer(-7), Integer(4))"), Dim::ONE);
        for unknown in ["TruncToInt(#)", "Pow(#, Integer(-1))", "Add(#, #", "#)", ""] {
            assert_eq!(read(unknown), Dim::Unknown, "{unknown}");
        }
        assert_eq!(parse(&"Add(".repeat(100_000)), Dim::Unknown);
    }
}
