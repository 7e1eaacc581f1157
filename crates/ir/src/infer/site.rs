//! One node as a shape rule sees it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::contents::{MAX_CONTENTS, Table, contents_of, fits, holds_integers};
use super::outcome::{Outcome, Stop, normal_axis, unify, unknown_dims};
use crate::dialect::{Arity, Schema};
use crate::dim::{LARGEST_SIZE, Requirement};
use crate::{DType, Dim, Graph, Node, Shape, Type};

/// Arithmetic that wraps around on axes this short is meant to, as in a hash.
const SHORT_AXIS: i64 = 16;

/// What is known of one result.
#[derive(Clone, Default)]
pub struct Fact {
    /// Its type.
    pub ty: Type,
    /// Its elements, if it is a small integer tensor.
    pub contents: Option<Arc<[Dim]>>,
}

/// One node as a shape rule sees it: its operands' types, and the results that the rule sets.
pub struct Site<'a> {
    /// The graph that holds it.
    pub graph: &'a Graph,
    /// The node.
    pub node: &'a Node,
    /// The version of its operator.
    pub schema: &'static Schema,
    facts: Vec<Fact>,
    requirements: RefCell<Vec<Requirement>>,
    may_wrap: Cell<bool>,
}

/// All that inference has found out about one node.
#[derive(Default)]
pub(super) struct Findings {
    pub facts: Vec<Fact>,
    pub requirements: Vec<Requirement>,
    /// Whether the contents only hold where no arithmetic has wrapped around.
    pub may_wrap: bool,
}

impl<'a> Site<'a> {
    /// Starts each result with the element type that the schema's type variables imply.
    pub(super) fn new(graph: &'a Graph, node: &'a Node, schema: &'static Schema) -> Site<'a> {
        let mut site = Site {
            graph,
            node,
            schema,
            facts: Vec::with_capacity(node.outputs().len()),
            requirements: RefCell::default(),
            may_wrap: Cell::new(false),
        };
        for index in 0..node.outputs().len() {
            let dtype = site.implied_dtype(index);
            let ty = if dtype.is_some() { Type::of(dtype, None) } else { Type::Unknown };
            site.facts.push(Fact { ty, contents: None });
        }
        site
    }

    /// The only element type that the schema allows for an output, or else that of an input with
    /// the same type variable.
    fn implied_dtype(&self, output: usize) -> Option<DType> {
        let output = self.schema.output(output)?;
        if output.arity == Arity::Mixed {
            return None;
        }
        if let Some(dtype) = output.types.only_dtype() {
            return Some(dtype);
        }
        let shares_variable = |&index: &usize| {
            self.schema.input(index).is_some_and(|input| input.variable == output.variable)
        };
        (0..self.input_count()).filter(shares_variable).find_map(|index| self.ty(index).dtype())
    }

    /// Drops contents that do not fit their type.
    pub(super) fn finish(mut self) -> Findings {
        for fact in &mut self.facts {
            if let Some(contents) = &fact.contents
                && !fits(contents, &fact.ty)
            {
                fact.contents = None;
            }
        }
        Findings {
            facts: self.facts,
            requirements: self.requirements.into_inner(),
            may_wrap: self.may_wrap.get(),
        }
    }

    /// Says that the node fails unless two sizes are equal, even where its operands are empty.
    /// Gives the better known of the two.
    pub fn require_equal(&self, a: &Dim, b: &Dim, what: &str) -> Outcome<Dim> {
        let size = unify(a, b, what)?;
        if a != b {
            self.requirements.borrow_mut().push(Requirement::Equal(a.clone(), b.clone()));
        }
        Ok(size)
    }

    /// Says that the node fails unless `size` is 1 or more.
    pub fn require_positive(&self, size: &Dim) {
        if size.bounds().0 < 1 {
            self.requirements.borrow_mut().push(Requirement::Positive(size.clone()));
        }
    }

    /// Says that the standard demands 1 or more for `size`, though ONNX Runtime also takes 0.
    pub(super) fn require_positive_by_standard(&self, size: &Dim) {
        if !self.is_positive(size) {
            self.requirements.borrow_mut().push(Requirement::PositiveByStandard(size.clone()));
        }
    }

    /// Says that two sizes are equal on ordinary inputs.
    pub(super) fn expect_alike(&self, a: &Dim, b: &Dim) {
        if a != b {
            self.requirements.borrow_mut().push(Requirement::Alike(a.clone(), b.clone()));
        }
    }

    /// Whether `size` is 1 or more on every run that the standard allows.
    pub(super) fn is_positive(&self, size: &Dim) -> bool {
        self.graph.constraints(self.node.block()).is_positive(size)
    }

    /// The quotient of two sizes, for a node that fails if they leave a remainder.
    pub fn exact_quotient(&self, dividend: Dim, divisor: Dim) -> Dim {
        let quotient = dividend.floor_div(&divisor);
        if dividend.exact_div(&divisor).is_none() {
            self.requirements.borrow_mut().push(Requirement::Divisible { dividend, divisor });
        }
        quotient
    }

    /// The shape that two shapes broadcast to.
    pub fn broadcast(&self, a: &[Dim], b: &[Dim]) -> Outcome<Vec<Dim>> {
        let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let (lead, shared) = long.split_at(long.len() - short.len());
        let mut shape = lead.to_vec();
        for (x, y) in shared.iter().zip(short) {
            let mismatch = || Stop::Invalid(format!("the shapes {a:?} and {b:?} do not broadcast"));
            shape.push(x.broadcast(y).ok_or_else(mismatch)?);
            if x == y || x.is(1) || y.is(1) || !x.is_known() || !y.is_known() {
                continue;
            }
            if x.broadcasts_only_if_equal(y) {
                self.require_equal(x, y, "")?;
            } else {
                self.expect_alike(x, y);
            }
        }
        Ok(shape)
    }

    /// Whether some contents that the rule has read or made may have wrapped around.
    pub(super) fn may_wrap(&self) -> bool {
        self.may_wrap.get()
    }

    /// What is known of an element of type `dtype` whose true value is `value`.
    pub(super) fn in_type(&self, value: Dim, dtype: Option<DType>) -> Dim {
        let (least, most) = dtype.and_then(DType::integer_range).unwrap_or((0, 1));
        let fits_up_to = |longest: i64| {
            let (low, high) = value.bounds_below(&|_| longest);
            let is_bounded = value.fixed().is_some() || (low > i64::MIN && high < i64::MAX);
            is_bounded && least <= low.into() && i128::from(high) <= most
        };
        if fits_up_to(LARGEST_SIZE) {
            return value;
        }
        if matches!(dtype, Some(DType::I32 | DType::I64)) && fits_up_to(SHORT_AXIS) {
            self.may_wrap.set(true);
            return value;
        }
        Dim::Unknown
    }

    /// Whether an optional input is given.
    pub fn has(&self, input: usize) -> bool {
        self.node.input(input).is_some()
    }

    /// How many inputs it lists, with those that are left out.
    pub fn input_count(&self) -> usize {
        self.node.inputs().len()
    }

    /// How many outputs it lists, with those that are left out.
    pub fn output_count(&self) -> usize {
        self.facts.len()
    }

    /// An input's type; unknown if it is left out.
    pub fn ty(&self, input: usize) -> &'a Type {
        self.node.input(input).map_or(&Type::Unknown, |value| &self.graph[value].ty)
    }

