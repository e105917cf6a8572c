//! The parts of a payload that expressions name. Only those are made into values, which is most of their cost.

use std::collections::BTreeMap;

use cel::IdedExpr;
use cel::common::ast::{Expr, LiteralValue, operators};

use super::{Expression, language};

/// What is read of one JSON value.
#[derive(Default)]
pub(crate) struct Reads {
    is_whole: bool,
    keys: BTreeMap<String, Reads>,
}

impl Reads {
    pub(crate) fn of<'a>(expressions: impl IntoIterator<Item = &'a Expression>) -> Self {
        Self::in_trees(expressions.into_iter().map(|each| each.program.expression()).collect())
    }

    pub(super) fn in_trees(mut pending: Vec<&IdedExpr>) -> Self {
        let mut reads = Self::default();
        while let Some(node) = pending.pop() {
            match path(node) {
                // `has()` needs only the key.
                Some(keys) => {
                    reads.add(&keys).is_whole |= !matches!(&node.expr, Expr::Select(select) if select.test)
                }
                None => pending.extend(language::children(node)),
            }
        }
        reads
    }

    /// What is read of an object's member, if anything is.
    pub(super) fn member(&self, key: &str) -> Option<&Self> {
        if self.is_whole { Some(self) } else { self.keys.get(key) }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.is_whole
    }

    fn add(&mut self, keys: &[&str]) -> &mut Self {
        keys.iter().fold(self, |reads, &key| reads.keys.entry(key.into()).or_default())
    }
}

/// The keys, if the node is `data` with any number of fixed keys after it.
fn path(node: &IdedExpr) -> Option<Vec<&str>> {
    let (operand, key) = match &node.expr {
        // With a dot, it is the message's even where a loop has a variable of that name.
        Expr::Ident(name) => return matches!(name.as_str(), "data" | ".data").then(Vec::new),
        Expr::Select(select) => (&*select.operand, select.field.as_str()),
        Expr::Call(call)
            if [operators::INDEX, operators::OPT_INDEX, operators::OPT_SELECT]
                .contains(&&*call.func_name)
                && let [operand, key] = &call.args[..]
                && let Expr::Literal(LiteralValue::String(key)) = &key.expr =>
        {
            (operand, key.inner())
        }
        _ => return None,
    };
    let mut keys = path(operand)?;
    keys.push(key);
    Some(keys)
}
