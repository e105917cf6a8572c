//! Finds the arithmetic that can get a payload's number. It is decided from the expression alone, so that `/` has one
//! meaning for every message, even where a default or a bound takes the place of the payload's number.

use std::collections::BTreeSet;

use cel::IdedExpr;
use cel::common::ast::{CallExpr, Expr, operators as op};

use super::language;

const ARITHMETIC_OPERATORS: [&str; 6] =
    [op::ADD, op::SUBSTRACT, op::MULTIPLY, op::DIVIDE, op::MODULO, op::NEGATE];
const PASS_THROUGH_FUNCTIONS: [&str; 6] =
    ["dyn", "optional.of", "optional.ofNonZeroValue", "or", "orValue", "value"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// An operand can be a payload's number, or be computed from one.
    Payload,
    /// Standard CEL: an integer result has its operands' type, and `/` truncates.
    Expression,
}

pub(super) struct Origins {
    payload_node_ids: BTreeSet<u64>,
}

impl Origins {
    pub(super) fn of(root: &IdedExpr) -> Self {
        let mut analyzer = Analyzer { locals: Vec::new(), payload_node_ids: BTreeSet::new() };
        analyzer.analyze(root);
        Self { payload_node_ids: analyzer.payload_node_ids }
    }

    pub(super) fn get(&self, node: &IdedExpr) -> Origin {
        if self.payload_node_ids.contains(&node.id) { Origin::Payload } else { Origin::Expression }
    }
}

struct Local<'a> {
    name: &'a str,
    is_from_payload: bool,
}

struct Analyzer<'a> {
    locals: Vec<Local<'a>>,
    payload_node_ids: BTreeSet<u64>,
}

impl<'a> Analyzer<'a> {
    /// Whether the value of `node` can be, or contain, a number from the payload.
    fn analyze(&mut self, node: &'a IdedExpr) -> bool {
        match &node.expr {
            Expr::Ident(name) => match self.locals.iter().rfind(|local| local.name == name) {
                Some(local) => local.is_from_payload,
                None => name.trim_start_matches('.') == "data",
            },
            Expr::Call(call) => self.analyze_call(node.id, call),
            Expr::Comprehension(each) => {
                let range = self.analyze(&each.iter_range);
                let initial = self.analyze(&each.accu_init);
                let accumulator_index = self.locals.len();
                self.locals.push(Local { name: &each.accu_var, is_from_payload: initial });
                self.locals.push(Local { name: &each.iter_var, is_from_payload: range });
                let step = self.analyze(&each.loop_step);
                self.locals[accumulator_index].is_from_payload |= step;
                let result = self.analyze(&each.result);
                self.locals.truncate(accumulator_index);
                result
            }
            _ => self.analyze_all(language::children(node)).contains(&true),
        }
    }

    fn analyze_all(&mut self, nodes: impl IntoIterator<Item = &'a IdedExpr>) -> Vec<bool> {
        nodes.into_iter().map(|node| self.analyze(node)).collect()
    }

    fn analyze_call(&mut self, id: u64, call: &'a CallExpr) -> bool {
        let function = language::resolve_function(call);
        let arguments = self.analyze_all(function.receiver.into_iter().chain(&call.args));
        match (&*function.name, &arguments[..]) {
            (op::INDEX | op::OPT_INDEX | op::OPT_SELECT, [container, _]) => *container,
            (op::CONDITIONAL, [_, branches @ ..]) => branches.contains(&true),
            _ if !arguments.contains(&true) => false,
            (name, _) if ARITHMETIC_OPERATORS.contains(&name) => {
                self.payload_node_ids.insert(id);
                true
            }
            (name, _) => name.starts_with("math.") || PASS_THROUGH_FUNCTIONS.contains(&name),
        }
    }
}
