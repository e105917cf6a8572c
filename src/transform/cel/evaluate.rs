//! Evaluates a parsed expression within a budget.
//!
//! The `cel` crate's interpreter counts only loop iterations, copies a value whenever it moves one, and has no number
//! that keeps its digits. Its parser and its functions are used as they are.

use std::cmp::Ordering;
use std::rc::Rc;

use cel::IdedExpr;
use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, ListExpr, MapExpr, SelectExpr, operators as op,
};

use super::budget::Budget;
use super::error::EvalError;
use super::language::{self, AppendStep};
use super::number::Arithmetic;
use super::origin::{Origin, Origins};
use super::pattern::Matcher;
use super::value::{Entry, Map, VALUE_SIZE, Value};
use super::{functions, operators};

type Evaluated<'a> = Result<Value<'a>, EvalError>;

#[derive(Clone)]
pub(super) struct Variable<'a> {
    pub(super) name: &'a str,
    /// A loop's accumulator holds an error until a later element decides the result without it.
    pub(super) value: Evaluated<'a>,
}

pub(super) struct Evaluator<'a, 'b> {
    globals: &'b [Variable<'a>],
    /// The innermost is last.
    locals: Vec<Variable<'a>>,
    origins: &'b Origins,
    matcher: Matcher,
    budget: &'b mut Budget,
}

