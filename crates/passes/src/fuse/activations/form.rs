//! A normal form for functions of one variable: `p(x) + q(x) * f(g(x))`, where `p` and `q` are
//! polynomials and `g` is such a form again. Arithmetic gives `None` if its result has no such form.

/// Coefficients from the constant term up.
pub type Polynomial = [f64; 4];

const ZERO: Polynomial = [0.0; 4];
pub const ONE: Polynomial = [1.0, 0.0, 0.0, 0.0];
pub const X: Polynomial = [0.0, 1.0, 0.0, 0.0];

/// `None` if the degree is too high.
fn product(a: Polynomial, b: Polynomial) -> Option<Polynomial> {
    let mut result = ZERO;
    for (i, a) in a.iter().enumerate() {
        for (j, b) in b.iter().enumerate() {
            if a * b != 0.0 {
                *result.get_mut(i + j)? += a * b;
            }
        }
    }
    Some(result)
}

/// What a form can call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Abs,
    /// To the range from 0 to 1.
    Clamp,
    Erf,
    Exp,
    Inverse,
    Sigmoid,
    Softplus,
    Tanh,
}

/// `function(argument)`.
#[derive(Clone, Debug)]
pub struct Call {
    pub function: Function,
    pub argument: Box<Form>,
}

/// `addend + factor * call`. Without a call it is the polynomial `addend`.
#[derive(Clone, Debug)]
pub struct Form {
    pub addend: Polynomial,
    pub factor: Polynomial,
    pub call: Option<Call>,
}

impl Form {
    pub fn polynomial(addend: Polynomial) -> Form {
        Form { addend, factor: ZERO, call: None }
    }

    /// `offset + slope * x`.
    pub fn line(offset: f64, slope: f64) -> Form {
        Form::polynomial([offset, slope, 0.0, 0.0])
    }

    pub fn number(number: f64) -> Form {
        Form::line(number, 0.0)
    }

    /// `function(self)`.
    pub fn apply(self, function: Function) -> Form {
        Form { addend: ZERO, factor: ONE, call: Some(Call { function, argument: Box::new(self) }) }
    }

    pub fn scaled(self, by: f64) -> Form {
        Form {
            addend: self.addend.map(|coefficient| coefficient * by),
            factor: self.factor.map(|coefficient| coefficient * by),
            call: self.call,
        }
    }

    /// One of the two forms must be a polynomial.
    pub fn plus(self, other: Form) -> Option<Form> {
        match (&self.call, &other.call) {
            (_, None) => {
                let addend = std::array::from_fn(|power| self.addend[power] + other.addend[power]);
                Some(Form { addend, ..self })
            }
            (None, Some(_)) => other.plus(self),
            (Some(_), Some(_)) => None,
        }
    }

    /// One of the two forms must be a polynomial.
    pub fn times(self, other: Form) -> Option<Form> {
        match (&self.call, &other.call) {
            (_, None) => Some(Form {
                addend: product(self.addend, other.addend)?,
                factor: product(self.factor, other.addend)?,
                call: self.call,
            }),
            (None, Some(_)) => other.times(self),
            (Some(_), Some(_)) => None,
        }
    }

    /// `1 / self`. That of `1 + exp(g)` is `sigmoid(-g)`.
    pub fn inverse(self) -> Form {
        if let Some(exponent) = self.exponent_of_one_plus_exp() {
            return exponent.scaled(-1.0).apply(Function::Sigmoid);
        }
        match self {
            Form { addend: [number, 0.0, 0.0, 0.0], call: None, .. } => {
                Form::number(number.recip())
            }
            _ => self.apply(Function::Inverse),
        }
    }

    /// `log(self)`, which has a form only as `log(1 + exp(g)) = softplus(g)`.
    pub fn log(self) -> Option<Form> {
        Some(self.exponent_of_one_plus_exp()?.apply(Function::Softplus))
    }

    /// `self`, clamped to the range from `low` to `high`.
    pub fn clamped(self, low: f64, high: f64) -> Option<Form> {
        let width = high - low;
        if !width.is_normal() {
            return None;
        }
        let in_unit_range = self.plus(Form::number(-low))?.scaled(width.recip());
        in_unit_range.apply(Function::Clamp).scaled(width).plus(Form::number(low))
    }

    /// `g`, if this is exactly `1 + exp(g)`.
    fn exponent_of_one_plus_exp(&self) -> Option<Form> {
        let Call { function, argument } = self.call.as_ref()?;
        let is_one_plus = self.addend == ONE && self.factor == ONE;
        if is_one_plus && *function == Function::Exp { Some(Form::clone(argument)) } else { None }
    }

    /// Whether each coefficient is within a relative `tolerance` of that of `other`.
    pub fn is_near(&self, other: &Form, tolerance: f64) -> bool {
        let near = |a: &Polynomial, b: &Polynomial| {
            a.iter().zip(b).all(|(a, b)| (a - b).abs() <= tolerance * b.abs())
        };
        let calls_agree = match (&self.call, &other.call) {
            (Some(a), Some(b)) => {
                a.function == b.function && a.argument.is_near(&b.argument, tolerance)
            }
            (None, None) => true,
            _ => false,
        };
        calls_agree && near(&self.addend, &other.addend) && near(&self.factor, &other.factor)
    }
}