    /// An input's shape. The rule stops if not even the rank is known.
    pub fn shape(&self, input: usize) -> Outcome<&'a [Dim]> {
        self.ty(input).shape().ok_or(Stop::Unknown)
    }

    /// The shape of an input that must have rank `N`.
    pub fn dims<const N: usize>(&self, input: usize) -> Outcome<&'a [Dim; N]> {
        let shape = self.shape(input)?;
        shape.try_into().map_err(|_| self.bad_input(input, format!("must have rank {N}")))
    }

    /// The shape of an input that must have at least rank `fewest`.
    pub fn shape_from_rank(&self, input: usize, fewest: usize) -> Outcome<&'a [Dim]> {
        let shape = self.shape(input)?;
        if shape.len() < fewest {
            return Err(self.bad_input(input, format!("must have rank {fewest} or more")));
        }
        Ok(shape)
    }

    /// Says that the node can never run, since an input is not what `demand` asks for.
    pub fn bad_input(&self, input: usize, demand: String) -> Stop {
        let name = self.schema.input(input).map_or("?", |formal| formal.name);
        Stop::Invalid(format!("input {name:?} {demand}, but is {}", self.ty(input)))
    }

    /// The elements of a small integer input, of which some may be unknown.
    pub fn contents(&self, input: usize) -> Option<Arc<[Dim]>> {
        let value = self.node.input(input)?;
        if let Some(sizes) = &self.graph[value].sizes {
            self.may_wrap.set(true);
            return Some(sizes.clone());
        }
        self.graph[value].contents.clone().or_else(|| contents_of(&self.graph.constant(value)?))
    }

    /// The elements of an integer input of which at least the count is known.
    pub fn vector(&self, input: usize) -> Outcome<Vec<Dim>> {
        if let Some(contents) = self.contents(input) {
            return Ok(contents.to_vec());
        }
        if let Some(ints) = self.node.input(input).and_then(|value| self.graph.ints(value)) {
            return Ok(ints.into_iter().map(Dim::Fixed).collect());
        }
        unknown_dims(&Dim::product(self.shape(input)?))
    }

    /// The one element of an integer input.
    pub fn scalar(&self, input: usize) -> Dim {
        match self.contents(input).as_deref() {
            Some([only]) => only.clone(),
            _ => Dim::Unknown,
        }
    }

    /// The elements of a constant input.
    pub fn floats(&self, input: usize) -> Option<Vec<f64>> {
        self.graph.constant(self.node.input(input)?)?.to_f64s()
    }

    /// An argument that is an attribute in old versions of the operator and an input in new ones.
    pub fn argument(&self, attribute: &str, input: usize) -> Outcome<Option<Vec<Dim>>> {
        match (self.node.ints(attribute), self.node.int(attribute)) {
            (Some(ints), _) => Ok(Some(ints.iter().copied().map(Dim::Fixed).collect())),
            (_, Some(int)) => Ok(Some(vec![Dim::Fixed(int)])),
            _ if self.has(input) => Ok(Some(self.vector(input)?)),
            _ => Ok(None),
        }
    }

    /// An int attribute, or its default.
    pub fn int(&self, attribute: &str) -> Outcome<i64> {
        self.node.int(attribute).ok_or(Stop::Unknown)
    }

    /// The attribute `axis`, counted from the front.
    pub fn axis(&self, rank: usize) -> Outcome<usize> {
        normal_axis(self.node.int("axis").unwrap_or(0), rank)
    }

    /// The type that an output has been given so far.
    pub fn result(&self, output: usize) -> &Type {
        self.facts.get(output).map_or(&Type::Unknown, |fact| &fact.ty)
    }

    /// The setters ignore results that the node does not have.
    pub fn set_type(&mut self, output: usize, ty: Type) {
        if let Some(fact) = self.facts.get_mut(output) {
            fact.ty = ty;
        }
    }

    /// Sets an output's element type, where the schema does not imply it.
    pub fn set_dtype(&mut self, output: usize, dtype: Option<DType>) {
        let shape = self.result(output).as_tensor().and_then(|tensor| tensor.shape.clone());
        self.set_type(output, Type::of(dtype, shape));
    }

    /// Sets an output's shape.
    pub fn set_shape(&mut self, output: usize, shape: impl Into<Shape>) -> Outcome {
        let shape = shape.into();
        if shape.iter().any(|dim| matches!(dim, Dim::Fixed(..0))) {
            return Err(Stop::Invalid(format!("its result would have the shape {shape:?}")));
        }
        self.set_type(output, Type::of(self.result(output).dtype(), Some(shape)));
        Ok(())
    }

    /// Gives a result the shape of an input.
    pub fn copy_shape(&mut self, input: usize, output: usize) -> Outcome {
        let shape = self.ty(input).as_tensor().and_then(|tensor| tensor.shape.clone());
        self.set_type(output, Type::of(self.result(output).dtype(), shape));
        Ok(())
    }

    /// Sets the elements of a small integer output, if they are known.
    pub fn set_contents(&mut self, output: usize, contents: Option<impl Into<Arc<[Dim]>>>) {
        if let Some(fact) = self.facts.get_mut(output) {
            fact.contents = contents.map(Into::into);
        }
    }

    /// Works out each element of a small result from its coordinates.
    pub fn tabulate(&mut self, output: usize, element: impl Fn(&[usize]) -> Option<Dim>) {
        let contents = self.tabulated(output, element);
        self.set_contents(output, contents);
    }

    /// The elements that [`Site::tabulate`] sets.
    pub(super) fn tabulated(
        &self,
        output: usize,
        element: impl Fn(&[usize]) -> Option<Dim>,
    ) -> Option<Vec<Dim>> {
        let ty = self.result(output);
        if Dim::product(ty.shape()?).fixed()? > MAX_CONTENTS as i64 {
            return None;
        }
        let shape = ty.fixed_shape()?;
        let count = if shape.contains(&0) { 0 } else { shape.iter().product() };
        let mut coordinates = vec![0; shape.len()];
        let contents = (0..count).map(|mut flat: usize| {
            for (coordinate, size) in coordinates.iter_mut().zip(&shape).rev() {
                *coordinate = flat % size;
                flat /= size;
            }
            element(&coordinates).unwrap_or(Dim::Unknown)
        });
        Some(contents.collect())
    }

    /// A small integer input as something to index.
    pub fn table(&self, input: usize) -> Option<Table> {
        if !holds_integers(self.ty(input)) {
            return None;
        }
        Some(Table { contents: self.contents(input)?, shape: self.ty(input).fixed_shape()? })
    }
}