impl<'a, 'b> Evaluator<'a, 'b> {
    pub(super) fn new(globals: &'b [Variable<'a>], origins: &'b Origins, budget: &'b mut Budget) -> Self {
        Self { globals, locals: Vec::new(), origins, matcher: Matcher::default(), budget }
    }

    pub(super) fn evaluate(&mut self, node: &'a IdedExpr) -> Evaluated<'a> {
        self.budget.charge_steps(1)?;
        match &node.expr {
            Expr::Literal(literal) => Ok(Value::from_literal(literal)),
            Expr::Ident(name) => self.look_up(name),
            Expr::Select(select) => self.evaluate_select(select),
            Expr::Call(call) => self.evaluate_call(call, self.origins.get(node)),
            Expr::List(list) => self.evaluate_list(list),
            Expr::Map(map) => self.evaluate_map(map),
            Expr::Comprehension(comprehension) => {
                let local_count = self.locals.len();
                let result = self.evaluate_loop(comprehension);
                self.locals.truncate(local_count);
                result
            }
            Expr::Struct(_) | Expr::Unspecified => Err(EvalError::Undefined),
        }
    }

    /// A leading dot skips the loop variables.
    fn look_up(&self, name: &'a str) -> Evaluated<'a> {
        let global = name.trim_start_matches('.');
        let local = self.locals.iter().rfind(|variable| variable.name == name);
        match local.or_else(|| self.globals.iter().find(|variable| variable.name == global)) {
            Some(variable) => variable.value.clone(),
            None => language::find_type(global).map(Value::Type).ok_or(EvalError::Undefined),
        }
    }

    fn evaluate_select(&mut self, select: &'a SelectExpr) -> Evaluated<'a> {
        if let Some(name) = language::find_qualified_type(select) {
            return Ok(Value::Type(name));
        }
        let container = self.evaluate(&select.operand)?;
        let selected =
            operators::select(&container, &Value::borrow_text(&select.field), select.test, self.budget)?;
        Ok(if select.test { Value::Bool(matches!(selected, Value::Optional(Some(_)))) } else { selected })
    }

    fn evaluate_bool(&mut self, node: &'a IdedExpr, operation: &'static str) -> Result<bool, EvalError> {
        self.evaluate(node)?.to_bool(operation)
    }

    fn evaluate_optional(
        &mut self,
        node: &'a IdedExpr,
        operation: &'static str,
    ) -> Result<Option<Rc<Value<'a>>>, EvalError> {
        match self.evaluate(node)? {
            Value::Optional(inner) => Ok(inner),
            other => Err(other.wrong_type(operation)),
        }
    }

    fn evaluate_call(&mut self, call: &'a CallExpr, origin: Origin) -> Evaluated<'a> {
        match (call.func_name.as_str(), &call.args[..]) {
            (op::CONDITIONAL, [condition, if_true, if_false]) => {
                let branch = if self.evaluate_bool(condition, "?:")? { if_true } else { if_false };
                self.evaluate(branch)
            }
            (op::LOGICAL_AND, [left, right]) => self.evaluate_logical(left, right, false),
            (op::LOGICAL_OR, [left, right]) => self.evaluate_logical(left, right, true),
            (op::LOGICAL_NOT, [operand]) => Ok(Value::Bool(!self.evaluate_bool(operand, "!")?)),
            (op::NOT_STRICTLY_FALSE, [operand]) => match self.evaluate(operand) {
                Err(error) if error.is_limit() => Err(error),
                other => Ok(Value::Bool(!matches!(other, Ok(Value::Bool(false))))),
            },
            (op::NEGATE, [operand]) => {
                let operand = self.evaluate(operand)?;
                self.budget.charge_scan(operand.scalar_size())?;
                match operand {
                    Value::Number(number) => number.negate(origin).map(Value::Number),
                    other => Err(other.wrong_type("-")),
                }
            }
            (name, [left, right]) if name == op::IN || name.starts_with('_') => {
                let left = self.evaluate(left)?;
                let right = self.evaluate(right)?;
                apply_binary(name, origin, &left, &right, self.budget)
            }
            ("or", [alternative]) if let Some(receiver) = &call.target => {
                let inner = match self.evaluate_optional(receiver, "or")? {
                    None => self.evaluate_optional(alternative, "or")?,
                    inner => inner,
                };
                Ok(Value::Optional(inner))
            }
            ("orValue", [default]) if let Some(receiver) = &call.target => {
                match self.evaluate_optional(receiver, "orValue")? {
                    Some(inner) => Ok(Rc::unwrap_or_clone(inner)),
                    None => self.evaluate(default),
                }
            }
            _ => self.evaluate_function(call),
        }
    }

    /// An operand that is `decisive` gives the result, even if the other is an error.
    fn evaluate_logical(&mut self, left: &'a IdedExpr, right: &'a IdedExpr, decisive: bool) -> Evaluated<'a> {
        let operation = if decisive { "||" } else { "&&" };
        let mut result = Ok(Value::Bool(!decisive));
        for operand in [left, right] {
            match self.evaluate_bool(operand, operation) {
                Ok(flag) if flag == decisive => return Ok(Value::Bool(decisive)),
                Ok(_) => {}
                Err(error) if error.is_limit() => return Err(error),
                Err(error) => result = result.and(Err(error)),
            }
        }
        result
    }

    fn evaluate_function(&mut self, call: &'a CallExpr) -> Evaluated<'a> {
        let function = language::resolve_function(call);
        let mut arguments = Vec::with_capacity(call.args.len() + 1);
        for argument in function.receiver.into_iter().chain(&call.args) {
            arguments.push(self.evaluate(argument)?);
        }
        if let ("matches", [Value::String(text), Value::String(regex)]) = (&*function.name, &arguments[..]) {
            let is_literal =
                call.args.last().is_some_and(|argument| matches!(argument.expr, Expr::Literal(_)));
            return self.matcher.is_match(text, regex, is_literal, self.budget).map(Value::Bool);
        }
        functions::call(&function.name, function.receiver.is_some(), &arguments, self.budget)
    }

    /// `None` for an optional element that is empty.
    fn evaluate_element(
        &mut self,
        node: &'a IdedExpr,
        is_optional: bool,
    ) -> Result<Option<Value<'a>>, EvalError> {
        let value = self.evaluate(node)?;
        // An optional is an allocation of its own, and so is each optional inside it.
        let mut inner = &value;
        self.budget.charge_bytes(VALUE_SIZE)?;
        while let Value::Optional(Some(next)) = inner {
            self.budget.charge_bytes(VALUE_SIZE)?;
            inner = next;
        }
        Ok(match value {
            Value::Optional(inner) if is_optional => inner.as_deref().cloned(),
            value => Some(value),
        })
    }

    fn evaluate_list(&mut self, list: &'a ListExpr) -> Evaluated<'a> {
        self.budget.charge_bytes(VALUE_SIZE)?;
        let mut items = Vec::with_capacity(list.elements.len());
        for (index, element) in list.elements.iter().enumerate() {
            items
                .extend(self.evaluate_element(element, list.optional_indices.binary_search(&index).is_ok())?);
        }
        Ok(Value::List(items.into()))
    }

    fn evaluate_map(&mut self, map: &'a MapExpr) -> Evaluated<'a> {
        self.budget.charge_bytes((1 + map.entries.len()) * VALUE_SIZE)?;
        let mut entries = Vec::with_capacity(map.entries.len());
        for entry in &map.entries {
            let EntryExpr::MapEntry(entry) = &entry.expr else { return Err(EvalError::Undefined) };
            let key = self.evaluate(&entry.key)?;
            self.budget.charge_scan(key.scalar_size())?;
            let key = match key {
                Value::Number(number) if number.type_name() != "double" => Value::Number(number.resolve()?),
                Value::Bool(_) | Value::String(_) => key,
                other => return Err(other.wrong_type("a map key")),
            };
            entries.extend(
                self.evaluate_element(&entry.value, entry.optional)?.map(|value| Entry { key, value }),
            );
        }
        let entry_count = entries.len();
        let map = Map::new(entries);
        if map.entries().len() < entry_count {
            Err(EvalError::DuplicateKey)
        } else {
            Ok(Value::Map(map.into()))
        }
    }

    fn evaluate_loop(&mut self, comprehension: &'a ComprehensionExpr) -> Evaluated<'a> {
        let initial = self.evaluate(&comprehension.accu_init)?;
        let range = self.evaluate(&comprehension.iter_range)?;
        let elements: &mut dyn Iterator<Item = &Value<'a>> = match &range {
            Value::List(items) => &mut items.iter(),
            Value::Map(map) => &mut map.entries().iter().map(|entry| &entry.key),
            other => return Err(other.wrong_type("a loop")),
        };
        let accumulator_index = self.locals.len();
        let element_index = accumulator_index + 1;
        self.locals.push(Variable { name: &comprehension.accu_var, value: Ok(initial) });
        self.locals.push(Variable { name: &comprehension.iter_var, value: Ok(Value::Null) });

        // `map` and `filter` would otherwise copy their result for each element.
        if let Some(step) = AppendStep::of(comprehension) {
            let mut items = Vec::new();
            for element in elements {
                self.locals[element_index].value = Ok(element.clone());
                if step.guard.map_or(Ok(true), |guard| self.evaluate_bool(guard, "a loop's condition"))? {
                    items.extend(self.evaluate_element(step.item, false)?);
                }
            }
            items.shrink_to_fit();
            return Ok(Value::List(items.into()));
        }
        for element in elements {
            self.locals[element_index].value = Ok(element.clone());
            if !self.evaluate_bool(&comprehension.loop_cond, "a loop's condition")? {
                break;
            }
            match self.evaluate(&comprehension.loop_step) {
                Err(error) if error.is_limit() => return Err(error),
                accumulated => self.locals[accumulator_index].value = accumulated,
            }
        }
        self.evaluate(&comprehension.result)
    }
}

fn apply_binary<'a>(
    name: &str,
    origin: Origin,
    left: &Value<'a>,
    right: &Value<'a>,
    budget: &mut Budget,
) -> Evaluated<'a> {
    let mut test_order = |test: fn(Ordering) -> bool| {
        operators::compare(left, right, budget).map(|ordering| Value::Bool(ordering.is_some_and(test)))
    };
    match name {
        op::LESS => test_order(Ordering::is_lt),
        op::LESS_EQUALS => test_order(Ordering::is_le),
        op::GREATER => test_order(Ordering::is_gt),
        op::GREATER_EQUALS => test_order(Ordering::is_ge),
        op::EQUALS => operators::are_equal(left, right, budget).map(Value::Bool),
        op::NOT_EQUALS => operators::are_equal(left, right, budget).map(|is_equal| Value::Bool(!is_equal)),
        op::IN => operators::contains(right, left, budget).map(Value::Bool),
        op::INDEX => operators::select(left, right, false, budget),
        op::OPT_INDEX | op::OPT_SELECT => operators::select(left, right, true, budget),
        op::ADD => operators::apply(Arithmetic::Add, origin, left, right, budget),
        op::SUBSTRACT => operators::apply(Arithmetic::Subtract, origin, left, right, budget),
        op::MULTIPLY => operators::apply(Arithmetic::Multiply, origin, left, right, budget),
        op::DIVIDE => operators::apply(Arithmetic::Divide, origin, left, right, budget),
        op::MODULO => operators::apply(Arithmetic::Remainder, origin, left, right, budget),
        _ => Err(EvalError::Undefined),
    }
}
